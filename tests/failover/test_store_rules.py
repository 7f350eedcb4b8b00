"""Single rules of a Dispatcher with a store, with no socket, and its thread's work done by hand."""

import sqlite3
import threading

import pytest

from fdcomm import Aborted, Output, Request
from fdcomm.failover import owner
from fdcomm.failover.keeper import Keeper
from fdcomm.limits import Limits
from fdcomm.transport import wire
from fdcomm.transport.caller_side.receiver import Receiver
from fdcomm.transport.caller_side.stream import Reader

from ..transport.test_rules import Bench

CACHE_BYTES = 400_000


class StoredBench(Bench):
    def __init__(self, folder):
        super().__init__()
        self.lock = threading.Condition()
        limits = Limits(cache_bytes=CACHE_BYTES)
        self.engine = Keeper(folder, self.lock, float, self.mode, limits, self)
        self.cache = self.engine.cache

    def submit(self, request_id, limit=0):
        self.tell("submit", stream=f"{request_id}#1", limit=limit, request={}, keep=True)

    def next_request(self):
        """The first try asks the store to count a run, and the second finds that done."""
        with self.lock:
            taken = self.engine.take()
            self.engine.work()
            return taken or self.engine.take()

    def run(self, request_id, outputs):
        self.submit(request_id)
        self.engine.work()
        self.tell("drop", drop=[f"{request_id}#1"])
        assert self.next_request()[0] == request_id
        for start in range(0, outputs, 100):
            self.publish([Output(request_id, str(start + n)) for n in range(100)], 0)
            self.engine.work()


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(owner, "START_WAIT", 0)
    bench = StoredBench(tmp_path)
    yield bench
    bench.engine.folder.close()


def test_a_repeated_submit_is_not_acknowledged_ahead_of_the_disk(bench):
    bench.submit("a")
    bench.tell("bye")
    bench.submit("a")
    assert not any(status["sent"] for status in bench.take("status"))
    bench.engine.work()
    assert bench.take("status")[-1]["sent"] == {"a#1": 0}


def test_a_repeated_submit_gets_the_rows_that_memory_has_dropped(bench):
    bench.run("a", 2100)
    assert bench.cache.logs["a"].first > 0
    bench.submit("a", limit=3)
    bench.engine.work()
    assert [text for text, _ in bench.rows()] == ["0", "1", "2"]


def test_reloads_wait_for_room_and_fail_no_plain_stream(bench):
    for name in "abcd":
        bench.run(name, 1800)
    bench.tell("submit", stream="plain#1", limit=9, request={})
    for name in "abcd":
        bench.tell("attach", stream=f"{name}#2", start=0, limit=9)
    bench.engine.work()
    assert bench.cache.size <= CACHE_BYTES and bench.errors() == {}
    assert "plain" in bench.cache.logs


def test_a_reader_that_catches_up_reloads_once(bench, monkeypatch):
    bench.run("a", 1500)
    database = bench.engine.folder.open()
    reloads = []
    rows_of = database.rows_of
    monkeypatch.setattr(database, "rows_of", lambda n: reloads.append(n) or rows_of(n))
    bench.tell("attach", stream="a#2", start=0, limit=100)
    rows = []
    while len(rows) < 1500:
        bench.engine.work()
        rows += bench.rows()
        bench.engine.work()
        bench.tell("sync", want={"a#2": [len(rows), len(rows) + 100]})
        assert "a#2" in bench.engine.peers["a"].cursors
    assert len(reloads) == 1


def test_a_batch_of_submits_that_is_written_again_refuses_none(bench, monkeypatch):
    database = bench.engine.folder.open()
    faults = [sqlite3.OperationalError("database or disk is full")]

    def make_room(share, more):
        database._sql.commit()
        if more > 200 and faults:
            raise faults.pop()

    monkeypatch.setattr(database, "_make_room", make_room)
    for name in "abc":
        bench.submit(name)
    bench.engine.work()
    assert not faults and bench.errors() == {}


def test_a_run_that_was_counted_and_then_ended_does_not_start_its_ids_next_request(bench):
    bench.submit("a")
    bench.engine.work()
    bench.tell("drop", drop=["a#1"])
    with bench.lock:
        assert bench.engine.take() is None
    bench.engine.work()
    bench.engine._stop_request("a")
    bench.engine.work()
    bench.engine._abort("a")
    bench.submit("a")
    bench.engine.work()
    with bench.lock:
        assert bench.engine.take() is None
    assert wire.from_json(bench.next_request()[1].decode())["request"]["id"] == "a"


@pytest.mark.parametrize("was_answered", [False, True])
def test_an_error_goes_to_the_opener_or_else_to_the_callback(was_answered):
    told = []
    receiver = Receiver("c", lambda frame: None)
    reader = Reader("a", 9, 0, wire.submit(Request("a"), keep=True), None, told.extend)
    reader.answered = threading.Event()
    receiver.open(reader)
    if was_answered:
        receiver.repair(reader, {"meta": {}, "sent": {reader.key: 0}, "ended": {}})
        receiver.on_unknown(reader)  # so it attaches again
    receiver.fail(reader, Aborted("gone"))
    reader.deliver(receiver.arrived[reader], None, None)
    assert (bool(told), reader.closed) == (was_answered, not was_answered)
