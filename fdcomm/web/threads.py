"""Threads that are used again, and are woken one at a time.

A thousand threads that wake at once spend their time fighting for the GIL, and starve the thread
that carries every stream's tokens. So jobs wait in a queue, and only one thread at a time is on its
way to it. That thread takes one job and wakes the next thread. The busier the process, the slower
jobs start, while a job that blocks holds up nobody.

Any thread may submit. `_lock` guards everything but `_has_warned`, which only quietens the log.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from typing import Callable

logger = logging.getLogger(__name__)

SPARE_SECONDS = 2.0  # a thread that has had no job for so long ends


class Threads:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], None]] = deque()  # at most one for each connection
        self._sleepers: list[threading.Lock] = []  # each sleeps on its own lock, the newest last
        self._one_is_waking = False
        self._has_warned = False
        self.working = 0

    def submit(self, job: Callable[[], None]) -> None:
        """The job must not raise."""
        with self._lock:
            self._jobs.append(job)
        self.wake_one()

    def wake_one(self) -> None:
        """If a job needs one. Call it now and then too, in case the system had none to give."""
        with self._lock:
            if self._one_is_waking or not self._jobs:
                return
            self._one_is_waking = True
            if self._sleepers:
                self._sleepers.pop().release()
                return
        try:
            threading.Thread(target=self._work, name="fdcomm-http", daemon=True).start()
        except RuntimeError as error:
            if not self._has_warned:
                logger.warning("requests are waiting for a thread: %s", error)
            self._has_warned = True
            with self._lock:
                self._one_is_waking = False

    def _work(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            with self._lock:
                self._one_is_waking = False
                job = self._jobs.popleft()
                self.working += 1
            self.wake_one()
            job()
            # Sleep even if jobs wait, or the number of threads at work could only grow.
            with self._lock:
                self.working -= 1
                self._sleepers.append(alarm)
            self.wake_one()  # perhaps this very thread
            if not alarm.acquire(timeout=SPARE_SECONDS):
                with self._lock:
                    if not alarm.acquire(blocking=False):  # somebody may have woken us just now
                        self._sleepers.remove(alarm)
                        return
