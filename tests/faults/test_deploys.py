"""Deploy after deploy, under load."""

import signal

import pytest

from ..commands.support import OBEDIENT, engine_pids, serve, write_engine
from ..commands.test_replicas import callers
from ..support import wait_until
from . import proc
from .rig import SOAK


@pytest.mark.skipif(not SOAK, reason="tests/commands has the quick form")
@pytest.mark.parametrize(("replicas", "workers"), [(1, 1), (2, 2)])
def test_many_deploys_under_load_fail_no_call_and_leak_nothing(
    tmp_path, record_property, replicas, workers
):
    deploys = max(round(10 * SOAK / replicas), 2)
    engine = write_engine(tmp_path, OBEDIENT)
    with serve(engine, "--replicas", replicas, "--workers", workers, "--grace", 2) as process:
        web = process.http()
        descriptors = len(proc.descriptors(process.pid))
        with callers(web, count=8, pause=0.005):
            for number in range(1, deploys + 1):
                process.signal(signal.SIGHUP)
                wait_until(
                    lambda number=number: process.output.count("every engine is") == number,
                    "the deploy",
                )
        assert len(engine_pids(process)) == replicas * (deploys + 1)
        assert len(proc.children(process.pid)) == replicas + (workers if workers > 1 else 0)
        wait_until(
            lambda: len(proc.descriptors(process.pid)) <= descriptors, "descriptors to close"
        )
        calls = web.metrics()['fdcomm_requests_total{outcome="success"}']
        record_property("calls", f"{calls:.0f} through {deploys} deploys, and none failed")
