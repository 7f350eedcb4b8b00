"""In one round, a session's thread hands everything that has arrived to its readers.

What they have for a socket is written at the round's end, in one short loop. Python is slow just
after a system call, so that is cheaper than taking turns with the kernel.

Only that thread changes a round. It holds `_lock` throughout, so that another can wait for the end.
"""

from __future__ import annotations

import os
import threading
import time
from typing import Protocol


class Outlet(Protocol):
    fd: int  # of a socket that never blocks

    def on_full(self, rest: bytes) -> None: ...


class Round:
    def __init__(self) -> None:
        self.unwritten: dict[Outlet, bytes] = {}
        self.began = time.monotonic()
        self._lock = threading.Lock()

    def __enter__(self) -> Round:
        self._lock.acquire()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._write()
        finally:
            self.unwritten.clear()
            self._lock.release()

    def _write(self) -> None:
        for outlet, data in self.unwritten.items():
            try:
                sent = os.write(outlet.fd, data)
            except OSError:  # full or broken: the outlet's owner will find out which
                sent = 0
            if sent < len(data):
                outlet.on_full(data[sent:])

    def wait(self) -> None:
        if self.unwritten:
            with self._lock:
                pass
