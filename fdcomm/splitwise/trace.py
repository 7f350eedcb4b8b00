"""A packet between nodes, as a line of the trace: names and numbers, never a prompt or a token."""

from __future__ import annotations

from typing import Any, Sequence

from ..messages import short_id
from ..transport import wire
from ..transport.trace import describe
from .link import parts_of

_WAYS = {"cache_sync": "decode -> prefill", "ack": "node -> node", "cancel": "node -> node"}


def lines_of(frames: Sequence[Any]) -> list[str]:
    header, _ = parts_of(frames)
    return [describe(header, _wording)]


def _wording(packet: wire.Fields) -> str:
    body = packet.get("body", {})
    details = []
    if "id" in packet:
        details.append(short_id(packet["id"]))
    for name in ("seq", "next", "buffer", "offset"):
        if name in packet:
            details.append(f"{name} {packet[name]}")
    blocks = len(body.get("blocks", ()))
    if blocks:
        details.append("1 block" if blocks == 1 else f"{blocks} blocks")
    if packet.get("sizes"):
        details.append(f"{sum(packet['sizes'])} bytes follow")
    if "error" in body:
        details.append(f"({body['error']['type']})")
    way = _WAYS.get(packet["type"], "prefill -> decode")
    return f"{way}  {packet['type']}  {'; '.join(details)}"
