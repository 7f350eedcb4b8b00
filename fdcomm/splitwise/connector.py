"""Messages and buffers between nodes: a ROUTER that hears every peer, and a DEALER to each.

The I/O thread owns every socket and link, calls `on_message` and completes the futures. `_lock`
guards what other threads touch: the sends that are new or unfinished, and the list of sockets.
"""

from __future__ import annotations

import logging
import threading
from collections import OrderedDict
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, Callable, Sequence

import zmq

from ..errors import Closed, ConfigError, Error, Overloaded, Timeout, Unavailable, sendable
from ..limits import HEADROOM_BYTES, ID_CHARS, JSON_DEPTH, LONGEST_TIME, Limits
from ..messages import is_number, is_shallow, require
from ..metrics import Metrics, Samples, total
from ..transport import wire
from ..transport.addresses import channel_of
from ..transport.channel import Channel, Monitor
from ..transport.clock import PatientClock
from ..transport.closing import Closing
from ..transport.io_thread import JOIN_WAIT, IoThread
from ..transport.sockets import Sockets
from ..transport.trace import Trace, watcher
from .limits import CHUNK_BYTES, HANDOFF_TIMEOUT, REMEMBERED_LINKS, UNFINISHED_SENDS
from .link import ACKS, KINDS, PACKETS, Inbox, Message, Outbox, Transfer, parts_of
from .trace import lines_of

logger = logging.getLogger(__name__)

DELIVERED = "fdcomm_node_messages_delivered_total"
FAILED = "fdcomm_node_messages_failed_total"

CLOSE_WAIT = 0.25  # seconds that close() gives last words to leave
RESEND_WAIT = 0.001  # seconds; a monitor may say "up" just before a send could succeed
ACK_BYTES = 2 * CHUNK_BYTES  # read between acks: well within a window, so the sender never idles


@dataclass
class _Peer:
    channel: Channel
    monitor: Monitor
    gone_at: float  # when it is given up, if its link is down
    outbox: Outbox = field(default_factory=Outbox)


class Connector(Closing):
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
        """`on_message` runs on the connector's thread, so it must not block.

        A send has `timeout` seconds.
        """
        if not is_number(timeout, 0.001, LONGEST_TIME):
            raise ConfigError(f"timeout must be above zero and at most 10 days, not {timeout!r}")
        self._on_message = on_message
        self._timeout = timeout
        self._limits = Limits.of(limits)
        self._peers: dict[str, _Peer] = {}
        self._inboxes: OrderedDict[str, Inbox] = OrderedDict()
        self._metrics = Metrics(DELIVERED, FAILED)
        self._clock = PatientClock(longest_gap=2 * self._limits.sync_interval)
        self._lock = threading.Lock()
        self._new: list[tuple[str, Transfer]] = []
        self._unfinished: set[Future[None]] = set()
        self._closed = False
        self._io = IoThread("fdcomm-connector", self._run, self._clean_up, self.close)
        endpoint = channel_of(address, "nodes")
        largest = max(self._limits.message_bytes, Limits.message_bytes) + HEADROOM_BYTES
        self._sockets = Sockets("node", largest, secret, insecure)
        with self._io.starting(self._sockets.close):
            self._router = self._sockets.bind(zmq.ROUTER, endpoint)
            self._router.watcher = watcher(trace, "node  ", lines_of)

    def send(
        self,
        peer: str,
        kind: str,
        request_id: str,
        body: dict[str, Any],
        buffers: Sequence[Any] = (),
    ) -> Future[None]:
        """Send to the node at `peer`, after any earlier messages of this request. Never blocks.

        The future ends once the peer has the message, or else with an `Error`; cancelling it stops
        the transfer. The buffers are not copied, so leave them unchanged until then.
        """
        self._io.check_process("Connector")
        require(isinstance(peer, str), "peer", "an address")
        require(kind in KINDS, "kind", " or ".join(KINDS))
        is_an_id = type(request_id) is str and len(request_id) <= ID_CHARS
        require(is_an_id, "request_id", "a request's id")
        require(type(body) is dict, "body", "an object")
        transfer = sendable(Transfer, kind, request_id, body, buffers)
        # Counting brackets is far cheaper than a walk over token ids.
        few_brackets = transfer.head.count("[") + transfer.head.count("{") <= JSON_DEPTH
        require(few_brackets or is_shallow(body), "body", f"nested at most {JSON_DEPTH} deep")
        fits = len(transfer.head) <= self._limits.message_bytes
        require(fits, "body", "no larger than message_bytes")

        transfer.deadline = self._clock.now() + self._timeout
        transfer.future.add_done_callback(self._count)
        with self._lock:
            if not self._closed and len(self._unfinished) < UNFINISHED_SENDS:
                self._unfinished.add(transfer.future)
                self._new.append((peer, transfer))
                if len(self._new) == 1:
                    self._io.wake()
                return transfer.future
        full = Overloaded(f"{UNFINISHED_SENDS} messages are on their way already")
        transfer.finish(Closed("the connector is closed") if self._closed else full)
        return transfer.future

    def metrics(self) -> Samples:
        self._io.check_process("Connector")
        with self._lock:
            return total([self._metrics.samples(), self._sockets.samples()])

    def close(self) -> None:
        """Stop within two seconds. Sends that take over a quarter of one end with `Closed`."""
        if self._io.is_forked:
            return
        with self._lock:
            unfinished = list(self._unfinished)
        if not self._io.is_current:
            wait(unfinished, CLOSE_WAIT)
        self._closed = True
        self._io.wake()
        self._io.join(JOIN_WAIT - CLOSE_WAIT)

    def _count(self, future: Future[None]) -> None:
        if not future.cancelled():
            self._metrics.add(DELIVERED if future.exception() is None else FAILED)
        with self._lock:
            self._unfinished.discard(future)

    # The I/O thread

    def _run(self) -> None:
        self._io.watch(self._router.socket)
        tidy_at = 0.0
        all_sent = True
        while not self._closed:
            ready = self._io.poll(tidy_at - self._clock.now() if all_sent else RESEND_WAIT)
            now = self._clock.tick()
            if self._router.socket in ready:
                self._read_packets(now)
            self._collect(now)
            all_sent = True
            for peer in self._peers.values():
                self._hear_from(peer, ready, now)
                all_sent &= self._send_to(peer)
            if now >= tidy_at:
                tidy_at = now + self._limits.sync_interval
                self._tidy(now)

    def _clean_up(self) -> None:
        with self._lock:
            self._closed = True
        for _, transfer in self._new:
            transfer.finish(Closed("the connector is closed"))
        for address in list(self._peers):
            self._hang_up(address, Closed, "the connector is closed")
        self._inboxes.clear()
        self._sockets.close()

    def _read_packets(self, now: float) -> None:
        owed_an_ack: dict[bytes, Inbox] = {}  # by route
        for route, *frames in self._router.receive(copy=False, most_bytes=ACK_BYTES):
            header, data = parts_of(frames)
            packet = _decode(self._router, header, PACKETS)
            if packet is not None:
                inbox = self._inbox(packet["link"], now)
                owed_an_ack[bytes(route)] = inbox
                self._deliver(inbox.take(packet, data))
        # If a connection is gone, so is its ack, and the sender sends again on the next.
        for route, inbox in owed_an_ack.items():
            self._router.send(route, inbox.ack())

    def _deliver(self, message: Message | None) -> None:
        try:
            if message is not None:
                self._on_message(message)
        except BaseException as error:  # even sys.exit() must not end the thread
            logger.error("on_message raised", exc_info=error)

    def _inbox(self, link: str, now: float) -> Inbox:
        inbox = self._inboxes.pop(link, None) or Inbox()
        inbox.heard_at = now
        self._inboxes[link] = inbox
        if len(self._inboxes) > REMEMBERED_LINKS:
            self._inboxes.popitem(last=False)
        return inbox

    def _collect(self, now: float) -> None:
        with self._lock:
            new = self._new
            self._new = []
        for address, transfer in new:
            try:
                peer = self._peers.get(address) or self._dial(address, now)
                peer.outbox.add(transfer)
            except Error as error:
                transfer.finish(error)

    def _dial(self, address: str, now: float) -> _Peer:
        endpoint = channel_of(address, "nodes")
        with self._lock:
            channel = self._sockets.connect(zmq.DEALER, endpoint, monitored=True)
        channel.watcher = self._router.watcher
        assert channel.monitor
        self._peers[address] = _Peer(channel, channel.monitor, now + self._limits.connect_timeout)
        self._io.watch(channel.socket)
        self._io.watch(channel.monitor.socket)
        return self._peers[address]

    def _hear_from(self, peer: _Peer, ready: dict[Any, int], now: float) -> None:
        if peer.monitor.socket in ready and peer.monitor.update():
            peer.gone_at = now + self._limits.grace
            peer.outbox.rewind()
        if peer.channel.socket in ready:
            for frames in peer.channel.receive():
                ack = _decode(peer.channel, frames[0], ACKS)
                if ack is not None:
                    peer.outbox.on_ack(ack)

    def _send_to(self, peer: _Peer) -> bool:
        """Returns False if the socket refused a packet."""
        while peer.monitor.up and (frames := peer.outbox.peek()):
            has_data = isinstance(frames[-1], memoryview)
            if not peer.channel.send(*frames, copy=not has_data):
                return False
            peer.outbox.sent()
        return True

    def _tidy(self, now: float) -> None:
        for address, peer in list(self._peers.items()):
            transfers = peer.outbox.transfers()
            for transfer in transfers:
                if now > transfer.deadline:
                    late = f"a message to the node at {address} took over {self._timeout} s"
                    transfer.finish(Timeout(late))
            if not peer.monitor.up:
                peer.channel.redial()
            is_gone = not peer.monitor.up and (not transfers or now > peer.gone_at)
            # One that takes nothing must not hold failed transfers' packets for ever.
            if is_gone or any(now > each.deadline + self._timeout for each in transfers):
                why = f"no node answers at {address}"
                if peer.monitor.handshake_failed:
                    why += ": it is frozen, or its secret (FDCOMM_SECRET) differs"
                self._hang_up(address, Unavailable, why)
        for inbox in self._inboxes.values():
            if now - inbox.heard_at > self._limits.lease:
                inbox.partial.clear()

    def _hang_up(self, address: str, kind: type[Error], why: str) -> None:
        """The next send to this address starts a new link."""
        peer = self._peers.pop(address)
        self._io.unwatch(peer.channel.socket)
        self._io.unwatch(peer.monitor.socket)
        with self._lock:
            self._sockets.close_channel(peer.channel)
        for transfer in peer.outbox.transfers():
            transfer.finish(kind(why))


def _decode(channel: Channel, frame: bytes, types: wire.Shapes) -> wire.Fields | None:
    try:
        message = wire.decode(frame, types)
        if message["v"] != wire.VERSION:
            raise wire.BadMessage("another version of the protocol")
    except wire.BadMessage as error:
        channel.reject(error)
        return None
    return message
