"""The commands keep an endpoint's threads on one core, and leave every other process free."""

import os
import signal
import sys

import pytest

from ..faults import proc
from ..support import HAS_GIL, Process, wait_until
from .support import serve

CORES = os.sched_getaffinity(0) if sys.platform == "linux" else set()
pytestmark = pytest.mark.skipif(
    len(CORES) < 2 or not HAS_GIL, reason="needs Linux, two cores and a GIL"
)


def confined(pid):
    """The cores of each of its threads that can't use them all."""
    every = [os.sched_getaffinity(int(thread)) for thread in os.listdir(f"/proc/{pid}/task")]
    return [cores for cores in every if cores != CORES]


def policies(pid):
    return {os.sched_getscheduler(int(thread)) for thread in os.listdir(f"/proc/{pid}/task")}


def test_a_restarted_engine_does_not_inherit_the_endpoints_core():
    with serve("tests.engines:count") as process:
        process.http()
        pinned = confined(process.pid)
        assert len(pinned) >= 2
        assert len(set().union(*pinned)) == 1
        assert os.SCHED_BATCH in policies(process.pid)
        (first,) = proc.children(process.pid)
        os.kill(first, signal.SIGKILL)
        (second,) = wait_until(lambda: proc.children(process.pid) - {first}, "a new engine")
        assert os.sched_getaffinity(second) == CORES
        assert os.sched_getscheduler(second) == os.SCHED_OTHER


def test_no_pin_leaves_every_thread_free(ipc):
    with Process("http", "--port", 0, "--connect", ipc, "--no-pin") as process:
        process.http()
        assert confined(process.pid) == []
        assert policies(process.pid) == {os.SCHED_OTHER}
