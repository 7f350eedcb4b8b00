"""The commands keep an endpoint's threads on one core, and leave every other process free."""

import os
import signal
import sys
from types import SimpleNamespace

import pytest

from fdcomm.commands import tuning

from ..faults import proc
from ..support import HAS_GIL, wait_until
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


def test_no_pin_leaves_every_thread_free():
    with serve("tests.engines:count", "--no-pin") as process:
        process.http()
        assert confined(process.pid) == []
        assert policies(process.pid) == {os.SCHED_OTHER}


@pytest.mark.parametrize(
    ("ours", "idle_here", "idle_there", "moves"),
    [
        (0.5, 0.0, 1.0, True),
        (0.5, 0.0, 0.7, False),
        (1.0, 0.0, 1.0, False),
        (0.01, 0.0, 1.0, False),
    ],
    ids=["crowded", "little to gain", "busy with itself", "idle"],
)
def test_threads_move_only_to_a_core_with_much_more_room(
    monkeypatch, ours, idle_here, idle_there, moves
):
    clock = SimpleNamespace(now=0)
    clock.monotonic = lambda: clock.now
    clock.process_time = lambda: clock.now * ours
    visited = []

    class Machine(tuning.OneCore):
        def _move_to(self, core):
            self._core = core
            visited.append(core)

        def _idle_seconds(self):
            idle = dict.fromkeys(self._cores, clock.now * idle_there)
            if visited:
                idle[visited[0]] = clock.now * idle_here
            return idle

    monkeypatch.setattr(tuning, "time", clock)
    monkeypatch.setattr(tuning.random, "random", lambda: 0)
    machine = Machine(wanted=True)
    clock.now += tuning.LOOK_INTERVAL
    machine.tend()
    assert len(set(visited)) == (2 if moves else 1)
