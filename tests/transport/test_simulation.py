from collections import Counter

import pytest

from fdcomm.transport.caller_side.receiver import Receiver
from fdcomm.transport.engine_side.dispatcher import Dispatcher
from fdcomm.transport.engine_side.log import Cursor

from .simulation import World, break_rule

SEEDS = range(12)


def test_the_promise_holds_under_loss_repeats_reordering_aborts_restarts_and_expiry():
    outcomes = sum((World(seed).run() for seed in SEEDS), Counter())
    assert outcomes["stop"] > 1000
    assert {"Unavailable", "Aborted", "Expired"} <= set(outcomes), (
        "the histories are too tame to prove much"
    )


BROKEN_RULES = {
    "accept outputs out of order": (Receiver, "on_out", "seq != wanted", "False"),
    "never notice a loss": (
        Receiver,
        "repair",
        'status["sent"].get(key, 0) > reader.next',
        "False",
    ),
    "never submit again": (Receiver, "on_unknown", "self.submit(reader)", "pass"),
    "never rewind": (Dispatcher, "redo", "peer.cursors.keys() & keys", "()"),
    "trust a drop to arrive": (
        Dispatcher,
        "on_sync",
        "self.drop(peer, key, None)",
        "want[key] = [0, 0]",
    ),
    "act on stale messages": (Dispatcher, "_handle_from", 'message["n"] <= peer.n', "False"),
    "ignore the epoch": (Dispatcher, "_handle_from", 'message.get("epoch") != self.epoch', "False"),
    "keep results for ever": (Dispatcher, "tidy", "self.cache.expire(now)", "pass"),
    "ignore the window": (Cursor, "take", "self.limit", "10**9"),
}


@pytest.mark.parametrize("fault", BROKEN_RULES)
def test_the_simulation_catches_a_broken_rule(fault, monkeypatch):
    break_rule(monkeypatch, *BROKEN_RULES[fault])
    with pytest.raises(AssertionError):
        for seed in SEEDS:
            World(seed).run()
