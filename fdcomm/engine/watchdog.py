"""Tells the operator where the engine's code is, when it blocks.

The watchdog has a thread of its own, which only reads what the other threads publish.
"""

from __future__ import annotations

import logging
import math
import sys
import threading
import time
import traceback
from typing import Callable, NamedTuple

logger = logging.getLogger(__name__)

BLOCKED_AFTER = 5.0  # seconds without progress before a warning
LOOK_INTERVAL = 1.0  # seconds
QUIET_TIME = 60.0  # seconds between warnings, or a model whose every step is slow floods the log


class Activity(NamedTuple):
    """A thread that everything waits for, and when it last made progress."""

    thread_id: int
    since: float


class Watchdog:
    """A context manager. It warns once of an activity that lasts too long."""

    def __init__(self, current: Callable[[], Activity | None], hint: str) -> None:
        self._current = current
        self._hint = hint
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="fdcomm-watchdog", daemon=True)

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, *exception: object) -> None:
        self._stopped.set()
        self._thread.join(LOOK_INTERVAL)

    def _run(self) -> None:
        warned_of = None
        warned_at = -math.inf
        while not self._stopped.wait(LOOK_INTERVAL):
            activity = self._current()
            now = time.monotonic()
            if activity is None or activity == warned_of or now - warned_at < QUIET_TIME:
                continue
            if now - activity.since >= BLOCKED_AFTER:
                self._warn(activity.thread_id, now - activity.since)
                warned_of = activity
                warned_at = now

    def _warn(self, thread_id: int, seconds: float) -> None:
        frame = sys._current_frames().get(thread_id)
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        logger.warning(
            "the engine has been blocked for %.0f s, and other requests wait: %s\n%s",
            seconds,
            self._hint,
            stack.rstrip(),
        )
