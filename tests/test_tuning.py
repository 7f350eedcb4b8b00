"""The commands keep an endpoint's threads on one core, and leave every other process free."""

import os
import signal
import sys

import pytest

from fdcomm.commands import tuning

from .faults import proc
from .support import HAS_GIL, Process, wait_until

CORES = os.sched_getaffinity(0) if sys.platform == "linux" else set()
pytestmark = pytest.mark.skipif(
    len(CORES) < 2 or not HAS_GIL, reason="needs Linux, two cores and a GIL"
)


def confined(pid):
    """The cores of each of its threads that can't use them all."""
    every = (os.sched_getaffinity(int(thread)) for thread in os.listdir(f"/proc/{pid}/task"))
    return [cores for cores in every if cores != CORES]


def test_a_restarted_engine_does_not_inherit_the_endpoints_core():
    with Process("serve", "--port", 0, "--engine", "tests.engines:count") as process:
        process.http()
        pinned = confined(process.pid)
        assert len(pinned) >= 2 and len(set().union(*pinned)) == 1
        (first,) = proc.children(process.pid)
        os.kill(first, signal.SIGKILL)
        (second,) = wait_until(lambda: proc.children(process.pid) - {first}, "a new engine")
        assert os.sched_getaffinity(second) == CORES


def test_no_pin_leaves_every_thread_free():
    with Process("serve", "--port", 0, "--engine", "tests.engines:count", "--no-pin") as process:
        process.http()
        assert confined(process.pid) == []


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
    class Machine(tuning.OneCore):
        seconds, visited = 0, []  # noqa: RUF012

        def _move_to(self, core):
            self._core = core
            self.visited.append(core)

        def _idle_seconds(self):
            home = self.visited[0] if self.visited else None
            return {
                core: Machine.seconds * (idle_here if core == home else idle_there)
                for core in self._cores
            }

    class Clock:
        monotonic = staticmethod(lambda: Machine.seconds)
        process_time = staticmethod(lambda: Machine.seconds * ours)

    monkeypatch.setattr(tuning, "time", Clock)
    monkeypatch.setattr(tuning.random, "random", lambda: 0)
    machine = Machine(wanted=True)
    Machine.seconds += tuning.LOOK_INTERVAL
    machine.tend()
    assert len(set(machine.visited)) == (2 if moves else 1)
