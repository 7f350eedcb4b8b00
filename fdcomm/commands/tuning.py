"""Settings of the whole process that make it faster. A library must not make them; the commands do.

Only the main thread uses this module.
"""

from __future__ import annotations

import contextlib
import gc
import os
import resource
import sys
import threading

DESCRIPTORS = 65536
M_ARENA_MAX = -8  # from glibc's malloc.h


def allow_many_descriptors() -> None:
    """Each HTTP connection takes one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, DESCRIPTORS)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def collect_garbage_less() -> None:
    """A step of 256 tokens makes enough objects to start the collector, and none is in a cycle."""
    gc.collect()  # or what loading a model left behind would stay for ever
    gc.freeze()
    gc.set_threshold(20_000)


def share_freed_memory() -> None:
    """glibc gives threads separate heaps, and each keeps the large bodies that were freed in it.

    Under the GIL the threads gain nothing from that.
    """
    if _is_linux_with_gil():
        with contextlib.suppress(ImportError, OSError, AttributeError):  # no ctypes, or not glibc
            import ctypes

            ctypes.CDLL(None).mallopt(M_ARENA_MAX, 2)


def _is_linux_with_gil() -> bool:
    return sys.platform == "linux" and bool(getattr(sys, "_is_gil_enabled", lambda: True)())


def keep_to_one_core(number: int) -> None:
    """Put an endpoint's threads, and so those that they start, on the core that `number` picks.

    The GIL lets one of them run at a time, so a second core adds only the cost of moving their data
    between caches. The main thread stays free, because the processes that it starts would inherit
    its core. So does libzmq's, which needs no GIL. The threads also take longer turns.
    """
    if not _is_linux_with_gil():
        return
    # Each thread that waits for the GIL wakes once in this time, and a burst has hundreds waiting.
    sys.setswitchinterval(0.02)
    with contextlib.suppress(OSError):  # a sandbox may refuse
        cores = sorted(os.sched_getaffinity(0))
        for thread in threading.enumerate():
            if len(cores) > 1 and thread.native_id and thread is not threading.main_thread():
                _pin(thread.native_id, cores[number % len(cores)])


def _pin(thread_id: int, core: int) -> None:
    with contextlib.suppress(OSError):  # it has just ended
        os.sched_setaffinity(thread_id, {core})
        # A thread that wakes must not push aside the one that woke it, which still has the GIL.
        if os.sched_getscheduler(thread_id) == os.SCHED_OTHER:  # any other is the operator's choice
            os.sched_setscheduler(thread_id, os.SCHED_BATCH, os.sched_param(0))
