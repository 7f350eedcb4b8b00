"""Copies under another name, whole and in part, and the script that makes them."""

import json
import shutil
import sys

import pytest

import fdcomm

from ..support import ROOT, Process, streamed_text
from .common import DOCS, EXAMPLES, python, run

NAME = "acme._vendor.llmlink"
NO_PATH = {"PYTHONPATH": ""}
WHICH_COPY = "def which_copy(request):\n    yield type(request).__module__\n"
IMPORT_ALL = f"""
import importlib, pkgutil, {NAME} as copy
for module in pkgutil.walk_packages(copy.__path__, copy.__name__ + "."):
    importlib.import_module(module.name)
"""


def vendor(dest, *parts, status=0):
    return python(DOCS / "vendor.py", dest, *parts, status=status)


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def site(tmp_path):
    """A host codebase, in which the name fdcomm can't be imported."""
    (tmp_path / "fdcomm.py").write_text("raise SystemExit('the copy imported fdcomm by name')")
    (tmp_path / "probe.py").write_text(WHICH_COPY)
    return tmp_path


@pytest.fixture
def dest(site):
    return site.joinpath(*NAME.split("."))


def serve(site, *flags):
    program = (sys.executable, "-m", NAME)
    return Process("serve", "--port", 0, *flags, program=program, cwd=site, env=NO_PATH)


def test_a_plain_copy_serves_through_its_own_child_processes(site, dest):
    shutil.copytree(ROOT / "fdcomm", dest)
    with serve(site, "--workers", 2, "--engine", "probe:which_copy") as process:
        assert streamed_text(process.http().stream(prompt="x")) == f"{NAME}.messages"
        process.popen.terminate()
        assert process.wait() == 0


@pytest.mark.parametrize("flags", [["--split"], ["--dialect", "fastdeploy"]], ids=" ".join)
def test_the_optional_layers_work_under_another_name(site, dest, flags):
    vendor(dest)
    with serve(site, *flags) as process:
        chunks = process.http().stream(prompt="The", max_tokens=4, ignore_eos=True)
        assert streamed_text(chunks) and chunks[-1] == "[DONE]"


def test_children_find_a_copy_that_only_the_hosts_sys_path_leads_to(site, dest):
    vendor(dest)
    host = f"import sys; sys.path.insert(0, {str(site)!r}); from {NAME}.cli import main; sys.exit(main())"
    flags = ["serve", "--port", 0, "--engine", site / "probe.py:which_copy"]
    with Process(*flags, program=(sys.executable, "-c", host), cwd="/", env=NO_PATH) as process:
        assert streamed_text(process.http().stream(prompt="x")) == f"{NAME}.messages"


def test_completions_need_none_of_the_optional_parts(site, dest):
    vendor(dest, "engine", "web")
    assert not (dest / "splitwise").exists() and not (dest / "compat").exists()
    for module in ("chat", "embeddings", "wsgi"):
        (dest / "web" / f"{module}.py").unlink()
    with serve(site, "--engine", "probe:which_copy") as process:
        http = process.http()
        assert streamed_text(http.stream(prompt="x")) == f"{NAME}.messages"
        assert [
            http.call("POST", path, {})[0] for path in ("/v1/chat/completions", "/v1/embeddings")
        ] == [404, 404]
    refusal = python("-m", NAME, "serve", "--port", 0, "--split", cwd=site, env=NO_PATH, status=1)
    assert "has no splitwise/" in refusal.stderr and "Traceback" not in refusal.stderr


def test_the_transport_alone_serves_an_existing_loop(site, dest, ipc):
    vendor(dest, "transport")
    assert [path.name for path in dest.iterdir() if path.is_dir()] == ["transport"]
    loop = (
        (EXAMPLES / "existing_loop.py")
        .read_text("utf-8")
        .replace("import fdcomm", f"import {NAME} as fdcomm")
    )
    with Process(ipc, program=(sys.executable, "-c", loop), cwd=site, env=NO_PATH).ready():
        caller = f"from {NAME} import *; print(*[output.text for output in Client({ipc!r}).generate('2')], sep='')"
        assert python("-c", caller, cwd=site, env=NO_PATH).stdout == "2 1 0 \n"
    missing = python("-c", f"import {NAME} as copy; copy.Runner", cwd=site, env=NO_PATH, status=1)
    assert "Runner is not in this copy" in missing.stderr


@pytest.mark.parametrize("part", ["transport", "engine", "web", "splitwise", "compat"])
def test_each_part_comes_with_all_that_it_imports(site, dest, part):
    vendor(dest, part)
    assert (dest / part / "__init__.py").exists()
    python("-c", IMPORT_ALL, cwd=site, env=NO_PATH)


@pytest.mark.skipif(not shutil.which("make"), reason="there is no make")
def test_make_vendor_adds_the_licence_and_the_version(tmp_path):
    dest = tmp_path / "a directory" / "llmlink"
    run("make", "vendor", f"PYTHON={sys.executable}", f"DEST={dest}", "PARTS=web,engine")
    record = json.loads((dest / "VENDORED.json").read_text())
    assert (record["version"], record["parts"]) == (
        fdcomm.__version__,
        ["transport", "engine", "web"],
    )
    assert (dest / "LICENSE").read_bytes() == (ROOT / "LICENSE").read_bytes()
    assert (dest / "py.typed").exists() and not list(dest.rglob("*.pyc"))


def test_an_empty_directory_and_then_an_earlier_copy_are_replaced_whole(site, dest):
    dest.mkdir(parents=True)
    vendor(dest)
    (dest / "web" / "__pycache__").mkdir()
    (dest / "web" / "__pycache__" / "app.pyc").write_bytes(b"")
    vendor(dest, "transport")
    assert (dest / "transport").exists() and not (dest / "web").exists()
    assert list(dest.parent.iterdir()) == [dest]


@pytest.mark.parametrize("name", ["notes.txt", "__init__.py", "VENDORED.json", "__pycache__"])
def test_a_directory_of_somebody_elses_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text('{"version": "1"}')
    before = contents(tmp_path)
    assert "is not a vendored copy" in vendor(tmp_path, status=1).stderr
    assert "is not a vendored copy" in vendor(tmp_path / name, status=1).stderr
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["errors.py", "transport/ours.py"])
def test_a_copy_with_local_work_is_left_alone(dest, name):
    vendor(dest, "transport")
    (dest / name).write_text("# ours")
    before = contents(dest)
    assert f"{name} was changed or added" in vendor(dest, status=1).stderr
    assert contents(dest) == before


def test_it_refuses_to_write_into_its_own_source(tmp_path):
    shutil.copytree(ROOT / "fdcomm", tmp_path / "fdcomm")
    (tmp_path / "docs").mkdir()
    script = shutil.copy(DOCS / "vendor.py", tmp_path / "docs")
    for dest in (tmp_path / "fdcomm", tmp_path / "fdcomm" / "inner"):
        assert "own source" in python(script, dest, status=1).stderr


def test_an_unknown_part_is_named_and_nothing_is_written(tmp_path):
    assert "no part 'transprot'" in vendor(tmp_path / "new" / "copy", "transprot", status=1).stderr
    assert not list(tmp_path.iterdir())
