"""Threads that are used again, and are woken one at a time.

A thousand threads that wake at once spend their time fighting for the GIL, and starve the thread
that carries every stream's tokens. So no thread is woken until the last one has got the GIL. The
busier the process, the slower jobs start, while a job that blocks holds up nobody.

`_waking` guards `_job`: `run` takes that lock, and the thread that it woke releases it. `_lock`
guards `_sleepers` and `working`.
"""

from __future__ import annotations

import threading
from typing import Callable

SPARE_SECONDS = 2.0  # a thread that has had no job for so long ends


class Threads:
    def __init__(self) -> None:
        self._waking = threading.Lock()
        self._job: Callable[[], None]
        self._lock = threading.Lock()
        self._sleepers: list[threading.Lock] = []  # each sleeps on its own lock, the newest last
        self.working = 0

    def run(self, job: Callable[[], None]) -> bool:
        """Returns False if the system has no thread to give. The job must not raise."""
        self._waking.acquire()
        self._job = job
        with self._lock:
            if self._sleepers:
                self._sleepers.pop().release()
                return True
        try:
            threading.Thread(target=self._work, name="fdcomm-http", daemon=True).start()
        except RuntimeError:
            self._waking.release()
            return False
        return True

    def _work(self) -> None:
        alarm = threading.Lock()
        alarm.acquire()
        while True:
            job = self._job
            self._waking.release()
            with self._lock:
                self.working += 1
            job()
            with self._lock:
                self.working -= 1
                self._sleepers.append(alarm)
            if not alarm.acquire(timeout=SPARE_SECONDS):
                with self._lock:
                    if not alarm.acquire(blocking=False):  # `run` may have woken us just now
                        self._sleepers.remove(alarm)
                        return
