"""SIGHUP: replace the replicas one at a time, so that no call fails.

For each replica: start a new engine at a new address, wait until it is ready, wait until every
worker has reached it, and only then let the old one drain. Only the main thread uses this module.
"""

from __future__ import annotations

import itertools
import logging
import time
from typing import Callable, Iterator, Sequence

from .child import Child
from .parent import EXIT_WAIT
from .places import Place, log_findings

logger = logging.getLogger(__name__)

REACH_WAIT = 30.0  # seconds for every worker to reach an engine that is ready
DRAIN_TIMEOUT = 300.0  # seconds for an old engine's calls, unless --drain-timeout is given

Steps = Iterator[None]  # a generator that yields whenever it has to wait


class Rollout:
    def __init__(
        self,
        replicas: Sequence[Place],
        is_reached: Callable[[str], bool],
        drain_timeout: float | None,
    ) -> None:
        """`is_reached(address)` tells whether every worker finds the engine there fit for work."""
        self.extra: Child | None = None  # the engine that fills no place: the new one, then the old
        self._replicas = replicas
        self._is_reached = is_reached
        self._drain_timeout = DRAIN_TIMEOUT if drain_timeout is None else drain_timeout
        self._is_asked = False
        self._steps: Steps = iter(())
        self._serial_numbers = itertools.count(1)
        self.is_busy = False

    def ask(self) -> None:
        """One that is under way starts over, since the code may have changed again."""
        self._is_asked = True
        if not self.is_busy:
            self.is_busy = True
            self._steps = self._run()

    def tend(self) -> None:
        next(self._steps, None)

    def _run(self) -> Steps:
        while self._is_asked:
            self._is_asked = False
            yield from self._replace_all()
        self.is_busy = False

    def _replace_all(self) -> Steps:
        logger.info("replacing the engines, one at a time")
        for place in self._replicas:
            if self._is_asked:
                return
            address = f"ipc://{place.args['directory']}/new{next(self._serial_numbers)}"
            new = place.start_child({**place.args, "bind": address})
            self.extra = new
            yield from self._wait_for(new)
            if not (new.is_ready and self._is_reached(address)):
                self._say_why_not(place, new)
                yield from self._retire(new)
                return
            old = place.child
            place.fill(new)
            yield from self._retire(old)
            logger.info("the %s is replaced", place.name)
        logger.info("every engine is replaced")

    def _wait_for(self, new: Child) -> Steps:
        """A model may take any time to load. Another SIGHUP ends the wait."""
        while new.poll() is None and not new.is_ready and not self._is_asked:
            yield
        deadline = time.monotonic() + REACH_WAIT
        while new.poll() is None and new.is_ready and time.monotonic() < deadline:
            if self._is_reached(new.args["bind"]):
                return
            yield

    def _say_why_not(self, place: Place, new: Child) -> None:
        if new.status is not None:
            log_findings(f"new {place.name}", new)
            reason = new.said.get("failure") or f"it {new.how_it_ended()}"
        elif new.is_ready:
            reason = f"not every worker reached it in {REACH_WAIT:g} s"
        else:
            reason = "it was still loading when another SIGHUP came"
        logger.error("the new %s is given up, and the old engines stay: %s", place.name, reason)

    def _retire(self, engine: Child) -> Steps:
        self.extra = engine
        engine.tell(drain_timeout=self._drain_timeout)
        deadline = time.monotonic() + self._drain_timeout + EXIT_WAIT
        while engine.poll() is None:
            if not engine.is_ready or time.monotonic() > deadline:
                engine.kill()
            yield
        self.extra = None
