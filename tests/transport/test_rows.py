"""How a client takes rows in, with no socket, and where they become outputs."""

import pytest

import fdcomm
from fdcomm import EngineError, Output, Request
from fdcomm.transport import wire
from fdcomm.transport.caller_side import session
from fdcomm.transport.caller_side.receiver import Receiver
from fdcomm.transport.caller_side.rounds import Round
from fdcomm.transport.caller_side.stream import Reader

from ..engines import count
from ..support import PATIENCE, running, serving, streamed_text
from .test_rules import Bench


def opened():
    receiver = Receiver("c", lambda frame: None)
    reader = Reader("a", 9, 0, wire.submit(Request("a")), None, None)
    receiver.open(reader)
    return receiver, reader


def received(*runs):
    """The outputs that a reader makes of these runs, each a number and some rows."""
    receiver, reader = opened()
    receiver.on_out([[reader.key, *run] for run in runs])
    for rows in receiver.arrived.values():
        reader.deliver(rows, None, None)
    return list(reader.unread)


def test_a_run_that_overlaps_the_last_gives_only_its_new_rows():
    first = [0, ["ab", [], {"count": 2}]]
    again = [0, ["ab", [], {"count": 2}], ["c", []], ["d", []]]
    beyond_a_gap = [5, ["f", []]]
    outputs = received(first, again, beyond_a_gap)
    assert [(each.seq, each.text) for each in outputs] == [(0, "ab"), (2, "c"), (3, "d")]


def test_nothing_is_taken_after_an_ending():
    outputs = received([0, ["a", [], {"finish_reason": "stop"}], ["b", []]], [2, ["c", []]])
    assert outputs == [Output("a", "a", finish_reason="stop")]


@pytest.mark.parametrize("damaged", [["b"], "b", 5, ["b", [], {"count": 0}], ["b", [], 5]])
def test_a_damaged_run_leaves_the_reader_where_it_was(damaged):
    receiver, reader = opened()
    with pytest.raises(session._DAMAGE):
        receiver.on_out([[reader.key, 0, ["a", []]], [reader.key, 1, ["x", []], damaged]])
    receiver.on_out([[reader.key, 1, ["b", []]]])
    assert [row[0] for row in receiver.arrived[reader]] == ["a", "b"]
    assert reader.next == 2


def test_a_run_with_nothing_new_is_not_delivered():
    receiver, reader = opened()
    receiver.on_out([[reader.key, 0], [reader.key, 3, ["d", []]]])
    assert not receiver.arrived
    assert reader.accepted


def test_a_null_or_unknown_part_is_no_part():
    parts = {"finish_reason": None, "error": None, "request_id": "another", "new": 1}
    assert received([0, ["a", [1], parts], ["b", []]]) == [Output("a", "a", [1]), Output("a", "b")]


@pytest.mark.parametrize("number", [0, -1, 1.5, float("inf"), "2"])
def test_a_count_that_is_no_whole_number_of_outputs_is_damage(number):
    with pytest.raises(ValueError, match="count"):
        received([0, ["a", [], {"count": number}]])


@pytest.mark.parametrize("tail", ["\x0b", "\u00a0", "\u2028", "{}", " 1"])
def test_only_jsons_own_white_space_may_follow_a_message(tail):
    line = wire.ping("a")
    assert wire.decode(b" " + line + b"\r\n", wire.DOWN)["to"] == "a"
    with pytest.raises(wire.BadMessage):
        wire.decode(line + tail.encode(), wire.DOWN)


def test_an_error_may_come_with_token_ids_that_have_no_length():
    bench = Bench()
    bench.start("x")
    bench.publish([Output("x", "", iter([1]), error=EngineError("why"))], 0)
    first, last = bench.outputs()
    assert (first.token_ids, str(last.error)) == ([1], "why")


def test_rows_are_not_given_again_when_their_round_fails(ipc, monkeypatch):
    def fail_once(round_):
        monkeypatch.undo()
        raise MemoryError

    outputs = []
    with fdcomm.Server(ipc) as server, fdcomm.Client(ipc) as client:
        stream = client.generate("a", on_outputs=outputs.extend)
        request = server.receive(PATIENCE)
        monkeypatch.setattr(Round, "_write", fail_once)
        server.send([Output(request.id, "once")])
        with pytest.raises(fdcomm.Closed):
            stream.wait()
    assert "".join(output.text for output in outputs) == "once"


def test_a_stream_makes_no_more_outputs_for_having_more_tokens(ipc, monkeypatch):
    made = []
    initialise = Output.__init__
    monkeypatch.setattr(Output, "__init__", lambda *a, **k: made.append(1) or initialise(*a, **k))
    client = fdcomm.Client(ipc)
    with running(count, ipc), client, serving(fdcomm.Pipeline(client)) as http:
        chunks = http.stream(prompt="a", max_tokens=200)
    assert len(streamed_text(chunks).split()) == 200
    assert len(made) <= 3  # of its first row, its last, and its ending
