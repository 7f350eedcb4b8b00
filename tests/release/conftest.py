import contextlib
from pathlib import Path

import pytest

from ..support import ROOT, Process, python, run

RELEASE = "0f20196"
HERE = Path(__file__).parent


class Versions:
    """Runs programs of the "old" version or the "new" one. All stop when the test ends."""

    def __init__(self, released_tree, stack):
        self.trees = {"old": released_tree, "new": ROOT}
        self.variables = {}
        self._stack = stack

    def package(self, version):
        return str(self.trees[version] / "fdcomm" / "__init__.py")

    def script(self, version, name, *arguments):
        return python(HERE / name, *arguments, env=self._environment(version)).stdout

    def engine(self, version, address, *flags):
        own = ["--bind", address, "--engine", f"{HERE}/engine.py:Counter", "--step-ms", 0.5]
        return self._start(version, "engine", *own, *flags).ready()

    def endpoint(self, version, *flags):
        return self._start(version, "http", "--port", 0, *flags).http().wait_healthy()

    def _environment(self, version):
        return {"PYTHONPATH": str(self.trees[version]), **self.variables}

    def _start(self, version, *arguments):
        process = Process(*arguments, cwd=self.trees[version], env=self._environment(version))
        self._stack.enter_context(process)
        self._stack.callback(lambda: print(f"--- {version} {arguments[0]}\n{process.output}"))
        return process


@pytest.fixture(scope="session")
def released_tree(tmp_path_factory):
    tree = tmp_path_factory.mktemp("released")
    run("git", "archive", "--output", tree / "tree.tar", RELEASE)
    run("tar", "-xf", "tree.tar", cwd=tree)
    return tree


@pytest.fixture
def versions(released_tree):
    with contextlib.ExitStack() as stack:
        yield Versions(released_tree, stack)
