"""A connection's `rfile` and `wfile`, with the deadlines that `http.server`'s own can't keep.

A socket's timeout starts again with each byte read, so a request could trickle in for ever. And it
covers all of a `sendall`, which would cut off a slow reader who is still reading.

The connection's thread owns both. The Client's thread calls only `write_now`, while the other is
asleep and has flushed.
"""

from __future__ import annotations

import io
import os
import select
import socket
import time
from typing import Any

from .errors import Disconnected, Refused

_CHUNK = b"%x\r\n%b\r\n"
_HUNG_UP = getattr(select, "POLLRDHUP", select.POLLHUP)  # the first is Linux's own


class SocketReader(io.RawIOBase):
    def __init__(self, connection: socket.socket) -> None:
        self._fd = connection.fileno()
        self.deadline = 0.0

    def allow(self, seconds: float) -> None:
        """For all the reads from now on, together."""
        self.deadline = time.monotonic() + seconds

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        seconds_left = self.deadline - time.monotonic()
        if seconds_left <= 0 or not self._poll(select.POLLIN, seconds_left):
            raise Refused(408, "the request took longer than request_timeout to arrive", "timeout")
        try:
            return os.readv(self._fd, [buffer])
        except OSError:  # a reset is an end too
            return 0

    def is_connected(self) -> bool:
        return not self._poll(_HUNG_UP, 0)

    def _poll(self, events: int, seconds: float) -> bool:
        poller = select.poll()  # select() fails on descriptors above 1,023
        poller.register(self._fd, events)
        return bool(poller.poll(seconds * 1000))


class SocketWriter:
    """Keeps what is written until `flush`, so that a head and its body leave in one packet."""

    __slots__ = ("_connection", "_fd", "_unsent", "chunked")  # each token passes through here

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        connection.settimeout(timeout)
        self._connection = connection
        self._fd = connection.fileno()
        self._unsent = b""
        self.chunked = False  # each write becomes a chunk

    def write(self, data: bytes) -> None:
        if data:  # an empty chunk would end the body
            self._unsent += _CHUNK % (len(data), data) if self.chunked else data

    def end_chunks(self) -> None:
        if self.chunked:
            self.chunked = False
            self.write(b"0\r\n\r\n")

    def write_now(self, data: bytes) -> bool:
        """The direct write. It never waits: after False, the rest is kept and `flush` is next."""
        if self.chunked:
            data = _CHUNK % (len(data), data)
        try:
            # A socket with a timeout is non-blocking underneath: only its own methods wait.
            sent = os.write(self._fd, data)
        except OSError:  # full or broken: `flush` will find out which
            sent = 0
        if sent == len(data):
            return True
        self._unsent = data[sent:]
        return False

    def flush(self) -> None:
        if not self._unsent:
            return
        rest = memoryview(self._unsent)
        self._unsent = b""
        try:
            while rest:
                try:
                    sent = os.write(self._fd, rest)  # `send` would poll first
                except BlockingIOError:
                    sent = self._connection.send(rest)
                rest = rest[sent:]
        except OSError:
            raise Disconnected("the caller left, or stopped reading") from None
