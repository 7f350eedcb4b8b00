"""The messages between FastDeploy's prefill and decode nodes. The KV cache itself never travels on them.

The I/O thread owns the ROUTER. `_lock` guards the DEALERs, the inbox and the reservations; sends
are tried under it, and never block there.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from typing import Any, Sequence

import zmq

from ..errors import Closed, Error, InvalidRequest, Overloaded, Timeout, Unavailable
from ..limits import HEADROOM_BYTES, Limits
from ..metrics import Samples
from ..transport.addresses import Endpoint, parse_endpoint
from ..transport.sockets import Channel, Sockets, Waker
from ..transport.wire import Message
from . import frames, pickles
from .settings import check_exposure, variable

RETRY = 0.005  # seconds between tries of a send


class Connector:
    """One node, in either role. Requests and results are FastDeploy's dicts, and arrays arrive as `Array`."""

    def __init__(self, address: str, *, insecure: bool = False, **limits: Any) -> None:
        """`address` is tcp://HOST:PORT, FastDeploy's `pd_comm_port`; a port of `*` takes any."""
        check_exposure(parse_endpoint(address), insecure)
        self.limits = Limits.of(limits)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._peers: dict[Endpoint, Channel] = {}  # the least recently used first
        self._inbox: deque[tuple[str, Message, int]] = deque()
        self._inbox_bytes = 0
        self._answers: dict[str, Message | None] = {}  # to the reservations that are waiting
        self._closed = False
        self._pid = os.getpid()
        self._sockets = Sockets("node", self.limits.message_bytes + HEADROOM_BYTES, "", insecure)
        try:
            self._router = self._sockets.bind(
                zmq.ROUTER, parse_endpoint(address), frames.NO_HEARTBEATS
            )
        except BaseException:
            self._sockets.close()
            raise
        self.port = self._router.endpoint.port
        self._waker = Waker()
        self._thread = threading.Thread(target=self._run, name="fdcomm-connector", daemon=True)
        self._thread.start()

    # A prefill node's part

    def reserve(self, request: Message, timeout: float | None = None) -> list[int]:
        """Send `prefill` to the decode node that `disaggregate_info` names, and return the blocks that it grants."""
        self._check_open()
        if timeout is None:
            timeout = variable("FD_PREFILL_WAIT_DECODE_RESOURCE_SECONDS") or 30
        peer, request_id = _peer(request, "decode"), request["request_id"]
        with self._lock:
            if request_id in self._answers:
                raise InvalidRequest(f"request id {request_id!r} is already in use", "request_id")
            self._answers[request_id] = None
            try:
                info = {**request["disaggregate_info"], "role": "decode"}
                self._send(peer, "prefill", {**request, "disaggregate_info": info})
                self._changed.wait_for(lambda: self._closed or self._answers[request_id], timeout)
            finally:
                answer = self._answers.pop(request_id)
            self._check_open()
        if answer is None:
            raise Timeout(f"the decode node at {peer} gave no answer in {timeout} s")
        if "error_msg" in answer or "dest_block_ids" not in answer:
            raise Overloaded(f"the decode node refused: {answer.get('error_msg')}")
        blocks: list[int] = answer["dest_block_ids"]
        return blocks

    def send_first_token(self, request: Message, result: Message) -> None:
        self._send(_peer(request, "decode"), "decode", result)

    # A decode node's part

    def receive(self, timeout: float | None = None) -> tuple[str, Message] | None:
        """The next ("prefill", request) or ("decode", result), in each sender's order; or None after `timeout`."""
        self._check_open()
        with self._lock:
            self._changed.wait_for(lambda: self._closed or self._inbox, timeout)
            self._check_open()
            if not self._inbox:
                return None
            kind, item, size = self._inbox.popleft()
            self._inbox_bytes -= size
            return kind, item

    def grant(self, request: Message, blocks: Sequence[int]) -> None:
        answer = {"request_id": request["request_id"], "dest_block_ids": list(blocks)}
        self._send(_peer(request, "prefill"), "cache_sync", answer)

    def refuse(self, request: Message, reason: str) -> None:
        self._send(
            _peer(request, "prefill"),
            "cache_sync",
            {"request_id": request["request_id"], "error_msg": reason},
        )

    # Both

    def metrics(self) -> Samples:
        with self._lock:
            return self._sockets.samples()

    def close(self) -> None:
        if self._pid != os.getpid():
            return  # a forked child has no I/O thread, and the waker is its parent's
        with self._lock:
            self._closed = True
            self._changed.notify_all()
            self._waker.wake()
        self._thread.join(1.9)

    def __enter__(self) -> Connector:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._pid != os.getpid():
            raise Closed("a Connector can't be used in a forked child: make it after the fork")
        if self._closed:
            raise Closed("the connector is closed")

    def _send(self, peer: Endpoint, kind: str, item: Message) -> None:
        self._check_open()
        buffers: list[bytes] = []
        try:
            parts = [pickles.dumps({"type": kind, "payload": [item]}, buffers), *buffers]
            if max(map(len, parts)) > self.limits.message_bytes:
                raise ValueError(f"message_bytes is {self.limits.message_bytes}")
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"the message can't be sent: {error}") from None
        deadline = time.monotonic() + self.limits.connect_timeout
        with self._lock:
            while frames.send(self._dealer(peer), *parts):
                if time.monotonic() > deadline:
                    self._sockets.close_channel(self._peers.pop(peer))
                    raise Unavailable(f"the node at {peer} is not reachable, or not reading")
                self._changed.wait(RETRY)

    def _dealer(self, peer: Endpoint) -> Channel:
        self._check_open()
        channel = self._peers.pop(peer, None) or self._sockets.connect(
            zmq.DEALER, peer, frames.NO_HEARTBEATS
        )
        self._peers[peer] = channel
        if len(self._peers) > self.limits.max_clients:
            self._sockets.close_channel(self._peers.pop(next(iter(self._peers))))
        return channel

    # The I/O thread

    def _run(self) -> None:
        poller = zmq.Poller()
        for source in (self._router.socket, self._waker.fd):
            poller.register(source, zmq.POLLIN)
        try:
            while not self._closed:
                poller.poll()
                for parts in frames.receive(self._router):
                    try:
                        self._take(pickles.loads(parts[1], parts[2:]), sum(map(len, parts)))
                    except (ValueError, TypeError, LookupError, Error) as error:
                        self._router.reject(ValueError(f"{error!r:.200}"))
        finally:
            with self._lock:
                self._closed = True
                self._changed.notify_all()
                self._waker.close()
                self._sockets.close()

    def _take(self, message: Message, size: int) -> None:
        kind, items = message["type"], message["payload"]
        if kind not in ("prefill", "cache_sync", "decode") or any(
            type(item["request_id"]) is not str for item in items
        ):
            raise ValueError("not one of the three messages")
        with self._lock:
            self._changed.notify_all()
            for item in items:
                if kind == "cache_sync":
                    if (
                        item["request_id"] in self._answers
                    ):  # or else it is late, and nobody is waiting
                        self._answers[item["request_id"]] = item
                elif self._inbox_bytes > self.limits.cache_bytes:
                    raise Overloaded(
                        f"messages are not being received: cache_bytes is {self.limits.cache_bytes}"
                    )
                else:
                    self._inbox.append((kind, item, size // len(items)))
                    self._inbox_bytes += size // len(items)


def _peer(request: Message, role: str) -> Endpoint:
    try:
        info = request["disaggregate_info"]
        return parse_endpoint(
            str(Endpoint(host=info[f"{role}_ip"], port=info[f"{role}_connector_port"]))
        )
    except (LookupError, TypeError, ValueError):
        raise InvalidRequest(
            f"disaggregate_info needs {role}_ip and {role}_connector_port", "disaggregate_info"
        ) from None
