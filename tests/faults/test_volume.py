"""Many requests, at once and one after another."""

import contextlib
import http.client
import json
import resource
import socket

import pytest

from fdcomm.limits import MIB

from ..engines import counted
from ..support import PATIENCE, wait_until
from . import proc
from .rig import ENDLESS, Sse, assert_serves, one_mode, raw_call

CALLERS = 4
GAUGES = ("requests_running", "requests_waiting", "cached_requests", "admitted_calls")


def wait_until_idle(web):
    wait_until(
        lambda: not any(map(web.metrics().get, [f"fdcomm_{name}" for name in GAUGES])),
        "the gauges to fall",
    )


@one_mode("per-query")
def test_1100_calls_at_once_get_200_or_429_on_the_same_few_zeromq_sockets(rig):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < hard < 2048:
        pytest.skip("the hard limit on descriptors is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2048), hard))
    rig.shrink(grace=PATIENCE)
    engine = rig.engine("--step-ms", 500)
    web = rig.endpoint("--max-waiting-time", 0)
    assert web.complete(prompt="first", max_tokens=1)[0] == 200
    before = len(proc.descriptors(engine.pid)), len(proc.descriptors(web.process.pid))
    with contextlib.ExitStack() as stack:
        callers = [
            stack.enter_context(socket.create_connection((web.host, web.port), PATIENCE))
            for _ in range(1100)
        ]
        for caller in callers:
            caller.sendall(raw_call(prompt="x", max_tokens=ENDLESS, stream=True))
        statuses = [caller.recv(12)[9:] for caller in callers]
        assert (statuses.count(b"200"), statuses.count(b"429")) == (1024, 76)
        assert len(proc.descriptors(engine.pid)) <= before[0]
        assert 1024 < len(proc.descriptors(web.process.pid)) <= before[1] + 1100
    wait_until_idle(web)


def make_requests(web, caller, numbers):
    """Whole and streamed replies on one connection; of every ten, one is refused and one is abandoned."""
    with contextlib.closing(
        http.client.HTTPConnection(web.host, web.port, timeout=PATIENCE)
    ) as connection:
        for number in numbers:
            prompt, kind = f"c{caller}n{number}-", number % 10
            if kind == 0:
                Sse(web, prompt).response.close()
                continue
            body = {"prompt": prompt, "max_tokens": -1 if kind == 1 else 3, "stream": kind % 2 == 0}
            connection.request("POST", "/v1/completions", json.dumps(body).encode())
            response = connection.getresponse()
            reply = response.read().decode()
            assert response.status == (400 if kind == 1 else 200), reply
            if body["stream"]:
                assert reply.count(prompt) == 3 and reply.endswith("data: [DONE]\n\n")
            elif kind != 1:
                assert json.loads(reply)["choices"][0]["text"] == counted(prompt, 3)


def test_memory_threads_and_descriptors_stay_flat(rig):
    engine, web = rig.engine("--step-ms", 0.5), rig.endpoint()
    pids = engine.pid, web.process.pid
    assert_serves(web)
    wait_until_idle(web)

    def census():
        return [count for pid in pids for count in (proc.threads(pid), len(proc.descriptors(pid)))]

    def run(numbers):
        for future in [
            rig.background(make_requests, web, caller, numbers) for caller in range(CALLERS)
        ]:
            future.result()
        wait_until_idle(web)
        wait_until(
            lambda: all(now <= was for now, was in zip(census(), before)),
            "threads and descriptors to go",
        )
        return [proc.memory(pid) for pid in pids]

    before, each = census(), rig.size(200, 33_340) // CALLERS
    warm, last = run(range(each // 5)), run(range(each // 5, each))
    rig.record("total of requests, a tenth of them aborted", each * CALLERS)
    for name, was, now in zip(("engine", "endpoint"), warm, last):
        rig.record(
            f"{name}'s growth over the last four fifths of those requests, MiB", (now - was) / MIB
        )
        assert now - was < 4 * MIB
    assert sorted(rig.journal("removed")) == sorted(set(rig.journal("added")))
