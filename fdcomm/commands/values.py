"""From one value, as a person typed it, to what it means. Most of these are argparse types."""

from __future__ import annotations

import os
import re
from argparse import ArgumentTypeError
from pathlib import Path
from typing import Mapping

from ..errors import ConfigError

_BYTES = {
    "b": 1,
    "k": 1024,
    "m": 1024**2,
    "g": 1024**3,
    "kib": 1024,
    "mib": 1024**2,
    "gib": 1024**3,
    "kb": 1000,
    "mb": 1000**2,
    "gb": 1000**3,
}
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_MILLISECONDS = {"ms": 1, "s": 1000}

_WITH_UNIT = re.compile(r"(\d+\.?\d*|\.\d+) *([a-z]+)")


def seconds(text: str) -> float:
    return _quantity(text, _SECONDS, "a time such as 2.5 (seconds), 500ms, 30s, 5m or 1h")


def milliseconds(text: str) -> float:
    return _quantity(text, _MILLISECONDS, "a time such as 20 (milliseconds), 20ms or 1s")


def size(text: str) -> int:
    expected = "a size such as 4096 (bytes), 64K, 512M or 2G"
    amount = _quantity(text, _BYTES, expected)
    has_unit = text.strip()[-1].isalpha()
    # "1.5" has lost its unit, and "1.024" may mean 1,024.
    if not abs(amount) < 2**63 or ("." in text and not has_unit):
        raise ArgumentTypeError(f"{text!r} is not {expected}")
    return round(amount)


def _quantity(text: str, units: Mapping[str, float], expected: str) -> float:
    match = _WITH_UNIT.fullmatch(text.strip().lower())
    if match and match[2] in units:
        return float(match[1]) * units[match[2]]
    try:
        return float(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not {expected}") from None


def choice(text: str) -> str:
    """One of a flag's fixed words, so that PER_QUERY is per-query."""
    return text.strip().lower().replace("_", "-")


def name(text: str) -> str | None:
    """An empty one comes from a variable that is not set, and counts as not given."""
    return text.strip() or None


def path(text: str) -> str:
    return os.path.expanduser(text.strip())


def address(text: str) -> str:
    """The transport checks the rest. It would take a list of ipc addresses for one path."""
    if text.count("://") > 1:
        raise ArgumentTypeError(f"{text!r} is more than one address: give each its own flag")
    return text.strip()


def host(text: str) -> str:
    bare = text.strip()
    if bare.startswith("[") and bare.endswith("]"):
        bare = bare[1:-1]
    has_port = bare.count(":") == 1 or "]:" in bare
    if has_port or "/" in bare:
        raise ArgumentTypeError(
            f"{text!r} is not a host alone: leave out http://, and give the port with --port"
        )
    return "0.0.0.0" if bare == "*" else bare


def key_and_value(text: str) -> list[str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ArgumentTypeError(f"{text!r} is not KEY=VALUE")
    if value.startswith("~/"):
        value = os.path.expanduser(value)
    return [key.strip(), value]


def text_in(path: str, what: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise ConfigError(f"can't read the {what} {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"can't read the {what} {path}: save it as UTF-8 text") from None


def chat_template(text: str) -> str:
    """The template itself, or the path of a file or pipe that holds it."""
    file = path(text)
    if not os.path.lexists(file):
        if any(mark in text for mark in "{}<>"):
            return text
        raise ConfigError(
            f"--chat-template {file} names no file, and has none of a template's {{}}<>: "
            "give a file's path, or the template's text"
        )
    template = text_in(file, "chat template")
    if not template.strip():
        raise ConfigError(f"the chat template {file} is empty")
    return template
