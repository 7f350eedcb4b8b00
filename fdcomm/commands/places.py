"""Keep a child process running: restart it when it dies, and give up when that is of no use.

Only the main thread uses this module. The caller passes the time in.
"""

from __future__ import annotations

import logging
from argparse import Namespace

from ..errors import Error
from .child import Child
from .directory import DirectoryDamaged, PrivateDirectory

logger = logging.getLogger(__name__)

FIRST_BACK_OFF = 0.1  # seconds before a restart; it doubles with each that fails, up to 1.6
MOST_DEATHS = 5  # in a row, with no child getting ready in between; then the parent gives up


class Place:
    """One place for an engine or a worker, and the child that fills it now."""

    def __init__(self, name: str, command: str, args: Namespace, home: PrivateDirectory) -> None:
        self.name = name
        self.has_served = False
        self._command = command
        self._home = home
        self._deaths = 0
        self.fill(self.start_child(args))

    def start_child(self, args: Namespace) -> Child:
        if not self._home.is_intact():
            raise DirectoryDamaged
        return Child(self.name, self._command, args)

    def fill(self, child: Child) -> None:
        self.child = child
        self._restart_at: float | None = None
        self._healthy_at: float | None = None
        self._is_leaving = False

    def tend(self, now: float, may_give_up: bool) -> None:
        """Call this often. It raises when restarting is of no use."""
        if self._restart_at is not None:
            if now >= self._restart_at:
                self.fill(self.start_child(self.child.args))
            return
        status = self.child.poll()
        if "ready" in self.child.said:
            self.has_served = True
            self._deaths = 0
        if status is not None:
            self._restart_at = now + self._back_off(status, may_give_up)

    def _back_off(self, status: int, may_give_up: bool) -> float:
        how = self.child.how_it_ended()
        failure = self.child.said.get("failure", "")
        if status > 0 and not self.has_served:
            raise Error(failure or f"the {self.name} {how} before it was ready")
        if self._home.path in failure:  # such as a file in the way of its socket
            raise DirectoryDamaged
        self._deaths += 1
        if self._deaths >= MOST_DEATHS and may_give_up:
            reason = failure or f"it {how}"
            raise Error(f"the {self.name} died {self._deaths} times in a row: {reason}")
        doublings = min(self._deaths, MOST_DEATHS) - 1
        delay: float = FIRST_BACK_OFF * 2**doublings
        reason = f": {failure}" if failure else ""
        logger.warning("the %s %s, and restarts in %g s%s", self.name, how, delay, reason)
        return delay

    def watch_health(self, now: float, reports: set[str], patience: float, drain: float) -> None:
        """End an engine that has been unhealthy for `patience` seconds. `tend` then restarts it.

        `reports` are how the workers that can hear it find it. A worker's own trouble makes no
        report, and one good report outweighs the rest.
        """
        fault = self._fault(reports)
        if fault is None or self._healthy_at is None:
            self._healthy_at = now
        if fault is None or now - self._healthy_at < patience:
            return
        if not self._is_leaving:
            logger.warning("the %s has been %s for %g s, and is ended", self.name, fault, patience)
        if fault != "failing":
            self.child.kill()
        elif not self._is_leaving:
            self.child.stop(drain)  # it still runs, so a slow request may yet succeed
        self._is_leaving = True

    def _fault(self, reports: set[str]) -> str | None:
        if not self.child.is_ready:
            return None  # a model may take any time to load
        if self.child.is_frozen:
            return "frozen"
        if not reports or not reports <= {"stalled", "failing"}:
            return None
        return "failing" if "failing" in reports else "stalled"
