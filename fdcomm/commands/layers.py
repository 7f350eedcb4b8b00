"""The optional layers' parts in the commands. A vendored copy may lack any of them."""

from __future__ import annotations

import importlib
from typing import Any

from ..errors import ConfigError

PACKAGE = __name__.rsplit(".", 2)[0]  # "fdcomm", unless it is vendored under another name
NAMES = ("failover", "splitwise", "compat")


def find(name: str) -> Any:
    """The layer's `command` module, or None if this copy was made without it."""
    layer = f"{PACKAGE}.{name}"
    try:
        return importlib.import_module(f"{layer}.command")
    except ModuleNotFoundError as error:
        if error.name in (layer, f"{layer}.command"):
            return None
        raise  # the layer is there, but broken


def require(name: str) -> Any:
    layer = find(name)
    if layer is None:
        raise ConfigError(f"this copy of fdcomm has no {name}/")
    return layer


def present() -> list[Any]:
    found = [find(name) for name in NAMES]
    return [layer for layer in found if layer is not None]
