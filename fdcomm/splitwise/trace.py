"""One readable line per packet between nodes. It shows names and numbers, never a prompt or a token."""

from __future__ import annotations

import contextlib
import re

from ..transport import wire
from ..transport.sockets import Watcher
from ..transport.trace import Trace

_WAYS = {"cache_sync": "decode -> prefill", "ack": "node -> node", "cancel": "node -> node"}


def watcher(trace: Trace | None) -> Watcher | None:
    if trace is None:
        return None

    def watch(sent: bool, frame: bytes) -> None:
        with contextlib.suppress(Exception):  # a trace that can't be written must not stop delivery
            trace(f"node   {'sent' if sent else 'got '}  {describe(frame)}")

    return watch


def describe(frame: bytes) -> str:
    try:
        packet = wire.from_json(frame.decode())
        kind, body = packet["type"], packet.get("body", {})
        # A whole id would let whoever reads the log fetch a kept result.
        details = [re.sub(r"([0-9a-f]{8})[0-9a-f]{24}", r"\1", packet["id"])] if "id" in packet else []
        details += [f"{name} {packet[name]}" for name in ("seq", "next", "buffer", "offset") if name in packet]
        details += [f"{blocks} block" + "s" * (blocks > 1)] if (blocks := len(body.get("blocks", ()))) else []
        details += [f"{sum(packet['sizes'])} bytes follow"] if packet.get("sizes") else []
        details += [f"({body['error']['type']})"] if "error" in body else []
        line = f"{_WAYS.get(kind, 'prefill -> decode')}  {kind}  {'; '.join(details)}"
    except Exception:
        line = f"{len(frame)} bytes that are not a message"
    return ascii(line[:1000])[1:-1]
