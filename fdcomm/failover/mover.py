"""The thread that takes requests to another engine. A Client's own thread may not, as that waits.

The thread lives while any request is open. `_lock` guards those requests, and which thread it is.
"""

from __future__ import annotations

import threading
import time

from ..errors import Aborted, Closed, Overloaded
from ..messages import Request
from ..metrics import Metrics
from ..transport.caller_side.stream import Callback, Stream
from .moving import MISMATCHES, RETRIES, MovingRequest
from .pool import LOOK_INTERVAL, Pool

IDLE_INTERVAL = 0.25  # seconds between looks for streams that were dropped without being closed
CLOSE_WAIT = 0.1  # seconds that close() waits for the thread


class Mover:
    def __init__(self, pool: Pool, retries: int) -> None:
        self.metrics = Metrics(RETRIES, MISMATCHES) if retries else Metrics()
        self._pool = pool
        self._retries = retries
        self._lock = threading.Lock()
        self._open: dict[MovingRequest, None] = {}  # an ordered set, so the oldest moves first
        self._thread: threading.Thread | None = None
        self._woken = threading.Event()

    def generate(
        self, request: Request, timeout: float | None, on_outputs: Callback | None
    ) -> Stream:
        moving = MovingRequest(request, self._pool, self._retries, timeout, on_outputs, self)
        try:
            self._add(moving)
            return moving.begin(time.monotonic())
        except BaseException:
            self.forget(moving)
            raise

    def abort(self, request_id: str) -> bool:
        """No engine knows the id of a request that has moved, or that waits to."""
        with self._lock:
            found = [moving for moving in self._open if moving.id == request_id]
        for moving in found:
            moving.give_up(Aborted("the request was aborted"))
        return bool(found)

    def close(self) -> None:
        with self._lock:
            requests = list(self._open)
            thread = self._thread
        for moving in requests:
            moving.give_up(Closed("the client is closed"))
        self.wake()
        if thread is not None and thread is not threading.current_thread():
            thread.join(CLOSE_WAIT)

    def wake(self) -> None:
        self._woken.set()

    def forget(self, moving: MovingRequest) -> None:
        with self._lock:
            self._open.pop(moving, None)

    def _add(self, moving: MovingRequest) -> None:
        with self._lock:
            self._open[moving] = None
            if self._thread is None or not self._thread.is_alive():
                thread = threading.Thread(target=self._run, name="fdcomm-mover", daemon=True)
                try:
                    thread.start()
                except RuntimeError as error:
                    raise Overloaded(f"a thread can't start: {error}") from None
                self._thread = thread

    def _run(self) -> None:
        some_wait = False
        while True:
            self._woken.wait(LOOK_INTERVAL if some_wait else IDLE_INTERVAL)
            self._woken.clear()
            some_wait = self._tend_all()
            with self._lock:
                if not self._open:
                    self._thread = None
                    return

    def _tend_all(self) -> bool:
        """Returns whether some request waits for an engine."""
        with self._lock:
            requests = list(self._open)
        waits = [moving.tend(time.monotonic()) for moving in requests]
        return any(waits)
