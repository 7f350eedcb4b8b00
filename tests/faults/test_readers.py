"""A reader pauses, never reads again, or dies, in Python or over HTTP."""

import signal
import socket
import time

import pytest

import fdcomm
from fdcomm.limits import MIB

from ..engines import counted
from ..support import HAS_GIL, PATIENCE, raw_post, text_of, total, wait_until
from . import proc
from .rig import (
    ENDLESS,
    Sse,
    assert_serves,
    failure_of,
    is_ready,
    one_mode,
    spread,
    steady_stream,
)


class PythonDoor:
    def __init__(self, rig):
        self.party = rig.client()
        self.open = self.party.generate
        self.pids = []

    def texts(self, stream):
        return (output.text for output in stream)

    def was_overloaded(self, stream, prompt):
        return isinstance(failure_of(stream, prompt), fdcomm.Overloaded)

    def metrics(self):
        return self.party.control("get_metrics")


class HttpDoor:
    def __init__(self, rig):
        self.party = rig.endpoint()
        self.metrics = self.party.metrics
        self.pids = [self.party.process.pid]

    def open(self, prompt, **fields):
        return Sse(self.party, prompt, **fields)

    def texts(self, stream):
        return stream.texts()

    def was_overloaded(self, stream, prompt):
        return stream.error()["code"] == "overloaded"


@spread("Door", [HttpDoor, PythonDoor], quick=[HttpDoor])  # the endpoint reads with a Client
def test_paused_reader_gets_everything_and_one_that_never_reads_fails_alone(rig, Door):
    rig.shrink(cache_bytes=24 * MIB, window=16)
    budget = rig.limits.cache_bytes
    pad = 32 * 1024
    engine = rig.engine("--step-ms", 1)
    door = Door(rig)
    before = {pid: proc.memory(pid) for pid in (engine.pid, *door.pids)}
    near = door.texts(door.open("near"))
    what = "longest gap beside a reader that stalls or catches up"
    with steady_stream(rig, near, "near", 0.5, what):
        tokens = 512 + 2 * rig.limits.window  # far more than a window and the kernel's buffers
        paused = door.open("paused", max_tokens=tokens, pad=pad)
        rig.wait_for("removed", "paused")  # the engine has made it all, and nothing has been read
        assert door.metrics()["fdcomm_cache_bytes"] > 128 * pad
        assert "".join(text.rstrip(".") for text in door.texts(paused)) == counted("paused", tokens)

        deaf = door.open("deaf", pad=pad)
        rig.wait_for("removed", "deaf", timeout=2 * PATIENCE)
        assert total(door.metrics(), "fdcomm_results_evicted_total") == 1
        growth = {pid: proc.peak_memory(pid) - was for pid, was in before.items()}
        assert door.was_overloaded(deaf, "deaf")
    rig.record("engine's growth with a reader that never reads, MiB", growth[engine.pid] / MIB)
    if HAS_GIL:  # without one, Python is slow to reuse what was freed
        assert growth.pop(engine.pid) < budget * 1.1 + 16 * MIB
        assert all(grown < 8 * rig.limits.window * pad + 16 * MIB for grown in growth.values())
    assert_serves(door.party)


@one_mode("per-worker")
def test_work_of_a_killed_reader_is_aborted_and_freed(rig):
    rig.shrink(lease=1.5)
    rig.engine()
    files = rig.files()
    reader = rig.script("for _ in client.generate('orphan'): pass")
    rig.wait_for("added", "orphan")
    with rig.within(rig.limits.lease + 1, "a killed client's work is aborted"):
        reader.kill()
        rig.wait_for("removed", "orphan", rig.limits.lease + PATIENCE)
    wait_until(lambda: rig.files() == files, "its socket file to go")
    client = rig.client()
    metrics = client.control("get_metrics")
    assert metrics["fdcomm_leases_expired_total"] >= 1  # one for each connection of its pool
    assert metrics["fdcomm_requests_running"] == metrics["fdcomm_cached_requests"] == 0
    assert_serves(client)


@pytest.mark.parametrize("mode", ["per-step"])
@pytest.mark.parametrize("fault", ["SIGKILL", "SIGSTOP"])
def test_per_step_engine_is_taken_over_from_a_dead_or_frozen_holder_before_its_lease(rig, fault):
    rig.engine("--lease", 600)
    holder = rig.script("client.generate('held').wait()")
    rig.wait_for("added", "held")
    client = rig.client()
    with pytest.raises(fdcomm.Busy):
        client.check()
    holder.signal(getattr(signal, fault))
    wait_until(lambda: is_ready(client), "the takeover")
    assert_serves(client)
    rig.wait_for("removed", "held")


@one_mode("per-worker")
def test_frozen_reader_gets_everything_when_it_thaws(rig):
    """For longer than the grace: it must not blame the engine for its own pause."""
    rig.engine()
    rig.shrink(grace=1)
    reader = rig.script("""
outputs = client.generate("ice", max_tokens=300)
print("".join(output.text for output in outputs))
""")
    rig.wait_for("added", "ice")
    reader.signal(signal.SIGSTOP)
    time.sleep(rig.limits.grace + 1.2)  # the heartbeats give up after 1 s
    reader.signal(signal.SIGCONT)
    assert reader.wait() == 0
    assert reader.output == counted("ice", 300) + "\n"


@one_mode("per-step")
def test_work_of_an_http_caller_that_left_is_aborted_and_freed(rig):
    rig.engine()
    web = rig.endpoint()
    stream = Sse(web, "streamed")
    with socket.create_connection((web.host, web.port)) as caller:
        caller.sendall(raw_post({"prompt": "whole", "max_tokens": ENDLESS}))
        rig.wait_for("added", "whole")
    with rig.within(3, "an HTTP caller's leaving aborts its work"):
        stream.response.close()
        rig.wait_for("removed", "streamed")
        rig.wait_for("removed", "whole")
    gauges = ("fdcomm_requests_running", "fdcomm_cached_requests", "fdcomm_admitted_calls")
    wait_until(lambda: not any(map(web.metrics().get, gauges)), "the gauges to fall")


@one_mode("per-query")
def test_threads_that_submit_and_abort_at_once_each_get_their_own_tokens(rig):
    rig.engine("--step-ms", 0)
    client = rig.client()

    def work(thread):
        for number in range(rig.size(15, 200)):
            prompt = f"t{thread}n{number}-"
            with client.generate(prompt) as stream:
                first = [next(stream) for _ in range(number % 4)]
            assert text_of(first) == counted(prompt, number % 4)
            assert client.abort(client.submit(prompt))

    for future in [rig.background(work, thread) for thread in range(16)]:
        future.result(2 * PATIENCE)

    def all_are_removed():
        return sorted(rig.journal("removed")) == sorted(rig.journal("added"))

    wait_until(all_are_removed, "every request to be removed")
    assert client.control("get_payload")["cached_requests"] == 0
