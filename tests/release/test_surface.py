"""The release's names, arguments, defaults, flags, routes, reply fields and metrics."""

import json
import subprocess
import sys

import pytest

import fdcomm

from ..support import ROOT
from . import calls, surface
from .common import as_json, differences, recorded

POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def signature_changes(old, new):
    """How a call that fitted the old parameters could fail, or differ, with the new ones."""
    changes = []
    by_name = {parameter["name"]: parameter for parameter in new}
    for place, was in enumerate(old):
        name = was["name"]
        if was["kind"].startswith("VAR_"):
            if was["kind"] not in [parameter["kind"] for parameter in new]:
                changes.append(f"*{name} is gone")
            continue
        now = by_name.get(name)
        if now is None:
            changes.append(f"{name} is gone")
            continue
        if now["kind"] not in (was["kind"], "POSITIONAL_OR_KEYWORD"):
            changes.append(f"{name} is now {now['kind']}")
        if was["kind"] in POSITIONAL and new.index(now) != place:
            changes.append(f"{name} has moved")
        if "default" in was and now.get("default") != was["default"]:
            changes.append(f"the default of {name} was {was['default']}")
    old_names = [parameter["name"] for parameter in old]
    for now in new:
        is_optional = "default" in now or now["kind"].startswith("VAR_")
        if now["name"] not in old_names and not is_optional:
            changes.append(f"{now['name']} is new, and required")
    return changes


@pytest.mark.parametrize(
    ("function", "changes"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0, **more: None, []),
        (lambda a, b=1, c=2, **renamed: None, []),
        (lambda a, d=0, b=1, *, c=2, **more: None, ["b has moved"]),
        (lambda a, b=2, *, c=2, **more: None, ["the default of b was 1"]),
        (lambda a, *, b=1, **more: None, ["b is now KEYWORD_ONLY", "c is gone"]),
        (lambda a, b=1, *, c=2, d: None, ["*more is gone", "d is new, and required"]),
    ],
)
def test_a_signature_may_only_grow(function, changes):
    old = surface.parameters_of(lambda a, b=1, *, c=2, **more: None)
    assert signature_changes(old, surface.parameters_of(function)) == changes


def test_data_may_only_gain_keys():
    old = {"a": [{"b": 1}], "c": True}
    assert differences(old, {"a": [{"b": 1, "new": 2}], "c": True, "new": 3}) == []
    assert differences(old, {"a": [{}], "c": 1}) == [".a[0].b is gone", ".c was True, and is 1"]
    assert len(differences(old, {"a": [{"b": 1}, {}], "c": True})) == 1


def test_names_arguments_and_defaults():
    changes = []
    for path, old in recorded("names").items():
        try:
            new = surface.describe(path)
        except (ImportError, AttributeError) as error:
            changes.append(f"{path}: {error}")
            continue
        for change in signature_changes(old.pop("parameters", []), new.get("parameters", [])):
            changes.append(f"{path}: {change}")
        changes += differences(old, new, path)
    assert changes == []


def test_attributes_and_the_limits_defaults(ipc):
    with fdcomm.Server(ipc) as server, fdcomm.Client(ipc) as client:
        assert server.address == client.address == ipc
        assert server.mode == "per-worker"
        for name, default in recorded("limits").items():
            assert getattr(server.limits, name) == getattr(client.limits, name) == default, name
    with fdcomm.Client(ipc, **recorded("limits")):
        pass
    error = fdcomm.Error("message", "param", "code")
    assert [error.message, error.param, error.code] == ["message", "param", "code"]


def keeps_its_default(old, new):
    """A flag may leave its default to a class, as long as the help still gives it."""
    default = old["default"]
    if default is None or default == new["default"]:  # None stood for a class's default
        return True
    if not default:
        return not new["default"]
    if new["default"] is not None:
        return False
    shown = f"{default:g}" if isinstance(default, float) else str(default)
    return shown in (new["help"] or "").replace(",", "")


def test_flags():
    command = [sys.executable, "-m", surface.__name__]
    today = json.loads(subprocess.check_output(command, cwd=ROOT))
    changes = []
    for name, old in recorded("flags").items():
        command, flag = name.split()
        new = today[command].get(flag)
        if new is None:
            changes.append(f"{name} is gone")
            continue
        holds = {
            "takes_a_value": new["takes_a_value"] == old["takes_a_value"],
            "repeats": new["repeats"] or not old["repeats"],
            "required": old["required"] or not new["required"],
            "choices": not new["choices"] or set(old["choices"]) <= set(new["choices"]),
            "default": keeps_its_default(old, new),
        }
        for aspect, is_kept in holds.items():
            if not is_kept:
                changes.append(f"{name}: {aspect} was {old[aspect]!r}, and is {new[aspect]!r}")
    assert changes == []


def test_routes_reply_fields_and_metrics(ipc):
    with calls.endpoint(ipc) as http:
        replies = as_json(calls.make_calls(http))
        metrics = calls.scrape(http)
    assert differences(recorded("replies"), replies) == []
    assert differences(recorded("metrics"), metrics) == []


def test_the_metrics_of_a_node(ipc):
    assert differences(recorded("node_metrics"), calls.node_metrics(ipc)) == []
