import inspect
import textwrap
from collections import Counter

import pytest

from fdcomm.transport.caller_side.receiver import Receiver
from fdcomm.transport.engine_side.dispatcher import Dispatcher
from fdcomm.transport.engine_side.sender import Sender

from .simulation import World

SEEDS = range(12)


def test_the_promise_holds_under_loss_repeats_reordering_aborts_restarts_and_expiry():
    outcomes = sum((World(seed).run() for seed in SEEDS), Counter())
    assert outcomes["stop"] > 1000
    assert {"Unavailable", "Aborted", "Expired"} <= set(outcomes), (
        "the histories are too tame to prove much"
    )


BROKEN_RULES = {
    "accept outputs out of order": (Receiver, "on_out", "output.seq != reading.next", "False"),
    "never notice a loss": (Receiver, "_compare", 'status["sent"][key] > reading.next', "False"),
    "never submit again": (Receiver, "_compare", "reading.submission is not None", "False"),
    "never rewind": (Dispatcher, "_sync", "key in redo", "False"),
    "trust a drop to arrive": (Dispatcher, "_sync", "sender.cursors.keys() - want.keys()", "()"),
    "act on stale messages": (Dispatcher, "_handle", 'message["n"] <= sender.n', "False"),
    "ignore the epoch": (Dispatcher, "_submit", 'message.get("epoch") != self.epoch', "False"),
    "keep results for ever": (Dispatcher, "expire", "self.cache.expire(now)", "pass"),
    "ignore the window": (Sender, "_cut_runs", "cursor.limit - cursor.position", "10**9"),
}


@pytest.mark.parametrize("fault", BROKEN_RULES)
def test_the_simulation_catches_a_broken_rule(fault, monkeypatch):
    owner, method, rule, broken = BROKEN_RULES[fault]
    source = textwrap.dedent(inspect.getsource(getattr(owner, method)))
    scope = dict(vars(inspect.getmodule(owner)))
    assert rule in source
    exec("from __future__ import annotations\n" + source.replace(rule, broken), scope)
    monkeypatch.setattr(owner, method, scope[method])
    with pytest.raises(AssertionError):
        for seed in SEEDS:
            World(seed).run()
