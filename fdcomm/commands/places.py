"""Keep a child process running: restart it when it dies, and give up when it can't start.

Only the main thread uses this module. The caller passes the time in.
"""

from __future__ import annotations

import logging
from argparse import Namespace

from ..errors import Error
from ..limits import Limits
from .child import Child
from .directory import PrivateDirectory

logger = logging.getLogger(__name__)

FIRST_BACK_OFF = 0.1  # seconds before a restart. Each death doubles it
LONGEST_BACK_OFF = 1.6
STEADY_AFTER = 30.0  # seconds of service, after which the back-off starts again
MOST_DEATHS = 5  # with no child getting ready in between, so that no request can cause them
RECONNECT_WAIT = 3.0  # seconds that a worker may need to reach an engine that is well


class Place:
    """One place for an engine or a worker, and the child that fills it now."""

    def __init__(self, name: str, command: str, args: Namespace, home: PrivateDirectory) -> None:
        self.name = name
        self.has_served = False
        self._command = command
        self._home = home
        self._deaths = 0
        self._back_off = FIRST_BACK_OFF
        self.fill(self.start_child(args))

    def start_child(self, args: Namespace) -> Child:
        self._home.check()
        return Child(self.name, self._command, args)

    def fill(self, child: Child) -> None:
        self.child = child
        self._ready_at: float | None = None
        self._restart_at: float | None = None
        self._healthy_at: float | None = None

    def tend(self, now: float, may_give_up: bool) -> None:
        """Call this often. It raises when restarting is of no use."""
        if self._restart_at is not None:
            if now >= self._restart_at:
                self.fill(self.start_child(self.child.args))
            return
        status = self.child.poll()
        if self._ready_at is None and "ready" in self.child.said:
            self._ready_at = now
            self.has_served = True
            self._deaths = 0
        if status is None:
            return
        how = self.child.how_it_ended()
        if status > 0 and not self.has_served:
            raise Error(
                self.child.said.get("failure", f"the {self.name} {how} before it was ready")
            )
        self._deaths += 1
        if self._deaths >= MOST_DEATHS and may_give_up:
            raise Error(f"the {self.name} died {self._deaths} times in a row: it {how}")
        if self._ready_at is not None and now - self._ready_at >= STEADY_AFTER:
            self._back_off = FIRST_BACK_OFF
        logger.warning("the %s %s, and restarts in %g s", self.name, how, self._back_off)
        self._restart_at = now + self._back_off
        self._back_off = min(2 * self._back_off, LONGEST_BACK_OFF)

    def watch_health(self, now: float, reports: set[str], patience: float) -> None:
        """End an engine that has been unhealthy for `patience` seconds. `tend` then restarts it.

        `reports` are how the workers find it. The best one counts, as the trouble may be a
        worker's own. A model may take any time to load.
        """
        is_unhealthy = self.child.is_ready and reports and not reports & {"fit", "draining"}
        if not is_unhealthy or self._healthy_at is None:
            self._healthy_at = now
            return
        if "failing with requests open" in reports:
            return  # one of them may be making progress
        fault = next(fault for fault in ("failing", "stalled", "frozen") if fault in reports)
        if fault == "frozen":
            patience = max(patience, RECONNECT_WAIT)
        if now - self._healthy_at < patience:
            return
        logger.warning("the %s has been %s for %g s, and is ended", self.name, fault, patience)
        self._healthy_at = now
        if fault == "failing":
            self.child.stop(Limits.drain_timeout)  # a request may have come since the report
        else:
            self.child.kill()
