import inspect
import types
from collections import Counter

import pytest

from fdcomm.transport import dispatcher, subscriptions

from .simulation import World

SEEDS = range(12)


def test_the_promise_holds_under_loss_repeats_reordering_aborts_restarts_and_expiry():
    outcomes = sum((World(seed).run() for seed in SEEDS), Counter())
    assert outcomes["stop"] > 1000
    assert {"Unavailable", "Aborted", "Expired"} <= set(outcomes), "the histories are too tame to prove much"


BROKEN_RULES = {
    "accept outputs out of order": (subscriptions, "if output.seq != subscription.next:", "if False:"),
    "never notice a loss": (subscriptions, 'if status["sent"][key] > subscription.next:', "if False:"),
    "never submit again": (subscriptions, "key in unknown and subscription.submission is not None", "False"),
    "never rewind": (dispatcher, "if key in redo:", "if False:"),
    "act on stale messages": (dispatcher, ' or message["n"] <= subscriber.n', ""),
    "ignore the window": (dispatcher, "max(cursor.limit - log.first, 0)", "None"),
    "ignore the epoch": (dispatcher, 'message.get("epoch") != self.epoch', "False"),
    "keep results for ever": (dispatcher, "self.cache.expire(now)", "pass"),
    "trust a drop to arrive": (dispatcher, "subscriber.cursors.keys() - want.keys()", "()"),
}


@pytest.mark.parametrize("fault", BROKEN_RULES)
def test_the_simulation_catches_a_broken_rule(fault):
    module, rule, broken = BROKEN_RULES[fault]
    source = inspect.getsource(module)
    assert rule in source
    mutant = types.ModuleType(module.__name__)
    mutant.__package__ = module.__package__
    exec(source.replace(rule, broken), vars(mutant))
    with pytest.raises(AssertionError):
        for seed in SEEDS:
            World(seed, **{"engine_rules" if module is dispatcher else "client_rules": mutant}).run()
