"""Many requests, at once and one after another."""

import contextlib
import http.client
import json
import socket

from fdcomm.limits import MIB

from ..engines import counted
from ..support import PATIENCE, allow_descriptors, raw_post, wait_until
from . import proc
from .rig import ENDLESS, Sse, assert_serves, one_mode

CALLERS = 4
GAUGES = ("requests_running", "requests_waiting", "cached_requests", "admitted_calls")


def wait_until_idle(web):
    def is_idle():
        samples = web.metrics()
        return not any(samples[f"fdcomm_{name}"] for name in GAUGES)

    wait_until(is_idle, "the gauges to fall")


@one_mode("per-query")
def test_1100_calls_at_once_get_200_or_429_on_the_same_few_zeromq_sockets(rig):
    allow_descriptors(2048)
    rig.shrink(grace=PATIENCE)
    engine = rig.engine("--step-ms", 500)
    web = rig.endpoint("--max-waiting-time", 0)
    assert web.complete(prompt="first", max_tokens=1)[0] == 200
    engine_had = len(proc.descriptors(engine.pid))
    endpoint_had = len(proc.descriptors(web.process.pid))
    with contextlib.ExitStack() as stack:
        callers = []
        for _ in range(1100):
            caller = socket.create_connection((web.host, web.port), PATIENCE)
            callers.append(stack.enter_context(caller))
        for caller in callers:
            caller.sendall(raw_post({"prompt": "x", "max_tokens": ENDLESS, "stream": True}))
        statuses = [caller.recv(12)[9:] for caller in callers]
        assert statuses.count(b"200") == 1024
        assert statuses.count(b"429") == 76
        assert len(proc.descriptors(engine.pid)) <= engine_had
        assert 1024 < len(proc.descriptors(web.process.pid)) <= endpoint_had + 1100
    wait_until_idle(web)


def call_on(connection, **body):
    connection.request("POST", "/v1/completions", json.dumps(body).encode())
    response = connection.getresponse()
    return response.status, response.read().decode()


def make_requests(web, caller, numbers):
    """Of every ten, one is abandoned and one refused. The rest are streamed or whole by turns."""
    connection = http.client.HTTPConnection(web.host, web.port, timeout=PATIENCE)
    with contextlib.closing(connection):
        for number in numbers:
            prompt = f"c{caller}n{number}-"
            if number % 10 == 0:
                Sse(web, prompt).response.close()
            elif number % 10 == 1:
                status, reply = call_on(connection, prompt=prompt, max_tokens=-1)
                assert status == 400, reply
            elif number % 2 == 0:
                status, reply = call_on(connection, prompt=prompt, max_tokens=3, stream=True)
                assert status == 200, reply
                assert reply.count(prompt) == 3
                assert reply.endswith("data: [DONE]\n\n")
            else:
                status, reply = call_on(connection, prompt=prompt, max_tokens=3)
                assert status == 200, reply
                assert json.loads(reply)["choices"][0]["text"] == counted(prompt, 3)


@one_mode("per-worker")
def test_memory_threads_and_descriptors_stay_flat(rig):
    engine = rig.engine("--step-ms", 0.5)
    web = rig.endpoint()
    pids = {"engine": engine.pid, "endpoint": web.process.pid}
    assert_serves(web)
    wait_until_idle(web)
    threads = {pid: proc.threads(pid) for pid in pids.values()}
    descriptors = {pid: len(proc.descriptors(pid)) for pid in pids.values()}

    def is_as_before(pid):
        return proc.threads(pid) <= threads[pid] and len(proc.descriptors(pid)) <= descriptors[pid]

    def memory_after(numbers):
        callers = [rig.background(make_requests, web, caller, numbers) for caller in range(CALLERS)]
        for caller in callers:
            caller.result()
        wait_until_idle(web)
        wait_until(lambda: all(map(is_as_before, pids.values())), "threads and descriptors to go")
        return {name: proc.memory(pid) for name, pid in pids.items()}

    each = rig.size(200, 33_340) // CALLERS
    warm = memory_after(range(each // 5))
    last = memory_after(range(each // 5, each))
    rig.record("total of requests, a tenth of them aborted", each * CALLERS)
    for name in pids:
        growth = (last[name] - warm[name]) / MIB
        rig.record(f"{name}'s growth over the last four fifths of those requests, MiB", growth)
        assert growth < 4
    assert sorted(rig.journal("removed")) == sorted(set(rig.journal("added")))
