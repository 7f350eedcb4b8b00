"""Imports point down, are relative, and reach out only to the standard library and pyzmq.

Those in a function or under TYPE_CHECKING count like any other.
"""

import ast
import importlib.util
import re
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
    ["options", "rows"],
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


def imported_by(module, sources):
    """The modules of the package that this one imports."""
    for node in ast.walk(ast.parse(sources[module])):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = module.split("/")[: -node.level]
            if node.module:
                base += node.module.split(".")
            for alias in node.names:
                # `from . import name` takes a submodule if there is one, and else an attribute.
                files = []
                for parts in ([*base, alias.name], base):
                    files += ["/".join(parts) + ".py", "/".join([*parts, "__init__.py"])]
                yield next(file for file in files if file in sources)


def in_circles(sources):
    """The modules that lead back to themselves."""
    imports = {module: set(imported_by(module, sources)) for module in sources}
    found = []
    for module in sources:
        reached = set()
        newest = imports[module]
        while newest:
            reached |= newest
            newest = set().union(*(imports[each] for each in newest)) - reached
        if module in reached:
            found.append(module)
    return found


def test_there_is_no_import_circle():
    assert in_circles(SOURCES) == []


@pytest.mark.parametrize(
    "way_back",
    ["if TYPE_CHECKING:\n from ..a import A", "def late():\n from .. import a"],
)
def test_the_check_notices_a_circle(way_back):
    sources = {
        "a.py": "from .b import B",
        "b/__init__.py": "from .c import B",
        "b/c.py": way_back,
        "d.py": "from . import a",
    }
    assert in_circles(sources) == ["a.py", "b/__init__.py", "b/c.py"]


def test_the_core_names_no_layer():
    # "responses" is also a plain word, so it counts only as a path or a name.
    layer = re.compile(r"""\b(?:compat|failover|splitwise)\b|[/`"]\.*responses\b""", re.IGNORECASE)
    found = {}
    for module, source in SOURCES.items():
        top = Path(module.split("/")[0]).stem
        is_core = RANK[top] <= RANK["web"] or top == "__init__"
        if is_core and layer.search(source):
            found[module] = layer.findall(source)
    assert found == {}
