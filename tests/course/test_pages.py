"""The course's pages show what their scripts do, and their links lead somewhere."""

import ast
import re
import sys

import grade
import pytest
import start

from ..support import ROOT, Process, python

PAGES = {path.name: path.read_text("utf-8") for path in sorted(start.COURSE.glob("*.md"))}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def prose(text):
    return re.sub(r"^```.*?^```", "", text, flags=re.M | re.S)


def anchors(text):
    headings = re.findall(r"^#+ (.+)", prose(text), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def without_times(text):
    return re.sub(r"\d+\.\d+", "TIME", text)


@pytest.mark.parametrize("page", grade.PAGES.values())
def test_a_stage_opens_with_a_failure_that_happens_as_shown(page):
    _, script = blocks(PAGES[page], "sh")[0].split()
    result = python(script)
    assert result.stderr == ""
    assert without_times(result.stdout) == without_times(blocks(PAGES[page], "text")[0])


@pytest.mark.parametrize("stage", grade.PAGES)
def test_a_stages_page_has_its_functions_and_each_section_that_its_checks_name(stage):
    text = PAGES[grade.PAGES[stage]]
    assert {check.section for check in grade.checks_of(stage)} <= anchors(text)
    assert "how-the-real-one-does-it" in anchors(text)
    assert f"grade.py {stage}\n" in text
    exercises = start.exercises(start.SOLUTION.read_text("utf-8"))
    names = [function.name for number, function in exercises if number == stage]
    assert names
    assert [name for name in names if not re.search(rf"`(\w+\.)?{name}\b", text)] == []


def defines(path, dotted_name):
    node = ast.parse(path.read_text("utf-8"))
    for name in dotted_name.split("."):
        node = {getattr(child, "name", None): child for child in node.body}.get(name)
        if node is None:
            return False
    return True


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_what_they_name(page):
    for label, reference in re.findall(r"\[([^][]+)\]\((?!https?:)([^)\s]+)\)", prose(PAGES[page])):
        name, _, anchor = reference.partition("#")
        target = start.COURSE / (name or page)
        assert target.exists(), reference
        if anchor:
            assert anchor in anchors(target.read_text("utf-8")), reference
        if label.startswith("`") and label != f"`{target.name}`":
            assert defines(target, label.strip("`")), label
    for script in re.findall(r"python (docs/\S+)", PAGES[page]):
        assert (ROOT / script).exists()


def test_the_primers_example_runs(ipc_directory):
    (code,) = blocks(PAGES["primer.md"], "python")
    assert python("-c", code, env={"HOME": ipc_directory}).stderr == ""


def test_an_engine_that_is_done_up_to_stage_4_serves_that_pages_example(ipc, tmp_path):
    student = tmp_path / "student.py"
    student.write_text(start.starter(solved=4), "utf-8")
    (code,) = blocks(PAGES[grade.PAGES[4]], "python")
    with Process("engine", ipc, "per-query", program=(sys.executable, student)).ready():
        result = python("-c", code.replace("ipc://~/.mine", ipc))
    assert f"It prints `{result.stdout.strip()}`" in PAGES[grade.PAGES[4]]
