"""Several ordinary engines behind one front end."""

import contextlib
import math

import pytest

import fdcomm
from fdcomm.splitwise import Nodes

from ..engines import count, counted
from ..support import running, text_of, wait_until


@pytest.fixture
def three(ipc):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(running(count, f"{ipc}{n}", step_ms=2)) for n in range(3)]
        clients = [
            fdcomm.Client(server.address, grace=0.2, sync_interval=0.05) for server in servers
        ]
        wait_until(lambda: all([client.load() == 0 for client in clients]))  # noqa: C419
        yield stack.enter_context(Nodes(clients)), servers, clients


def submitted(servers):
    return [server.metrics()["fdcomm_requests_submitted_total"] for server in servers]


def test_requests_go_to_the_least_loaded_node(three):
    nodes, servers, clients = three
    streams = [clients[0].generate("a") for _ in range(20)] + [
        nodes.generate("b") for _ in range(6)
    ]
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
    assert (
        sum(submitted(servers))
        == nodes.control("get_metrics")["fdcomm_requests_submitted_total"]
        == 6
    )
    nodes.check()
    with pytest.raises(fdcomm.Unavailable):  # it may have been on the dead node
        nodes.attach("unknown")


def test_attach_and_abort_find_the_node(three):
    nodes, servers, _ = three
    ids = [nodes.submit(f"{n}:", max_tokens=3) for n in range(6)]
    assert all(submitted(servers))
    for n, request_id in enumerate(ids):
        outputs = []
        nodes.attach(request_id, on_outputs=outputs.extend).wait()
        assert text_of(outputs) == counted(f"{n}:", 3) and not any(
            output.error for output in outputs
        )
        assert nodes.abort(request_id) and not nodes.abort(request_id)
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
