"""Deploys under load, and calls that crash the engine. `tests/commands` has the quick forms."""

import contextlib
import os
import signal
import socket
import time

import pytest

from ..commands.support import OBEDIENT, answer, callers, engine_pids, serve, write_engine
from ..support import Process, events, freeze, streamed_text, tcp_address, wait_until
from . import proc
from .rig import SOAK

pytestmark = pytest.mark.skipif(not SOAK, reason="it is part of the soak")


def deploy(process):
    done = process.output.count("every engine is replaced")
    process.signal(signal.SIGHUP)
    wait_until(lambda: process.output.count("every engine is replaced") > done, "the deploy")


@pytest.mark.parametrize(
    ("replicas", "workers", "mode"), [(1, 1, "per-worker"), (2, 2, "per-query")]
)
def test_many_deploys_under_load_fail_no_call_and_leak_nothing(
    tmp_path, record_property, replicas, workers, mode
):
    deploys = max(round(8 * SOAK / replicas), 2)
    flags = ["--replicas", replicas, "--workers", workers, "--mode", mode, "--grace", 2]
    with serve(write_engine(tmp_path, OBEDIENT), *flags) as process:
        web = process.http()
        # What the endpoint opens once, for its first idle connection, is no leak.
        with socket.create_connection((web.host, web.port)):
            deploy(process)
        descriptors = len(proc.descriptors(process.pid))
        with callers(web, count=8, pause=0.005):
            for _ in range(deploys):
                deploy(process)
        assert len(engine_pids(process)) == replicas * (deploys + 2)
        assert len(proc.children(process.pid)) == replicas + (workers if workers > 1 else 0)
        wait_until(lambda: len(proc.descriptors(process.pid)) <= descriptors, "no leak")
        calls = web.metrics()['fdcomm_requests_total{outcome="success"}']
        record_property("total of deploys", deploys)
        record_property("total of calls through deploys", calls)


def test_a_deploy_waits_for_a_stream_that_outlasts_the_usual_drain(tmp_path):
    gate = tmp_path / "gate"
    body = {"prompt": str(gate), "max_tokens": 10**6, "stream": True}
    with serve(write_engine(tmp_path, OBEDIENT), "--replicas", 1, "--grace", 2) as process:
        web = process.http()
        before = answer(web)
        with web.open("POST", "/v1/completions", body) as response:
            process.signal(signal.SIGHUP)
            wait_until(lambda: answer(web) != before, "the new engine")
            chunks = []
            opens_at = time.monotonic() + 12  # past drain_timeout
            for _, chunk in events(response):
                chunks.append(chunk)
                if time.monotonic() > opens_at:
                    gate.touch()
        assert streamed_text(chunks).lstrip(".") == before


def test_the_recipe_for_several_hosts_fails_no_call(tmp_path):
    """The steps of docs/deploying.md, with processes in place of systemd's instances."""
    blue = tcp_address()
    green = tcp_address()
    engine = ["engine", "--engine", write_engine(tmp_path, OBEDIENT), "--bind"]
    with contextlib.ExitStack() as stack:
        old = stack.enter_context(Process(*engine, blue))
        http = Process("http", "--port", 0, "--connect", blue, "--connect", green)
        web = stack.enter_context(http).http().wait_healthy()
        with callers(web, count=4, pause=0.005):
            for address in (green, blue):
                new = stack.enter_context(Process(*engine, address))
                with Process("status", "--connect", address, "--connect-timeout", "10m") as status:
                    assert status.wait() == 0
                old.signal(signal.SIGTERM)
                assert old.wait() == 0
                assert answer(web).endswith(f" {new.pid}")
                old = new


def test_calls_that_crash_the_engine_again_and_again_do_not_end_serve(tmp_path):
    """Two calls, each sent three times as the `openai` client would, with nothing in between."""
    with serve(write_engine(tmp_path, OBEDIENT)) as process:
        web = process.http()
        for crashes in range(1, 7):
            assert answer(web, "crash") is None
            wait_until(lambda crashes=crashes: len(engine_pids(process)) > crashes, "a restart")
            web.wait_healthy()
        assert answer(web)


@pytest.mark.parametrize("flags", ["", "--split", "--dialect fastdeploy"])
def test_frozen_workers_cost_no_engine_its_life(flags):
    with serve("ngram", "--workers", 2, "--restart-unhealthy", 0.5, *flags.split()) as process:
        web = process.http()
        engines = engine_pids(process)
        workers = proc.children(process.pid) - set(engines)
        for pid in workers:
            freeze(pid)
        time.sleep(3)  # nothing should happen, so there is nothing to wait for
        for pid in workers:
            os.kill(pid, signal.SIGCONT)
        wait_until(lambda: answer(web, "The") is not None, "an answer")
        assert all(map(proc.is_alive, engines))

        freeze(engines[0])
        process.wait_for("has been frozen")
