"""What tells the three modes apart."""

import contextlib
import json

import pytest
import zmq

import fdcomm
from fdcomm import Output
from fdcomm.transport.modes import ResultSockets
from fdcomm.transport.sockets import Sockets

from ..engines import count, counted
from ..support import PATIENCE, free_port, running, text_of, wait_until


class RawClient:
    """Plain sockets, to see the messages themselves."""

    def __init__(self, context, directory, mode, name):
        self.header = {"v": 1, "from": name, "mode": mode, "reply_to": f"ipc://{directory}/{name}"}
        self.n = 0
        self.epoch = ""
        self.results = context.socket(zmq.PULL if mode == "per-worker" else zmq.DEALER)
        self.results.rcvtimeo = PATIENCE * 1000
        if mode == "per-worker":
            self.results.bind(self.header["reply_to"])
        else:
            self.results.identity = name.encode()
            self.results.connect(f"ipc://{directory}/engine.results")
        self.requests = context.socket(zmq.PUSH)
        self.requests.connect(f"ipc://{directory}/engine.requests")
        self.until_status()

    def tell(self, **fields):
        self.n += 1
        self.requests.send_json({**self.header, "n": self.n, "epoch": self.epoch, **fields})

    def until_status(self):
        """The requests named in each message that is ahead of a new status."""
        self.tell(type="sync", want={})
        messages = []
        while (message := json.loads(self.results.recv()))["type"] == "out":
            messages.append([run[0][:-2] for run in message["runs"]])
        self.epoch = message["epoch"]
        return messages


@pytest.mark.parametrize(
    "mode, expected",
    [
        ("per-query", {"a": [["a0"], ["a1"]] * 2, "b": [["b0"], ["b1"]] * 2}),
        ("per-step", {"a": [["a0", "a1", "b0", "b1"]] * 2}),
        ("per-worker", {"a": [["a0", "a1"]] * 2, "b": [["b0", "b1"]] * 2}),
    ],
)
def test_two_steps_of_four_requests_make_these_messages(ipc, ipc_directory, mode, expected):
    context = zmq.Context()
    requests = ["a0", "a1", "b0", "b1"]
    try:
        with fdcomm.Server(ipc, mode) as server:
            clients = {name: RawClient(context, ipc_directory, mode, name) for name in expected}
            for request_id in requests:
                clients.get(request_id[0], clients["a"]).tell(
                    type="submit", stream=f"{request_id}#1", limit=9, request={}
                )
                assert server.receive(PATIENCE).id == request_id
            for _ in range(2):
                server.send([Output(request_id, "t") for request_id in requests])
            assert {name: client.until_status() for name, client in clients.items()} == expected
    finally:
        context.destroy(0)


def test_the_pool_chooses_by_current_load_and_releases_however_a_request_ends(ipc):
    lines = []
    with fdcomm.Server(ipc, "per-query") as server, fdcomm.Client(
        ipc, connections=3, trace=lines.append
    ) as client:

        def connection_of(stream):
            return next(line.split()[2] for line in lines if f"submit  {stream.id[:8]}" in line)

        streams = [client.generate("p") for _ in range(9)]
        used = [connection_of(stream) for stream in streams]
        assert used == used[:3] * 3 and len(set(used)) == server._payload()["clients"] == 3
        finished, failed, closed = streams[1::3]
        wait_until(lambda: server.metrics()["fdcomm_requests_waiting"] == 9)
        server.send(
            [
                Output(finished.id, finish_reason="stop"),
                Output(failed.id, error=fdcomm.EngineError("x")),
            ]
        )
        finished.wait()
        pytest.raises(fdcomm.EngineError, failed.wait)
        closed.close()
        later = [client.generate("p") for _ in range(3)]
        assert [connection_of(stream) for stream in later] == [used[1]] * 3


def test_a_per_step_engine_is_busy_until_its_holder_closes(address):
    with running(count, address, "per-step", step_ms=1), fdcomm.Client(
        address
    ) as first, fdcomm.Client(address) as second:
        stream = first.generate("p", max_tokens=50)
        with pytest.raises(fdcomm.Busy):
            second.generate("p")
        assert text_of(stream) == counted("p", 50)
        first.close()
        assert text_of(second.generate("q", max_tokens=2)) == "q0 q1 "


def test_tidying_makes_the_router_let_go_of_a_client_that_has_left(ipc):
    def a_new_dealer_is_reached():
        results.tidy()
        with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
            dealer.identity = b"the same"
            dealer.connect(str(results.router.endpoint))
            for _ in range(10):
                # Not `route`, which asks the ROUTER for news itself when a send fails.
                with contextlib.suppress(zmq.ZMQError):
                    router.send_multipart([b"the same", b"hello"], zmq.DONTWAIT)
                if dealer.poll(10):
                    return True
        return False

    with contextlib.closing(Sockets("engine", 1024, None, False)) as sockets:
        results = ResultSockets(sockets, ipc, "per-query")
        router = results.router.socket
        router.router_handover = 0  # so a name serves again only once it has been let go
        wait_until(a_new_dealer_is_reached, "the first holder of the name")
        wait_until(a_new_dealer_is_reached, "the second")


def test_a_client_in_another_mode_is_told_the_engines(ipc):
    with fdcomm.Server(ipc, "per-step"), fdcomm.Client(ipc, "per-query") as client:
        for _ in range(2):
            with pytest.raises(fdcomm.ConfigError, match="is per-step, not per-query"):
                client.generate("p")


def test_a_client_without_a_mode_follows_the_engine_through_restarts(address):
    def served():
        try:
            return text_of(client.generate("p", max_tokens=2)) == "p0 p1 "
        except fdcomm.Error:
            return False

    with fdcomm.Client(address) as client:
        for mode in ("per-query", "per-worker", "per-step", "per-query"):
            with running(count, address, mode):
                wait_until(served, f"a reply in {mode} mode")


def test_an_engine_that_cannot_connect_back_names_the_address(tcp):
    nowhere = f"tcp://127.0.0.1:{free_port()}"
    client = fdcomm.Client(tcp, reply_address=nowhere, sync_interval=0.05)
    with fdcomm.Server(tcp, grace=0.1), client, pytest.raises(fdcomm.Unavailable) as caught:
        client.generate("p")
    assert f"can't connect back to {nowhere}" in str(caught.value)


def test_aggregation_merges_what_waits_and_start_still_counts_outputs(ipc, mode):
    with running(count, ipc, mode, aggregate=True), fdcomm.Client(ipc) as client:
        request_id = client.submit("p", max_tokens=10)
        wait_until(lambda: client.status(request_id)["state"] == "finished")
        (output,) = client.attach(request_id, start=7)
        assert (output.text, output.seq, output.count, output.finish_reason) == (
            "p7 p8 p9 ",
            7,
            3,
            "length",
        )


def test_an_oversized_request_or_output_fails_alone(ipc):
    def engine(request):
        yield "x" * request.options["size"]

    engine.capabilities = ["size"]
    with running(engine, ipc, message_bytes=1000), fdcomm.Client(ipc) as client:
        with pytest.raises(fdcomm.InvalidRequest, match="message_bytes is 1000"):
            client.generate("x" * 10_000_000, size=1)
        with pytest.raises(fdcomm.EngineError, match="message_bytes is 1000"):
            list(client.generate(size=2000))
        assert text_of(client.generate(size=3)) == "xxx"


@pytest.mark.parametrize(
    "arguments", [{"mode": "per-moon"}, {"grace": -1}, {"lease": "long"}, {"graec": 1}], ids=str
)
def test_a_bad_argument_is_refused_at_once(ipc, arguments):
    for kind in (fdcomm.Server, fdcomm.Client):
        with pytest.raises(fdcomm.ConfigError, match=next(iter(arguments))):
            kind(ipc, **arguments)


def test_a_trace_shows_who_what_and_which_but_no_text(ipc):
    lines = []
    with running(count, ipc, trace=lines.append), fdcomm.Client(ipc, trace=lines.append) as client:
        stream = client.generate("SECRET", max_tokens=1, id="cmpl-\n" + "0123abcd" * 4)
        stream.wait()
    shown = "\n".join(lines)
    assert (
        "-> engine  submit  cmpl-\\n0123abcd#1" in shown
        and "out  cmpl-\\n0123abcd#1 seq 0 (length)" in shown
    )
    assert "SECRET" not in shown


def test_an_attach_and_a_submit_cost_no_more_bytes_beside_a_thousand_open_streams(ipc):
    def bytes_of_both():
        before = client.metrics()
        client.status(client.submit("p"))
        after = client.metrics()
        return sum(after[name] - before[name] for name in after if "_bytes_" in name)

    # No periodic sync may fall into the count.
    calm = {"sync_interval": 600, "lease": 10_000}
    with fdcomm.Server(ipc, **calm) as server, fdcomm.Client(ipc, **calm) as client:
        client.check()
        alone = bytes_of_both()
        streams = [client.generate("p") for _ in range(1000)]
        wait_until(lambda: server.metrics()["fdcomm_requests_waiting"] == len(streams) + 1)
        assert bytes_of_both() < 1.5 * alone
