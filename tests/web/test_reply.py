"""A reply and its formatter, with no socket."""

import json
import queue

import pytest

from fdcomm import Output, Overloaded
from fdcomm.limits import Limits
from fdcomm.rows import PARTS
from fdcomm.web.chat import Chat
from fdcomm.web.completions import Completion
from fdcomm.web.reply import Reply

from ..support import PATIENCE, in_background, wait_until

EXAMPLES = {
    "finish_reason": "stop",
    "logprobs": [{"token": "a", "logprob": -1.0, "top": []}],
    "reasoning": "hm",
    "embedding": [1.0],
    "usage": {"prompt_tokens": 1, "completion_tokens": 1},
    "prompt": {"text": "p"},
    "extra": 5,
    "tool_calls": [{"index": 0, "function": {"name": "f"}}],
}


def stream_of(kind, **fields):
    call = kind("m", stream=True, **fields)
    return Reply(call, call.formatter(Limits()), lambda: True)


@pytest.mark.parametrize(("kind", "fields"), [(Chat, {}), (Completion, {"echo": True})])
def test_the_short_path_of_a_token_says_just_what_the_general_one_would(kind, fields):
    for part in [None, *(PARTS.keys() - {"error"})]:
        output = Output("id", 'a"é', [1], **({part: EXAMPLES[part]} if part else {}))
        reply = stream_of(kind, **fields)
        reply.formatter.starts = [1]  # as in a replay, whose first output need not echo
        reply.callback(0)([output])
        lines = next(iter(reply)).decode().splitlines()
        last_event = [line for line in lines if line.startswith("data: {")][-1]
        (sent,) = json.loads(last_event[len("data: ") :])["choices"]
        general = reply.call.choice(0, output, 0)
        assert list(sent) == list(general), part
        assert {**sent, "arrival_time": 0} == {**general, "arrival_time": 0}, part


def test_a_bad_output_that_was_held_does_not_hide_the_error():
    reply = stream_of(Chat, tokens_per_event=2, offsets=[0])
    nameless = Output("id", tool_calls=[{"index": 0}])
    reply.callback(0)([nameless, Output("id", error=Overloaded("full"))])
    assert b"full" in b"".join(reply)


class Sleeper:
    """A stream of two choices, whose own thread has gone to sleep."""

    def __init__(self, keepalive):
        self.reply = stream_of(Completion, choices=2, n=2)
        self.reply.keepalive = keepalive
        self.direct = []
        self.reply.direct_write = lambda data: self.direct.append(data) or True
        self.blocking = queue.Queue()
        self.thread = in_background(lambda: [self.blocking.put(data) for data in self.reply])
        wait_until(lambda: self.reply._asleep)


@pytest.fixture
def sleeper(request):
    sleeper = Sleeper(keepalive=getattr(request, "param", PATIENCE))
    yield sleeper
    sleeper.reply.close()
    sleeper.thread.result(PATIENCE)


def test_the_events_of_several_deliveries_leave_in_the_first_write_after_them(sleeper):
    writes = [sleeper.reply.on_rows([("a", [], {})]), sleeper.reply.on_rows([("b", [], {})], 1)]
    assert sleeper.direct == []
    for write in writes:
        write()
    sleeper.reply.callback(0)([Output("r", "c")])  # as from a Client that gives only outputs
    assert [data.count(b"data: ") for data in sleeper.direct] == [2, 1]


@pytest.mark.parametrize("sleeper", [0.02], indirect=True)
def test_a_keepalive_that_falls_due_before_the_write_takes_the_events_along(sleeper):
    def deliver_if_asleep():
        with sleeper.reply._lock:
            if sleeper.reply._asleep:
                return sleeper.reply.on_rows([("a", [], {})])

    write = wait_until(deliver_if_asleep)
    wait_until(lambda: b'"text":"a"' in sleeper.blocking.get(timeout=PATIENCE))
    write()
    assert sleeper.direct == []
