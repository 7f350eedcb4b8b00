"""Prints the names, arguments, flags and limits of either version, as a flat JSON object."""

import dataclasses
import importlib
import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import fdcomm

TREE = Path(fdcomm.__file__).parent.parent
LAYERS = {
    "failover": ["Nodes"],
    "splitwise": ["Nodes", "SplitNodes", "Prefill", "Decode", "Connector", "Message"],
    "compat": ["Server", "Client", "Connector", "Array"],
    "web.errors": ["Refused"],
}
LAZY = ["Engine", "Runner", "batched", "Pipeline", "WebServer", "WsgiApp"]
COMMANDS = ["serve", "engine", "http", "complete", "status"]


def public_objects():
    for name in [*fdcomm.__all__, *LAZY]:
        yield name, getattr(fdcomm, name, None)
    for layer, names in LAYERS.items():
        module = importlib.import_module(f"fdcomm.{layer}")
        for name in names:
            yield f"{layer}.{name}", getattr(module, name, None)


def arguments(path, function):
    """Each argument's default, and its place if a caller may rely on that."""
    for place, argument in enumerate(inspect.signature(function).parameters.values()):
        if argument.name == "self" or argument.kind is argument.VAR_POSITIONAL:
            continue
        name = "**" if argument.kind is argument.VAR_KEYWORD else argument.name
        has_plain_default = not callable(argument.default)
        yield f"{path}({name})", repr(argument.default) if has_plain_default else "required"
        if argument.kind in (argument.POSITIONAL_ONLY, argument.POSITIONAL_OR_KEYWORD):
            yield f"{path}({name}) is at", place


def names():
    for path, found in public_objects():
        if found is None:
            continue
        yield path, True
        yield from arguments(path, found)
        for name, member in inspect.getmembers(found) if inspect.isclass(found) else ():
            if not name.startswith("_"):
                yield f"{path}.{name}", True
                if inspect.isfunction(member):
                    yield from arguments(f"{path}.{name}", member)


def flags():
    for command in COMMANDS:
        text = subprocess.check_output(
            [sys.executable, "-m", "fdcomm", command, "--help"], cwd=TREE, text=True
        )
        for flag in re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE):
            yield f"{flag} of {command}", True


def limits():
    for name, default in dataclasses.asdict(fdcomm.limits.Limits()).items():
        yield f"limits.{name}", default


if __name__ == "__main__":
    json.dump(dict([*names(), *flags(), *limits()]), sys.stdout)
