"""A reply and its formatter, with no server."""

import json
import queue
import socket
import sys

import pytest

from fdcomm import Output, Overloaded
from fdcomm.limits import Limits
from fdcomm.rows import PARTS
from fdcomm.transport.caller_side.rounds import Round
from fdcomm.web.chat import Chat
from fdcomm.web.completions import Completion
from fdcomm.web.connection import SocketWriter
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
        self.ours, self.theirs = socket.socketpair()
        self.theirs.settimeout(PATIENCE)
        self.reply = stream_of(Completion, choices=2, n=2)
        self.reply.keepalive = keepalive
        self.reply.writer = SocketWriter(self.ours, PATIENCE)
        self.wakes = queue.Queue()
        self.thread = in_background(self.write)
        self.wakes.get(timeout=PATIENCE)
        wait_until(lambda: self.reply._asleep)

    def write(self):
        for data in self.reply:
            self.wakes.put(data)
            self.reply.writer.write(data)
            self.reply.writer.flush()

    def give(self, text, round_, index=0):
        self.reply.on_rows([(text, [], {})], round_, index)

    def texts(self, count):
        """Of the next events that the caller gets."""
        with self.theirs.makefile("rb") as lines:
            events = (json.loads(line[5:]) for line in lines if line.startswith(b"data:"))
            return [next(events)["choices"][0]["text"] for _ in range(count)]


@pytest.fixture
def sleeper(request):
    sleeper = Sleeper(keepalive=getattr(request, "param", None))
    with sleeper.ours, sleeper.theirs:
        yield sleeper
        sleeper.reply.close()
        sleeper.thread.result(PATIENCE)


def test_a_rounds_events_leave_in_one_write_at_its_end(sleeper):
    with Round() as round_:
        sleeper.give("a", round_)
        sleeper.give("b", round_, 1)
        assert [data.count(b"data: ") for data in round_.unwritten.values()] == [2]
    sleeper.reply.callback(0)([Output("r", "c")])  # as from a Client that gives only outputs
    assert sleeper.texts(3) == ["a", "b", "c"]
    assert sleeper.wakes.empty()


def test_a_second_clients_round_never_overtakes_the_first(sleeper):
    with Round() as first:
        sleeper.give("a", first)
        with Round() as second:
            sleeper.give("b", second, 1)
            assert not second.unwritten
        wait_for_the_round(first)
        assert sleeper.wakes.empty()
    assert sleeper.texts(2) == ["a", "b"]


def wait_for_the_round(round_):
    """Until the call's thread is waiting for its end."""

    def is_waiting():
        frames = sys._current_frames().values()
        return any(
            frame.f_code is Round.wait.__code__ and frame.f_locals["self"] is round_
            for frame in frames
        )

    wait_until(is_waiting, "a wait for the round")


def test_what_the_socket_did_not_take_leaves_ahead_of_later_events(sleeper):
    long = "x" * 4_000_000
    with Round() as round_:
        sleeper.give(long, round_)
    with Round() as round_:
        sleeper.give("b", round_)
    assert sleeper.texts(2) == [long, "b"]


def test_a_closed_reply_keeps_its_socket_until_the_round_has_written(sleeper):
    with Round() as round_:
        sleeper.give("a", round_)
        sleeper.reply.close()
        wait_for_the_round(round_)
        assert not sleeper.thread.done()
    assert sleeper.texts(1) == ["a"]


@pytest.mark.parametrize("sleeper", [0.02], indirect=True)
def test_a_keepalive_that_falls_due_within_a_round_waits_for_its_end(sleeper):
    def give_if_asleep():
        with sleeper.reply._lock:
            if sleeper.reply._asleep:
                sleeper.give("a", round_)
                return True

    with Round() as round_:
        wait_until(give_if_asleep)
        wait_for_the_round(round_)
    assert sleeper.texts(1) == ["a"]
