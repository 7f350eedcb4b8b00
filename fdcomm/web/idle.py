"""Connections between requests. They wait in one selector, and hold no thread.

One thread owns the selector and `_watched`. `_lock` guards `_arrivals` and `_bell`, through which
the other threads hand it connections.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import threading
import time
from collections import OrderedDict
from typing import Callable

Action = Callable[[socket.socket], None]


class IdleConnections:
    def __init__(self, timeout: float, on_input: Action, on_timeout: Action) -> None:
        self._timeout = timeout
        self._on_input = on_input
        self._on_timeout = on_timeout
        self._lock = threading.Lock()
        self._arrivals: list[socket.socket] = []
        self._bell: socket.socket | None = None  # set while the thread runs
        self._watched: OrderedDict[socket.socket, float] = OrderedDict()  # by their deadlines

    def start(self) -> None:
        with self._lock:
            if self._bell is not None:
                return
            bell, ear = socket.socketpair()
            selector = selectors.DefaultSelector()
            selector.register(ear, selectors.EVENT_READ)
            threading.Thread(
                target=self._run, args=[selector, ear], name="fdcomm-idle", daemon=True
            ).start()
            self._bell = bell

    def add(self, connection: socket.socket) -> bool:
        """Returns False if nothing is watching, so the caller still has the connection."""
        with self._lock:
            if self._bell is None:
                return False
            if not self._arrivals:  # or else it has been rung already
                self._bell.send(b"!")
            self._arrivals.append(connection)
            return True

    def close(self) -> None:
        """Every connection goes to `on_input`."""
        with self._lock:
            if self._bell is not None:
                with contextlib.suppress(OSError):
                    self._bell.shutdown(socket.SHUT_WR)  # a forked child may hold a copy
                self._bell.close()
                self._bell = None

    def _run(self, selector: selectors.BaseSelector, ear: socket.socket) -> None:
        with selector, ear:
            is_open = True
            while is_open:
                seconds = self._expire(selector)
                for key, _ in selector.select(seconds):
                    if key.fileobj is ear:
                        is_open = bool(ear.recv(4096))
                        self._watch_arrivals(selector)
                    else:
                        self._on_input(self._unwatch(selector, key.data))
            for connection in list(self._watched):
                self._on_input(self._unwatch(selector, connection))

    def _watch_arrivals(self, selector: selectors.BaseSelector) -> None:
        with self._lock:
            arrivals = self._arrivals
            self._arrivals = []
        for connection in arrivals:
            try:
                selector.register(connection, selectors.EVENT_READ, connection)
            except OSError:  # the kernel will watch no more
                self._on_timeout(connection)
            else:
                self._watched[connection] = time.monotonic() + self._timeout

    def _unwatch(
        self, selector: selectors.BaseSelector, connection: socket.socket
    ) -> socket.socket:
        selector.unregister(connection)
        del self._watched[connection]
        return connection

    def _expire(self, selector: selectors.BaseSelector) -> float | None:
        """Returns the seconds until the next connection's time is up."""
        while self._watched:
            oldest, deadline = next(iter(self._watched.items()))
            seconds_left = deadline - time.monotonic()
            if seconds_left > 0:
                return seconds_left
            self._on_timeout(self._unwatch(selector, oldest))
        return None
