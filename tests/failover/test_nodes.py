"""Several ordinary engines behind one front end."""

import contextlib
import math
import signal
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import fdcomm
from fdcomm.failover import Nodes, pool

from ..engines import count, counted
from ..support import HAS_GIL, PATIENCE, events, running, serving, text_of, wait_until
from .support import Cycling, Engines, is_live


@pytest.fixture
def three(ipc):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(running(count, f"{ipc}{n}", step_ms=2)) for n in range(3)]
        clients = [
            fdcomm.Client(server.address, grace=0.2, sync_interval=0.05) for server in servers
        ]
        wait_until(lambda: max(client.load() for client in clients) == 0)
        yield stack.enter_context(Nodes(clients)), servers, clients


def submitted(servers):
    return [server.metrics()["fdcomm_requests_submitted_total"] for server in servers]


def test_requests_go_to_the_least_loaded_node(three):
    nodes, servers, clients = three
    streams = [clients[0].generate("a") for _ in range(20)]
    streams += [nodes.generate("b") for _ in range(6)]
    assert [next(stream).text for stream in streams] == ["a0 "] * 20 + ["b0 "] * 6
    assert submitted(servers) == [20, 3, 3]
    assert nodes.control("get_metrics")["fdcomm_requests_running"] == 26
    assert list(nodes.control("get_payload")) == [server.address for server in servers]


def test_a_dead_nodes_requests_fail_and_are_not_sent_elsewhere(three):
    nodes, servers, clients = three
    doomed = nodes.generate("a")
    next(doomed)
    dead = submitted(servers).index(1)
    servers.pop(dead).close()
    with pytest.raises(fdcomm.Unavailable):
        doomed.wait()
    assert [text_of(nodes.generate("b", max_tokens=2)) for _ in range(6)] == [counted("b", 2)] * 6
    assert sum(submitted(servers)) == 6
    assert nodes.control("get_metrics")["fdcomm_requests_submitted_total"] == 6
    assert nodes.vitals()["up"] == 2
    nodes.check()
    with pytest.raises(fdcomm.Unavailable):  # it may have been on the dead node
        nodes.attach("unknown")


def test_attach_and_abort_find_the_node(three):
    nodes, servers, _ = three
    ids = [nodes.submit(f"{n}:", max_tokens=3, meta={"n": n}) for n in range(6)]
    assert all(submitted(servers))
    for n, request_id in enumerate(ids):
        outputs = []
        nodes.attach(request_id, on_outputs=outputs.extend).wait()
        assert text_of(outputs) == counted(f"{n}:", 3)
        assert not any(output.error for output in outputs)
        assert nodes.status(request_id) == {"state": "finished", "outputs": 3}
        assert nodes.describe(request_id)["meta"] == {"n": n}
        assert nodes.abort(request_id)
        assert not nodes.abort(request_id)
        with pytest.raises(fdcomm.Aborted):
            nodes.attach(request_id)
    with pytest.raises(fdcomm.UnknownRequest):
        nodes.attach("unknown")


def test_with_no_node_there_is_an_error_until_one_comes(ipc):
    clients = [
        fdcomm.Client(f"{ipc}{n}", connect_timeout=0.1, sync_interval=0.05) for n in range(2)
    ]
    with Nodes(clients) as nodes:
        for call in (nodes.check, nodes.generate):
            with pytest.raises(fdcomm.Unavailable, match="no engine"):
                call()
        with running(count, f"{ipc}1"):
            wait_until(lambda: clients[1].load() < math.inf)
            assert text_of(nodes.generate("a", max_tokens=2)) == counted("a", 2)


def test_nodes_come_and_go(ipc):
    old, new = [fdcomm.Client(f"{ipc}{n}") for n in range(2)]
    with running(Cycling(), old.address), Nodes([old], retries=1) as nodes:
        wait_until(lambda: is_live(old))
        stream = nodes.generate("a", seed=0, max_tokens=2, hold_at=1)
        assert next(stream).text == "a "
        with running(Cycling(), new.address):
            nodes.add(new)
            nodes.remove(old)
            assert text_of(stream) == "bc "
            assert list(nodes.control("get_payload")) == [new.address]
            assert not nodes.abort("unknown")
        with pytest.raises(fdcomm.ConfigError, match="at least one"):
            nodes.remove(new)


@pytest.mark.parametrize("resumable", [False, True])
def test_a_request_that_a_draining_engine_refuses_goes_to_another(three, resumable):
    nodes, servers, clients = three
    real_load = clients[0].load

    def start_to_drain(request, **arguments):
        """The engine starts to drain just as the request is on its way."""
        with servers[0]._lock:
            servers[0]._dispatcher.draining = True
        clients[0].load = real_load
        return fdcomm.Client.generate(clients[0], request, **arguments)

    clients[0].load = lambda: -1
    clients[0].generate = start_to_drain
    assert text_of(nodes.generate("a", max_tokens=2, resumable=resumable)) == counted("a", 2)
    assert submitted(servers)[0] == 0
    assert sum(submitted(servers)) == 1


@pytest.fixture(scope="module")
def two_processes():
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="fd-", dir="/tmp"))
        engines = Engines(stack, f"ipc://{directory}/engine", 2)
        yield engines, engines.nodes(grace=0.3, sync_interval=0.05)


def open_resumable(http, engines, number):
    """Returns the id of a resumable stream that runs on that engine."""
    other = engines.clients[1 - number]
    other.load = lambda: 10**6
    body = {"prompt": "a", "stream": True, "resumable": True, "hold_at": 1}
    with http.open("POST", "/v1/completions", body) as response:
        _, chunk = next(events(response))
    del other.load
    return chunk["id"]


def test_deleting_a_stream_whose_engine_is_frozen_is_a_503(two_processes):
    engines, nodes = two_processes
    with serving(fdcomm.Pipeline(nodes)) as http:
        path = f"/v1/streams/{open_resumable(http, engines, 0)}"
        with engines.frozen(0):
            assert http.call("DELETE", path)[0] == 503
        engines.wait_live()
        assert http.call("DELETE", path)[0] in (200, 404)  # the first may have arrived late
        assert engines.clients[0].control("get_payload")["running"] == 0


def test_sigterm_to_one_of_two_under_load_fails_no_call(two_processes):
    engines, nodes = two_processes
    stop = threading.Event()
    done = []

    def call():
        while not stop.is_set():
            done.append(text_of(nodes.generate("a", seed=0, max_tokens=2)))

    with ThreadPoolExecutor(8) as threads:
        callers = [threads.submit(call) for _ in range(8)]
        try:
            wait_until(lambda: len(done) > 50)
            engines.processes[0].signal(signal.SIGTERM)
            assert engines.processes[0].wait() == 0
        finally:
            stop.set()
        for caller in callers:
            caller.result()
    assert set(done) == {"a bc "}
    engines.start(0)
    engines.wait_live()


@pytest.mark.skipif(not HAS_GIL, reason="there is no GIL to hold")
def test_an_engine_that_holds_the_gil_holds_up_no_call_to_the_other(two_processes):
    engines, nodes = two_processes
    blocked, other = engines.clients
    with serving(fdcomm.Pipeline(nodes)) as http:
        path = f"/v1/streams/{open_resumable(http, engines, 1)}"
        busy = [other.generate("a", hold_at=1) for _ in range(4)]  # so load alone would mislead
        blocking = blocked.generate("block", seconds=10 * PATIENCE)
        engines.processes[0].wait_for("holding the GIL")
        with http.open("GET", path) as response:  # before its silence is noticed
            assert response.status == 200
        wait_until(lambda: blocked.vitals()["silent_for"] > pool.BLOCKED_AFTER)
        for _ in range(4):
            assert http.complete(prompt="a", max_tokens=2)[0] == 200
        assert http.call("DELETE", path)[0] == 200
        assert not any(stream.ended for stream in [blocking, *busy])
    engines.kill(0)
    engines.start(0)
    engines.wait_live()
