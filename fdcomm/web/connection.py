"""A connection's `rfile` and `wfile`, with the deadlines that `http.server`'s own can't keep.

A socket's timeout starts again with each byte read, so a request could trickle in for ever. And it
covers all of a `sendall`, which would cut off a slow reader who is still reading.

The connection's thread owns both. While it is asleep and has flushed, a Client's thread writes to
the same socket: see reply.py.
"""

from __future__ import annotations

import io
import os
import select
import socket
import time
from typing import Any

from .errors import Disconnected, Refused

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
        while (seconds_left := self.deadline - time.monotonic()) > 0:
            try:
                return os.readv(self._fd, [buffer])  # as a rule, the request is there already
            except BlockingIOError:
                self._poll(select.POLLIN, seconds_left)
            except OSError:  # a reset is an end too
                return 0
        raise Refused(408, "the request took longer than request_timeout to arrive", "timeout")

    def is_connected(self) -> bool:
        return not self._poll(_HUNG_UP, 0)

    def _poll(self, events: int, seconds: float) -> bool:
        poller = select.poll()  # select() fails on descriptors above 1,023
        poller.register(self._fd, events)
        return bool(poller.poll(seconds * 1000))


def framed(data: bytes, is_chunk: bool) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if is_chunk else data


class SocketWriter:
    """Keeps what is written until `flush`, so that a head and its body leave in one packet."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        # A socket with a timeout is non-blocking underneath: only its own methods wait.
        connection.settimeout(timeout)
        self._connection = connection
        self.fd = connection.fileno()
        self.unsent = b""
        self.chunked = False  # each write becomes a chunk

    def write(self, data: bytes) -> None:
        if data:  # an empty chunk would end the body
            self.unsent += framed(data, self.chunked)

    def end_chunks(self) -> None:
        if self.chunked:
            self.chunked = False
            self.write(b"0\r\n\r\n")

    def flush(self) -> None:
        if not self.unsent:
            return
        rest = memoryview(self.unsent)
        self.unsent = b""
        try:
            while rest:
                try:
                    sent = os.write(self.fd, rest)  # `send` would poll first
                except BlockingIOError:
                    sent = self._connection.send(rest)
                rest = rest[sent:]
        except OSError:
            raise Disconnected("the caller left, or stopped reading") from None
