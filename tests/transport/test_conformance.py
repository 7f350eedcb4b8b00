"""What a Client and a Server promise each other. The test plays the engine."""

import gc
import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

import fdcomm
from fdcomm import Output

from ..engines import count, counted
from ..support import PATIENCE, PATIENT, Process, running, text_of, total, wait_until

# For a test of how messages travel. Only per-worker mode makes its sockets in another way over tcp.
every_link = pytest.mark.parametrize(
    "mode, kind",
    [("per-query", "tcp"), ("per-step", "ipc"), ("per-worker", "ipc"), ("per-worker", "tcp")],
)


@pytest.fixture
def mode():
    return "per-worker"


@pytest.fixture
def kind():
    return "ipc"


@pytest.fixture
def address(kind, request):
    return request.getfixturevalue(kind)


@pytest.fixture
def server(address, mode):
    with fdcomm.Server(address, mode) as server:
        yield server


@pytest.fixture
def client(server):
    with fdcomm.Client(server.address, server.mode, **PATIENT) as client:
        yield client


def words(request_id, numbers, finish=False):
    return [
        Output(request_id, f"{n} ", [n], "stop" if finish and n == numbers[-1] else None)
        for n in numbers
    ]


def ids_of(outputs):
    return [token for output in outputs for token in output.token_ids]


def cancellations(server):
    return wait_until(server.cancelled, "a cancellation")


@every_link
def test_a_request_and_its_outputs_arrive_whole(server, client):
    stream = client.generate(
        "héllo", max_tokens=3, temperature=0, stop="x", seed=7, flavour=["mint"]
    )
    request = server.receive(PATIENCE)
    assert request == fdcomm.Request(
        stream.id,
        "héllo",
        max_tokens=3,
        temperature=0,
        stop=["x"],
        seed=7,
        options={"flavour": ["mint"]},
    )
    sent = [
        Output(request.id, "✅", [1], extra={"a": [1]}),
        Output(request.id, "!", finish_reason="stop"),
    ]
    server.send(sent)
    server.send([])
    server.send([Output(request.id, "after the end"), Output("nobody's", "x")])
    assert list(stream) == sent
    assert server.receive(0) is None and server.cancelled() == []
    wait_until(lambda: server.metrics()["fdcomm_cache_bytes"] == 0, "the log to be freed")


@every_link
def test_many_threads_each_get_their_own_outputs(address, mode):
    with running(count, address, mode), fdcomm.Client(
        address, **PATIENT
    ) as client, ThreadPoolExecutor(8) as pool:
        texts = pool.map(lambda n: text_of(client.generate(f"t{n}.", max_tokens=300)), range(24))
        assert list(texts) == [counted(f"t{n}.", 300) for n in range(24)]


@every_link
def test_attaching_before_during_or_after_replays_at_once(server, client):
    request_id = client.submit("p", meta={"mine": 1})
    early = client.attach(request_id)
    assert server.receive(0).id == request_id and early.meta == {"mine": 1}
    server.send(words(request_id, range(600)))
    during = client.attach(request_id, start=2)
    assert ids_of(next(during) for _ in range(598)) == list(range(2, 600)), (
        "with no further token sent"
    )
    ahead = client.attach(request_id, start=601)
    too_far = client.attach(request_id, start=999)
    server.send(words(request_id, [600, 601], finish=True))
    assert [ids_of(each) for each in (early, during, ahead, too_far)] == [
        list(range(602)),
        [600, 601],
        [601],
        [],
    ]
    for start in (0, 1, 601, 602, 700):
        assert ids_of(client.attach(request_id, start)) == list(range(start, 602))
    assert server.metrics()["fdcomm_cached_requests"] == 1


@pytest.mark.parametrize("mode", ["per-step"])  # where it must also take the first one's place
def test_another_process_attaches(server, client):
    request_id = client.submit("p")
    client.close()
    server.send(words(server.receive(0).id, range(3), finish=True))
    code = """
import fdcomm, sys
print([output.text for output in fdcomm.Client(sys.argv[1]).attach(sys.argv[2], 1)])
"""
    with Process(server.address, request_id, program=[sys.executable, "-c", code]) as process:
        assert (process.wait(), process.output) == (0, "['1 ', '2 ']\n")


def test_attaching_to_what_is_not_kept_is_a_typed_error(address, mode):
    with running(count, address, mode, step_ms=5, result_ttl=0), fdcomm.Client(
        address, **PATIENT
    ) as client:
        ordinary = client.generate("p")
        for request_id in ("never submitted", ordinary.id):
            with pytest.raises(fdcomm.UnknownRequest):
                client.attach(request_id)
        assert next(ordinary).text == "p0 "
        request_id = client.submit("p", max_tokens=1)
        wait_until(lambda: client.control("get_metrics")["fdcomm_results_expired_total"] == 1)
        with pytest.raises(fdcomm.Expired):
            client.attach(request_id)


@every_link
def test_closing_or_dropping_a_stream_aborts_its_request(server, client):
    closed = client.generate("p")
    dropped = client.generate("p")
    wait_until(lambda: server.receive(0))
    wait_until(lambda: server.receive(0))
    closed.close()
    assert cancellations(server) == [closed.id] and list(closed) == []
    dropped = dropped.id
    gc.collect()
    assert cancellations(server) == [dropped]
    assert (
        server.metrics()["fdcomm_requests_running"]
        == server.metrics()["fdcomm_cached_requests"]
        == 0
    )


def test_closing_an_attached_stream_only_unsubscribes_and_abort_aborts(server, client):
    request_id = client.submit("p")
    server.receive(0)
    client.attach(request_id).close()
    reader = client.attach(request_id)
    assert server.cancelled() == []
    assert (client.abort(request_id), client.abort(request_id)) == (True, False)
    assert server.cancelled() == [request_id]
    with pytest.raises(fdcomm.Aborted):
        next(reader)


def test_an_error_comes_after_the_text_before_it_and_keeps_its_type(server, client):
    stream = client.generate("p")
    server.send(
        [
            Output(
                server.receive(PATIENCE).id,
                "so far",
                error=fdcomm.InvalidRequest("no", param="top_k"),
            )
        ]
    )
    assert next(stream).text == "so far"
    with pytest.raises(fdcomm.InvalidRequest, match="no") as caught:
        next(stream)
    assert caught.value.param == "top_k" and list(stream) == []


@every_link
def test_what_cannot_be_sent_fails_its_own_request_alone(server, client):
    deep = json.loads("[" * 100 + "]" * 100)
    faults = [
        {"extra": object()},
        {"extra": deep},
        {"text": b"x"},
        {"token_ids": ["1"]},
        {"embedding": [float("nan")]},
    ]
    good, *bad = [client.generate("p") for _ in range(1 + len(faults))]
    for _ in (good, *bad):
        server.receive(PATIENCE)
    server.send(
        [Output(each.id, **fault) for each, fault in zip(bad, faults)]
        + words(good.id, [0], finish=True)
    )
    for stream in bad:
        with pytest.raises(fdcomm.EngineError, match="can't be sent"):
            next(stream)
    assert ids_of(good) == [0] and server.cancelled() == [stream.id for stream in bad]


def test_a_repeated_id_is_refused_and_the_first_is_unharmed(server, client):
    first = client.generate("p", id="mine#1")
    server.receive(PATIENCE)
    with pytest.raises(fdcomm.InvalidRequest, match="already in use"):
        next(client.generate("p", id="mine#1"))
    server.send(words("mine#1", [0], finish=True))
    assert ids_of(first) == [0]


def test_a_callback_gets_everything_and_one_that_raises_fails_alone(address, mode):
    with running(count, address, mode) as server, fdcomm.Client(address, **PATIENT) as client:
        got = []
        good = client.generate("p", max_tokens=1000, on_outputs=got.extend)
        with pytest.raises(fdcomm.Aborted, match="ZeroDivisionError"):
            client.generate("p", on_outputs=lambda outputs: 1 / 0).wait()
        good.wait()
        assert text_of(got) == counted("p", 1000)
        wait_until(lambda: server.metrics()["fdcomm_requests_running"] == 0)


@every_link
def test_a_paused_callback_gets_one_window_and_later_the_rest(server):
    with fdcomm.Client(server.address, window=8, **PATIENT) as client:
        got = []
        stream = client.generate("p", on_outputs=got.extend)
        stream.pause()
        server.send(words(server.receive(PATIENCE).id, range(100), finish=True))
        wait_until(lambda: got)
        client.control("get_payload")
        assert len(got) == 8
        stream.resume()
        stream.wait()
        assert ids_of(got) == list(range(100))


@every_link
def test_commands_are_answered_once_each_and_a_slow_one_holds_up_nothing(server, client):
    release = threading.Event()
    calls = []
    server.register("add", lambda a, b: calls.append(a) or a + b)
    server.register("slow", lambda: release.wait(PATIENCE))
    server.register("unsendable", object)
    server.report(max_batch=4)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(client.control, "slow")
        assert (client.control("add", a=1, b=2), calls) == (3, [1])
        client.submit("p")
        assert {"mode": server.mode, "waiting": 1, "max_batch": 4}.items() <= client.control(
            "get_payload"
        ).items()
        for name, error in [
            ("nope", fdcomm.InvalidRequest),
            ("add", fdcomm.EngineError),
            ("unsendable", fdcomm.EngineError),
        ]:
            with pytest.raises(error):
                client.control(name)
        release.set()
        assert slow.result() is True


@every_link
def test_both_ends_count_the_same_traffic(server, client):
    assert 'fdcomm_bytes_sent_total{side="engine"}' in client.control("get_metrics")

    def agree(source, sink, unit):
        sent = total(source.metrics(), f"fdcomm_{unit}_sent_total")
        return sent == total(sink.metrics(), f"fdcomm_{unit}_received_total") > 0

    for unit in ("messages", "bytes"):
        wait_until(partial(agree, client, server, unit))
        wait_until(partial(agree, server, client, unit))
    client.submit("p")
    client.attach(server.receive(0).id).close()
    wait_until(lambda: total(client.metrics(), "fdcomm_round_trip_seconds_count") > 0)


@every_link
def test_a_server_that_closes_still_delivers_finished_results(server, client):
    got = []
    stream = client.generate("p", on_outputs=got.extend)
    server.send(words(server.receive(PATIENCE).id, range(200), finish=True))
    server.close()
    stream.wait()
    assert ids_of(got) == list(range(200))
    with pytest.raises(fdcomm.Closed):
        server.receive(0)


def test_a_draining_server_finishes_what_it_has_and_refuses_the_rest(server, client):
    stream = client.generate("p")
    server.receive(PATIENCE)
    assert server.drain() is False
    with pytest.raises(fdcomm.Unavailable, match="shutting down"):
        next(client.generate("p"))
    server.send(words(stream.id, [0], finish=True))
    assert ids_of(stream) == [0]
    wait_until(server.drain)
