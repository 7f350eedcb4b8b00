"""One readable line per message. It shows names and numbers, never a prompt or an output."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Sequence

from ..messages import short_id
from . import wire
from .channel import Watcher

Trace = Callable[[str], object]
Describe = Callable[[Sequence[Any]], Sequence[str]]  # from a message's frames to lines of a trace
Wording = Callable[[wire.Fields], str]

MOST_STREAMS = 6  # named in one line


def _wording(message: wire.Fields) -> str:
    way = f"{message['from']} -> engine" if "from" in message else f"engine -> {message['to']}"
    return f"{way}  {message['type']}  {'; '.join(_details(message))}"


def describe(line: bytes, wording: Wording = _wording) -> str:
    try:
        text = wording(wire.from_json(line.decode())).rstrip()
    except Exception:
        text = f"{len(line)} bytes that are not a message"
    return ascii(text[:1000])[1:-1]


def _describe_frames(frames: Sequence[bytes]) -> list[str]:
    return [describe(line) for line in wire.lines_of(b"".join(frames))]


def watcher(trace: Trace | None, side: str, lines: Describe = _describe_frames) -> Watcher | None:
    if trace is None:
        return None

    def watch(sent: bool, frames: Sequence[Any]) -> None:
        with contextlib.suppress(Exception):  # a trace that can't be written must not stop delivery
            for line in lines(frames):
                trace(f"{side} {'sent' if sent else 'got '}  {line}")

    return watch


def _details(message: wire.Fields) -> list[str]:
    kind = message["type"]
    details = []
    if kind in ("submit", "control"):
        details.append(_short(message["stream"]))
        details.append(message.get("name") or f"limit {message['limit']}")
        if message.get("keep"):
            details.append("kept")
    elif kind == "attach":
        details.append(f"{_short(message['stream'])} next {message['start']}")
    elif kind == "sync":
        wanted = message["want"].items()
        details += _some([f"{_short(key)} next {at} limit {limit}" for key, (at, limit) in wanted])
    elif kind == "out":
        details += _some([_describe_run(*run) for run in message["runs"]])
    elif kind == "status":
        details.append(f"epoch {message['epoch'][:4]}")
        details += _some([f"{_short(key)} sent {count}" for key, count in message["sent"].items()])
    elif kind == "refuse":
        details.append(message["error"]["message"])
    for field in ("redo", "attach", "drop", "unknown", "ended"):
        label = "" if field == kind else f"{field} "
        details += _some([label + _short(key) for key in message.get(field, ())])
    return details


def _describe_run(key: str, seq: int, *rows: list[Any]) -> str:
    parts: list[wire.Fields] = [row[2] if len(row) > 2 else {} for row in rows]
    last = seq + sum(part.get("count", 1) for part in parts) - 1
    numbers = f"{seq}-{last}" if last > seq else str(seq)
    ending = parts[-1].get("finish_reason") or parts[-1].get("error", {}).get("type")
    return f"{_short(key)} seq {numbers}" + (f" ({ending})" if ending else "")


def _short(key: str) -> str:
    request_id, mark, number = key.rpartition("#")
    return short_id(request_id) + mark + short_id(number)


def _some(items: list[str]) -> list[str]:
    if len(items) <= MOST_STREAMS:
        return items
    return [*items[:MOST_STREAMS], f"{len(items) - MOST_STREAMS} more"]
