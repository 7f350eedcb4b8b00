"""Both ends of the delivery rules, joined by a bad network, with no socket and no clock.

`World(seed).run()` plays one history and asserts the promise throughout: every reader gets its
request's outputs in order and then one ending, no request runs twice, and nothing is left behind.
"""

import heapq
import inspect
import random
import textwrap
from collections import Counter

from fdcomm import Aborted, Expired, Output, Request, Unavailable, UnknownRequest
from fdcomm.limits import Limits
from fdcomm.transport import wire
from fdcomm.transport.caller_side.receiver import Receiver
from fdcomm.transport.caller_side.stream import Reader
from fdcomm.transport.engine_side.dispatcher import Dispatcher

from ..outputs import step_of
from .routes import NoSockets

TICK = 0.05
LIMITS = Limits(lease=8, result_ttl=20, grace=1000)
CALM_AFTER = 600
END = 1400  # ticks: trouble stops, and later everything must have settled


def break_rule(monkeypatch, owner, method, rule, broken):
    """Replace a piece of a method's source, to see that a simulation notices."""
    source = textwrap.dedent(inspect.getsource(getattr(owner, method)))
    assert rule in source
    source = source.replace(rule, broken).replace("super()", f"super({owner.__name__}, self)")
    scope = dict(vars(inspect.getmodule(owner)))
    exec("from __future__ import annotations\n" + source, scope)
    monkeypatch.setattr(owner, method, scope[method])


class Network(NoSockets):
    """Loses, repeats, delays and so reorders. It also stands in for the engine's sockets."""

    def __init__(self, dice):
        self.dice = dice
        self.tick = 0
        self.in_flight = []
        self.loss = dice.choice([0, 0.1, 0.3, 0.5])
        self.repeats = dice.choice([0, 0.2])
        self.jitter = dice.choice([1, 8])

    def carry(self, to, frame):
        if self.dice.random() >= self.loss:
            for _ in range(1 + (self.dice.random() < self.repeats)):
                heapq.heappush(
                    self.in_flight,
                    (self.tick + self.dice.randint(1, self.jitter), self.dice.random(), to, frame),
                )

    def arrivals(self):
        while self.in_flight and self.in_flight[0][0] <= self.tick:
            yield heapq.heappop(self.in_flight)[2:]

    def route(self, name, frames):
        if self.dice.random() < self.loss / 3:
            return False  # the socket is full
        self.carry(name, b"".join(frames))
        return True

    def is_connected(self, name):
        return True


class Witness:
    """What one reader has been handed."""

    def __init__(self, client, reader, speed):
        self.client = client
        self.reader = reader
        self.speed = speed
        self.start = reader.next
        self.attached = reader.attaching
        self.words = []
        self.ending = None
        self.left = False
        self.epoch = client.epoch


class World:
    def __init__(self, seed):
        self.dice = random.Random(seed)
        self.network = Network(self.dice)
        self.mode = self.dice.choice(["per-query", "per-worker"])
        self.aggregate = self.dice.random() < 0.3
        self.clients = [
            Receiver(f"c{n}", lambda frame: self.network.carry("", frame)) for n in range(3)
        ]
        for client in self.clients:
            client.set_route(self.mode, None)
        self.asleep_until = dict.fromkeys(self.clients, 0)
        self.witnesses = {}
        self.lengths = {}
        self.epochs = {}
        self.kept = []
        self.runs = Counter()
        self.aborted = set()
        self.lapsed = set()
        self.outcomes = Counter()
        self.restarted_at = []
        self.start_engine()

    def start_engine(self):
        self.engine = Dispatcher(self.mode, LIMITS, self.network, aggregate=self.aggregate)
        self.progress = {}

    def run(self):
        for self.network.tick in range(END):  # noqa: B020
            if self.network.tick < CALM_AFTER:
                self.make_trouble()
            elif self.network.tick == CALM_AFTER:
                self.network.loss = 0
            self.carry_messages()
            self.step_engine()
            self.step_clients()
        self.check_the_end()
        return self.outcomes

    @property
    def now(self):
        return self.network.tick * TICK

    def make_trouble(self):
        dice = self.dice
        client = self.dice.choice(self.clients)
        if dice.random() < 0.002:
            self.restarted_at.append(self.network.tick)
            self.start_engine()
        if not client.epoch or self.asleep_until[client] > self.network.tick:
            return
        open_witnesses = [self.witnesses[each] for each in client.readers.values()]
        if dice.random() < 0.25:
            request_id = f"r{len(self.lengths)}"
            keep = dice.random() < 0.3
            self.lengths[request_id] = dice.randint(1, 25)
            self.epochs[request_id] = client.epoch
            body = wire.submit(Request(request_id), keep, meta=request_id)
            reader = self.read(client, request_id, 0, body)
            self.kept += [reader] * keep
        elif dice.random() < 0.1 and (
            known := [each for each in self.kept[-9:] if each.submission is None]
        ):
            self.read(client, dice.choice(known).request_id, dice.randint(0, 26), None)
        elif dice.random() < 0.03 and open_witnesses:
            witness = dice.choice(open_witnesses)
            witness.left = True
            client.close(witness.reader)
        elif dice.random() < 0.01 and self.kept:
            self.aborted.add(self.kept[-1].request_id)
            self.abort(self.kept[-1].request_id)
        elif dice.random() < 0.004:  # for longer than the lease
            self.asleep_until[client] = self.network.tick + 200
            self.lapsed.update(open_witnesses)

    def abort(self, request_id):
        self.engine.abort(request_id)

    def read(self, client, request_id, start, submission):
        reader = Reader(request_id, self.dice.choice([1, 4, 64]), start, submission, None, None)
        self.witnesses[reader] = Witness(client, reader, self.dice.choice([0.3, 1]))
        client.open(reader)
        return reader

    def carry_messages(self):
        for to, frame in self.network.arrivals():
            if not to:
                self.engine.handle(wire.decode(frame, wire.UP), frame, self.now)
                continue
            client = self.clients[int(to[1:])]
            message = wire.decode(frame, wire.DOWN)
            if self.asleep_until[client] <= self.network.tick:
                if message["type"] == "out":
                    client.on_out(message["runs"])
                else:
                    client.on_status(message)

    def step_engine(self):
        cache = self.engine.cache
        while cache.queue.cancelled:
            del self.progress[cache.queue.cancelled.pop()]
        for request_id, _ in iter(self.engine.take, None):
            self.check_start(request_id)
            self.progress[request_id] = 0
        outputs = []
        for request_id, done in list(self.progress.items()):
            last = done + 1 == self.lengths[request_id]
            outputs.append(
                Output(request_id, f"{request_id}.{done} ", [done], "stop" if last else None)
            )
            self.progress[request_id] += 1
            if last:
                del self.progress[request_id]
        self.engine.publish(step_of(outputs), self.now)
        self.engine.tidy(self.now)
        self.engine.flush(self.now)

    def check_start(self, request_id):
        self.runs[request_id] += 1
        assert self.runs[request_id] == 1, "a request ran twice"
        assert self.epochs[request_id] == self.engine.epoch, "a request for an earlier engine ran"

    def step_clients(self):
        for client in self.clients:
            if self.asleep_until[client] > self.network.tick:
                continue
            for reader, rows in client.arrived.items():
                reader.deliver(rows, None, None)
                while reader.unread:
                    self.check_output(self.witnesses[reader], reader.unread.popleft())
            client.arrived.clear()
            for reader in client.readers.values():
                if self.dice.random() < self.witnesses[reader].speed:
                    reader.consumed = reader.next
            is_due = self.network.tick % 5 == 0 and (client.tick() or not client.epoch)
            is_routine = self.network.tick % (15 if client.readers else 40) == 0
            if is_due or is_routine or any(each.needs_room for each in client.readers.values()):
                client.sync()

    def check_output(self, witness, output):
        request_id = witness.reader.request_id
        assert witness.ending is None, "something came after the ending"
        assert output.seq == witness.start + len(witness.words), "lost, doubled or reordered"
        witness.words += output.text.split()
        reached = witness.start + len(witness.words)
        assert witness.words == [f"{request_id}.{n}" for n in range(witness.start, reached)], (
            "lost, doubled or reordered"
        )
        assert reached <= witness.reader.consumed + witness.reader.window, "sent beyond the window"
        witness.ending = output.error or output.finish_reason
        if output.finish_reason:
            assert reached == max(self.lengths[request_id], witness.start), "it ended early"
            assert witness.reader.meta == request_id or not witness.attached, (
                "it came without its meta"
            )
        elif output.error:
            assert self.has_cause(witness, output.error), f"failed for no reason: {output.error!r}"
        if witness.ending:
            self.outcomes[output.finish_reason or type(output.error).__name__] += 1

    def has_cause(self, witness, error):
        reader = witness.reader
        was_kept = any(each.request_id == reader.request_id for each in self.kept)
        if isinstance(error, Unavailable):
            return witness.epoch != self.engine.epoch
        if isinstance(error, Aborted):
            return reader.request_id in self.aborted
        if isinstance(error, Expired):
            return witness in self.lapsed or was_kept
        return isinstance(error, UnknownRequest) and was_kept and bool(self.restarted_at)

    def check_the_end(self):
        assert all(witness.ending or witness.left for witness in self.witnesses.values()), (
            "a reader hangs"
        )
        cache = self.engine.cache
        assert (cache.logs, cache.size, cache.queue.running, self.progress) == ({}, 0, set(), {}), (
            "something leaked"
        )
        assert not any(each.cursors for each in self.engine.peers.values()), "a cursor leaked"
