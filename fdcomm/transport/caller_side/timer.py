"""The one timeout of a stream.

Whoever waits for outputs counts the time: an iterator its own waits, and the I/O thread those of a
callback. So time passes only while somebody wants an output and none comes.
"""

from __future__ import annotations

import math
import time

from ...errors import Timeout


class Timer:
    def __init__(self, timeout: float, total_timeout: float = 0) -> None:
        self._timeout = timeout
        self._total_timeout = total_timeout
        self._ends_at = time.monotonic() + total_timeout if total_timeout else math.inf
        self._progress = -1  # when `_waited` was last set to zero
        self._waited = 0.0

    def add_wait(self, seconds: float, progress: int) -> None:
        """Count a wait, unless `progress` has moved since the last one."""
        if progress == self._progress:
            self._waited += seconds
        else:
            self._progress = progress
            self._waited = 0.0

    def seconds_left(self) -> float:
        return max(min(self._timeout - self._waited, self._ends_at - time.monotonic()), 0)

    def total_expiry(self) -> Timeout | None:
        if time.monotonic() >= self._ends_at:
            return Timeout(f"the request took too long: total_timeout is {self._total_timeout} s")
        return None

    def expiry(self) -> Timeout | None:
        expiry = self.total_expiry()
        if expiry is None and self._waited >= self._timeout:
            return Timeout(f"the engine sent no output for {self._timeout} s")
        return expiry
