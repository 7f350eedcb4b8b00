"""Streams that outlive their engine, with real processes to kill and to freeze."""

import contextlib
import gc
import os
import signal
import threading
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor

import pytest

import fdcomm
from fdcomm.failover import Nodes, command

from ..engines import count
from ..faults.proc import children
from ..support import (
    PATIENCE,
    Process,
    events,
    running,
    serving,
    streamed_text,
    text_of,
    until_error,
    wait_until,
)
from .support import MISMATCHES, RETRIES, Cycling, Engines, fickle, is_live

SUBMITTED = "fdcomm_requests_submitted_total"
QUICK = {"grace": 0.2, "sync_interval": 0.05}


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def summary(outputs):
    """All that makes a reply whole, however it was aggregated."""
    return (
        text_of(outputs),
        [token for output in outputs for token in output.token_ids],
        [entry for output in outputs for entry in output.logprobs or ()],
        outputs[-1].finish_reason,
        outputs[-1].usage,
    )


def cases():
    """Between them, the loss falls at every place: inside a character and a stop string too."""
    for number in range(32):
        yield {
            "seed": number % 8,
            "max_tokens": 20,
            "logprobs": 1,
            "stop": ["nd€a bc"] if number % 2 else [],
            "hold_at": 1 + number // 8,
        }


def start_held(nodes):
    """Returns each stream, and the outputs that it has given up to its hold."""
    started = []
    for case in cases():
        stream = nodes.generate("a", **case)
        outputs = []
        while sum(output.count for output in outputs) < case["hold_at"]:
            outputs.append(next(stream))
        started.append((stream, outputs))
    return started


def check_whole(nodes, started):
    for (stream, outputs), case in zip(started, cases()):
        outputs += stream
        unharmed = list(nodes.generate("a", **{**case, "hold_at": None}))
        assert summary(outputs) == summary(unharmed)
        assert {output.request_id for output in outputs} == {stream.id}


def test_a_killed_engines_streams_move_without_waiting_for_the_grace(stack, ipc, caplog):
    engines = Engines(stack, ipc, 1, "--aggregate")
    engines.addresses.append(ipc)
    engines.clients = [fdcomm.Client(each, grace=10 * PATIENCE) for each in engines.addresses]
    nodes = stack.enter_context(Nodes(engines.clients, retries=1))
    wait_until(lambda: is_live(engines.clients[0]))
    started = start_held(nodes)
    stack.enter_context(running(Cycling(), ipc, aggregate=True))
    engines.wait_live()
    engines.kill(0)
    check_whole(nodes, started)
    assert (nodes.metrics()[RETRIES], nodes.metrics()[MISMATCHES]) == (32, 0)
    assert caplog.text.count("runs again") == 32
    assert started[0][0].id not in caplog.text


def test_under_serve_calls_outlive_the_only_engine():
    flags = ("--engine", "tests.failover.support:Cycling", "--retries", 1, "--grace", 0.2)
    with Process("serve", "--port", 0, *flags) as process, ThreadPoolExecutor(2) as pool:
        http = process.http()
        body = {"prompt": "a", "seed": 1, "n": 3, "max_tokens": 12, "logprobs": 1}
        _, unharmed = http.complete(**body)
        whole = pool.submit(http.complete, **body, hold_at=2)
        streamed = pool.submit(http.stream, **body, hold_at=2)
        wait_until(lambda: http.metrics()["fdcomm_requests_running"] == 6)
        (engine,) = children(process.pid)
        os.kill(engine, signal.SIGKILL)
        status, reply = whole.result(PATIENCE)
        assert (status, reply["usage"]) == (200, unharmed["usage"])
        chunks = streamed.result(PATIENCE)
        for index, choice in enumerate(unharmed["choices"]):
            for part in ("text", "logprobs", "finish_reason"):
                assert reply["choices"][index][part] == choice[part]
            assert streamed_text(chunks, index) == choice["text"]
        assert http.metrics()[RETRIES] == 6


@pytest.fixture
def two(stack, ipc):
    """Makes Nodes over two engines on threads. Closing a server is as good as a death."""

    def make(engine, retries=1, second=None, **limits):
        engines = [engine, second or engine]
        addresses = [f"{ipc}0", f"{ipc}1"]
        servers = [stack.enter_context(running(engines[0](), addresses[0], step_ms=2))]
        clients = [fdcomm.Client(address, **QUICK, **limits) for address in addresses]
        nodes = stack.enter_context(Nodes(clients, retries))
        wait_until(lambda: is_live(clients[0]))

        def start_second():
            servers.append(stack.enter_context(running(engines[1](), addresses[1], step_ms=2)))
            wait_until(lambda: is_live(clients[1]))

        return nodes, servers, start_second

    return make


def test_a_run_that_says_something_else_ends_the_stream_after_what_was_delivered(two, caplog):
    nodes, servers, start_second = two(lambda: fickle)
    body = {"prompt": "a", "max_tokens": 10**6, "stream": True}
    with serving(fdcomm.Pipeline(nodes)) as http:
        with http.open("POST", "/v1/completions", body) as response:  # so it has a first token
            start_second()
            servers[0].close()
            chunks = [chunk for _, chunk in events(response)]
        assert len(set(streamed_text(chunks).split())) == 1
        assert chunks[-1]["error"]["code"] == "retry_mismatch"
        assert http.metrics()[MISMATCHES] == 1
    assert "another reply" in caplog.text
    wait_until(lambda: servers[1].metrics()["fdcomm_requests_running"] == 0)


@pytest.mark.parametrize(
    ("engine", "retries", "resumable"),
    [(lambda: count, 1, False), (Cycling, 1, True), (Cycling, 0, False)],
    ids=["no capability", "kept", "no retries"],
)
def test_what_may_not_run_twice_does_not(two, engine, retries, resumable):
    nodes, servers, start_second = two(engine, retries, second=Cycling)
    stream = nodes.generate("a", resumable=resumable)
    next(stream)
    start_second()
    servers[0].close()
    with pytest.raises(fdcomm.Unavailable):
        stream.wait()
    assert servers[1].metrics()[SUBMITTED] == 0


@pytest.mark.parametrize("seed", [None, -1])
def test_a_request_that_leaves_its_seed_to_chance_has_the_same_in_every_run(two, seed):
    seeds = []

    def noting(request):
        seeds.append(request.seed)
        while True:
            yield "a"

    noting.capabilities = ["retries"]
    nodes, servers, start_second = two(lambda: noting)
    with nodes.generate("a", seed=seed) as stream:
        next(stream)
        start_second()
        servers[0].close()
        wait_until(lambda: len(seeds) == 2)
    assert seeds[0] == seeds[1] not in (None, -1)


def test_a_request_that_loses_more_engines_than_it_has_retries_fails(two):
    nodes, servers, start_second = two(Cycling)
    stream = nodes.generate("a", timeout=PATIENCE)
    next(stream)
    start_second()
    servers[0].close()
    wait_until(lambda: servers[1].metrics()["fdcomm_requests_running"] == 1)
    servers[1].close()
    until_error(stream, fdcomm.Unavailable)


def test_a_request_outlasts_its_engines_drain(stack, ipc):
    server = stack.enter_context(fdcomm.Server(f"{ipc}0"))
    runner = fdcomm.Runner(server, Cycling())
    stack.enter_context(ThreadPoolExecutor(1)).submit(runner.run)
    stack.callback(runner.stop)
    clients = [fdcomm.Client(f"{ipc}{number}") for number in range(2)]
    nodes = stack.enter_context(Nodes(clients, retries=1))
    wait_until(lambda: is_live(clients[0]))
    stream = nodes.generate("a", seed=0, max_tokens=4, hold_at=1)
    assert next(stream).text == "a "
    runner.stop()
    stack.enter_context(running(Cycling(), f"{ipc}1"))
    assert text_of(stream) == "bc é"


@pytest.mark.parametrize(
    ("act", "limits", "error"),
    [
        (lambda nodes, stream: nodes.abort(stream.id), {}, fdcomm.Aborted),
        (lambda nodes, stream: nodes.close(), {}, fdcomm.Closed),
        (lambda nodes, stream: None, {"stall_timeout": 0.5}, (fdcomm.Unavailable, fdcomm.Timeout)),
        (lambda nodes, stream: None, {"total_timeout": 0.5}, fdcomm.Timeout),
    ],
    ids=["abort", "close", "stall_timeout", "total_timeout"],
)
def test_the_wait_for_an_engine_has_an_end(two, act, limits, error):
    nodes, servers, _ = two(Cycling, **limits)
    got = []
    stream = nodes.generate("a", on_outputs=got.extend)
    wait_until(lambda: got)
    servers[0].close()
    wait_until(lambda: not nodes.vitals()["up"])
    act(nodes, stream)
    with pytest.raises(error):
        stream.wait()
    assert isinstance(stream.failure, error)


@pytest.mark.parametrize("how", ["abort", "close", "drop"])
def test_giving_up_a_moved_request_stops_its_new_run(two, how):
    nodes, servers, start_second = two(Cycling)
    stream = nodes.generate("a")
    next(stream)
    start_second()
    servers[0].close()
    wait_until(lambda: servers[1].metrics()["fdcomm_requests_running"] == 1)
    if how == "abort":
        assert nodes.abort(stream.id)
    elif how == "close":
        stream.close()
    else:
        del stream
        gc.collect()
    wait_until(lambda: servers[1].metrics()["fdcomm_requests_aborted_total"] == 1)


def test_a_slow_reader_holds_two_windows_at_most_and_loses_nothing(stack, ipc):
    server = stack.enter_context(running(Cycling(), ipc))
    nodes = stack.enter_context(Nodes([fdcomm.Client(ipc, window=8, **QUICK)], retries=1))
    stream = nodes.generate("a", max_tokens=500)
    wait_until(lambda: server.metrics()[SUBMITTED] == 1)
    wait_until(lambda: server.metrics()["fdcomm_requests_running"] == 0)
    nodes.control("get_payload")  # by now, all that could come has come
    assert stream._reader.next <= 2 * 8
    assert summary(list(stream))[1] == list(range(500))


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_callback_that_is_many_windows_on_gets_the_rest_of_a_new_run(two, is_paused):
    nodes, servers, start_second = two(Cycling, window=4)
    got = []
    stream = nodes.generate("a", max_tokens=60, hold_at=40, on_outputs=got.extend)
    wait_until(lambda: len(got) == 40)
    if is_paused:
        stream.pause()
    start_second()
    servers[0].close()
    wait_until(lambda: servers[1].metrics()[SUBMITTED])
    stream.resume()
    stream.wait()
    assert summary(got)[1] == list(range(60))


def test_the_prompts_that_are_held_for_retries_fit_in_bodies_bytes(two, caplog):
    nodes, servers, start_second = two(Cycling, bodies_bytes=15_000)

    def start():
        stream = nodes.generate("a" * 10_000, seed=0, max_tokens=2, hold_at=1)
        next(stream)
        return stream

    start().close()
    start()  # dropped, which gives its room back too
    wait_until(lambda: servers[0].metrics()["fdcomm_requests_aborted_total"] == 2)
    held = start()
    assert "bodies_bytes" not in caplog.text
    beyond = start()
    assert "bodies_bytes" in caplog.text
    start_second()
    servers[0].close()
    assert text_of(held) == "bc "
    until_error(beyond, fdcomm.Unavailable)


def test_without_retries_a_callback_needs_no_further_thread(two):
    nodes, _, start_second = two(Cycling, retries=0)
    start_second()
    before = set(threading.enumerate())
    with nodes.generate("a", on_outputs=lambda outputs: None):
        assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"retries": 1, "split": True}, "prefill and decode"),
        ({"retries": -1}, "0 or more"),
        ({"connect": ["ipc://a", "ipc://a"]}, "given twice"),
    ],
)
def test_flags_that_cannot_work_are_refused_at_the_start(flags, words):
    unset = dict.fromkeys(["command", "split", "prefill", "decode", "store", "no_store"])
    args = Namespace(**{**unset, "retries": 0, "dialect": "native", "connect": [], **flags})
    with pytest.raises(fdcomm.ConfigError, match=words):
        command.settle_flags(args, args.connect)
