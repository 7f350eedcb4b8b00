"""Settings of the whole process that make it faster. A library must not make them; the commands do.

Only the main thread uses this module.
"""

from __future__ import annotations

import contextlib
import gc
import os
import random
import sys
import threading
import time

LOOK_INTERVAL = 1.0  # seconds between looks at how busy the cores are
WORTH_MOVING = 0.3  # of a core's time


def collect_garbage_less() -> None:
    """A step of 256 tokens makes enough objects to start the collector, and none of them is in a cycle."""
    gc.collect()  # or what loading a model left behind would stay for ever
    gc.freeze()
    gc.set_threshold(20_000)


class OneCore:
    """Keeps an endpoint's threads together on one core, and moves them when another is freer.

    The GIL lets one of them run at a time, so a second core adds only the cost of moving their data
    between caches. The main thread stays free, because the processes that it starts would inherit
    its core. So does libzmq's, which needs no GIL.
    """

    def __init__(self, wanted: bool) -> None:
        has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
        self._cores: list[int] = []
        if wanted and has_gil and sys.platform == "linux":
            with contextlib.suppress(OSError):  # a sandbox may refuse
                self._cores = sorted(os.sched_getaffinity(0))
        self._looked_at, self._used, self._idle = (
            time.monotonic(),
            time.process_time(),
            self._idle_seconds(),
        )
        if len(self._cores) > 1:
            self._move_to(self._cores[os.getpid() % len(self._cores)])

    def tend(self) -> None:
        """Call this at least once a second."""
        now, used = time.monotonic(), time.process_time()
        elapsed = now - self._looked_at
        if len(self._cores) < 2 or elapsed < LOOK_INTERVAL:
            return
        ours = used - self._used
        self._looked_at, self._used = now, used
        if ours < 0.05 * elapsed:
            self._idle = {}  # with so little to do, one core is as good as another
            return
        before, self._idle = self._idle, self._idle_seconds()
        room = {core: self._idle[core] - before[core] for core in self._idle.keys() & before.keys()}
        if self._core in room:
            room[self._core] += ours
            freest = max(room, key=room.__getitem__)
            # By the toss of a coin, or two workers that share a core would move together for ever.
            if room[freest] > room[self._core] + WORTH_MOVING * elapsed and random.random() < 0.5:
                self._move_to(freest)

    def _move_to(self, core: int) -> None:
        """A connection's thread inherits the core of the thread that accepts."""
        self._core = core
        for thread in threading.enumerate():
            if thread.native_id and thread is not threading.main_thread():
                with contextlib.suppress(OSError):  # it has just ended
                    os.sched_setaffinity(thread.native_id, {core})

    def _idle_seconds(self) -> dict[int, float]:
        with contextlib.suppress(OSError), open("/proc/stat") as lines:
            rows = {row[0]: row for row in map(str.split, lines)}
            tick = os.sysconf("SC_CLK_TCK")
            return {
                core: int(rows[f"cpu{core}"][4]) / tick
                for core in self._cores
                if f"cpu{core}" in rows
            }
        return {}
