"""The installed package serves from outside the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest

import fdcomm

from ..project.common import commit_all
from ..support import ROOT, Process, run, streamed_text

PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
PIP += ["--retries=1", "--timeout=10"]
WHICH_COPY = "import fdcomm\ndef which_copy(request):\n    yield fdcomm.__file__\n"


@pytest.fixture
def source(tmp_path):
    """The working tree, copied so that a build leaves nothing in it."""
    source = tmp_path / "source"
    for name in ("fdcomm", "tests"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "setup.py", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    return source


def pip(verb, *arguments, cwd):
    """Building fetches setuptools. pyzmq comes from the tests' own environment."""
    command = [*PIP, verb, "--no-deps", "--use-pep517", *arguments]
    try:
        run(*command, cwd=cwd, env={"PYTHONPATH": ""}, timeout=100)
    except AssertionError:
        download = [*PIP, "download", "--no-deps", "setuptools"]
        probe = subprocess.run(download, cwd=cwd, capture_output=True)
        if b"No matching distribution found for setuptools" in probe.stderr:
            pytest.skip("pip can't reach a package index")
        raise


def check_that_it_serves(directory):
    site = directory / "site"
    (directory / "probe.py").write_text(WHICH_COPY)
    flags = ["serve", "--port", 0, "--engine", "probe:which_copy"]
    program = [site / "bin" / "fdcomm"]
    with Process(*flags, program=program, cwd=directory, env={"PYTHONPATH": str(site)}) as process:
        which_copy = streamed_text(process.http().stream(prompt="x"))
    assert which_copy == str(site / "fdcomm" / "__init__.py")


@pytest.mark.skipif(not shutil.which("git"), reason="there is no git")
def test_a_wheel_built_from_a_git_url_holds_the_whole_package_and_serves(source, tmp_path):
    commit_all(source)
    pip("wheel", f"git+{source.as_uri()}", cwd=tmp_path)
    (wheel,) = tmp_path.glob(f"fdcomm-{fdcomm.__version__}-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
        metadata = archive.read(f"fdcomm-{fdcomm.__version__}.dist-info/METADATA").decode()
    package = {path.relative_to(source).as_posix() for path in (source / "fdcomm").rglob("*.py")}
    assert {name for name in names if ".dist-info/" not in name} == {*package, "fdcomm/py.typed"}
    assert any(name.endswith("/LICENSE") for name in names)
    lines = metadata.replace(" ", "").splitlines()
    needs = [line for line in lines if line.startswith("Requires-Dist")]
    assert [line for line in needs if "extra" not in line] == ["Requires-Dist:pyzmq>=18.1"]
    pip("install", "--target", "site", wheel, cwd=tmp_path)
    check_that_it_serves(tmp_path)
