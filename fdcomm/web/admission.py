"""At most so many calls at once; the others wait their turn, in order.

Each call's own thread enters and leaves. `_lock` guards the count and the line.
"""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from typing import Callable

from ..errors import Overloaded
from .errors import Disconnected

LOOK_INTERVAL = 1.0  # seconds between looks at whether a waiting caller is still there


class Admission:
    def __init__(self, slots: int, longest_wait: float) -> None:
        self._slots = slots
        self._longest_wait = math.inf if longest_wait < 0 else longest_wait
        self._lock = threading.RLock()
        self.admitted = 0
        self.line: deque[threading.Event] = deque()  # no longer than there are HTTP connections

    def enter(self, connected: Callable[[], bool]) -> None:
        """Take a slot, or raise without one."""
        with self._lock:
            if self.admitted < self._slots:
                self.admitted += 1
                return
            turn = threading.Event()
            self.line.append(turn)
        deadline = time.monotonic() + self._longest_wait
        try:
            while True:
                granted = turn.wait(min(deadline - time.monotonic(), LOOK_INTERVAL))
                if not connected():
                    raise Disconnected("the client left while it waited")
                if granted:
                    return
                if time.monotonic() >= deadline:
                    raise Overloaded(
                        f"too many requests: {self._slots} are running, and none ended in time"
                    )
        except BaseException:
            with self._lock:
                if turn.is_set():  # the slot came just too late, so pass it on
                    self.leave()
                else:
                    self.line.remove(turn)
            raise

    def leave(self) -> None:
        with self._lock:
            if self.line:
                self.line.popleft().set()
            else:
                self.admitted -= 1
