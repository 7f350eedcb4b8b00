"""The transport's simulation again, with a real store whose thread runs only now and then.

Engines crash between any two of its turns. All that a reader saw must be on disk, and whatever was
acknowledged must end.
"""

import contextlib
import sqlite3
import threading
from collections import Counter

import pytest

from fdcomm import InvalidRequest, Unavailable, UnknownRequest
from fdcomm.failover import owner
from fdcomm.failover.entry import MOST_RUNS, Entry
from fdcomm.failover.folder import FILE_NAME
from fdcomm.failover.keeper import Keeper
from fdcomm.failover.owner import Owner
from fdcomm.transport.engine_side.cache import SHARE_TO_SUBMIT
from fdcomm.transport.engine_side.log import Cursor

from ..transport import simulation
from ..transport.simulation import LIMITS, World, break_rule

SEEDS = range(12)  # one alone catches a broken rule less than half of the time


class StoredWorld(World):
    def __init__(self, seed, folder):
        self.folder = folder / str(seed)
        self.is_repeatable = seed % 2 == 0
        self.is_tight = seed % 4 > 1
        self.lock = threading.Condition()
        self.engine = None
        super().__init__(seed)

    def start_engine(self):
        if self.engine is not None:
            self.engine.folder.open().close()  # and nothing else, as in a crash
        arguments = (self.mode, LIMITS, self.network, float, self.aggregate)
        self.engine = Keeper(self.folder, self.lock, lambda: self.now, *arguments)
        self.engine.capabilities = ["retries"] * self.is_repeatable
        if self.is_tight:  # so it drops every saved row that it may
            self.engine.cache.has_room_for_kept = lambda share, more=0: share >= SHARE_TO_SUBMIT
        self.progress = {}

    def make_trouble(self):
        if self.dice.random() < 0.025:
            self.restarted_at.append(self.network.tick)
            self.start_engine()
        super().make_trouble()

    def abort(self, request_id):
        self.engine._abort(request_id)

    def step_engine(self):
        if self.dice.random() < 0.3:
            self.engine.work()
        if self.network.tick % 20 == 0:
            self.engine.sweep()
        with self.lock:
            super().step_engine()

    def was_kept(self, request_id):
        return any(each.request_id == request_id for each in self.kept)

    def check_start(self, request_id):
        if not self.was_kept(request_id):
            return super().check_start(request_id)
        self.runs[request_id] += 1
        assert self.runs[request_id] <= (MOST_RUNS if self.is_repeatable else 1), "it ran too often"
        self.outcomes["ran again"] += self.runs[request_id] > 1

    def has_cause(self, witness, error):
        request_id = witness.reader.request_id
        if not self.was_kept(request_id):
            return super().has_cause(witness, error)
        if isinstance(error, Unavailable) and error.code == "engine_lost":
            return not self.is_repeatable or self.runs[request_id] >= MOST_RUNS - 1
        if type(error) is UnknownRequest:
            return request_id in self.aborted
        if isinstance(
            error, InvalidRequest
        ):  # it was sent again, after its acknowledgement was lost
            return witness in self.lapsed
        return super().has_cause(witness, error)

    def check_the_end(self):
        super().check_the_end()
        with contextlib.closing(sqlite3.connect(self.folder / FILE_NAME)) as database:
            assert not database.execute("SELECT * FROM requests").fetchall(), "one never ended"
        for witness in self.witnesses.values():
            request_id = witness.reader.request_id
            has_heard = witness.reader.accepted and self.was_kept(request_id)
            if has_heard and request_id not in self.aborted:
                result = self.engine.folder.open().result(request_id)
                assert result is not None, "acknowledged work was lost"
                words = [row.split('"')[1].strip() for row in result.rows]
                stored = words[witness.start :][: len(witness.words)]
                assert stored == witness.words, "a reader saw what is not stored"
                self.outcomes["stored"] += 1


@pytest.fixture
def play(tmp_path, monkeypatch):
    monkeypatch.setattr(owner, "START_WAIT", 0)
    monkeypatch.setattr(simulation, "END", 1000)

    def play(seed):
        world = StoredWorld(seed, tmp_path)
        try:
            return world.run()
        finally:
            world.engine.folder.close()

    return play


def test_kept_work_is_whole_through_loss_repeats_aborts_and_crashes(play):
    outcomes = sum(map(play, SEEDS), Counter())
    assert outcomes["stored"] > 100 and outcomes["ran again"] > 5, "the histories are too tame"


BROKEN_RULES = {
    "send before saving": (Cursor, "take", "self.limit < log.saved", "True"),
    "acknowledge before writing": (
        Owner,
        "acknowledge",
        "log.saved = 0",
        "log.saved = 0; Dispatcher.acknowledge(self, peer, key, log, limit)",
    ),
    "run again without the capability": (Entry, "runs_with_the_next", "has_run and", "False and"),
    "append what is repeated": (Entry, "prepare_run", "if self.log.rows", "if False"),
    "adopt nothing": (Keeper, "_adopt", "self.is_stopping", "True"),
}


@pytest.mark.parametrize("fault", BROKEN_RULES)
def test_the_simulation_catches_a_broken_rule(fault, play, monkeypatch):
    break_rule(monkeypatch, *BROKEN_RULES[fault])
    with pytest.raises(AssertionError):
        for seed in SEEDS:
            play(seed)
