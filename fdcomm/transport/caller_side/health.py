"""A client's verdict on its engine.

No socket, thread or clock. It is called with the time, and with the session's lock held.
"""

from __future__ import annotations

from typing import Callable

from ...errors import Error, Unavailable, engine_lost
from ...limits import Limits
from ..wire import Fields

IDLE_SYNC = 2.0  # seconds between syncs while nothing is open


class Health:
    def __init__(self, address: str, limits: Limits, why_down: Callable[[], str]) -> None:
        self._address = address
        self._why_down = why_down
        self._limits = limits
        self.down_since: float | None = None  # of the link that has been down longest
        self._dialing_since: float | None = None  # as a new client, however its links flap
        self.refusal: Error | None = None
        self.served = False  # a status has come, so the engine can reach this client
        self.asked_at: float | None = None  # when the oldest sync that has no answer left

        # From the latest status
        self.load = 0
        self.message_bytes = limits.message_bytes
        self.lease = limits.lease
        self.has_store = False
        self.draining = False
        self.failing = False
        self.capabilities: list[str] = []
        self.model: str | None = None
        self._step_age = 0.0

    def on_status(self, status: Fields) -> None:
        self.served = True
        self.asked_at = None
        self.load = int(status.get("load", 0))
        engines_message_bytes = int(status.get("message_bytes", self.message_bytes))
        self.message_bytes = min(engines_message_bytes, self._limits.message_bytes)
        self.lease = float(status.get("lease", self.lease))
        self.has_store = bool(status.get("store"))
        self.draining = bool(status.get("draining"))
        self.failing = bool(status.get("failing"))
        self.capabilities = list(status.get("capabilities", ()))
        self.model = status.get("model")
        self._step_age = float(status.get("step_age", 0))

    def on_new_links(self, down_since: float | None) -> None:
        self.down_since = down_since
        self.asked_at = None
        if self._dialing_since is None:
            self._dialing_since = down_since

    def start_over(self, refusal: Error | None = None) -> None:
        """Count as a new client: one that has just been refused, or one that may ask again."""
        self.refusal = refusal
        self.served = False
        self.asked_at = None
        self._dialing_since = self.down_since

    def routine_sync_interval(self, is_busy: bool) -> float:
        """Long, unless the engine needs watching."""
        is_in_a_long_step = self._step_age > self._limits.sync_interval
        if not self.served or self.asked_at is not None or is_in_a_long_step:
            return 0.0
        at_third_tick = 2.5 * self._limits.sync_interval
        return min(at_third_tick if is_busy else IDLE_SYNC, self.lease / 4)

    def outage(self, now: float) -> Error | None:
        """Why nothing can reach the engine or come back, once that has lasted too long."""
        if self.refusal is not None:
            return self.refusal
        if self.down_since is None:
            return None
        if self.served or self._dialing_since is None:
            is_too_long = now - self.down_since > self._limits.grace
        else:
            is_too_long = now - self._dialing_since > self._limits.connect_timeout
        return engine_lost(self._why_down()) if is_too_long else None

    def unfit_for_work(self, now: float, status_is_current: bool) -> Error | None:
        """Why a new request would be in vain, though the open ones may yet finish."""
        if self.draining and status_is_current:
            return Unavailable(f"the engine at {self._address} is shutting down")
        longest = self._limits.stall_timeout
        if self.silent_for(now, status_is_current) > longest:
            return Unavailable(f"the engine at {self._address} has been stuck for over {longest} s")
        return None

    def silent_for(self, now: float, status_is_current: bool) -> float:
        """For how long the engine has left a sync unanswered, or its work undone."""
        step_age = self._step_age if status_is_current else 0
        unanswered_for = 0 if self.asked_at is None else now - self.asked_at
        return max(step_age, unanswered_for)
