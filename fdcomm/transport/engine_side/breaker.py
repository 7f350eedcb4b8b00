"""A circuit breaker: whether the engine fails all that it is given. `/health` goes by it.

No socket, thread or clock. It is called with the time, and with the Server's lock held.
"""

from __future__ import annotations

from ...limits import FAILING_AFTER, FAILING_FOR


class Breaker:
    """It closes again with time, as a load balancer sends an unhealthy engine no call to pass."""

    def __init__(self) -> None:
        self.failed: set[str] = set()  # the calls that have raised since the last good output
        self._failed_at = 0.0

    def on_failure(self, call: str, now: float) -> None:
        if len(self.failed) < FAILING_AFTER:
            self.failed.add(call)
        self._failed_at = now

    def is_open(self, now: float) -> bool:
        return len(self.failed) >= FAILING_AFTER and now - self._failed_at < FAILING_FOR
