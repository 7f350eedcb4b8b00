"""The rules of a retry, and proof that the simulation notices when one is broken."""

import logging
from collections import Counter

import pytest

from fdcomm.failover.progress import Progress, Transcript

from .simulation import simulate

SEEDS = range(80)


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR)


def test_no_output_is_lost_doubled_or_spliced():
    outcomes = sum(map(simulate, SEEDS), Counter())
    assert set(outcomes) == {"whole", "moved", "mismatch", "unavailable"}
    assert min(outcomes.values()) > 10


def skip_nothing(self, repeated, outputs):
    return outputs


def skip_one_too_many(self, repeated, outputs, skip=Progress._skip):
    return skip(self, repeated, outputs)[1:]


def compare_nothing(self, other):
    return True


def only_the_ids(self, other):
    return self.token_ids == other.token_ids


def only_the_digests(self, other):
    return {**vars(self), "token_ids": []} == {**vars(other), "token_ids": []}


@pytest.mark.parametrize(
    ("owner", "name", "broken", "complaint"),
    [
        (Progress, "_skip", skip_nothing, "spliced"),
        (Progress, "_skip", skip_one_too_many, "spliced|it hangs"),
        (Transcript, "__eq__", compare_nothing, "spliced"),
        (Transcript, "__eq__", only_the_ids, "spliced"),
        (Transcript, "__eq__", only_the_digests, "spliced"),
    ],
)
def test_a_broken_rule_is_caught(monkeypatch, owner, name, broken, complaint):
    monkeypatch.setattr(owner, name, broken)
    with pytest.raises(AssertionError, match=complaint):
        for seed in range(1000):  # it stops at the first that shows it
            simulate(seed)
