"""Keep a child process running: restart it when it dies, and give up when that is of no use.

Only the main thread uses this module.
"""

from __future__ import annotations

import logging
import time
from typing import Any

from ..errors import Error
from .child import Child
from .directory import PrivateDirectory

logger = logging.getLogger(__name__)

FIRST_BACK_OFF = 0.1  # seconds before a restart; it doubles with each death in a row
LONGEST_BACK_OFF = 1.6
MOST_DEATHS = 5  # in a row; then the parent gives up
MOST_DEATHS_AT_WORK = 20  # the same with requests running, since one bad request comes many times
STEADY_AFTER = 30.0  # seconds of service that end a row of deaths, as a finished request does
IDS_LOGGED = 32  # of the requests that were running


class DirectoryDamaged(Exception):
    """No child can start in the private directory, so everything must start again in a new one."""


class Place:
    """One place for an engine or a worker, and the child that fills it now."""

    def __init__(
        self, name: str, command: str, args: dict[str, Any], directory: PrivateDirectory
    ) -> None:
        self.name = name
        self.args = args
        self.has_served = False
        self._command = command
        self._directory = directory
        self._deaths: list[bool] = []  # the row of deaths: whether requests were running at each
        self.fill(self.start_child(args))

    def start_child(self, args: dict[str, Any]) -> Child:
        if not self._directory.is_intact():
            raise DirectoryDamaged
        return Child(self.name, self._command, args)

    def fill(self, child: Child) -> None:
        self.child = child
        self.args = child.args
        self._ready_at: float | None = None
        self._restart_at: float | None = None
        self._unhealthy_since: float | None = None
        self._was_put_down = False

    def tend(self, may_give_up: bool) -> None:
        """Call this often. It raises when restarting is of no use."""
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self.fill(self.start_child(self.args))
            return
        status = self.child.poll()
        if self._ready_at is None and "ready" in self.child.said:
            self._ready_at = now
            self.has_served = True
        if status is not None:
            self._plan_restart(status, now, may_give_up)

    def note_health(self, is_healthy: bool, patience: float) -> None:
        """Kill a child that has been unhealthy for `patience` seconds. `tend` then replaces it."""
        now = time.monotonic()
        if is_healthy or not self.child.is_ready:
            self._unhealthy_since = None
        elif self._unhealthy_since is None:
            self._unhealthy_since = now
        elif now - self._unhealthy_since >= patience and not self._was_put_down:
            logger.warning("the %s has been unhealthy for %g s, and is killed", self.name, patience)
            self._was_put_down = True
            self.child.kill()

    def _plan_restart(self, status: int, now: float, may_give_up: bool) -> None:
        how = self.child.how_it_ended()
        failure = self.child.said.get("failure", "")
        log_findings(self.name, self.child)
        if status > 0 and not self.has_served:
            raise Error(failure or f"the {self.name} {how} before it was ready")
        if self._directory.path in failure:  # such as a file in the way of its socket
            raise DirectoryDamaged
        self._count_death(now)
        deaths = len(self._deaths)
        is_hopeless = self._deaths.count(False) >= MOST_DEATHS or deaths >= MOST_DEATHS_AT_WORK
        if is_hopeless and may_give_up:
            reason = failure or f"it {how}"
            raise Error(f"the {self.name} died {deaths} times in a row: {reason}")
        delay = min(FIRST_BACK_OFF * 2 ** (deaths - 1), LONGEST_BACK_OFF)
        reason = f": {failure}" if failure else ""
        logger.warning("the %s %s, and restarts in %g s%s", self.name, how, delay, reason)
        self._restart_at = now + delay

    def _count_death(self, now: float) -> None:
        findings = self.child.findings
        was_steady = self._ready_at is not None and now - self._ready_at > STEADY_AFTER
        if was_steady or findings.finished_a_request or self._was_put_down:
            self._deaths.clear()
        self._deaths.append(bool(findings.running))
        del self._deaths[:-MOST_DEATHS_AT_WORK]


def log_findings(name: str, child: Child) -> None:
    """Say what a dead child was doing."""
    running = child.findings.running
    if running:
        ids = " ".join(running[:IDS_LOGGED])
        logger.error("the %s died with %d running: %s", name, len(running), ids)
    if child.findings.stacks:
        logger.error("the %s crashed: %s", name, child.findings.stacks)
