"""Several ordinary engines behind one front end."""

import contextlib
import math
import weakref

import pytest

import fdcomm
from fdcomm.failover import Nodes

from ..engines import count, counted
from ..support import running, text_of, total, until_error, wait_until
from .support import Cycling, is_live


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
    assert total(nodes.control("get_metrics"), "fdcomm_requests_running") == 26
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
    assert total(nodes.control("get_metrics"), "fdcomm_requests_submitted_total") == 6
    assert nodes.vitals()["up"] == 2
    assert "return_token_ids" in nodes.vitals()["capabilities"]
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


@pytest.mark.parametrize(("engine", "retries"), [(Cycling, 0), (lambda: count, 1)])
def test_a_request_that_will_not_run_again_is_not_held(ipc, engine, retries):
    with running(engine(), ipc, step_ms=2), Nodes([fdcomm.Client(ipc)], retries) as nodes:
        request = fdcomm.Request(prompt="a", seed=1)
        held = weakref.ref(request)
        with nodes.generate(request) as stream:
            del request
            next(stream)
            assert held() is None


def test_nodes_come_and_go(ipc):
    old, new = [fdcomm.Client(f"{ipc}{n}") for n in range(2)]
    with running(Cycling(), old.address), Nodes([old], retries=1) as nodes:
        wait_until(lambda: is_live(old))
        stream = nodes.generate("a", seed=0, max_tokens=2, hold_at=1)
        assert next(stream).text == "a "
        with running(Cycling(), new.address):
            nodes.add(new)
            before = nodes.metrics()
            nodes.remove(old)
            after = nodes.metrics()
            assert all(after[name] >= before[name] for name in before), "a counter went back"
            assert text_of(stream) == "bc "
            assert list(nodes.control("get_payload")) == [new.address]
            assert not nodes.abort("unknown")
        with pytest.raises(fdcomm.ConfigError, match="at least one"):
            nodes.remove(new)


@pytest.mark.parametrize("is_a_retry", [False, True])
def test_a_request_whose_node_is_removed_just_as_it_is_chosen_goes_to_another(ipc, is_a_retry):
    first, doomed, last = [fdcomm.Client(f"{ipc}{n}") for n in range(3)]

    def be_replaced(*args, **arguments):
        nodes.add(last)
        nodes.remove(doomed)
        return fdcomm.Client.generate(doomed, *args, **arguments)

    doomed.generate = be_replaced
    with contextlib.ExitStack() as stack:
        for client in (first, doomed, last):
            stack.enter_context(running(Cycling(), client.address))
            stack.enter_context(client)
            wait_until(lambda client=client: is_live(client))
        nodes = stack.enter_context(Nodes([first if is_a_retry else doomed], retries=1))
        stream = nodes.generate("a", seed=0, max_tokens=2, hold_at=1 if is_a_retry else None)
        assert next(stream).text == "a "
        if is_a_retry:
            nodes.add(doomed)
            nodes.remove(first)
        assert text_of(stream) == "bc "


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
    outputs = []
    nodes.generate("a", max_tokens=2, resumable=resumable, on_outputs=outputs.extend).wait()
    assert [output.error for output in outputs if output.error] == []
    assert text_of(outputs) == counted("a", 2)
    assert submitted(servers)[0] == 0
    assert sum(submitted(servers)) == 1


def test_a_stream_that_is_not_being_read_does_not_time_out(ipc):
    client = fdcomm.Client(ipc, sync_interval=0.02)
    with running(Cycling(), ipc, max_batch=1) as server, Nodes([client]) as nodes:
        nodes.check()
        hog = nodes.generate("a", hold_at=0)
        wait_until(lambda: server.metrics()["fdcomm_requests_running"])
        unread = nodes.generate("a", seed=0, max_tokens=1, timeout=0.1)
        for on_outputs in (None, lambda outputs: None):
            until_error(nodes.generate("a", timeout=0.1, on_outputs=on_outputs), fdcomm.Timeout)
        hog.close()
        wait_until(lambda: unread.ended)
        assert text_of(unread) == "a "
        wait_until(lambda: server.metrics()["fdcomm_requests_aborted_total"] == 3)
