"""Threads that are used again, and are woken one at a time.

A thousand threads that wake at once spend their time fighting for the GIL, and starve the thread
that carries every stream's tokens. So jobs wait in a queue, and only one thread at a time is on its
way to it. That thread takes one job and wakes the next thread. The busier the process, the longer a
thread takes to arrive and the slower jobs start, while a job that blocks holds up nobody.

Any thread may submit. `_lock` guards everything but `_start_failed`, which only quietens the log.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from typing import Callable

logger = logging.getLogger(__name__)

SPARE_SECONDS = 2.0  # a thread that has had no job for so long ends


class Threads:
    def __init__(self, name: str) -> None:
        self._name = name
        self._lock = threading.Lock()
        self._jobs: deque[Callable[[], None]] = deque()  # at most one for each connection
        self._sleepers: list[threading.Lock] = []  # each sleeps on its own lock, the newest last
        self._one_is_waking = False
        self._closed = False
        self._start_failed = False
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
            threading.Thread(target=self._work, name=self._name, daemon=True).start()
            self._start_failed = False
        except RuntimeError as error:
            if not self._start_failed:
                logger.warning("requests are waiting for a thread: %s", error)
            self._start_failed = True
            with self._lock:
                self._one_is_waking = False

    def close(self) -> None:
        """From now on a thread ends after its job."""
        with self._lock:
            self._closed = True
            while self._sleepers:
                self._sleepers.pop().release()

    def _work(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        self._run_one_job()
        while self._sleep(alarm):
            self._run_one_job()

    def _run_one_job(self) -> None:
        with self._lock:
            self._one_is_waking = False
            if not self._jobs:  # `close` woke us
                return
            job = self._jobs.popleft()
            self.working += 1
        self.wake_one()
        try:
            job()
        finally:
            with self._lock:
                self.working -= 1

    def _sleep(self, alarm: threading.Lock) -> bool:
        """Returns False when it is time to end.

        We sleep even if jobs wait. If we went straight on to one, the number of threads at work
        could only grow until the queue was empty.
        """
        with self._lock:
            if self._closed:
                return False
            self._sleepers.append(alarm)
        self.wake_one()  # perhaps this very thread
        if alarm.acquire(timeout=SPARE_SECONDS):
            return True
        with self._lock:
            if alarm in self._sleepers:
                self._sleepers.remove(alarm)
            return alarm.acquire(blocking=False)  # somebody may have woken us just now
