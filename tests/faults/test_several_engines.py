"""One of two engines is blocked, frozen or told to stop, and calls to the other don't notice."""

import contextlib
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fdcomm
from fdcomm.failover.pool import BLOCKED_AFTER

from ..failover.support import Engines
from ..support import HAS_GIL, PATIENCE, events, serving, short_directory, wait_until
from .rig import SOAK

pytestmark = pytest.mark.parametrize("mode", ["per-worker"])


@pytest.fixture(scope="module")
def shared():
    limits = {} if SOAK else {"grace": 0.3, "sync_interval": 0.05}
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(short_directory())
        engines = Engines(stack, f"ipc://{directory}/engine", 2)
        nodes = engines.nodes(**limits)
        yield engines, nodes, stack.enter_context(serving(fdcomm.Pipeline(nodes)))


@pytest.fixture
def site(shared):
    engines, _, _ = shared
    if engines.processes[0].popen.poll() is not None:
        engines.start(0)
    engines.wait_live()
    return shared


def open_resumable(http, engines, number):
    """Returns the path of a resumable stream that runs on that engine."""
    other = engines.clients[1 - number]
    other.load = lambda: 10**6
    body = {"prompt": "a", "stream": True, "resumable": True, "hold_at": 1}
    with http.open("POST", "/v1/completions", body) as response:
        _, chunk = next(events(response))
    del other.load
    return f"/v1/streams/{chunk['id']}"


def test_deleting_a_stream_whose_engine_is_frozen_is_a_503(rig, site):
    engines, _, http = site
    path = open_resumable(http, engines, 0)
    with engines.frozen(0), rig.within(4, "a 503 for DELETE while its engine is frozen"):
        assert http.call("DELETE", path)[0] == 503
    engines.wait_live()
    assert http.call("DELETE", path)[0] == 200


def test_sigterm_to_one_of_two_under_load_fails_no_call(rig, site):
    engines, _, http = site
    calls = rig.size(60, 10_000)
    stop = threading.Event()
    statuses = []

    def call():
        while not stop.is_set():
            status, _ = http.complete(prompt="a", max_tokens=2)
            statuses.append(status)

    with ThreadPoolExecutor(16) as threads:
        callers = [threads.submit(call) for _ in range(16)]
        try:
            wait_until(lambda: len(statuses) > calls / 2)
            engines.processes[0].signal(signal.SIGTERM)
            assert engines.processes[0].wait() == 0
            wait_until(lambda: len(statuses) > calls)
        finally:
            stop.set()
        for caller in callers:
            caller.result()
    assert set(statuses) == {200}
    rig.record("total calls while one of two engines stopped", len(statuses))


@pytest.mark.skipif(not HAS_GIL, reason="there is no GIL to hold")
def test_an_engine_that_holds_the_gil_holds_up_no_call_to_the_other(rig, site):
    engines, nodes, http = site
    blocked, other = engines.clients
    path = open_resumable(http, engines, 1)
    busy = [other.generate("a", hold_at=1) for _ in range(4)]  # so that load alone would mislead
    blocking = blocked.generate("block", seconds=10 * PATIENCE)
    engines.processes[0].wait_for("holding the GIL")
    with rig.within(2, "resuming beside an engine that has just blocked"):
        response = http.open("GET", path)
    with response:
        assert response.status == 200
    wait_until(lambda: blocked.vitals()["silent_for"] > BLOCKED_AFTER)
    with rig.within(1, "20 calls and a DELETE beside a blocked engine"):
        for _ in range(20):
            assert http.complete(prompt="a", max_tokens=2)[0] == 200
        assert list(nodes.control("stop_request", request_id=nodes.submit("a"))) == [other.address]
        assert http.call("DELETE", path)[0] == 200
    assert not any(stream.ended for stream in [blocking, *busy])
    engines.kill(0)
