"""Tells the operator where the engine's code is, when it blocks.

The watchdog has a thread of its own, which only reads what the other threads publish.
"""

from __future__ import annotations

import logging
import sys
import threading
import time
import traceback
from typing import Callable

from .base import Engine
from .threads import ThreadedEngine

logger = logging.getLogger(__name__)

# All in seconds
BLOCKED_AFTER = 5.0  # without progress, before a warning
LOOK_INTERVAL = 0.5
QUIET_TIME = 60.0  # after a warning, or a model whose every step is slow floods the log


class Watchdog(threading.Thread):
    """Watches the thread that makes it, or a function's pool of threads."""

    def __init__(self, engine: Engine, report: Callable[..., None]) -> None:
        super().__init__(name="fdcomm-watchdog", daemon=True)
        self._engine = engine
        self._report = report
        self._runner_thread = threading.get_ident()
        self._due = time.monotonic()
        self._finished = threading.Event()

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *exception: object) -> None:
        self._finished.set()
        self.join(LOOK_INTERVAL)

    def expect_progress(self, after: float) -> None:
        """The runner is not blocked, and means to wait for this long at most."""
        self._due = time.monotonic() + after

    def run(self) -> None:
        warned_of = None
        quiet_until = 0.0
        pause = LOOK_INTERVAL
        while not self._finished.wait(pause):
            now = time.monotonic()
            thread_id, since = self._runner_thread, self._due
            if isinstance(self._engine, ThreadedEngine):
                thread_id, since = self._engine.last_progress() or (thread_id, now)
                # The server sees for itself when the runner is stuck, but not when a pool is.
                self._report(stalled_for=max(now - since, 0))
            else:
                pause = max(min(since, now) + BLOCKED_AFTER - now, LOOK_INTERVAL)
            if now - since >= BLOCKED_AFTER and since != warned_of and now >= quiet_until:
                _warn(thread_id, now - since)
                warned_of = since
                quiet_until = now + QUIET_TIME


def _warn(thread_id: int, seconds: float) -> None:
    frame = sys._current_frames().get(thread_id)
    logger.warning(
        "the engine has been blocked for %.0f s, and other requests wait: "
        "do less in one step, or give a function that blocks more --threads\n%s",
        seconds,
        "".join(traceback.format_stack(frame)).rstrip() if frame else "",
    )
