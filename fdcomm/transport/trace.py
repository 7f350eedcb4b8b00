"""One readable line per message. It shows names and numbers, never a prompt or an output."""

from __future__ import annotations

import contextlib
import re
from typing import Any, Callable

from . import wire
from .sockets import Watcher

Trace = Callable[[str], object]
Wording = Callable[[wire.Message], str]

_SHOWN = 6  # streams named in one line


def _wording(message: wire.Message) -> str:
    way = f"{message['from']} -> engine" if "from" in message else f"engine -> {message['to']}"
    return f"{way}  {message['type']}  {'; '.join(_details(message))}"


def watcher(trace: Trace | None, side: str, wording: Wording = _wording) -> Watcher | None:
    if trace is None:
        return None

    def watch(sent: bool, frame: bytes) -> None:
        with contextlib.suppress(Exception):  # a trace that can't be written must not stop delivery
            for line in wire.lines_of(frame):
                trace(f"{side} {'sent' if sent else 'got '}  {describe(line, wording)}")

    return watch


def describe(frame: bytes, wording: Wording = _wording) -> str:
    try:
        line = wording(wire.from_json(frame.decode())).rstrip()
    except Exception:
        line = f"{len(frame)} bytes that are not a message"
    return ascii(line[:1000])[1:-1]


def _details(message: wire.Message) -> list[str]:
    kind = message["type"]
    if kind in ("submit", "control"):
        details = [short(message["stream"]), message.get("name") or f"limit {message['limit']}"]
        details += ["kept"] if message.get("keep") else []
    elif kind == "sync":
        details = _some(
            [
                f"{short(key)} next {at} limit {limit}"
                for key, (at, limit) in message["want"].items()
            ]
        )
    elif kind == "out":
        details = _some([_describe_run(*run) for run in message["runs"]])
    elif kind == "status":
        details = _some([f"{short(key)} sent {count}" for key, count in message["sent"].items()])
        details = [f"epoch {message['epoch'][:4]}", *details]
    elif kind == "refuse":
        details = [message["error"]["message"]]
    else:
        details = []
    for name in ("redo", "attach", "drop", "unknown", "ended"):
        details += _some(
            [
                short(key) if name == kind else f"{name} {short(key)}"
                for key in message.get(name, ())
            ]
        )
    return details


def _describe_run(key: str, seq: int, *rows: list[Any]) -> str:
    parts: list[wire.Message] = [row[2] if len(row) > 2 else {} for row in rows]
    last = seq + sum(part.get("count", 1) for part in parts) - 1
    ending = parts[-1].get("finish_reason") or parts[-1].get("error", {}).get("type")
    return (
        f"{short(key)} seq {seq}"
        + (f"-{last}" if last > seq else "")
        + (f" ({ending})" if ending else "")
    )


def short(key: str) -> str:
    """A whole id would let whoever reads the log fetch a kept result."""
    return re.sub(r"([0-9a-f]{8})[0-9a-f]{24}", r"\1", key)


def _some(items: list[str]) -> list[str]:
    return items if len(items) <= _SHOWN else [*items[:_SHOWN], f"{len(items) - _SHOWN} more"]
