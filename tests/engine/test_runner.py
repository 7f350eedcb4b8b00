import asyncio
import math
import sys
import threading
import time
from collections import Counter
from types import SimpleNamespace

import pytest

import fdcomm
from fdcomm import Output
from fdcomm.errors import BAD_OUTPUT
from fdcomm.messages import short_id

from ..engines import count, counted, shout
from ..support import PATIENCE, running, text_of, until_error, wait_until
from .rig import Desk, answer, over_http


def script(request):
    for token in request.options["script"]:
        if token == "raise":
            raise RuntimeError("boom")
        yield bytes(token) if isinstance(token, list) else token


script.capabilities = ["script", "min_tokens"]
KEEP_STOP = {"stop": "END", "include_stop_str_in_output": True}


class Recorder(fdcomm.Engine):
    def __init__(self, room=100):
        self.room = room
        self.prompts = {}
        self.batches = []
        self.removed = Counter()

    def has_room(self, request):
        return len(self.prompts) < self.room

    def add(self, request):
        if request.prompt == "refuse":
            raise fdcomm.InvalidRequest("too long", param="prompt")
        self.prompts[request.id] = request.prompt

    def step(self):
        batch = set(self.prompts.values())
        self.batches.append(batch)
        if "raise" in batch:
            raise RuntimeError("boom")
        if "quote" in batch:
            raise fdcomm.InvalidRequest(f"one of {batch} is too long")
        if "cancel" in batch:
            raise asyncio.CancelledError
        if "junk" in batch:
            return [7]
        return [Output(request_id, "t", [1]) for request_id in self.prompts]

    def remove(self, request_id):
        self.removed[self.prompts.pop(request_id)] += 1


# Text, endings and usage


@pytest.mark.parametrize(
    "tokens, fields, text, reason, used",
    [
        (list("abcdefghi"), {"max_tokens": 3}, "abc", "length", 3),
        (["a", "b"], {"max_tokens": 3}, "ab", "stop", 2),
        (["a", "", "b", "c"], {"max_tokens": 3}, "ab", "length", 3),
        (["a"], {"max_tokens": 0}, "", "length", 0),
        ([], {}, "", "stop", 0),
        (["x E", "N", "D y", "z"], {"stop": "END"}, "x ", "stop", 3),
        (["x E", "N"], {"stop": "END"}, "x EN", "stop", 2),
        (["x E", "N", "D"], {"stop": "END", "max_tokens": 2}, "x EN", "length", 2),
        (["x E", "ND"], {"stop": "END", "max_tokens": 2}, "x ", "stop", 2),
        ([[0xE2], [0x9C], [0x85]], {}, "✅", "stop", 3),
        (["x E", "N", "D y", "z"], KEEP_STOP, "x END", "stop", 3),
        (["a.", "b.", "c.", "d."], {"stop": ".", "min_tokens": 3}, "a.b.c", "stop", 3),
        (["E", "N", "D", "x"], {"stop": "END", "min_tokens": 3}, "", "stop", 3),
        (["a", "b"], {"min_tokens": 2, "max_tokens": 2}, "ab", "length", 2),
    ],
)
def test_text_ending_and_usage(tokens, fields, text, reason, used):
    desk = Desk()
    desk.waiting.put(fdcomm.Request.of("two words", {"id": "r", "script": tokens, **fields}))
    with desk.running(script):
        ending = desk.ending("r")
    assert text_of(desk.outputs) == text
    assert ending.finish_reason == reason
    assert ending.usage == {"prompt_tokens": 2, "completion_tokens": used}


@pytest.mark.parametrize("max_tokens", [None, 2])
def test_an_engines_own_usage_is_kept(max_tokens):
    def engine(request):
        yield Output("", "a", usage={"prompt_tokens": 70})
        yield "b"
        yield Output("", finish_reason="stop", usage={"completion_tokens": 9})

    ending = answer(engine, max_tokens=max_tokens)
    assert ending.usage == {"prompt_tokens": 70, "completion_tokens": max_tokens or 9}


def test_usage_that_is_not_counts_is_an_error():
    ending = answer(lambda request: Output("", "a", usage={"prompt_tokens": "many"}))
    assert "usage" in str(ending.error)


PNG = bytes.fromhex(
    "89504e470d0a1a0a0000000d49484452000000010000000108060000001f15c489"
    "0000000a49444154789c63000100000500010d0a2db40000000049454e44ae426082"
)


@pytest.mark.parametrize(
    "result",
    [PNG, PNG[:8], PNG.splitlines(), ["a file: ", PNG], "café".encode("cp1252"), [b"caf\xe9 noir"]],
)
def test_bytes_that_are_not_text_are_an_error_that_says_so(result):
    error = answer(lambda request: result).error
    assert "not UTF-8 text" in str(error)
    assert error.code == BAD_OUTPUT


@pytest.mark.parametrize(
    "result, text",
    [
        ([b"a", b"\xff", b"\x9c\x85b", b"c\xe2", b"\x00"], "a???bc?\0"),
        (Output("", b"cut \xe2", finish_reason="length"), "cut ?"),
        ([b"a"] * 5 + [b"\xe2", b"\x9c\x85"], "aaaaa?"),  # cut by max_tokens
    ],
)
def test_a_models_stray_byte_is_no_error(result, text):
    whole = answer(lambda request: result, max_tokens=6)
    assert (whole.text, whole.error) == (text.replace("?", "\ufffd"), None)


def test_logprobs_get_a_tokens_own_bytes_and_lose_minus_infinity(ipc, client):
    entry = {"token": "\ufffd", "logprob": -math.inf, "top": [("x", 0.0), ("y", -math.inf)]}

    def engine(request):
        for byte in "é".encode():
            yield Output("", bytes([byte]), logprobs=[entry])

    engine.capabilities = ["logprobs"]
    with running(engine, ipc):
        first, second, _ = client.generate(logprobs=2)
    sent = {"token": "\ufffd", "logprob": -9999.0, "top": [["x", 0.0], ["y", -9999.0]]}
    assert (first.text, first.logprobs) == ("", [{**sent, "bytes": [195]}])
    assert (second.text, second.logprobs) == ("é", [{**sent, "bytes": [169]}])


def test_chat_messages_reach_a_generator_as_its_prompt(ipc, client):
    with running(shout, ipc):
        stream = client.generate(messages=[{"role": "user", "content": "hi"}])
        assert text_of(stream) == "USER: HI ASSISTANT: "


@pytest.mark.parametrize(
    "fields, param",
    [
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens"),
        ({"min_tokens": "five"}, "min_tokens"),
        ({"prompt_token_ids": [5], "echo": True}, "echo"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(ipc, client, fields, param):
    engine = Recorder()
    engine.capabilities = ["min_tokens", "token_ids"]
    with running(engine, ipc, step_ms=1):
        assert until_error(client.generate(**fields), fdcomm.InvalidRequest).param == param
        assert next(client.generate("p", echo=True)).prompt["text"] == "p"


# Batches


@pytest.mark.parametrize("room, max_batch", [(100, 2), (2, 100)])
def test_requests_join_and_leave_a_bounded_batch_as_it_runs(ipc, client, room, max_batch):
    engine = Recorder(room)
    with running(engine, ipc, max_batch=max_batch, step_ms=1):
        with client.generate("long") as long, client.generate("blocker") as blocker:
            next(long)
            next(blocker)
            client.generate("given up while it waits").close()
            short = [client.generate(name, max_tokens=2) for name in "ab"]
            blocker.close()
            assert [text_of(stream) for stream in short] == ["tt", "tt"]
        wait_until(lambda: not engine.prompts)
    assert max(map(len, engine.batches)) == 2
    assert {"long", "a"} in engine.batches
    assert {"long", "b"} in engine.batches
    assert engine.removed == dict.fromkeys(["long", "blocker", "a", "b"], 1)


def test_requests_that_are_slow_to_add_leave_time_for_steps(monkeypatch):
    added_since_step = []

    class SlowToAdd(Recorder):
        def add(self, request):
            time.sleep(0.002)
            super().add(request)

        def step(self):
            added_since_step.append(len(self.prompts))
            return super().step()

    monkeypatch.setattr("fdcomm.engine.runner.ADMISSION_TIME", 0.005)
    desk = Desk()
    desk.put(*map(str, range(40)), max_tokens=1)
    with desk.running(SlowToAdd()):
        desk.ending("39")
    assert sum(added_since_step) == 40
    assert added_since_step[0] <= 3


@pytest.mark.parametrize(
    "settings",
    [{"max_batch": 0}, {"step_ms": -1}, {"batch_wait_ms": "5"}, {"threads": 0}, {"threads": 2.0}],
)
def test_a_bad_setting_is_refused_by_name(settings):
    [name] = settings
    with pytest.raises(fdcomm.ConfigError, match=name):
        fdcomm.Runner(Desk(), shout, **settings)


# Failures


@pytest.mark.parametrize(
    "fault, words",
    [("raise", "RuntimeError: boom"), (5, "yielded int"), (None, "yielded NoneType")],
)
@pytest.mark.parametrize("threads", [None, 2])
def test_a_faulty_generator_fails_its_own_request_after_its_held_text(
    ipc, client, fault, words, threads
):
    with running(script, ipc, step_ms=2, threads=threads):
        good = client.generate(script=list("abcdefgh"))
        got = []
        with pytest.raises(fdcomm.EngineError, match=words):
            got.extend(client.generate(script=["x E", fault], stop="END"))
        assert text_of(got) == "x E"
        assert text_of(good) == "abcdefgh"


class Unprintable(Exception):
    def __str__(self):
        raise ValueError("no words")


@pytest.mark.parametrize("kind", [asyncio.CancelledError, GeneratorExit, Unprintable])
@pytest.mark.parametrize("threads", [None, 2])
def test_any_exception_fails_one_request(ipc, client, kind, threads):
    def tokens(request):
        try:
            yield from count(request)
        finally:
            if request.prompt == "in clean-up":
                raise kind

    def engine(request):
        if request.prompt == "at once":
            raise kind
        if request.prompt == "in a step":
            return (fail() for _ in "x")
        return tokens(request)

    def fail():
        raise kind

    with running(engine, ipc, step_ms=1, threads=threads), client.generate("n") as neighbour:
        for prompt in ("at once", "in a step"):
            until_error(client.generate(prompt), fdcomm.EngineError, kind.__name__)
        client.generate("in clean-up", max_tokens=1).wait()
        assert text_of(client.generate("p", max_tokens=1)) == "p0 "
        assert text_of(next(neighbour) for _ in range(20)) == counted("n", 20)
        assert neighbour.failure is None


@pytest.mark.parametrize("prompt", ["raise", "quote", "cancel", "junk"])
def test_a_faulty_step_fails_its_batch_and_the_next_request_works(ipc, client, prompt):
    engine = Recorder()
    with running(engine, ipc, step_ms=1):
        bystander = client.generate("bystander")
        until_error(client.generate(prompt), fdcomm.EngineError)
        until_error(bystander, fdcomm.EngineError)
        until_error(client.generate("refuse"), fdcomm.InvalidRequest, "too long")
        assert text_of(client.generate("next", max_tokens=1)) == "t"
    assert engine.removed == dict.fromkeys(["bystander", prompt, "next"], 1)


@pytest.mark.parametrize("threads", [None, 1])
def test_a_failure_logs_its_short_id_its_message_and_its_causes(ipc, client, caplog, threads):
    def engine(request):
        if request.prompt == "refuse":
            raise fdcomm.InvalidRequest("the caller's fault is not logged")
        try:
            yield {}[request.prompt]
        except KeyError as error:
            raise OSError(request.prompt) from error

    request = fdcomm.Request(prompt="confidential".upper())
    with running(engine, ipc, threads=threads):
        until_error(client.generate("refuse"), fdcomm.InvalidRequest)
        until_error(client.generate(request), fdcomm.EngineError, "CONFIDENTIAL")
    assert len([record for record in caplog.records if ".engine." in record.name]) == 1
    for part in (short_id(request.id), "KeyError", "OSError: CONFIDENTIAL", __file__):
        assert part in caplog.text
    assert request.id not in caplog.text


def test_an_error_of_fdcomms_keeps_its_type_and_is_marked_if_it_was_raised():
    def engine(request):
        raise fdcomm.Overloaded("from a call that the engine made")

    raised = answer(engine).error
    given = answer(lambda request: Output("", error=fdcomm.Overloaded("try later"))).error
    assert type(raised) is type(given) is fdcomm.Overloaded
    assert (raised.code, given.code) == ("Overloaded", None)


@pytest.mark.parametrize("kind", [fdcomm.Closed, fdcomm.UnknownRequest])
def test_an_error_from_a_client_of_the_engines_own_is_not_the_callers(kind):
    def engine(request):
        raise kind("a secret")

    with over_http(engine) as http:
        status, body = http.complete(prompt="a")
    assert status == 500
    assert "secret" not in str(body)


def test_what_a_step_raises_shows_no_caller_anothers_prompt():
    with over_http(Recorder()) as http:
        status, body = http.complete(prompt=["a secret", "quote"], max_tokens=10**6)
    assert status == 500
    assert "secret" not in str(body)


# Stopping


def test_an_engine_is_closed_after_its_last_request_is_removed():
    left_at_close = []
    engine = Recorder()
    engine.close = lambda: left_at_close.append(len(engine.prompts))
    desk = Desk()
    desk.put("a")
    with desk.running(engine, step_ms=1):
        wait_until(lambda: desk.outputs)
    assert left_at_close == [0]


def test_a_generator_is_closed_however_its_request_ends(ipc, client):
    closed = []

    def engine(request):
        try:
            yield from count(request)
        finally:
            closed.append(request.prompt)
            raise RuntimeError("even its clean-up fails")

    with running(engine, ipc, step_ms=1):
        client.generate("length", max_tokens=1).wait()
        client.generate("stop", stop="1").wait()
        with client.generate("abort") as stream:
            next(stream)
        wait_until(lambda: len(closed) == 3)
        open_at_shutdown = client.generate("shutdown")
        next(open_at_shutdown)
    assert closed == ["length", "stop", "abort", "shutdown"]


@pytest.mark.parametrize("threads", [None, 1])
@pytest.mark.parametrize("is_generator", [False, True])
def test_sys_exit_ends_the_engine_and_tells_each_request_whether_it_ran(threads, is_generator):
    def engine(request):
        return (sys.exit(3) for _ in "x") if is_generator else sys.exit(3)

    desk = Desk()
    desk.put("running", "queued")
    with pytest.raises(SystemExit, match="3"):
        fdcomm.Runner(desk, engine, max_batch=1, threads=threads).run()
    assert desk.ending("running").error.request_state == "lost"
    assert desk.ending("queued").error.request_state == "unstarted"


@pytest.mark.parametrize("drain_timeout, max_tokens", [(math.inf, 50), (0, None)])
def test_stopping_drains_until_the_deadline_and_then_says_why(
    ipc, client, drain_timeout, max_tokens
):
    with fdcomm.Server(ipc) as server:
        runner = fdcomm.Runner(server, count, step_ms=2)
        thread = threading.Thread(target=runner.run)
        thread.start()
        stream = client.generate("p", max_tokens=max_tokens)
        first = next(stream)
        runner.stop(drain_timeout)
        if max_tokens:
            assert text_of([first, *stream]) == counted("p", max_tokens)
        else:
            until_error(stream, fdcomm.Unavailable, "shut down")
        thread.join(PATIENCE)
        assert not thread.is_alive()


def test_a_ctrl_c_between_a_step_and_its_send_leaves_no_hole(monkeypatch):
    def model(request):
        yield from ["one a", "two b"]

    def interrupt(seconds):
        raise KeyboardInterrupt

    desk = Desk()
    desk.put("held", stop=["aq"])
    desk.put("finished", max_tokens=1)
    clock = SimpleNamespace(monotonic=time.monotonic, sleep=interrupt)
    monkeypatch.setattr("fdcomm.engine.runner.time", clock)
    pytest.raises(KeyboardInterrupt, fdcomm.Runner(desk, model, step_ms=60_000).run)
    assert [output.text for output in desk.outputs if output.request_id == "held"] == ["one ", "a"]
    assert desk.ending("finished").finish_reason == "length"
