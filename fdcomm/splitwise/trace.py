"""A packet between nodes, as a line of the trace. It shows names and numbers, never a prompt or a token."""

from __future__ import annotations

from ..transport import wire
from ..transport.trace import short

_WAYS = {"cache_sync": "decode -> prefill", "ack": "node -> node", "cancel": "node -> node"}


def wording(packet: wire.Message) -> str:
    kind, body = packet["type"], packet.get("body", {})
    blocks = len(body.get("blocks", ()))
    details = [short(packet["id"])] if "id" in packet else []
    details += [
        f"{name} {packet[name]}" for name in ("seq", "next", "buffer", "offset") if name in packet
    ]
    details += [f"{blocks} block" + "s" * (blocks > 1)] if blocks else []
    details += [f"{sum(packet['sizes'])} bytes follow"] if packet.get("sizes") else []
    details += [f"({body['error']['type']})"] if "error" in body else []
    return f"{_WAYS.get(kind, 'prefill -> decode')}  {kind}  {'; '.join(details)}"
