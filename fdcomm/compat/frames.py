"""FastDeploy's messages as bytes, and their way through a socket. Nothing here blocks or locks."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any, Iterator

import zmq

from ..limits import BATCH_BYTES
from ..transport.sockets import READ_AT_ONCE, Channel, Watcher
from ..transport.trace import Trace
from ..transport.wire import Message, to_json
from . import packing, pickles

# A FastDeploy socket whose queue is full stops answering heartbeats. They would cut that link, and
# lose what it holds, so only links that carry next to nothing towards FastDeploy have them.
NO_HEARTBEATS: dict[int, Any] = {zmq.HEARTBEAT_IVL: 0}


def decode(frame: bytes) -> Any:
    """JSON, a pickle or MessagePack: the first bytes of a list or a dict tell which. Raises ValueError."""
    if frame[:1] == b"\x80" and len(frame) > 1:  # alone, it is MessagePack's empty dict
        return pickles.loads(frame)
    if frame[:64].lstrip()[:1] not in (b"{", b"["):
        return packing.unpack(frame)
    try:
        return json.loads(frame)
    except RecursionError:
        raise ValueError("the JSON is nested too deeply") from None


def encode_request(message: Message, codec: str, envelope: bool) -> bytes:
    wrapped = {"__meta": {"send_ts": time.perf_counter()}, "data": message} if envelope else message
    return pickles.dumps(wrapped) if codec == "pickle" else to_json(wrapped).encode()


def decode_request(frame: bytes) -> Message:
    message = decode(frame)
    if type(message) is dict and "__meta" in message:
        message = message.get("data")  # its time is from another clock, perhaps on another host
    if type(message) is not dict:
        raise ValueError("a request must be a dict")
    return message


def results_in(value: Any, depth: int = 2) -> Iterator[Any]:
    """A frame holds one result, a list of them, or a list of such lists."""
    if isinstance(value, (list, tuple)) and depth:
        for item in value:
            yield from results_in(item, depth - 1)
    else:
        yield value


def send(channel: Channel, *frames: bytes) -> int:
    """Returns 0 if the message was taken, or else why not: EAGAIN, or on a ROUTER, EHOSTUNREACH."""
    try:
        channel.socket.getsockopt(
            zmq.EVENTS
        )  # makes the socket take note of new and lost connections
        channel.socket.send_multipart(frames, zmq.DONTWAIT)
    except zmq.ZMQError as error:
        channel.sends_failed += 1
        return error.errno or zmq.EAGAIN
    channel.messages_sent += 1
    channel.bytes_sent += sum(map(len, frames))
    if channel.watcher:
        channel.watcher(True, frames[-1])
    return 0


def receive(channel: Channel) -> list[list[bytes]]:
    """The messages that are waiting, each as its frames; but not so many that reading them holds up all else."""
    enough = channel.bytes_received + BATCH_BYTES
    messages: list[list[bytes]] = []
    with contextlib.suppress(zmq.Again):
        while len(messages) < READ_AT_ONCE and channel.bytes_received < enough:
            messages.append(channel.socket.recv_multipart(zmq.DONTWAIT))
            channel.messages_received += 1
            channel.bytes_received += sum(map(len, messages[-1]))
            if channel.watcher:
                channel.watcher(False, messages[-1][-1])
    return messages


def dropped(channel: Channel) -> bool:
    """Whether a monitored link went down since the last call, even if it is up again."""
    assert channel.monitor
    was_up = channel.monitor.up
    return channel.monitor.update() and (was_up or not channel.monitor.up)


def is_up(channel: Channel) -> bool:
    return channel.monitor is not None and channel.monitor.up


def watcher(trace: Trace | None, side: str) -> Watcher | None:
    """One line for each message: kinds and the ends of ids, never a prompt or an output."""

    def watch(sent: bool, frame: bytes) -> None:
        try:
            line = "; ".join(map(_describe, list(results_in(decode(frame)))[:6]))
        except (ValueError, TypeError, AttributeError):
            line = f"a subscription, or {len(frame)} bytes that are not a message"
        with contextlib.suppress(Exception):  # a trace that can't be written must not stop delivery
            assert trace
            trace(f"{side} {'sent' if sent else 'got '}  {ascii(line)[1:-1]}")

    return watch if trace else None


def _describe(message: Message) -> str:
    message = message.get("data", message)
    kinds = {
        "method": "control",
        "cmd": "control",
        "status": "abort",
        "result": "reply",
        "finished": "result",
    }
    kind = next((name for key, name in kinds.items() if key in message), "request")
    name = str(message.get("request_id") or message.get("task_id"))[-10:]
    return f"{kind} {name}" + (" (finished)" if message.get("finished") is True else "")
