"""Requests that move among engines which die, refuse and change their minds. No socket, no clock.

The real `Retry`, `Pool` and `Progress` run against make-believe Clients. One seed decides
everything, so a failure can be repeated.
"""

import copy
import math
import random
from collections import Counter

import fdcomm
from fdcomm.errors import engine_lost
from fdcomm.failover.pool import Pool
from fdcomm.failover.progress import MISMATCH
from fdcomm.failover.retry import Retry
from fdcomm.limits import Limits
from fdcomm.metrics import Metrics

from ..outputs import merged

WINDOW = 4
PATIENCE = 40  # ticks
CHANGES = {
    "text": "other ",
    "token_ids": [999],
    "reasoning": "hm",
    "extra": 7,
    "tool_calls": [{"index": 0, "function": {"arguments": "{}"}}],
}


def say(request, variant, length):
    """One run's outputs. Variants agree up to a place, and from there differ in one part."""
    differs_from, part = variant
    outputs = []
    for place in range(length):
        output = fdcomm.Output(request.id, f"{request.seed}:{place} ", [place], seq=place)
        if place >= differs_from:
            setattr(output, part, CHANGES[part])
        outputs.append(output)
    outputs[-1].finish_reason = "length"
    return outputs


def content(outputs):
    """What a reader learns, however the outputs were merged."""
    return (
        "".join(output.text for output in outputs),
        [token for output in outputs for token in output.token_ids],
        "".join(output.reasoning or "" for output in outputs),
        [(output.extra, output.tool_calls) for output in outputs if not aggregates(output)],
    )


def aggregates(output):
    return output.extra is None and output.tool_calls is None


class Run:
    """A Client's stream, and the engine's work on it."""

    def __init__(self, outputs, may_merge, on_outputs):
        self.outputs = outputs
        self.may_merge = may_merge
        self.on_outputs = on_outputs
        self.position = 0
        self.paused = False
        self.is_open = True
        self.late = []

    def pause(self):
        self.paused = True

    def resume(self):
        self.paused = False

    def close(self):
        """A delivery may be under way on the Client's thread."""
        if self.is_open:
            self.is_open = False
            self.late = [fdcomm.Output("", "late", seq=self.position)]

    def advance(self, dice):
        """Send a few outputs, merged at random."""
        groups = []
        for output in self.outputs[self.position : self.position + dice.randint(1, WINDOW)]:
            joins = groups and self.may_merge and dice.random() < 0.5
            if joins and aggregates(output) and aggregates(groups[-1][-1]):
                groups[-1].append(output)
            else:
                groups.append([output])
            self.position += 1
        self.is_open = self.position < len(self.outputs)
        self.on_outputs([merged(group) for group in groups])

    def fail(self, error):
        self.is_open = False
        self.on_outputs([fdcomm.Output("", error=error, seq=self.position, count=0)])


class Node:
    """As much of a Client as a Pool uses."""

    limits = Limits(window=WINDOW, stall_timeout=PATIENCE)

    def __init__(self, world, number):
        self.world = world
        self.address = f"node{number}"
        self.is_up = True
        self.is_capable = world.dice.random() < 0.9
        self.runs = []

    def load(self):
        return len(self.runs) if self.is_up else math.inf

    def vitals(self):
        capabilities = ["retries"] if self.is_capable else []
        return {
            "up": self.is_up,
            "linked": self.is_up,
            "silent_for": 0,
            "capabilities": capabilities,
            "model": None,
        }

    def generate(self, request, timeout, meta, on_outputs):
        caller = self.world.callers[request.prompt]
        may_merge = not (meta and meta["fdcomm_unmerged"])
        if self.world.dice.random() < 0.1:
            run = Run([], may_merge, on_outputs)
            refusal = fdcomm.Unavailable("it is shutting down")
            refusal.request_state = "unstarted"
            run.fail(refusal)  # even before the caller has the stream
            return run
        run = Run(caller.run_on(self, request), may_merge, on_outputs)
        self.runs.append(run)
        return run

    def tick(self, dice):
        """A dead engine's runs fail a while later."""
        for run in self.runs:
            if run.late:
                run.on_outputs(run.late)
        self.runs = [run for run in self.runs if run.is_open]
        if not self.is_up:
            for run in self.runs:
                if dice.random() < 0.5:
                    run.fail(engine_lost("it died"))
            self.is_up = not self.runs and dice.random() < 0.1
        elif dice.random() < 0.04:
            self.is_up = False
        else:
            for run in self.runs:
                if run.is_open and not run.paused:
                    run.advance(dice)


class Caller:
    def __init__(self, world, name):
        self.dice = world.dice
        self.name = name
        self.retries = self.dice.randint(0, 4)
        self.length = self.dice.randint(1, 60)
        self.is_fickle = self.dice.random() < 0.4
        self.runs = []  # all that each run would say
        self.nodes = []
        self.run_ids = set()
        self.got = []
        request = fdcomm.Request(id=name, prompt=name)
        watcher = copy.copy(world)
        watcher.retries = self.retries
        self.retry = Retry(request, None, None, self.take, watcher)

    def run_on(self, node, request):
        assert request.id not in self.run_ids, "an id served twice"
        if self.runs:
            assert self.nodes[-1].is_capable and node.is_capable, "it ran twice without leave"
            assert request.said == content(self.got)[1]
        variant = (math.inf, None)
        length = self.length
        if self.is_fickle:
            part = self.dice.choice(list(CHANGES))
            variant = (self.dice.randrange(2 * length), part)
            length = self.dice.choice([length, self.dice.randint(1, length)])
        self.run_ids.add(request.id)
        self.nodes.append(node)
        self.runs.append(say(request, variant, length))
        return say(request, variant, length)

    def take(self, outputs):
        self.got += outputs
        if self.dice.random() < 0.2 and hasattr(self, "stream"):
            self.stream.pause()

    def outcome(self):
        """Checks the promises."""
        assert self.stream.ended, "it hangs"
        assert len(self.runs) <= 1 + self.retries
        assert {output.request_id for output in self.got} == {self.name}
        count = 0
        for output in self.got:
            assert output.seq == count, "an output is misnumbered"
            count += output.count
        *before, last = self.got
        assert not any(output.error or output.finish_reason for output in before)
        if last.error is None:
            assert content(self.got) == content(self.runs[-1]), "two replies were spliced"
            return "moved" if len(self.runs) > 1 else "whole"
        beginnings = [content(run[:count]) for run in self.runs] or [content([])]
        assert content(before) in beginnings, "two replies were spliced"
        if last.error.code == MISMATCH:
            assert self.is_fickle, "a run that matched was refused"
            return "mismatch"
        return "unavailable"


class World:
    """It also plays the watcher."""

    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.metrics = Metrics()
        self.nodes = [Node(self, number) for number in range(self.dice.randint(1, 3))]
        self.pool = Pool(self.nodes)
        self.open = {}
        self.callers = {name: Caller(self, name) for name in "abcdef"}

    def add(self, retry):
        self.open[retry] = None

    def hold(self, retry, size):
        return True

    def wake(self):
        pass

    def forget(self, retry):
        self.open.pop(retry, None)


def simulate(seed):
    """Returns how many requests had each outcome."""
    world = World(seed)
    for caller in world.callers.values():
        caller.stream = caller.retry.begin(None)
    for now in range(2000):
        for node in world.nodes:
            node.tick(world.dice)
        world.pool.look_at_links()
        for retry in list(world.open):
            retry.tend(now)
        for caller in world.callers.values():
            if world.dice.random() < 0.3:
                caller.stream.resume()
        if all(caller.stream.ended for caller in world.callers.values()):
            break
    assert not any(run.is_open for node in world.nodes for run in node.runs), "a run was left"
    return Counter(caller.outcome() for caller in world.callers.values())
