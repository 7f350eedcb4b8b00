"""Describes the names and flags of whichever fdcomm is imported.

Run as a module, it prints the flags. That takes a process of its own, since the command line's
entry point may set up logging and signals.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import sys
from unittest import mock

COMMANDS = ["serve", "engine", "http", "complete"]


def find(path):
    """The object at `module:Name` or `module:Name.member`."""
    module, _, names = path.partition(":")
    found = importlib.import_module(module)
    for name in names.split("."):
        found = getattr(found, name)
    return found


def parameters_of(function):
    """Each parameter's name, kind and, if it has one, default."""
    described = []
    for parameter in inspect.signature(function).parameters.values():
        entry = {"name": parameter.name, "kind": parameter.kind.name}
        if inspect.isfunction(parameter.default):
            entry["default"] = "a function"
        elif parameter.default is not parameter.empty:
            entry["default"] = repr(parameter.default)
        described.append(entry)
    return described


def describe(path):
    found = find(path)
    if not inspect.isclass(found):
        return {"parameters": parameters_of(found)} if callable(found) else {}
    if issubclass(found, dict):  # a TypedDict, which may gain keys
        return {"keys": dict.fromkeys(found.__annotations__, True)}
    described = {"parameters": parameters_of(found)}
    if issubclass(found, BaseException):
        described["bases"] = {base.__name__: True for base in found.__mro__[1:]}
    if dataclasses.is_dataclass(found):
        described["is_dataclass"] = True
    return described


class ParserBuilt(BaseException):
    """Carries the command line's parser out of `main`, before anything runs."""


def parser_of(command):
    def hand_over(parser, *arguments, **keywords):
        raise ParserBuilt(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_known_args", hand_over):
        try:
            find("fdcomm.cli:main")([command])
        except ParserBuilt as built:
            actions = built.args[0]._actions
    [commands] = [action for action in actions if isinstance(action, argparse._SubParsersAction)]
    return commands.choices[command]


def flags_of(command):
    flags = {}
    for action in parser_of(command)._actions:
        for flag in action.option_strings or [action.dest]:
            flags[flag] = {
                "takes_a_value": action.nargs != 0,
                "repeats": isinstance(action, argparse._AppendAction),
                "required": action.required,
                "choices": list(action.choices or []),
                "default": action.default,
                "help": action.help,
            }
    return flags


if __name__ == "__main__":
    json.dump({command: flags_of(command) for command in COMMANDS}, sys.__stdout__, default=str)
