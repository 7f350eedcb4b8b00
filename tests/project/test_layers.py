"""Imports point down, are relative, and reach out only to the standard library and pyzmq.

Those in a function or under TYPE_CHECKING count like any other.
"""

import ast
import importlib.util
import sys
import sysconfig
from pathlib import Path

import pytest

from ..support import ROOT

PACKAGE = ROOT / "fdcomm"
SOURCES = {
    path.relative_to(PACKAGE).as_posix(): path.read_text("utf-8")
    for path in sorted(PACKAGE.rglob("*.py"))
}
# From the bottom. Members of a row don't import each other.
ORDER = [
    ["errors"],
    ["limits", "layers"],
    ["messages", "metrics"],
    ["options", "fields"],
    ["transport"],
    ["engine", "web"],
    # The core ends here, so it imports none of the layers.
    ["failover", "responses"],
    ["splitwise"],
    ["compat"],
    ["__init__"],
    ["commands"],
    ["cli"],
    ["__main__"],
]
RANK = {layer: rank for rank, row in enumerate(ORDER) for layer in row}


def faults(module, source):
    layer = Path(module.split("/")[0]).stem
    depth = module.count("/") + 1
    if module.endswith("/command.py"):  # a layer's part in the commands
        layer = "commands"
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.ImportFrom) and node.level:
            names = [node.module] if node.module else [alias.name for alias in node.names]
            if node.level > depth:
                yield "leaves the package"
            for name in names if node.level == depth else ():
                target = "__init__" if name == "__version__" else name.split(".")[0]
                if target != layer and RANK[target] >= RANK[layer]:
                    yield f"{layer} imports {target}"
        elif isinstance(node, (ast.Import, ast.ImportFrom)):
            names = (
                [alias.name for alias in node.names]
                if isinstance(node, ast.Import)
                else [node.module]
            )
            for name in (name.split(".")[0] for name in names):
                if name == "asyncio" or not (name == "zmq" or is_standard(name)):
                    yield f"imports {name}"


def is_standard(name):
    origin = getattr(importlib.util.find_spec(name), "origin", None) or ""
    in_library = origin.startswith(sysconfig.get_path("stdlib")) and "-packages" not in origin
    return in_library or origin == "frozen" or name in sys.builtin_module_names


def test_every_import_of_the_package_keeps_the_rules():
    assert "transport/wire.py" in SOURCES
    found = {module: list(faults(module, source)) for module, source in SOURCES.items()}
    assert {module: each for module, each in found.items() if each} == {}


@pytest.mark.parametrize(
    ("module", "line", "fault"),
    [
        ("transport/wire.py", "from ..engine.base import Engine", "transport imports engine"),
        ("transport/wire.py", "def late():\n from .. import web", "transport imports web"),
        ("engine/runner.py", "from ..failover import store", "engine imports failover"),
        ("web/app.py", "from ..compat import codec", "web imports compat"),
        ("errors.py", "from .limits import KIB", "errors imports limits"),
        ("cli.py", "from .. import other", "leaves the package"),
        ("web/app.py", "from fdcomm.errors import Error", "imports fdcomm"),
        ("web/app.py", "import pytest", "imports pytest"),
        ("web/app.py", "import asyncio.events", "imports asyncio"),
    ],
)
def test_the_check_notices_a_broken_rule(module, line, fault):
    assert list(faults(module, line)) == [fault]
