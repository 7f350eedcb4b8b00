"""Connections between requests. They wait in one selector, and hold no thread.

One thread owns the selector and `_deadlines`. The others hand it connections through `_arrivals`,
and ring `_bell`, or close it to end the thread. `_lock` guards those two.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import threading
import time
from typing import Callable

Action = Callable[[socket.socket], None]


class IdleConnections:
    def __init__(self, timeout: float, serve: Action, close: Action) -> None:
        self._timeout = timeout
        self._serve = serve
        self._close = close
        self._lock = threading.Lock()
        self._arrivals: list[socket.socket] = []
        self._deadlines: dict[socket.socket, float] = {}  # the earliest first
        self._selector = selectors.DefaultSelector()
        self._bell, self._ear = socket.socketpair()
        self._selector.register(self._ear, selectors.EVENT_READ, self._ear)
        threading.Thread(target=self._run, name="fdcomm-idle", daemon=True).start()

    def add(self, connection: socket.socket) -> None:
        """It goes to `serve` when it has input, or to `close` when it ends or its time is up."""
        with self._lock, contextlib.suppress(OSError):  # the bell is closed
            if not self._arrivals:  # or else it has been rung already
                self._bell.send(b"!")
            self._arrivals.append(connection)
            return
        self._close(connection)

    def close(self) -> None:
        """Close every idle connection, from now on."""
        with self._lock, contextlib.suppress(OSError), self._bell:
            self._bell.shutdown(socket.SHUT_WR)  # closing alone is unheard if a fork has a copy

    def _run(self) -> None:
        with self._selector, self._ear:
            is_open = True
            while is_open:
                for key, _ in self._selector.select(self._close_expired()):
                    if key.data is self._ear:
                        is_open = self._watch_arrivals()
                    elif _has_input(key.data):
                        self._serve(self._unwatch(key.data))
                    else:
                        self._close(self._unwatch(key.data))
        for connection in self._deadlines:
            self._close(connection)

    def _watch_arrivals(self) -> bool:
        """Returns whether more may come."""
        is_open = bool(self._ear.recv(16))
        with self._lock:
            arrivals = self._arrivals
            self._arrivals = []
        for connection in arrivals:
            try:
                self._selector.register(connection, selectors.EVENT_READ, connection)
            except OSError:  # the kernel will watch no more
                self._close(connection)
            else:
                self._deadlines[connection] = time.monotonic() + self._timeout
        return is_open

    def _unwatch(self, connection: socket.socket) -> socket.socket:
        self._selector.unregister(connection)
        del self._deadlines[connection]
        return connection

    def _close_expired(self) -> float | None:
        """Returns the seconds until the next connection's time is up."""
        while self._deadlines:
            oldest, deadline = next(iter(self._deadlines.items()))
            seconds_left = deadline - time.monotonic()
            if seconds_left > 0:
                return seconds_left
            self._close(self._unwatch(oldest))
        return None


def _has_input(readable: socket.socket) -> bool:
    """Most are readable only because the caller has left, which is not worth waking a thread."""
    try:
        return bool(readable.recv(1, socket.MSG_PEEK))
    except OSError:
        return False
