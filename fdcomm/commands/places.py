"""Keep a child process running: restart it when it dies, and give up when it can't start.

Only the main thread uses this module. The caller passes the time in.
"""

from __future__ import annotations

import logging
import math
from argparse import Namespace

from ..errors import Error
from ..limits import Limits
from .child import Child

logger = logging.getLogger(__name__)

FIRST_GAP = 0.1  # the least seconds from one restart to the next. It doubles with each restart
LONGEST_GAP = 1.6
STEADY_AFTER = 30.0  # seconds with no restart, after which the gap starts over
MOST_DEATHS = 5  # with no child getting ready in between, so that no request can cause them
RECONNECT_WAIT = 3.0  # seconds that a worker may need to reach an engine that is well


class Place:
    """One place for an engine or a worker, and the child that fills it now."""

    def __init__(self, name: str, command: str, args: Namespace) -> None:
        self.name = name
        self.child = Child(name, command, args)
        self.extra: Child | None = None  # during a rollout: the new engine, and then the old
        self.has_served = False
        self._command = command
        self._deaths = 0
        self._restarted_at = -math.inf
        self._gap = FIRST_GAP
        self._healthy_at = 0.0

    def tend(self, now: float, may_give_up: bool) -> None:
        """Call this often. It raises when restarting is of no use."""
        status = self.child.poll()
        if "ready" in self.child.said:
            self.has_served = True
            self._deaths = 0
        if status is None or now < self._restarted_at + self._gap:
            return
        how = self.child.how_it_ended()
        if status > 0 and not self.has_served:
            raise Error(
                self.child.said.get("failure", f"the {self.name} {how} before it was ready")
            )
        self._deaths += 1
        if self._deaths >= MOST_DEATHS and may_give_up:
            raise Error(f"the {self.name} died {self._deaths} times in a row: it {how}")
        logger.warning("the %s %s, and restarts", self.name, how)
        was_steady = now > self._restarted_at + STEADY_AFTER
        self._gap = FIRST_GAP if was_steady else min(2 * self._gap, LONGEST_GAP)
        self._restarted_at = now
        self.child = Child(self.name, self._command, self.child.args)

    def watch_health(self, now: float, reports: set[str], patience: float) -> None:
        """End an engine that has been unhealthy for `patience` seconds. `tend` then restarts it.

        `reports` are how the workers find it. The best one counts, as the trouble may be a
        worker's own. A model may take any time to load.
        """
        is_unhealthy = self.child.is_ready and reports and not reports & {"fit", "draining"}
        if not is_unhealthy:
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


def children_of(places: list[Place]) -> list[Child]:
    return [child for place in places for child in (place.child, place.extra) if child]
