"""SIGHUP: replace the replicas one at a time, so that no call fails.

For each replica: start a new engine at a new address, wait until it is ready, wait until every
worker has reached it, and only then let the old one drain. Only the main thread uses this module.
"""

from __future__ import annotations

import copy
import itertools
import logging
import math
import threading
import time
from typing import Callable, Iterator, Sequence

from .child import Child
from .places import Place

logger = logging.getLogger(__name__)

REACH_WAIT = 30.0  # seconds for every worker to reach an engine that is ready
DRAIN_TIMEOUT = 300.0  # seconds for an old engine's calls, unless --drain-timeout is given

Steps = Iterator[None]  # a generator that yields whenever it has to wait


class Rollout:
    def __init__(
        self, replicas: Sequence[Place], asked: threading.Event, is_reached: Callable[[str], bool]
    ) -> None:
        """`is_reached(address)` tells whether every worker finds the engine there fit for work."""
        self.extra: Child | None = None  # the engine that fills no place: the new one, then the old
        self._replicas = replicas
        self._asked = asked
        self._is_reached = is_reached
        self._serial_numbers = itertools.count(1)

    def steps(self) -> Steps:
        """It never ends. A SIGHUP during a rollout starts over, as the code may be newer still."""
        while True:
            while self._asked.is_set():
                self._asked.clear()
                yield from self._replace_all()
            yield

    def _replace_all(self) -> Steps:
        logger.info("replacing the engines, one at a time")
        for place in self._replicas:
            args = copy.copy(place.child.args)
            args.bind = f"ipc://{args.directory}/new{next(self._serial_numbers)}"
            new = self.extra = place.start_child(args)
            # A model may take any time to load. Another SIGHUP ends the wait.
            deadline = math.inf
            while new.poll() is None and not self._is_reached(args.bind):
                if new.is_ready:
                    deadline = min(deadline, time.monotonic() + REACH_WAIT)
                if self._asked.is_set() or time.monotonic() > deadline:
                    logger.warning("the old engines stay: the new %s was not reached", new.name)
                    yield from self._retire(new)
                    return
                yield
            if new.status is not None:
                logger.error("the old engines stay: the new %s %s", new.name, new.how_it_ended())
                self.extra = None
                return
            old = place.child
            place.fill(new)
            yield from self._retire(old)
            logger.info("the %s is replaced", place.name)
        logger.info("every engine is replaced")

    def _retire(self, engine: Child) -> Steps:
        self.extra = engine
        drain_timeout = engine.args.drain_timeout
        if drain_timeout is None:
            drain_timeout = DRAIN_TIMEOUT
        engine.stop(drain_timeout if engine.is_ready else 0)
        while engine.poll() is None:
            yield
        self.extra = None
