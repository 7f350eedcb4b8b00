"""Signals, orphans, workers, and who may have an ipc address."""

import os
import signal
import socket
import time

import pytest

import fdcomm

from ..engines import counted
from ..support import PATIENCE, freeze, text_of, wait_until
from . import proc
from .rig import SOAK, Sse, assert_serves, failure_of, one_mode

SHARED_MODES = ["per-query", "per-worker"] if SOAK else ["per-worker"]  # those that allow --workers


def in_soak(*cases):
    return list(cases) if SOAK else []


def is_refused(web):
    with socket.socket() as caller:
        return caller.connect_ex((web.host, web.port)) != 0


def assert_nothing_is_left(rig, pids):
    wait_until(lambda: not any(map(proc.is_alive, pids)), "every child to exit")
    assert rig.files() == []


@pytest.mark.parametrize(
    ("mode", "workers", "number"),
    [
        ("per-step", 1, "SIGINT"),
        *in_soak(("per-query", 1, "SIGTERM"), ("per-worker", 1, "SIGTERM")),
        *in_soak(("per-query", 2, "SIGTERM"), ("per-worker", 2, "SIGTERM")),
    ],
)
def test_serve_drains_up_to_its_deadline_and_exits_clean(rig, workers, number):
    rig.shrink(drain_timeout=0.5)
    web = rig.serve("--workers", workers, "--log-level", "warning")
    children = proc.children(web.process.pid)
    endless = Sse(web, "endless")
    began = time.monotonic()
    what = "serve exits after SIGTERM or Ctrl-C, with an endless stream open"
    with rig.within(rig.limits.drain_timeout + 3, what):
        web.process.signal(getattr(signal, number))
        assert endless.error()["code"] == "unavailable"
        assert time.monotonic() - began >= rig.limits.drain_timeout
        assert web.process.wait() == 0
    assert_nothing_is_left(rig, children)
    assert len(web.process.output.splitlines()) == 2  # the greeting


@pytest.mark.parametrize(("mode", "workers"), [("per-worker", 2), *in_soak(("per-step", 1))])
def test_open_requests_finish_during_the_drain_and_a_second_ctrl_c_ends_it(rig, workers):
    web = rig.serve("--workers", workers, "--drain-timeout", 600)
    children = proc.children(web.process.pid)
    stream = Sse(web, "endless")
    short = Sse(web, "short", 40, trick="block")
    rig.wait_for("blocked")
    web.process.signal(signal.SIGINT)
    wait_until(lambda: is_refused(web), "the port to close")
    rig.unblock()
    assert short.text() == counted("short", 40)
    web.process.signal(signal.SIGINT)
    assert web.process.wait() == 0
    assert stream.error()["code"] == "unavailable"
    assert_nothing_is_left(rig, children)


@one_mode("per-query")
def test_serve_drains_when_a_service_manager_signals_every_process(rig):
    web = rig.serve("--drain-timeout", 600)
    children = proc.children(web.process.pid)
    stream = Sse(web, "short", 40, trick="block")
    rig.wait_for("blocked")
    for pid in (*children, web.process.pid):
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: is_refused(web), "the port to close")
    rig.unblock()
    assert stream.text() == counted("short", 40)
    assert web.process.wait() == 0
    assert_nothing_is_left(rig, children)


@one_mode("per-step")
def test_engine_drains_and_refuses_new_work_meanwhile(rig):
    engine = rig.engine("--drain-timeout", 600)
    client = rig.client()
    endless = client.generate("endless")
    short = client.generate("short", max_tokens=4, trick="block")
    rig.wait_for("blocked")
    engine.signal(signal.SIGTERM)
    rig.unblock()
    assert text_of(short) == counted("short", 4)

    def refusal():
        try:
            client.generate("late", max_tokens=1).wait()
        except fdcomm.Unavailable as error:
            return str(error)

    assert "shutting down" in wait_until(refusal, "a refusal")
    engine.signal(signal.SIGINT)
    assert "shut down" in str(failure_of(endless, "endless"))
    assert engine.wait() == 0
    client.close()
    assert rig.files() == []


@one_mode("per-query")
def test_engine_that_is_stuck_in_a_step_still_exits_on_sigterm(rig):
    rig.shrink(drain_timeout=0.2, grace=0.5)
    engine = rig.engine()
    client = rig.client()
    stream = client.generate("stuck", trick="block")
    rig.wait_for("blocked")
    engine.signal(signal.SIGTERM)
    assert engine.wait() == 0
    assert isinstance(failure_of(stream, "stuck"), fdcomm.Unavailable)
    client.close()
    assert rig.files() == []


@pytest.mark.parametrize(
    ("mode", "workers"), [("per-worker", 2), *in_soak(("per-query", 1), ("per-step", 1))]
)
def test_killing_serve_leaves_no_orphan_and_no_file(rig, workers):
    web = rig.serve("--workers", workers, "--drain-timeout", 600)
    children = proc.children(web.process.pid)
    stream = Sse(web, "endless")
    assert len(children) == (1 if workers == 1 else 1 + workers)
    with stream.response, rig.within(3, "children are gone after kill -9 of serve"):
        web.process.kill()
        assert_nothing_is_left(rig, children)
    assert is_refused(web)


@pytest.mark.parametrize("mode", ["per-worker"])
@pytest.mark.parametrize(("number", "status"), [("SIGTERM", 0), *in_soak(("SIGKILL", -9))])
def test_stopping_serve_while_its_model_loads_leaves_nothing(rig, number, status):
    (rig.directory / "slow").touch()
    serve = rig.start("serve", env={"TMPDIR": str(rig.directory)})
    engines = rig.wait_for("loading")
    serve.signal(getattr(signal, number))
    assert serve.wait() == status
    assert_nothing_is_left(rig, engines)
    assert serve.output == ""


@pytest.mark.parametrize("mode", SHARED_MODES)
def test_workers_share_a_port_and_one_that_dies_is_replaced(rig):
    rig.engine()
    web = rig.endpoint("--workers", 2)
    first, second = proc.children(web.process.pid)

    def assert_serves_alone(other):
        freeze(other)
        try:
            assert_serves(web.wait_healthy())
        finally:
            os.kill(other, signal.SIGCONT)

    assert_serves_alone(other=first)
    with rig.within(3, "a killed worker is replaced"):
        os.kill(second, signal.SIGKILL)
        wait_until(lambda: proc.children(web.process.pid) - {first, second}, "a new worker")
        assert_serves_alone(other=first)
    assert "the worker was killed by signal 9" in web.process.output


@pytest.mark.parametrize("mode", ["per-step"])
def test_workers_are_a_start_up_error_if_the_engine_turns_out_to_be_per_step(rig):
    rig.engine()
    rig.client().check()  # even if it is busy
    http = rig.start("http", "--connect", rig.address, "--workers", 2, mode=False)
    assert http.wait() == 1
    assert "one client at a time" in http.output


@one_mode("per-worker")
def test_second_server_on_a_live_ipc_address_is_refused_and_harms_nothing(rig):
    rig.engine()
    files = rig.files()
    with pytest.raises(fdcomm.ConfigError, match="already in use"):
        fdcomm.Server(rig.address, rig.mode)
    assert rig.files() == files
    assert_serves(rig.client())


@one_mode("per-step")
def test_server_that_closed_but_lives_on_leaves_its_successors_files_alone(rig):
    old = rig.script(f"""
import signal, sys, time
server = fdcomm.Server(client.address, {rig.mode!r})
server.close()

def close_again(*_):
    server.close()
    sys.exit(0)

signal.signal(signal.SIGTERM, close_again)
print("closed", flush=True)
time.sleep({2 * PATIENCE})
""")
    old.wait_for("closed")
    assert rig.files() == []
    rig.engine()
    old.signal(signal.SIGTERM)
    assert old.wait() == 0
    assert_serves(rig.client())
