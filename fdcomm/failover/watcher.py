"""The thread that does for open requests what a Client's callback may not, because it waits.

The thread lives while it has a request. `_lock` guards those requests, and which thread it is.
"""

from __future__ import annotations

import threading
import time
from typing import Protocol

from ..metrics import Metrics
from ..transport.io_thread import start_thread
from .pool import LOOK_INTERVAL, Pool

RETRIES = "fdcomm_retries_total"
MISMATCHES = "fdcomm_retry_mismatches_total"

IDLE_INTERVAL = 0.25  # seconds between looks at every request, when nothing has happened
LINK_INTERVAL = 0.01  # seconds between looks at the links, which adds to the gap after a kill
CLOSE_WAIT = 0.1  # seconds that close() waits for the thread


class Watched(Protocol):
    def tend(self, now: float) -> bool:
        """Do what is due. Returns whether it needs another look soon."""


class Watcher:
    def __init__(self, pool: Pool, retries: int) -> None:
        self.pool = pool
        self.retries = retries
        self.metrics = Metrics(RETRIES, MISMATCHES) if retries else Metrics()
        self._lock = threading.Lock()
        self._open: dict[Watched, int] = {}  # and the bytes that each holds for a retry
        self._held_bytes = 0
        self._thread: threading.Thread | None = None
        self._woken = threading.Event()

    def add(self, request: Watched) -> None:
        with self._lock:
            if self._thread is None or not self._thread.is_alive():
                self._thread = start_thread("fdcomm-nodes", self._run)
            self._open.setdefault(request, 0)

    def hold(self, request: Watched, size: int) -> bool:
        """Count a request's prompt until it is forgotten. Returns False if there is no room."""
        with self._lock:
            more = size - self._open.get(request, size)
            if self._held_bytes + more > self.pool.limits.bodies_bytes:
                return False
            if more:
                self._held_bytes += more
                self._open[request] = size
            return True

    def forget(self, request: Watched) -> None:
        with self._lock:
            self._held_bytes -= self._open.pop(request, 0)

    def requests(self) -> list[Watched]:
        with self._lock:
            return list(self._open)

    def wake(self) -> None:
        self._woken.set()

    def close(self) -> None:
        """Call it once the clients are closed, which ends every request at its next look."""
        self.wake()
        thread = self._thread
        if thread is not None and thread is not threading.current_thread():
            thread.join(CLOSE_WAIT)

    def _run(self) -> None:
        interval = IDLE_INTERVAL
        while True:
            self._rest(interval)
            self._woken.clear()
            waits = [request.tend(time.monotonic()) for request in self.requests()]
            interval = LOOK_INTERVAL if any(waits) else IDLE_INTERVAL
            with self._lock:
                if not self._open:
                    self._thread = None
                    return

    def _rest(self, seconds: float) -> None:
        """While requests could move to another node, a link that goes down ends the rest early."""
        if not self.retries or len(self.pool.clients) == 1:
            self._woken.wait(seconds)
            return
        for _ in range(round(seconds / LINK_INTERVAL)):
            is_woken = self._woken.wait(LINK_INTERVAL)
            if self.pool.look_at_links() or is_woken:
                return
