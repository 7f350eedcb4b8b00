"""One budget of memory for all the bodies that are being read, or that wait for a slot.

Each call's own thread takes and gives back. `_lock` guards the count of bytes, and who has the
overdraft.
"""

from __future__ import annotations

import threading
import time
from typing import Callable

from ..errors import Overloaded
from ..limits import KIB, Limits
from .admission import Admission

SMALL_BYTES = 64 * KIB  # a body that holds no more never waits behind large ones


class Budget:
    """Bytes are counted as they arrive, so a caller who only announces a body holds nothing.

    Bodies that are half read could then fill the budget and wait for each other for ever. So one
    body at a time may go over it, and the others wait in line for that overdraft.
    """

    def __init__(self, limits: Limits) -> None:
        self._most = limits.bodies_bytes
        self._overdraft = Admission(1, limits.max_waiting_time)
        self._overdrawn: Share | None = None
        self._lock = threading.Lock()
        self.held = 0

    def new_share(self, connected: Callable[[], bool]) -> Share:
        return Share(self, connected, time.monotonic() + self._overdraft.longest_wait)

    def take(self, share: Share, size: int) -> None:
        with self._lock:
            fits = self.held + size <= self._most
            is_small = share.size + size <= SMALL_BYTES
            if fits or is_small or self._overdrawn is share:
                self._add(share, size)
                return
        try:
            self._overdraft.enter(share.connected, share.deadline)
        except Overloaded:
            reason = f"other requests fill bodies_bytes, {self._most}, and none made room in time"
            raise Overloaded(f"too many large requests: {reason}") from None
        with self._lock:
            self._overdrawn = share
            self._add(share, size)

    def give_back(self, share: Share) -> None:
        with self._lock:
            self._add(share, -share.size)

    def _add(self, share: Share, size: int) -> None:
        share.size += size
        self.held += size
        if self._overdrawn is None:
            return
        if self.held <= self._most or self._overdrawn.size == 0:
            self._overdrawn = None
            self._overdraft.leave()


class Share:
    """What one body holds of the budget."""

    def __init__(self, budget: Budget, connected: Callable[[], bool], deadline: float) -> None:
        self._budget = budget
        self.connected = connected
        self.deadline = deadline  # for all its waits together
        self.size = 0

    def grow(self, size: int) -> None:
        """Wait for room, or raise without it."""
        self._budget.take(self, size)

    def release(self) -> None:
        if self.size:
            self._budget.give_back(self)
