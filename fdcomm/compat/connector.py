"""The messages between FastDeploy's prefill and decode nodes. The KV cache is never among them.

The I/O thread owns the ROUTER. `_lock` guards the DEALERs, what has arrived and the reservations.
Sends are tried under it, and never block there.
"""

from __future__ import annotations

import time
from collections import deque
from typing import Any, Sequence

import zmq

from ..errors import InvalidRequest, Overloaded, Timeout, Unavailable
from ..limits import Limits
from ..transport.addresses import Endpoint, parse_endpoint
from ..transport.channel import Channel
from ..transport.wire import Fields
from . import pickles
from .end import NO_HEARTBEATS, RETRY, End
from .settings import check_no_secret, variable


class Connector(End):
    """One node, in either role. Requests and results are FastDeploy's dicts, with `Array`s."""

    def __init__(self, address: str, *, insecure: bool = False, **limits: Any) -> None:
        """`address` is tcp://HOST:PORT, FastDeploy's `pd_comm_port`; a port of `*` takes any."""
        check_no_secret()
        given = Limits.of(limits)
        super().__init__("node", given, given.message_bytes, insecure)
        self._peers: dict[Endpoint, Channel] = {}  # the least recently used first
        self._arrived: deque[tuple[str, Fields, int]] = deque()
        self._arrived_bytes = 0
        self._answers: dict[str, Fields | None] = {}  # to the reservations that are waiting
        with self._io.starting(self._sockets.close):
            router = self._bind(zmq.ROUTER, parse_endpoint(address), NO_HEARTBEATS)
            self._listen(router, self._on_message)
        self.port = router.endpoint.port

    # A prefill node's part

    def reserve(self, request: Fields, timeout: float | None = None) -> list[int]:
        """Send `prefill` to the decode node that the request names. Returns the granted blocks."""
        self._check_open()
        if timeout is None:
            timeout = variable("FD_PREFILL_WAIT_DECODE_RESOURCE_SECONDS") or 30
        peer = _peer(request, "decode")
        request_id = request["request_id"]
        with self._lock:
            if request_id in self._answers:
                raise InvalidRequest(f"request id {request_id!r} is already in use", "request_id")
            self._answers[request_id] = None
            try:
                info = {**request["disaggregate_info"], "role": "decode"}
                self._send(peer, "prefill", {**request, "disaggregate_info": info})
                self._wait_for(lambda: self._answers[request_id], timeout)
            finally:
                answer = self._answers.pop(request_id)
        if answer is None:
            raise Timeout(f"the decode node at {peer} gave no answer in {timeout} s")
        if "error_msg" in answer or "dest_block_ids" not in answer:
            raise Overloaded(f"the decode node refused: {answer.get('error_msg')}")
        blocks: list[int] = answer["dest_block_ids"]
        return blocks

    def send_first_token(self, request: Fields, result: Fields) -> None:
        self._send(_peer(request, "decode"), "decode", result)

    # A decode node's part

    def receive(self, timeout: float | None = None) -> tuple[str, Fields] | None:
        """The next ("prefill", request) or ("decode", result), or None after `timeout`."""
        self._check_open()
        with self._lock:
            if not self._wait_for(lambda: self._arrived, timeout):
                return None
            kind, item, size = self._arrived.popleft()
            self._arrived_bytes -= size
            return kind, item

    def grant(self, request: Fields, blocks: Sequence[int]) -> None:
        answer = {"request_id": request["request_id"], "dest_block_ids": list(blocks)}
        self._send(_peer(request, "prefill"), "cache_sync", answer)

    def refuse(self, request: Fields, reason: str) -> None:
        answer = {"request_id": request["request_id"], "error_msg": reason}
        self._send(_peer(request, "prefill"), "cache_sync", answer)

    # Both

    def _send(self, peer: Endpoint, kind: str, item: Fields) -> None:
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
            while not self._dealer(peer).send(*parts):
                if time.monotonic() > deadline:
                    self._sockets.close_channel(self._peers.pop(peer))
                    raise Unavailable(f"the node at {peer} is not reachable, or not reading")
                self._changed.wait(RETRY)

    def _dealer(self, peer: Endpoint) -> Channel:
        self._check_open()
        channel = self._peers.pop(peer, None)
        if channel is None:
            channel = self._sockets.connect(zmq.DEALER, peer, NO_HEARTBEATS)
        self._peers[peer] = channel
        if len(self._peers) > self.limits.max_clients:
            oldest = next(iter(self._peers))
            self._sockets.close_channel(self._peers.pop(oldest))
        return channel

    # The I/O thread

    def _on_message(self, _: bytes, frame: bytes, *buffers: bytes) -> None:
        message = pickles.loads(frame, buffers)
        kind = message["type"]
        items = message["payload"]
        have_ids = all(type(item["request_id"]) is str for item in items)
        if kind not in ("prefill", "cache_sync", "decode") or not have_ids:
            raise ValueError("not one of the three messages")
        size = (len(frame) + sum(map(len, buffers))) // max(len(items), 1)
        budget = self.limits.cache_bytes
        for item in items:
            if kind == "cache_sync":
                if item["request_id"] in self._answers:  # or else it is late, and nobody waits
                    self._answers[item["request_id"]] = item
            elif self._arrived_bytes > budget:
                raise Overloaded(f"messages are not being received: cache_bytes is {budget}")
            else:
                self._arrived.append((kind, item, size))
                self._arrived_bytes += size


def _peer(request: Fields, role: str) -> Endpoint:
    try:
        info = request["disaggregate_info"]
        endpoint = Endpoint(host=info[f"{role}_ip"], port=info[f"{role}_connector_port"])
        return parse_endpoint(str(endpoint))
    except (LookupError, TypeError, ValueError):
        needed = f"{role}_ip and {role}_connector_port"
        raise InvalidRequest(f"disaggregate_info needs {needed}", "disaggregate_info") from None
