import contextlib
from pathlib import Path

import pytest

from ...support import ROOT, Process
from ..common import export_release

ENGINE = Path(__file__).with_name("engine.py")


class Versions:
    """Starts commands of the "old" version or the "new" one. All stop when the test ends."""

    def __init__(self, released_tree, stack):
        self.trees = {"old": released_tree, "new": ROOT}
        self.secret = ""
        self._stack = stack

    def environment(self, version):
        variables = {"PYTHONPATH": str(self.trees[version])}
        if self.secret:
            variables["FDCOMM_SECRET"] = self.secret
        return variables

    def package(self, version):
        return str(self.trees[version] / "fdcomm" / "__init__.py")

    def start(self, version, *arguments):
        process = Process(*arguments, cwd=self.trees[version], env=self.environment(version))
        self._stack.enter_context(process)
        self._stack.callback(lambda: print(f"--- {version} {arguments[0]}\n{process.output}"))
        return process

    def engine(self, version, address, *flags):
        own = ["--bind", address, "--engine", f"{ENGINE}:Counter", "--step-ms", 0.5]
        return self.start(version, "engine", *own, *flags).ready()

    def endpoint(self, version, *flags):
        process = self.start(version, "http", "--port", 0, *flags)
        web = process.http().wait_healthy()
        web.process = process
        return web


@pytest.fixture(scope="session")
def released_tree(tmp_path_factory):
    tree = tmp_path_factory.mktemp("released")
    export_release(tree)
    return tree


@pytest.fixture
def versions(released_tree):
    with contextlib.ExitStack() as stack:
        yield Versions(released_tree, stack)
