"""One end of a channel: a ZeroMQ socket, and the state of its link.

Nothing here blocks, and nothing here locks: a socket belongs to one thread, or to its user's lock.
"""

from __future__ import annotations

import contextlib
import logging
import math
import struct
import time
from typing import Any, Callable, Iterator, Sequence

import zmq

from ..limits import BATCH_BYTES
from ..messages import new_id
from .addresses import Endpoint, Lookup
from .socket_files import is_strangers

logger = logging.getLogger(__name__)

READ_AT_ONCE = 1024  # messages, so that a flood can't keep a thread from its timers
REDIAL_INTERVAL = 2.0  # seconds
HANDSHAKE_SLACK = 0.5  # seconds that a handshake may take beyond twice the link's last

# Plain ints: pyzmq's enums cost more than the send itself.
_NOW = int(zmq.DONTWAIT)
_MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
_HAS_MORE = int(zmq.RCVMORE)
_READABLE = int(zmq.POLLIN)

COUNTERS = (
    "messages_sent",
    "bytes_sent",
    "sends_failed",
    "messages_received",
    "bytes_received",
    "messages_rejected",
)

# Is told whether a message was sent or received, and is shown its frames.
Watcher = Callable[[bool, Sequence[Any]], None]


class Channel:
    """A message is a list of frames. On a ROUTER, the first is the peer's identity."""

    def __init__(
        self, socket: zmq.Socket[bytes], kind: int, endpoint: Endpoint, counts: dict[str, int]
    ) -> None:
        """`counts` has the COUNTERS, which all of a party's channels share."""
        self._counts = counts
        self.socket = socket
        # The compiled method. pyzmq's wrapper in Python would double the cost of a send.
        self._send = super(zmq.Socket, socket).send
        self.endpoint = endpoint
        self.monitor: Monitor | None = None
        self.watcher: Watcher | None = None
        self.lookup: Lookup | None = None  # if it connects to a host by name
        self.dialed: Endpoint | None = None  # where it connects, by number
        self.dialed_at = 0.0
        self._envelope = 1 if kind == zmq.ROUTER else 0  # frames that are no part of a message

    def send(self, *frames: Any, copy: bool = True) -> bool:
        """The course's `try_send`: send one message, now or not at all."""
        if not self._try_to_send(frames, copy):
            if self.lookup is not None and self.monitor is None:  # a monitor's own thread redials
                self.redial()
            # A send looks for new connections only about once a millisecond. This looks at once.
            self.socket.getsockopt(zmq.EVENTS)
            if not self._try_to_send(frames, copy):
                self._counts["sends_failed"] += 1
                return False
        content = frames[self._envelope :]
        self._counts["messages_sent"] += 1
        self._counts["bytes_sent"] += sum(map(len, content))
        if self.watcher:
            self.watcher(True, content)
        return True

    def _try_to_send(self, frames: Sequence[Any], copy: bool) -> bool:
        try:
            for frame in frames[:-1]:
                self._send(frame, _MORE, copy)
            self._send(frames[-1], _NOW, copy)
        except zmq.ZMQError:
            return False
        return True

    def receive(
        self, piece_bytes: int = 0, copy: bool = True, most_bytes: int = BATCH_BYTES
    ) -> list[list[Any]]:
        """The messages that are waiting, but not so many that reading them holds up all else.

        A frame shorter than `piece_bytes` is taken as its message's last, which saves a slow call.
        """
        messages: list[list[Any]] = []
        size = 0
        while len(messages) < READ_AT_ONCE and size < most_bytes:
            try:
                frames = [self.socket.recv(_NOW, copy)]
            except zmq.Again:
                break
            while len(frames[-1]) >= piece_bytes and self.socket.getsockopt(_HAS_MORE):
                frames.append(self.socket.recv(_NOW, copy))
            messages.append(frames)
            content = frames[self._envelope :]
            size += sum(map(len, content))
            if self.watcher:
                self.watcher(False, content)
            if len(messages) == 1 and not self.is_readable():  # most come alone
                break
        self._counts["messages_received"] += len(messages)
        self._counts["bytes_received"] += size
        return messages

    def is_readable(self) -> bool:
        """Asking costs far less than the exception that pyzmq raises for a read in vain."""
        events: Any = self.socket.getsockopt(zmq.EVENTS)
        return bool(events & _READABLE)

    def reject(self, reason: Exception) -> None:
        """Count a message that made no sense."""
        self._counts["messages_rejected"] += 1
        count = self._counts["messages_rejected"]
        if is_worth_logging(count):
            logger.warning("ignored bad message %d on %s: %s", count, self.endpoint, reason)

    def redial(self) -> None:
        """Call it often while the link is down. It connects afresh, if that could help."""
        target = self.endpoint
        if self.lookup is not None:
            host = self.lookup.latest()
            if host is None:
                return
            target = target._replace(host=host)
        if target == self.dialed and not self._may_have_given_up():
            return
        if self.dialed is not None:
            with contextlib.suppress(zmq.ZMQError):
                self.socket.disconnect(str(self.dialed))
        self.socket.connect(str(target))
        self.dialed = target
        self.dialed_at = time.monotonic()

    def _may_have_given_up(self) -> bool:
        """libzmq never reconnects after a failed handshake or an oversized frame.

        It also gives a handshake time enough for a far link, which outlasts `grace` on a near one.
        """
        monitor = self.monitor
        if monitor is None or monitor.up:
            return False
        if monitor.shaking_hands:
            return monitor.give_up_slow_handshake()
        return time.monotonic() - max(self.dialed_at, monitor.down_at) > REDIAL_INTERVAL

    def close(self, linger_ms: int) -> None:
        if self.monitor and not self.socket.closed:
            self.socket.disable_monitor()  # first, or libzmq blocks on an event that nobody reads
            self.monitor.socket.close(0)
        self.socket.close(linger_ms)


def is_worth_logging(count: int) -> bool:
    """Only the 1st, 2nd, 4th, 8th... of a kind of event is, so a flood can't fill the log."""
    return count & (count - 1) == 0


class Monitor:
    """Whether a socket's link is up. One thread polls `socket`, and then calls `update`.

    Other threads may read the plain attributes.
    """

    LINK_EVENTS = zmq.EVENT_CONNECTED | zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED

    def __init__(
        self, watched: zmq.Socket[bytes], events: int = LINK_EVENTS, file: str = ""
    ) -> None:
        """`file` is the socket file that it connects to, if there is one."""
        self._file = file
        self.is_stranger = False  # another account answered there, so the link doesn't count
        self.socket = watched.get_monitor_socket(events, f"inproc://monitor-{new_id()}")
        self.up = False
        self.down_at = 0.0
        self.shaking_hands = False
        self.handshake_failed = False  # something listens there, but it hung up or hasn't answered
        self._connected_at = 0.0
        self._patience = math.inf  # for the next handshake

    def events(self) -> Iterator[tuple[int, int]]:
        """Each event that is waiting, and the descriptor that it is about."""
        while self.socket.poll(0):
            yield struct.unpack_from("=HI", self.socket.recv_multipart()[0])

    def update(self) -> bool:
        """Returns whether the link came up or went down, even if it is now as it was before."""
        changed = False
        for event, _ in self.events():
            was_up = self.up
            self.shaking_hands = event == zmq.EVENT_CONNECTED
            if self.shaking_hands:  # not later, as a stranger can stall until the file is another
                self.is_stranger = bool(self._file) and is_strangers(self._file)
            self.up = event == zmq.EVENT_HANDSHAKE_SUCCEEDED and not self.is_stranger
            self.handshake_failed = not (was_up or self.up)
            now = time.monotonic()
            if self.shaking_hands:
                self._connected_at = now
            elif self.up:
                self._patience = 2 * (now - self._connected_at) + HANDSHAKE_SLACK
            else:
                self.down_at = now
            changed = changed or was_up or self.up
        return changed

    def give_up_slow_handshake(self) -> bool:
        """True only once in an outage, since the link itself may have become slower."""
        if self.socket.poll(0):
            return False  # the event that is waiting may be the handshake's end
        is_slow = time.monotonic() - self._connected_at > self._patience
        if is_slow:
            self._patience = math.inf
        return is_slow
