"""A stream's ending is told truly, whoever asks and however often."""

import random
import sys
import threading

import pytest

import fdcomm
from fdcomm import Output
from fdcomm.transport.caller_side.timer import Timer

from ..engines import count, counted
from ..support import PATIENCE, in_background, python, running, text_of, total, wait_until


@pytest.fixture
def server(ipc):
    with fdcomm.Server(ipc) as server:
        yield server


@pytest.fixture
def client(server):
    with fdcomm.Client(server.address, sync_interval=0.02, connect_timeout=PATIENCE) as client:
        client.check()
        yield client


@pytest.mark.parametrize("callback", [None, list], ids=["iterator", "callback"])
def test_a_timeout_is_the_failure_and_every_wait_raises_it(server, client, callback):
    stream = client.generate("a", timeout=0.05, on_outputs=callback)
    assert server.receive(PATIENCE).id == stream.id
    for _ in range(2):
        with pytest.raises(fdcomm.Timeout) as caught:
            stream.wait()
        assert stream.failure is caught.value
    assert wait_until(server.cancelled) == [stream.id]


def test_an_engines_error_is_raised_by_every_wait(server, client):
    stream = client.generate("a")
    server.send([Output(server.receive(PATIENCE).id, error=fdcomm.EngineError("no"))])
    for _ in range(2):
        pytest.raises(fdcomm.EngineError, stream.wait)


def test_a_callback_that_raised_is_the_failure(server, client):
    stream = client.generate("a", on_outputs=lambda outputs: 1 / 0)
    server.send([Output(server.receive(PATIENCE).id, "t")])
    pytest.raises(fdcomm.Aborted, stream.wait)
    assert isinstance(stream.failure, fdcomm.Aborted)


def test_a_thread_that_inherits_the_closers_id_does_not_see_a_complete_stream(client):
    for _ in range(20):
        stream = client.generate("a")
        closer = threading.Thread(target=stream.close)
        closer.start()
        closer.join()
        pytest.raises(fdcomm.Aborted, in_background(list, stream).result, PATIENCE)


def test_an_iterators_time_runs_only_while_it_waits(server, client):
    unread = client.generate("a", timeout=0.01)
    request = server.receive(PATIENCE)
    pytest.raises(fdcomm.Timeout, client.generate("b", timeout=0.1, on_outputs=list).wait)
    server.send([Output(request.id, "late", finish_reason="stop")])
    wait_until(lambda: unread.ended)
    assert text_of(unread) == "late"


def test_a_timer_starts_again_whenever_there_is_progress():
    queued = Timer(timeout=3)
    for progress in range(5):
        for seconds in (0, 2):
            queued.add_wait(seconds, progress)
        assert queued.expiry() is None
    queued.add_wait(1, progress)
    assert isinstance(queued.expiry(), fdcomm.Timeout)


@pytest.mark.parametrize("callback", [None, list], ids=["iterator", "callback"])
def test_total_timeout_ends_a_request_that_never_stalls(ipc, callback):
    with running(count, ipc, step_ms=1) as server, fdcomm.Client(ipc, total_timeout=0.2) as client:
        client.check()
        with pytest.raises(fdcomm.Timeout, match="total_timeout is 0.2"):
            client.generate("p", on_outputs=callback).wait()
        wait_until(lambda: server.metrics()["fdcomm_requests_running"] == 0)


def test_a_stopped_request_keeps_what_it_said_and_why_it_ended(server, client):
    request_id = client.submit("p")
    server.send([Output(server.receive(PATIENCE).id, "so far")])
    client.control("stop_request", request_id=request_id)
    assert server.cancelled() == [request_id]
    replay = client.attach(request_id)
    assert next(replay).text == "so far"
    pytest.raises(fdcomm.Aborted, next, replay)


def test_an_error_says_what_became_of_its_request(server, client):
    begun = client.generate("p")
    server.receive(PATIENCE)
    server.drain()
    with pytest.raises(fdcomm.Unavailable) as refused:
        client.generate("p").wait()
    server.close()
    with pytest.raises(fdcomm.Unavailable) as lost, fdcomm.Server(server.address):
        begun.wait()
    assert (refused.value.request_state, lost.value.request_state) == ("unstarted", "lost")


@pytest.mark.parametrize("meta, counts", [(None, [3]), ({"fdcomm_unmerged": True}, [1, 1, 1])])
def test_a_request_can_ask_an_engine_that_aggregates_not_to(ipc, meta, counts):
    with fdcomm.Server(ipc, aggregate=True) as server, fdcomm.Client(ipc) as client:
        stream = client.generate(meta=meta)
        request_id = server.receive(PATIENCE).id
        outputs = [Output(request_id, f"p{n} ") for n in range(3)]
        outputs[-1].finish_reason = "stop"
        server.send(outputs)
        merged = list(stream)
    assert [output.count for output in merged] == counts
    assert text_of(merged) == counted("p", 3)


def test_a_timeout_of_zero_fails_no_stream_whose_outputs_are_there(server, client):
    stream = client.generate("p", timeout=0)
    request_id = server.receive(PATIENCE).id
    syncs = total(client.metrics(), "fdcomm_messages_sent_total")
    wait_until(lambda: total(client.metrics(), "fdcomm_messages_sent_total") > syncs + 2)
    server.send([Output(request_id, "a", finish_reason="stop")])
    wait_until(lambda: stream.ended)
    assert text_of(stream) == "a"


HANDLER_OUTLASTS_THE_TIMEOUT = """
import signal, sys, time
import fdcomm

with fdcomm.Server(sys.argv[1]), fdcomm.Client(sys.argv[1], connect_timeout=30) as client:
    client.check()
    stream = client.generate("p", timeout=0.2)
    signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.2))
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        stream.wait()
    except fdcomm.Timeout:
        print("timed out")
"""


def test_a_signals_handler_that_runs_past_the_timeout_does_not_hang_the_reader(ipc):
    assert "timed out" in python("-c", HANDLER_OUTLASTS_THE_TIMEOUT, ipc).stdout


def test_a_reader_that_goes_on_after_a_ctrl_c_misses_nothing(ipc):
    dice = random.Random(0)
    interrupts = 0
    texts = []

    def interrupt(frame, event, _):
        is_after_a_wait = event == "c_return" and frame.f_code.co_name == "_wait_for_outputs"
        is_a_call = event == "call" and frame.f_code.co_name == "needs_room"
        if (is_after_a_wait or is_a_call) and dice.random() < 0.2:
            raise KeyboardInterrupt

    with running(count, ipc, step_ms=1), fdcomm.Client(ipc, window=8) as client:
        stream = client.generate("p", max_tokens=100)
        while True:
            try:
                sys.setprofile(interrupt)
                for output in stream:
                    texts.append(output.text)
                break
            except KeyboardInterrupt:
                interrupts += 1
            finally:
                sys.setprofile(None)
    assert interrupts > 10
    assert "".join(texts) == counted("p", 100)
