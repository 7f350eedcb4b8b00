"""Many tokens through many kills and freezes, with none lost, doubled or spliced."""

import contextlib
import itertools
import logging
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from ..failover.support import MISMATCHES, PIECES, RETRIES, Engines, is_live
from ..support import MODES, text_of, wait_until
from .rig import SOAK

TOKENS = max(round(1_000_000 * SOAK), 2000)
FAULTS = max(round(200 * SOAK), 2)
ENGINES = 6 if SOAK else 2  # so that a fault need not wait for the last victim to come back
CALLERS = 24 if SOAK else 8
LENGTH = 250  # tokens in a reply
FREEZE_EVERY = 5 if SOAK else 2  # a freeze takes a second to notice, and a kill no time


def right_text(seed):
    pieces = [PIECES[(seed + place) % len(PIECES)] for place in range(LENGTH)]
    return b"".join(pieces).decode(errors="replace")


def flags_of(number):
    """Runs move between modes, and between engines that aggregate and engines that don't."""
    aggregation = ["--aggregate"] if number % 2 else []
    return ["--mode", MODES[number % len(MODES)], *aggregation]


def test_no_token_is_lost_doubled_or_spliced(ipc, caplog, record_property):
    caplog.set_level(logging.ERROR)
    stop = threading.Event()
    seeds = itertools.count()
    whole = []

    def call():
        while not stop.is_set():
            seed = next(seeds)
            outputs = list(nodes.generate("a", seed=seed, max_tokens=LENGTH))
            assert [token for each in outputs for token in each.token_ids] == list(range(LENGTH))
            assert text_of(outputs) == right_text(seed)
            assert outputs[-1].usage["completion_tokens"] == LENGTH
            whole.append(seed)

    def wait_for(condition, what):
        """A caller that fails must end the wait."""
        found = wait_until(lambda: condition() or any(each.done() for each in callers), what)
        for caller in callers:
            if caller.done():
                caller.result()
        return found

    def busy_engines():
        return [n for n, client in enumerate(engines.clients) if is_live(client) and client.load()]

    def strike(fault):
        wait_for(lambda: nodes.vitals()["up"] > 1, "two live engines")
        victim = dice.choice(wait_for(busy_engines, "a busy engine"))
        client = engines.clients[victim]
        process = engines.processes[victim]
        if fault % FREEZE_EVERY:
            engines.kill(victim)
            wait_for(lambda: not client.vitals()["linked"], "the death to be noticed")
            engines.start(victim)
        else:
            process.signal(signal.SIGSTOP)
            wait_for(lambda: not client.vitals()["linked"], "the freeze to be noticed")
            process.signal(signal.SIGCONT)

    dice = random.Random(0)
    with contextlib.ExitStack() as stack:
        engines = Engines(stack, ipc, ENGINES, "--step-ms", 1, flags_of=flags_of)
        nodes = engines.nodes(retries=FAULTS)
        threads = stack.enter_context(ThreadPoolExecutor(CALLERS))
        stack.callback(stop.set)
        callers = [threads.submit(call) for _ in range(CALLERS)]
        for fault in range(1, FAULTS + 1):
            strike(fault)
            share = TOKENS * fault / FAULTS
            wait_for(lambda share=share: len(whole) * LENGTH >= share, "more tokens")
        stop.set()
        for caller in callers:
            caller.result()
        metrics = nodes.metrics()
    assert metrics[RETRIES] >= FAULTS / 2
    assert metrics[MISMATCHES] == 0
    record_property("total tokens through engine kills and freezes", len(whole) * LENGTH)
    record_property("total engine kills and freezes", FAULTS)
    record_property("total retries", metrics[RETRIES])
