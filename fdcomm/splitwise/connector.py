"""Messages and buffers between nodes: a ROUTER that hears every peer, and a DEALER for sending to each.

The I/O thread owns every socket and link, calls `on_message` and completes the futures. `_lock`
guards what other threads touch: the sends that it hasn't collected, and the list of sockets.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
from collections import OrderedDict
from concurrent.futures import Future
from typing import Any, Callable, Sequence

import zmq

from ..errors import (
    Closed,
    ConfigError,
    Error,
    InvalidRequest,
    Overloaded,
    Timeout,
    Unavailable,
    copy_of,
)
from ..limits import HEADROOM_BYTES, ID_CHARS, JSON_DEPTH, LONGEST_TIME, Limits
from ..messages import is_number, is_shallow, require
from ..metrics import Metrics, Samples
from ..transport import wire
from ..transport.addresses import channel_of
from ..transport.clock import PatientClock
from ..transport.sockets import Channel, Sockets, Waker
from ..transport.trace import Trace, watcher
from .limits import CHUNK_BYTES, HANDOFF_TIMEOUT, REMEMBERED_LINKS, UNFINISHED_SENDS
from .link import ACKS, KINDS, PACKETS, Inbox, Message, Outbox, Transfer
from .trace import wording

logger = logging.getLogger(__name__)

DELIVERED = "fdcomm_node_messages_delivered_total"
FAILED = "fdcomm_node_messages_failed_total"

CLOSE_WAIT = 0.25  # seconds that close() gives last words to leave
ACK_PACKETS, ACK_BYTES = (
    256,
    2 * CHUNK_BYTES,
)  # read between acks: well within a window, so the sender never idles
_NOW, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)


class _Peer:
    def __init__(self, channel: Channel, now: float) -> None:
        assert channel.monitor
        self.channel, self.monitor, self.outbox = channel, channel.monitor, Outbox()
        self.was_up = False
        self.changed_at = now  # when the link last came up or went down
        self.heard_at = now  # the last ack, or the last time that none was due


class Connector:
    """A node's end of its links. Any thread may call any method."""

    def __init__(
        self,
        address: str,
        on_message: Callable[[Message], object],
        *,
        timeout: float = HANDOFF_TIMEOUT,
        secret: str | None = None,
        insecure: bool = False,
        trace: Trace | None = None,
        **limits: Any,
    ) -> None:
        """`on_message` is called on the connector's thread and must not block. A send has `timeout` seconds."""
        if not is_number(timeout, 0.001, LONGEST_TIME):
            raise ConfigError(f"timeout must be above zero and at most 10 days, not {timeout!r}")
        self._on_message = on_message
        self._timeout = timeout
        self._limits = Limits.of(limits)
        endpoint = channel_of(address, "nodes")
        largest = max(self._limits.message_bytes, Limits.message_bytes) + HEADROOM_BYTES
        self._sockets = Sockets("node", largest, secret, insecure)
        try:
            self._router = self._sockets.bind(zmq.ROUTER, endpoint)
        except BaseException:
            self._sockets.close()
            raise
        self._router.watcher = watcher(trace, "node  ", wording)
        self._peers: dict[str, _Peer] = {}
        self._inboxes: OrderedDict[str, Inbox] = OrderedDict()
        self._metrics = Metrics(DELIVERED, FAILED)
        self._clock = PatientClock(longest_gap=2 * self._limits.sync_interval)
        self._lock = threading.Condition(threading.Lock())
        self._new: list[tuple[str, Transfer]] = []
        self._unfinished = 0
        self._closed = False
        self._waker = Waker()
        self._poller = zmq.Poller()
        self._thread = threading.Thread(target=self._run, name="fdcomm-connector", daemon=True)
        self._thread.start()

    def send(
        self,
        peer: str,
        kind: str,
        request_id: str,
        body: dict[str, Any],
        buffers: Sequence[Any] = (),
    ) -> Future[None]:
        """Send to the node whose address is `peer`, after any earlier messages of this request. Never blocks.

        The future ends once the peer has the message, or else with an `Error`; cancelling it stops
        the transfer. The buffers are not copied, so leave them unchanged until then.
        """
        require(isinstance(peer, str), "peer", "an address")
        require(kind in KINDS, "kind", " or ".join(KINDS))
        require(
            type(request_id) is str and len(request_id) <= ID_CHARS, "request_id", "a request's id"
        )
        require(type(body) is dict, "body", "an object")
        try:
            transfer = Transfer(kind, request_id, body, buffers)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"the message can't be sent: {error}") from None
        require(
            len(transfer.head) <= self._limits.message_bytes, "body", "no larger than message_bytes"
        )
        brackets = transfer.head.count("[") + transfer.head.count(
            "{"
        )  # far cheaper than a walk over token ids
        require(
            brackets <= JSON_DEPTH or is_shallow(body), "body", f"nested at most {JSON_DEPTH} deep"
        )
        transfer.deadline = self._clock.now() + self._timeout
        transfer.future.add_done_callback(self._count)
        refusal: Error
        with self._lock:
            self._unfinished += 1
            if self._closed:
                refusal = Closed("the connector is closed")
            elif self._unfinished > UNFINISHED_SENDS:
                refusal = Overloaded(
                    f"{UNFINISHED_SENDS} messages to other nodes are on their way already"
                )
            else:
                self._new.append((peer, transfer))
                if len(self._new) == 1:
                    self._waker.wake()
                return transfer.future
        transfer.finish(refusal)
        return transfer.future

    def metrics(self) -> Samples:
        with self._lock:
            return {**self._metrics.samples(), **self._sockets.samples()}

    def close(self) -> None:
        """Stop within two seconds. Sends that don't finish in a quarter of a second end with `Closed`."""
        with self._lock:
            if threading.current_thread() is not self._thread:
                self._lock.wait_for(lambda: not self._unfinished, CLOSE_WAIT)
            self._closed = True
            self._waker.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join(1.9 - CLOSE_WAIT)

    def __enter__(self) -> Connector:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _count(self, future: Future[None]) -> None:
        if not future.cancelled():
            self._metrics.add(DELIVERED if future.exception() is None else FAILED)
        with self._lock:
            self._unfinished -= 1
            if not self._unfinished:
                self._lock.notify_all()

    # The I/O thread

    def _run(self) -> None:
        self._poller.register(self._router.socket, zmq.POLLIN)
        self._poller.register(self._waker.fd, zmq.POLLIN)
        tidy_at = 0.0
        try:
            while not self._closed:
                ready = dict(
                    self._poller.poll(math.ceil(max(tidy_at - self._clock.now(), 0) * 1000))
                )
                now = self._clock.tick()
                if self._router.socket in ready:
                    self._read(now)
                if self._waker.fd in ready:
                    self._waker.clear()
                    self._collect(now)
                for peer in self._peers.values():
                    self._serve(peer, ready, now)
                if now >= tidy_at:
                    tidy_at = now + self._limits.sync_interval
                    self._tidy(now)
        except Exception:
            logger.exception("the connector's I/O thread failed")  # closing tells every sender
        finally:
            with self._lock:
                self._closed = True
                self._waker.close()
            for _, transfer in self._new:
                transfer.finish(Closed("the connector is closed"))
            for address in list(self._peers):
                self._hang_up(address, Closed("the connector is closed"))
            self._inboxes.clear()
            self._sockets.close()

    def _read(self, now: float) -> None:
        router, owed, size = self._router, {}, 0
        for _ in range(ACK_PACKETS):
            try:
                route = router.socket.recv(_NOW)
            except zmq.Again:
                break
            frames = [router.socket.recv(copy=False)]
            while frames[-1].more:
                frames.append(router.socket.recv(copy=False))
            size += sum(map(len, frames))
            router.messages_received += 1
            header = frames[0].bytes
            if router.watcher:
                router.watcher(False, header)
            packet = _decode(router, header, PACKETS)
            if packet is not None:
                inbox = owed[route] = self._inbox(packet["link"], now)
                message = inbox.take(packet, memoryview(frames[1]) if len(frames) == 2 else None)  # type: ignore[arg-type, unused-ignore]
                try:
                    if message is not None:
                        self._on_message(message)
                except Exception:
                    logger.exception("on_message failed")
            if size >= ACK_BYTES:
                break
        router.bytes_received += size
        for route, inbox in owed.items():
            router.send(
                inbox.ack(), route
            )  # if that connection is gone, the sender will send again on the next

    def _inbox(self, link: str, now: float) -> Inbox:
        inbox = self._inboxes[link] = self._inboxes.get(link) or Inbox()
        self._inboxes.move_to_end(link)
        inbox.heard_at = now
        if len(self._inboxes) > REMEMBERED_LINKS:
            self._inboxes.popitem(last=False)
        return inbox

    def _collect(self, now: float) -> None:
        with self._lock:
            new, self._new = self._new, []
        for address, transfer in new:
            try:
                (self._peers.get(address) or self._dial(address, now)).outbox.add(transfer)
            except Error as error:
                transfer.finish(error)

    def _dial(self, address: str, now: float) -> _Peer:
        with (
            self._lock
        ):  # without IMMEDIATE, as the monitor may say "up" just before a send could succeed
            channel = self._sockets.connect(
                zmq.DEALER, channel_of(address, "nodes"), {zmq.IMMEDIATE: 0}, True
            )
        channel.watcher = self._router.watcher
        peer = self._peers[address] = _Peer(channel, now)
        self._poller.register(channel.socket, zmq.POLLIN)
        self._poller.register(peer.monitor.socket, zmq.POLLIN)
        return peer

    def _serve(self, peer: _Peer, ready: dict[Any, int], now: float) -> None:
        channel = peer.channel
        if peer.monitor.socket in ready and peer.monitor.update():
            peer.was_up, peer.changed_at = True, now
            peer.outbox.rewind()
        for frame in channel.receive() if channel.socket in ready else ():
            ack = _decode(channel, frame, ACKS)
            if ack is not None:
                peer.heard_at = now
                peer.outbox.on_ack(ack)
        with contextlib.suppress(zmq.Again):  # the next ack, or the next tidying, tries again
            while peer.monitor.up and (frames := peer.outbox.peek()):
                header, data = frames
                channel.socket.send(header, _NOW if data is None else _MORE)
                if data is not None:
                    channel.socket.send(data, _NOW, copy=False)
                peer.outbox.sent()
                channel.messages_sent += 1
                channel.bytes_sent += len(header) + len(data or b"")
                if channel.watcher:
                    channel.watcher(True, header)

    def _tidy(self, now: float) -> None:
        for address, peer in list(self._peers.items()):
            transfers = peer.outbox.transfers()
            for transfer in transfers:
                if now > transfer.deadline:
                    transfer.finish(
                        Timeout(f"a message to the node at {address} took over {self._timeout} s")
                    )
            peer.heard_at = peer.heard_at if transfers else now
            patience = self._limits.grace if peer.was_up else self._limits.connect_timeout
            down = not peer.monitor.up and (not transfers or now - peer.changed_at > patience)
            if down or now - peer.heard_at > 2 * self._timeout:
                hint = (
                    ": it is frozen, or its secret (FDCOMM_SECRET) differs"
                    if peer.monitor.handshake_failed
                    else ""
                )
                self._hang_up(address, Unavailable(f"no node answers at {address}{hint}"))
        for inbox in self._inboxes.values():
            if now - inbox.heard_at > self._limits.lease:
                inbox.partial.clear()

    def _hang_up(self, address: str, error: Error) -> None:
        """The next send to this address starts a new link."""
        peer = self._peers.pop(address)
        self._poller.unregister(peer.channel.socket)
        self._poller.unregister(peer.monitor.socket)
        with self._lock:
            self._sockets.close_channel(peer.channel)
        for transfer in peer.outbox.transfers():
            transfer.finish(copy_of(error))


def _decode(
    channel: Channel, frame: bytes, types: dict[str, dict[str, type]]
) -> wire.Message | None:
    try:
        message = wire.decode(frame, types)
        if message["v"] != wire.VERSION:
            raise wire.BadMessage("another version of the protocol")
    except wire.BadMessage as error:
        channel.reject(error)
        return None
    return message
