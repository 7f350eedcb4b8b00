"""A client's verdict on its engine. Rules only: the caller passes the time in and holds the lock."""

from __future__ import annotations

from ...errors import Error, Unavailable
from ...limits import Limits
from ..wire import Message

IDLE_SYNC = 2.0  # seconds between syncs while nothing is open


class Health:
    def __init__(self, address: str, limits: Limits) -> None:
        self._address = address
        self._limits = limits
        self.down_since: float | None = None  # of the link that has been down longest
        self.handshake_failed = False
        self.refusal: Error | None = None
        self.served = False  # a status has come, so the route down works
        self.asked_at: float | None = None  # the oldest sync that has no answer
        self.load = 0
        self.message_bytes = limits.message_bytes
        self._step_age = 0.0
        self.draining = False
        self.lease = limits.lease

    def on_status(self, status: Message) -> None:
        self.served, self.asked_at = True, None
        self.load = int(status.get("load", 0))
        self.message_bytes = min(
            int(status.get("message_bytes", self.message_bytes)), self._limits.message_bytes
        )
        self._step_age = float(status.get("step_age", 0))
        self.draining = bool(status.get("draining"))
        self.lease = float(status.get("lease", self.lease))

    def start_over(self, refusal: Error | None = None) -> None:
        """Count as a new client: one that has just been refused, or one that may ask again."""
        self.refusal, self.served, self.asked_at = refusal, False, None

    def idle_sync_interval(self) -> float:
        """Rare, unless the engine needs watching."""
        if (
            not self.served
            or self.asked_at is not None
            or self._step_age > self._limits.sync_interval
        ):
            return 0.0
        return min(IDLE_SYNC, self.lease / 4)

    def outage(self, now: float) -> Error | None:
        """Why nothing can reach the engine or come back, once that has gone on too long to wait out."""
        if self.refusal is not None:
            return self.refusal
        patience = self._limits.grace if self.served else self._limits.connect_timeout
        if self.down_since is not None and now - self.down_since > patience:
            if self.handshake_failed:
                return Unavailable(
                    f"the handshake with {self._address} fails: the engine is frozen, or its secret "
                    "(FDCOMM_SECRET) is not the same as this client's"
                )
            return Unavailable(f"no engine is reachable at {self._address}")
        return None

    def unfit_for_work(self, now: float, status_is_current: bool) -> Error | None:
        """Why a new request would be in vain, though the open ones may yet finish."""
        if self.draining and status_is_current:
            return Unavailable(f"the engine at {self._address} is shutting down")
        if (
            max(self._step_age if status_is_current else 0, self._silence(now))
            > self._limits.stall_timeout
        ):
            return Unavailable(
                f"the engine at {self._address} has been stuck for over {self._limits.stall_timeout} s"
            )
        return None

    def _silence(self, now: float) -> float:
        return 0.0 if self.asked_at is None else now - self.asked_at
