"""Each lesson does what the tutorial draws and, changed as its exercise says, what it answers."""

import os
import re
import runpy

import pytest

from ..support import ROOT, python

EXAMPLES = ROOT / "docs" / "examples"
LESSONS = sorted(path.name for path in EXAMPLES.glob("lesson_*.py"))
DIAGRAMS = runpy.run_path(str(ROOT / "docs" / "diagrams.py"))
TUTORIAL = (ROOT / "docs" / "tutorial.md").read_text("utf-8")

# A lesson's number -> its edits, and the words that both its output and the tutorial must have.
EXERCISES = {
    1: (
        {
            "first = next(stream)": "next(stream); stream.close(); "
            "print(lab.wait_until(server.cancelled)); raise SystemExit"
        },
        ["drop", "['a']"],
    ),
    3: (
        {
            "Server(address,": "Server(address, result_ttl=0.5,",
            "tail = ": 'lab.wait_until(lambda: server.metrics()["fdcomm_results_expired_total"]); '
            "tail = ",
        },
        ["Expired"],
    ),
    4: ({"CUT_AT = b'\"three\"'": "CUT_AT = b'Count'"}, ["unknown"]),
    5: (
        {
            "Server(address,": "Server(address, cache_bytes=20000,",
            'eight_outputs("slow")': '[fdcomm.Output("slow", "x")] * 1000',
            "assert waiting == 1": 'assert server.cancelled() == ["slow"]',
        },
        ["Overloaded"],
    ),
    6: (
        {
            "grace=1.0": "grace=60",
            "    try:\n        next(stream)": "    try:\n"
            "        with engine_process(address): next(stream)",
            'lab.say(f"The caller gets': 'raise\n        lab.say(f"The caller gets',
        },
        ["Unavailable: the engine restarted, and its requests were lost"],
    ),
    7: (
        {"node(Decode, decoder)": "node(Decode, decoder, kv_blocks=1)"},
        ["InvalidRequest: the request needs 2 KV blocks, and the decode node has 1 in all"],
    ),
}

# The edited lesson may end in an error, whose words are part of the answer.
RUN = """
import runpy, sys, fdcomm
try:
    runpy.run_path(sys.argv.pop(), run_name="__main__")
except fdcomm.Error as error:
    print(f"{type(error).__name__}: {error}")
"""


def outline(diagram):
    """What doesn't depend on timing: the notes, and who sends what to whom, apart from syncs."""
    notes = re.findall(r"Note over .*?: (.*)", diagram.replace("<br>", " "))
    arrows = re.findall(r"(\w+)->>(\w+): (?!refuse|drop|bye)(\w+)", diagram)
    return [re.sub(r"[\d.]+", "N", note) for note in notes], set(arrows)


@pytest.mark.parametrize("lesson", LESSONS)
def test_a_lesson_shows_what_the_tutorial_draws_and_ends_with_an_exercise(lesson):
    result = python(EXAMPLES / lesson)
    assert "Traceback" not in result.stderr
    assert result.stdout.strip().split("\n\n")[-1].startswith("Exercise: ")
    (section,) = [each for each in TUTORIAL.split("\n## ") if f"](examples/{lesson})" in each]
    assert "The exercise's answer" in section
    if not DIAGRAMS["ARROW"].search(result.stdout):
        assert "```mermaid" not in section
        return
    drawn = DIAGRAMS["DIAGRAM"].search(section)[2]
    assert all(outline(drawn))
    assert outline(DIAGRAMS["mermaid"](result.stdout)) == outline(drawn), "run docs/diagrams.py"
    if "refuse" in result.stdout:  # the sync that has the right mode must not pass for a repeat
        assert result.stdout.partition("  status ")[0].count("  sync\n") >= 2


@pytest.mark.parametrize("number", EXERCISES)
def test_an_exercise_has_the_answer_that_the_tutorial_gives(number, tmp_path):
    edits, answers = EXERCISES[number]
    (lesson,) = EXAMPLES.glob(f"lesson_{number}_*.py")
    source = lesson.read_text("utf-8")
    for old, new in edits.items():
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    edited = tmp_path / lesson.name
    edited.write_text(source, "utf-8")
    result = python("-c", RUN, edited, env={"PYTHONPATH": f"{ROOT}{os.pathsep}{EXAMPLES}"})
    story = result.stdout.partition("\nRead, in")[0]
    for answer in answers:
        assert answer in story
        assert f"`{answer}`" in " ".join(TUTORIAL.split())
