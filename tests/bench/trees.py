"""The folders that contenders run in: one version of the package beside the checkout's harness."""

import shutil
import subprocess
import sys

from ..support import ROOT
from .work import Failed

HARNESS = ("tests", "docs/examples")


def resolve(commit):
    """Its short hash. Raises Failed if the checkout has no such commit."""
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        raise Failed(f"--against needs git and a git checkout, and {ROOT} isn't one")
    found = _git("rev-parse", "--verify", "--short", "--end-of-options", f"{commit}^{{commit}}")
    if found.returncode:
        raise Failed(f"git finds no commit {commit!r}: {found.stderr.decode().strip()}")
    name = found.stdout.decode().strip()
    if _git("cat-file", "-e", f"{name}:fdcomm/__init__.py").returncode:
        raise Failed(f"commit {name} has no fdcomm package")
    return name


def make(folder, commit, pythons):
    """Fill a new folder from a commit, or from the checkout's files as they are if that is None."""
    for part in HARNESS:
        _copy(part, folder)
    if commit:
        archive = _git("archive", commit, "fdcomm").stdout
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    else:
        _copy("fdcomm", folder)
    # A process that compiles its modules keeps more memory than one that loads them.
    for python in {sys.executable, *pythons}:
        command = [python, "-m", "compileall", "-q", "fdcomm", "tests/bench", "tests/support.py"]
        subprocess.run(command, cwd=folder, check=True)


def _copy(part, folder):
    shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))


def _git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True)
