"""Settings of the whole process that make it faster. A library must not make them; the commands do.

Only the main thread uses this module.
"""

from __future__ import annotations

import contextlib
import gc
import os
import random
import resource
import sys
import threading
import time

DESCRIPTORS = 65536
M_ARENA_MAX = -8  # from glibc's malloc.h
LOOK_INTERVAL = 1.0  # seconds between looks at how busy the cores are
WORTH_LOOKING = 0.05  # of a core's time: with less to do, one core is as good as another
WORTH_MOVING = 0.3  # of a core's time


def allow_many_descriptors() -> None:
    """Each HTTP connection takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, DESCRIPTORS)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def switch_threads_sooner() -> None:
    """A step in pure Python would otherwise keep the I/O thread waiting 5 ms for each message."""
    sys.setswitchinterval(0.0005)


def collect_garbage_less() -> None:
    """A step of 256 tokens makes enough objects to start the collector, and none is in a cycle."""
    gc.collect()  # or what loading a model left behind would stay for ever
    gc.freeze()
    gc.set_threshold(20_000)


def share_freed_memory() -> None:
    """glibc gives threads separate heaps, and each keeps the large bodies that were freed in it.

    Under the GIL the threads gain nothing from that.
    """
    if _has_gil() and sys.platform == "linux":
        with contextlib.suppress(ImportError, OSError, AttributeError):  # no ctypes, or not glibc
            import ctypes

            ctypes.CDLL(None).mallopt(M_ARENA_MAX, 2)


def _has_gil() -> bool:
    return bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def _wait_for_turns(thread_id: int) -> None:
    """A thread that wakes must not push aside the one that woke it, which still has the GIL."""
    if os.sched_getscheduler(thread_id) == os.SCHED_OTHER:  # any other is the operator's choice
        os.sched_setscheduler(thread_id, os.SCHED_BATCH, os.sched_param(0))


class OneCore:
    """Keeps an endpoint's threads together on one core, and moves them when another is freer.

    The GIL lets one of them run at a time, so a second core adds only the cost of moving their data
    between caches. The main thread stays free, because the processes that it starts would inherit
    its core. So does libzmq's, which needs no GIL.
    """

    def __init__(self, wanted: bool) -> None:
        self._cores: list[int] = []
        if wanted and _has_gil() and sys.platform == "linux":
            with contextlib.suppress(OSError):  # a sandbox may refuse
                self._cores = sorted(os.sched_getaffinity(0))
        self._looked_at = time.monotonic()
        self._used = time.process_time()
        self._idle = self._idle_seconds()
        if len(self._cores) > 1:
            self._move_to(self._cores[os.getpid() % len(self._cores)])

    def tend(self) -> None:
        """Call this at least once a second."""
        now = time.monotonic()
        elapsed = now - self._looked_at
        if len(self._cores) < 2 or elapsed < LOOK_INTERVAL:
            return
        used = time.process_time()
        ours = used - self._used
        self._looked_at = now
        self._used = used
        if ours < WORTH_LOOKING * elapsed:
            self._idle = {}
            return
        room = self._idle_since_last_look()
        if self._core not in room:
            return
        room[self._core] += ours
        freest = max(room, key=lambda core: room[core])
        gain = room[freest] - room[self._core]
        # By the toss of a coin, or two workers that share a core would move together for ever.
        if gain > WORTH_MOVING * elapsed and random.random() < 0.5:
            self._move_to(freest)

    def _move_to(self, core: int) -> None:
        """A connection's thread inherits the core of the thread that starts it."""
        self._core = core
        for thread in threading.enumerate():
            if thread.native_id and thread is not threading.main_thread():
                with contextlib.suppress(OSError):  # it has just ended
                    os.sched_setaffinity(thread.native_id, {core})
                    _wait_for_turns(thread.native_id)

    def _idle_since_last_look(self) -> dict[int, float]:
        before = self._idle
        self._idle = self._idle_seconds()
        return {core: idle - before[core] for core, idle in self._idle.items() if core in before}

    def _idle_seconds(self) -> dict[int, float]:
        """For how long each core has been idle since the machine started."""
        cores = {f"cpu{core}": core for core in self._cores}
        idle = {}
        with contextlib.suppress(OSError), open("/proc/stat") as lines:
            for line in lines:
                name, *ticks = line.split()
                if name in cores:
                    idle[cores[name]] = int(ticks[3]) / os.sysconf("SC_CLK_TCK")
        return idle
