"""The forms of a function: whole answers, threads, `emit` and batches."""

import itertools
import logging
import threading
import types

import pytest

import fdcomm
from fdcomm import Output
from fdcomm.engine import watchdog
from fdcomm.engine.functions import as_engine
from fdcomm.engine.threads import OUTPUTS_AHEAD

from ..engines import count, counted, shout
from ..support import PATIENCE, in_background, running, text_of, until_error, wait_until
from .rig import Desk, answer, over_http

FOX = "The quick brown fox jumps over the lazy dog."


@pytest.fixture
def gate():
    """Model code waits here. It opens at the test's end, if not before."""
    event = threading.Event()
    yield event
    event.set()


# Whole answers


@pytest.mark.parametrize("threads", [None, 2])
def test_what_a_function_returns_is_the_whole_answer(threads):
    answers = {
        "str": FOX,
        "bytes": FOX.encode(),
        "output": Output("", FOX),
        "list": [FOX[:9], FOX[9:]],
        "mappingproxy": types.MappingProxyType({"text": FOX}),
        "set": {FOX},
        "NoneType": None,
        "float": 0.5,
    }
    with over_http(lambda request: answers[request.prompt], threads=threads) as http:
        for prompt in ("str", "bytes", "output", "list"):
            [choice] = http.complete(prompt=prompt)[1]["choices"]
            assert (choice["text"], choice["finish_reason"]) == (FOX, "stop")
        [choice] = http.complete(prompt="str", stop=" fox")[1]["choices"]
        assert choice["text"] == "The quick brown"
        for prompt in ("mappingproxy", "set", "NoneType", "float"):
            status, body = http.complete(prompt=prompt)
            assert status == 500
            assert f"returned {prompt}," in body["error"]["message"]
    assert answers["output"] == Output("", FOX)


def test_a_returned_dict_is_answered_as_its_json():
    label = {"label": "é", "scores": [0.5, None]}

    def from_generator(request):
        yield from ()
        return label

    forms = [
        lambda request: label,
        lambda request, emit: label,
        from_generator,
        fdcomm.batched(lambda requests: [label for _ in requests]),
    ]
    for function in forms:
        with fdcomm.local(function) as client:
            assert client.complete(max_tokens=1).text == '{"label": "é", "scores": [0.5, null]}'


@pytest.mark.parametrize("value", [float("nan"), {1}])
def test_a_dict_that_is_not_json_fails_its_request(value):
    with fdcomm.local(lambda request: {"score": value}) as client:
        until_error(client.generate(), fdcomm.EngineError, "JSON")


def test_a_whole_answer_counts_as_its_words():
    assert answer(lambda request: "word " * 300).usage["completion_tokens"] == 300
    assert answer(lambda request: FOX, stop=[" fox"]).usage["completion_tokens"] == 3
    assert answer(lambda request: Output("", FOX, [7, 8])).usage["completion_tokens"] == 2


@pytest.mark.parametrize("form", ["yield", "threads", "emit"])
def test_a_returned_text_is_the_answer_or_repeats_the_tokens(form):
    def run(tokens, returned):
        def yielding(request):
            yield from tokens
            return returned

        def emitting(request, emit):
            for token in tokens:
                emit(token)
            return returned

        return answer(emitting if form == "emit" else yielding, 1 if form == "threads" else None)

    for tokens, returned, text in [
        ([], "x", "x"),
        (["a", b"\xc3", Output("", b"\xa9")], "aé", "aé"),
        (["a"], 5, "a"),
    ]:
        whole = run(tokens, returned)
        assert (whole.text, whole.finish_reason) == (text, "stop")
    assert run(["a"], Output("", finish_reason="length")).finish_reason == "length"
    for returned in ("x", "AB", "abc", Output("", "x")):
        whole = run(["a", "b"], returned)
        assert whole.text == "ab"
        assert "returned another text" in str(whole.error)


def test_a_generator_can_yield_an_embedding_and_return():
    def engine(request):
        yield Output("", embedding=[1.0])

    engine.capabilities = ["embeddings"]
    with over_http(engine) as http:
        status, body = http.call("POST", "/v1/embeddings", {"input": "a"})
    assert status == 200
    assert body["data"][0]["embedding"] == [1.0]


# Threads


def test_blocking_calls_run_side_by_side_and_no_more_than_the_threads(ipc, client):
    all_in = threading.Barrier(8, timeout=PATIENCE)
    threads = set()

    def engine(request):
        threads.add(threading.current_thread())
        all_in.wait()
        return request.prompt

    prompts = [str(number) for number in range(24)]
    with running(engine, ipc, threads=8):
        streams = [client.generate(prompt) for prompt in prompts]
        assert [text_of(stream) for stream in streams] == prompts
    assert len(threads) == 8
    wait_until(lambda: not any(thread.is_alive() for thread in threads), "the threads to end")


def test_a_lock_may_be_held_across_yield(ipc, client):
    lock = threading.RLock()  # only the thread that took it can release it

    def engine(request):
        with lock:
            yield from count(request)

    with running(engine, ipc, threads=3):
        streams = {prompt: client.generate(prompt, max_tokens=100) for prompt in "abcde"}
        for prompt, stream in streams.items():
            assert text_of(stream) == counted(prompt, 100)


def test_an_abort_reaches_the_thread_and_a_queued_call_never_starts(ipc, client):
    events = []

    def engine(request):
        events.append(f"start {request.prompt}")
        try:
            yield from count(request)
        finally:
            events.append(f"end {request.prompt}")

    with running(engine, ipc, threads=1, step_ms=2) as server:
        first = client.generate("first")
        next(first)
        queued = [client.submit("queued") for _ in range(3)]
        next(first)
        # The runner holds one of them, ready for the next free thread.
        wait_until(lambda: server.metrics()["fdcomm_requests_waiting"] == 2)
        for request_id in queued:
            assert client.abort(request_id)
        first.close()
        client.generate("last", max_tokens=1).wait()
    assert events == ["start first", "end first", "start last", "end last"]


def test_a_thread_runs_only_so_far_ahead_of_the_runner():
    made = itertools.count()
    engine = as_engine(lambda request: map(str, made), threads=1, max_batch=1)
    engine.add(fdcomm.Request("r"))
    wait_until(lambda: len(engine._tasks["r"].rows) == OUTPUTS_AHEAD)
    engine.remove("r")
    wait_until(lambda: engine.has_room(None))
    assert next(made) <= OUTPUTS_AHEAD + 1
    assert engine.step_rows() == []
    engine.close()


def test_a_runner_with_threads_can_be_run_again_after_a_ctrl_c():
    def engine(request):
        raise KeyboardInterrupt(request.id)

    desk = Desk()
    runner = fdcomm.Runner(desk, engine, threads=1)
    for name in "ab":
        desk.put(name)
        with pytest.raises(KeyboardInterrupt, match=name):
            runner.run()


@pytest.mark.parametrize("engine", [fdcomm.Engine(), fdcomm.batched(list)])
def test_threads_are_refused_for_an_engine_that_batches(engine):
    with pytest.raises(fdcomm.ConfigError, match="this engine batches"):
        fdcomm.Runner(Desk(), engine, threads=2)


# emit


def test_emit_works_from_any_thread_and_carries_errors(ipc, client):
    def engine(request, emit):
        for word in request.prompt.split():
            in_background(emit, word).result()
        if request.prompt == "then fail":
            raise RuntimeError("out of memory")
        if request.prompt == "then junk":
            in_background(emit, 5).exception()

    with running(engine, ipc):
        assert text_of(client.generate("a b c")) == "abc"
        for prompt, words in [("then fail", "out of memory"), ("then junk", "yielded int")]:
            got = []
            with pytest.raises(fdcomm.EngineError, match=words):
                got.extend(client.generate(prompt))
            assert text_of(got) == prompt.replace(" ", "")


def test_emit_raises_once_the_request_is_over(ipc, client, caplog):
    stopped = []
    emitters = []

    def engine(request, emit):
        emitters.append(emit)
        try:
            while request.prompt != "return":
                emit("x")
        except fdcomm.Aborted:
            stopped.append(request.prompt)
            raise

    with running(engine, ipc, threads=1, step_ms=1):
        assert text_of(client.generate("length", max_tokens=3)) == "xxx"
        with client.generate("abort") as stream:
            next(stream)
        assert text_of(client.generate("return")) == ""
        with pytest.raises(fdcomm.Aborted):
            emitters[-1]("too late")
    assert stopped == ["length", "abort"]
    assert not [record for record in caplog.records if record.levelno >= logging.ERROR]


def test_a_parameter_with_a_default_is_the_functions_own(ipc, client):
    def engine(request, emit="mine", tokenizer=str.split):
        yield emit
        yield from tokenizer(request.prompt)

    with running(engine, ipc):
        assert text_of(client.generate("a b")) == "mineab"


# Batches


def test_one_bad_input_among_eight_fails_alone():
    sizes = []

    @fdcomm.batched
    def embed(requests):
        sizes.append(len(requests))
        if any(len(request.prompt) > 8 for request in requests):
            raise ValueError("too long")
        return [Output("", embedding=[len(request.prompt)]) for request in requests]

    embed.capabilities = ["embeddings"]
    lengths = [1, 2, 3, 99, 5, 6, 7, 8]
    # A full batch ends the wait.
    with over_http(embed, max_batch=8, batch_wait_ms=2000 * PATIENCE) as http:
        calls = [
            in_background(http.call, "POST", "/v1/embeddings", {"input": "x" * length})
            for length in lengths
        ]
        replies = [call.result() for call in calls]
    assert sizes == [8] + [1] * 8
    assert [status for status, _ in replies] == [200, 200, 200, 500, 200, 200, 200, 200]
    good = [body["data"][0]["embedding"] for status, body in replies if status == 200]
    assert good == [[1], [2], [3], [5], [6], [7], [8]]


def test_a_batch_that_never_fills_runs_after_the_wait_without_those_given_up():
    class Model:
        def shout(self, requests):
            batches.append([request.prompt for request in requests])
            return [request.prompt.upper() for request in requests]

    class ImpatientDesk(Desk):
        def receive(self, timeout=None):
            request = super().receive(timeout)
            if request is not None and request.id == "b":
                self.given_up.put("b")
            return request

    batches = []
    desk = ImpatientDesk()
    desk.put("a", "b")
    with desk.running(fdcomm.batched(Model().shout), batch_wait_ms=50):
        assert desk.ending("a").text == "A"
    assert batches == [["a"]]


@pytest.mark.parametrize(
    "result, words",
    [([], "0 answers to 1 requests"), ("x", "returned str, not a list"), ([5], "returned int")],
)
def test_a_batch_of_the_wrong_shape_is_an_error_that_says_so(result, words):
    desk = Desk()
    desk.put("a", "b")
    with desk.running(fdcomm.batched(lambda requests: result)):
        assert words in str(desk.ending("b").error)


# Code that blocks


@pytest.mark.parametrize("threads", [None, 1])
def test_blocked_code_gets_one_warning_with_its_stack(monkeypatch, caplog, gate, threads):
    looks = itertools.count()
    monkeypatch.setattr(watchdog, "BLOCKED_AFTER", 0.05)
    monkeypatch.setattr(watchdog, "LOOK_INTERVAL", 0.005)
    monkeypatch.setattr(watchdog, "QUIET_TIME", 0)

    def stuck_model(request):
        gate.wait()
        yield "done"

    def warnings():
        return [text for text in caplog.messages if "in stuck_model" in text]

    desk = Desk()
    desk.put("a")
    with desk.running(stuck_model, threads=threads):
        wait_until(warnings, "the warning")
        wait_until(lambda: next(looks) > 10, "the watchdog to look again")
        [warning] = warnings()
        gate.set()
        desk.ending("a")
    assert "blocked for" in warning
    assert "--threads" in warning


def test_a_runner_that_waits_on_purpose_is_not_blocked(monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "BLOCKED_AFTER", 0.3)
    monkeypatch.setattr(watchdog, "LOOK_INTERVAL", 0.005)
    desk = Desk()
    desk.put("a", max_tokens=1)
    with desk.running(shout, step_ms=400, batch_wait_ms=400):
        desk.ending("a")
        assert "blocked" not in caplog.text


@pytest.mark.parametrize("settings", [{"threads": 2}, {"threads": 8, "max_batch": 2}])
def test_with_every_thread_stuck_the_engine_is_stalled(ipc, gate, settings):
    def engine(request):
        if request.prompt == "stuck":
            gate.wait()
        return "done"

    def is_stalled():
        try:
            watcher.check()
        except fdcomm.Unavailable as error:
            return "stuck" in str(error)
        return False

    patient = fdcomm.Client(ipc, connect_timeout=PATIENCE)
    watcher = fdcomm.Client(ipc, connect_timeout=PATIENCE, stall_timeout=0.3, sync_interval=0.05)
    with running(engine, ipc, **settings) as server, patient, watcher:
        first = patient.generate("stuck")
        assert text_of(patient.generate("one thread is enough")) == "done"
        second = patient.generate("stuck")
        wait_until(lambda: server.metrics()["fdcomm_requests_running"] == 2)
        wait_until(is_stalled, "the stall")
        until_error(patient.generate("queued", timeout=0.05), fdcomm.Timeout)
        gate.set()
        assert text_of(first) == text_of(second) == "done"
        wait_until(lambda: not is_stalled(), "the stall to end")


def test_a_returned_text_is_the_answer_after_tokens_that_had_no_text(ipc):
    def engine(request):
        yield ""
        return "x"

    with running(engine, ipc), fdcomm.Client(ipc) as client:
        assert text_of(client.generate("a")) == "x"
