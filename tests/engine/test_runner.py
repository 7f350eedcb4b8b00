import threading
from collections import Counter

import pytest

import fdcomm
from fdcomm import Output

from ..engines import count, counted, shout
from ..support import PATIENCE, running, text_of, wait_until


@pytest.fixture
def client(ipc):
    with fdcomm.Client(ipc, connect_timeout=PATIENCE, stall_timeout=PATIENCE) as client:
        yield client


def script(request):
    for token in request.options["script"]:
        if token == "raise":
            raise RuntimeError("boom")
        yield bytes(token) if isinstance(token, list) else token


@pytest.mark.parametrize(
    "tokens, fields, text, reason, used",
    [
        (list("abcdefghi"), {"max_tokens": 3}, "abc", "length", 3),
        (["a", "b"], {"max_tokens": 3}, "ab", "stop", 2),
        (["a"], {"max_tokens": 0}, "", "length", 0),
        ([], {}, "", "stop", 0),
        (["x E", "N", "D y", "z"], {"stop": "END"}, "x ", "stop", 3),
        (["x E", "N"], {"stop": "END"}, "x EN", "stop", 2),
        (["x E", "N", "D"], {"stop": "END", "max_tokens": 2}, "x EN", "length", 2),
        (["x E", "ND"], {"stop": "END", "max_tokens": 2}, "x ", "stop", 2),
        ([[0xE2], [0x9C], [0x85]], {}, "✅", "stop", 3),
    ],
)
def test_text_ending_and_usage(ipc, client, tokens, fields, text, reason, used):
    with running(script, ipc):
        outputs = list(client.generate("two words", script=tokens, **fields))
    assert (text_of(outputs), [output.finish_reason for output in outputs][-1]) == (text, reason)
    assert outputs[-1].usage == {"prompt_tokens": 2, "completion_tokens": used}


@pytest.mark.parametrize(
    "fault, words",
    [("raise", "RuntimeError: boom"), (5, "yielded int"), (None, "yielded NoneType")],
)
def test_a_faulty_generator_fails_its_own_request_after_its_held_text(ipc, client, fault, words):
    with running(script, ipc, step_ms=2):
        good, got = client.generate(script=list("abcdefgh")), []
        with pytest.raises(fdcomm.EngineError, match=words):
            got.extend(client.generate(script=["x E", fault], stop="END"))
        assert (text_of(got), text_of(good)) == ("x E", "abcdefgh")


def test_a_generator_is_closed_however_its_request_ends(ipc, client):
    closed = []

    def engine(request):
        try:
            yield from count(request)
        finally:
            closed.append(request.prompt)
            raise RuntimeError("even its clean-up fails")

    with running(engine, ipc, step_ms=1):
        client.generate("length", max_tokens=1).wait(), client.generate("stop", stop="1").wait()
        with client.generate("abort") as stream:
            next(stream)
        wait_until(lambda: len(closed) == 3)
        open_at_shutdown = client.generate("shutdown")
        next(open_at_shutdown)
    assert closed == ["length", "stop", "abort", "shutdown"]


def test_chat_messages_reach_a_generator_as_its_prompt(ipc, client):
    with running(shout, ipc):
        assert (
            text_of(client.generate(messages=[{"role": "user", "content": "hi"}]))
            == "USER: HI ASSISTANT: "
        )


@pytest.mark.parametrize(
    "field",
    [{"logprobs": 0}, {"logit_bias": {"1": 5}}, {"response_format": {"type": "json_object"}}],
)
def test_what_the_engine_cannot_do_is_refused_by_name(ipc, client, field):
    with running(shout, ipc):
        with pytest.raises(fdcomm.InvalidRequest) as caught:
            client.generate("a", **field).wait()
        assert [caught.value.param] == list(field)
        assert (
            text_of(client.generate("a", logit_bias={}, response_format={"type": "text"})) == "A "
        )


def test_token_ids_cannot_be_echoed_without_a_tokenizer(ipc, client):
    with running(count, ipc):
        assert (
            pytest.raises(fdcomm.InvalidRequest, client.generate([5], echo=True).wait).value.param
            == "echo"
        )
        assert next(client.generate("p", echo=True)).prompt["text"] == "p"


class Recorder(fdcomm.Engine):
    def __init__(self, room=100):
        self.room, self.requests, self.batches, self.removed = room, {}, [], Counter()

    def has_room(self, request):
        return len(self.requests) < self.room

    def add(self, request):
        if request.prompt == "refuse":
            raise fdcomm.InvalidRequest("too long", param="prompt")
        self.requests[request.id] = request.prompt

    def step(self):
        self.batches.append(set(self.requests.values()))
        if "raise" in self.batches[-1]:
            raise RuntimeError("boom")
        return [
            7 if prompt == "junk" else Output(request_id, "t", [1])
            for request_id, prompt in self.requests.items()
        ]

    def remove(self, request_id):
        self.removed[self.requests.pop(request_id)] += 1


@pytest.mark.parametrize("room, max_batch", [(100, 2), (2, 100)])
def test_requests_join_and_leave_a_bounded_batch_as_it_runs(ipc, client, room, max_batch):
    engine = Recorder(room)
    with running(engine, ipc, max_batch=max_batch, step_ms=1):
        with client.generate("long") as long, client.generate("blocker") as blocker:
            next(long), next(blocker)
            client.generate("given up while it waits").close()
            short = [client.generate(name, max_tokens=2) for name in "ab"]
            blocker.close()
            assert [text_of(stream) for stream in short] == ["tt", "tt"]
        wait_until(lambda: not engine.requests)
    assert (
        max(map(len, engine.batches)) == 2
        and {"long", "a"} in engine.batches
        and {"long", "b"} in engine.batches
    )
    assert engine.removed == dict.fromkeys(["long", "blocker", "a", "b"], 1)


@pytest.mark.parametrize("prompt", ["raise", "junk"])
def test_a_faulty_step_fails_its_batch_and_the_next_request_works(ipc, client, prompt):
    engine = Recorder()
    with running(engine, ipc, step_ms=1):
        bystander = client.generate("bystander")
        for stream in (client.generate(prompt), bystander):
            pytest.raises(fdcomm.EngineError, stream.wait)
        pytest.raises(fdcomm.InvalidRequest, client.generate("refuse").wait)
        assert text_of(client.generate("next", max_tokens=1)) == "t"
    assert engine.removed == dict.fromkeys(["bystander", prompt, "next"], 1)


@pytest.mark.parametrize("drain_timeout, max_tokens", [(PATIENCE, 50), (0, None)])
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
            with pytest.raises(fdcomm.Unavailable, match="shut down"):
                stream.wait()
        thread.join(PATIENCE)
        assert not thread.is_alive()
