"""What a Server finds when it is given a store: a Dispatcher that saves, and a thread for it.

The thread alone touches the disk. It holds the Server's lock only while it looks at memory.
"""

from __future__ import annotations

import logging
import os
import threading
import time
from typing import Any, Callable

from ..errors import Error
from ..transport.clock import PatientClock
from ..transport.io_thread import start_thread
from .keeper import Keeper

logger = logging.getLogger(__name__)

SWEEP_INTERVAL = 1.0  # seconds between looks for what has expired, and for engines that are gone
LOOK_INTERVAL = 4.0  # the same while there is no database yet, which another engine may make
CLOSE_WAIT = 1.0  # seconds that close() gives the last writes


class Store:
    def __init__(
        self,
        directory: str | os.PathLike[str],
        changed: threading.Condition,
        clock: PatientClock,
        flush: Callable[[float], None],
        *arguments: Any,
    ) -> None:
        """`changed` has the Server's lock, held by the caller. `arguments` are a Dispatcher's."""
        self._directory = directory
        self._changed = changed
        self._clock = clock
        self._flush = flush
        self._is_open = True
        self._last_fault = ""
        self.dispatcher = Keeper(directory, changed, clock.now, *arguments)
        self._thread = start_thread("fdcomm-store", self._run)

    def close(self) -> None:
        with self._changed:
            self._is_open = False
        self.dispatcher.has_work.set()
        self._thread.join(CLOSE_WAIT)
        if self._thread.is_alive():
            logger.error("the store %s took over %g s to close", self._directory, CLOSE_WAIT)

    def _run(self) -> None:
        keeper = self.dispatcher
        swept_at = -LOOK_INTERVAL  # so the first sweep is at once
        while self._is_open:
            interval = LOOK_INTERVAL if keeper.folder.database is None else SWEEP_INTERVAL
            keeper.has_work.wait(swept_at + interval - time.monotonic())
            keeper.has_work.clear()
            if time.monotonic() >= swept_at + interval:
                swept_at = time.monotonic()
                self._attempt(keeper.sweep)
            self._attempt(keeper.work)
        self._attempt(keeper.work)
        self._attempt(keeper.folder.close)

    def _attempt(self, task: Callable[[], None]) -> None:
        """Then send whatever it has made ready."""
        try:
            task()
        except Exception as error:
            if str(error) != self._last_fault:
                is_a_bug = not isinstance(error, Error)
                logger.error("%s: %s", self._directory, error, exc_info=is_a_bug)
            self._last_fault = str(error)
        with self._changed:
            if self._is_open:
                self._flush(self._clock.now())
                self._changed.notify(len(self.dispatcher.queue))
