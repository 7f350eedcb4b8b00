"""Tells the operator where the engine's code is, when it blocks.

The watchdog has a thread of its own, which only reads what the other threads publish.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import threading
import time
import traceback
from typing import Callable, Iterator

from .base import BusyThread

logger = logging.getLogger(__name__)

# All in seconds
BLOCKED_AFTER = 5.0  # without progress, before a warning
LOOK_INTERVAL = 1.0
QUIET_TIME = 60.0  # after a warning, or a model whose every step is slow floods the log


@contextlib.contextmanager
def watching(busy_thread: Callable[[], BusyThread | None]) -> Iterator[None]:
    """Warn once of each time that a thread stays busy for too long."""
    stopped = threading.Event()
    thread = threading.Thread(
        target=_watch, args=[busy_thread, stopped], name="fdcomm-watchdog", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        stopped.set()
        thread.join(LOOK_INTERVAL)


def _watch(busy_thread: Callable[[], BusyThread | None], stopped: threading.Event) -> None:
    warned_of = None
    while not stopped.wait(LOOK_INTERVAL):
        busy = busy_thread()
        if busy is None or busy == warned_of or time.monotonic() - busy.since < BLOCKED_AFTER:
            continue
        frame = sys._current_frames().get(busy.thread_id)
        logger.warning(
            "the engine has been blocked for %.0f s, and other requests wait: "
            "do less in one step, or give a function that blocks more --threads\n%s",
            time.monotonic() - busy.since,
            "".join(traceback.format_stack(frame)).rstrip() if frame else "",
        )
        warned_of = busy
        stopped.wait(QUIET_TIME)
