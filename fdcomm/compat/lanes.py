"""A client's sockets: a class for each mode shows which it has, and how it asks for results.

Only the session's I/O thread touches a socket. The session's lock guards the rest.
"""

from __future__ import annotations

import contextlib
import os
from collections import deque
from typing import Callable, Container, NamedTuple

import zmq

from ..errors import ConfigError, InvalidRequest, Overloaded
from ..limits import BATCH_BYTES, HEADROOM_BYTES, Limits
from ..transport.addresses import Endpoint
from ..transport.channel import Channel, Monitor, Watcher
from ..transport.io_thread import IoThread
from ..transport.sockets import ALWAYS_HEARTBEAT, Options, Sockets
from ..transport.wire import Fields
from . import packing
from .frames import Wiring, has_dropped
from .settings import Layout

# Nothing acknowledges a per-step subscription. Until FastDeploy has read it, at a poll of 1 ms, it
# sends results to the previous subscriber.
SETTLE = 0.05  # seconds
# This is above every real pid. A second client in one process adds it, to have a file of its own.
PIDS = 2**22
# IMMEDIATE would make a drop discard what has arrived but is unread.
_FOR_READING: Options = {zmq.IMMEDIATE: 0}


class Plan(NamedTuple):
    """A client's settings."""

    layout: Layout
    connections: int
    encode: Callable[[Fields], bytes]
    watcher: Watcher | None
    limits: Limits


class Lane:
    """One socket, and the messages that wait to leave by it."""

    def __init__(self, channel: Channel, now: float) -> None:
        assert channel.monitor
        self.channel = channel
        self.monitor = channel.monitor
        self.down_since: float | None = now
        self.unsent: deque[list[bytes]] = deque()
        self.load = 0  # the open requests whose results come this way

    @property
    def is_up(self) -> bool:
        return self.down_since is None


class Lanes:
    def __init__(self, wiring: Wiring, plan: Plan, now: float) -> None:
        self.wiring = wiring
        self._plan = plan
        self.every: list[Lane] = []
        self.results: list[Lane] = []
        self.control: Lane | None = None
        self.ready_at = now
        self._made_at = now
        self._dialed: list[Lane] = []
        self.requests = self._dial(zmq.PUSH, plan.layout.requests)
        # One more lane carries nothing but heartbeats, which show a frozen engine. Cutting it fails
        # every stream, so that takes a whole grace of silence.
        silence_ms = max(int(plan.limits.grace * 1000), 750)
        heartbeats = {**ALWAYS_HEARTBEAT, zmq.HEARTBEAT_TIMEOUT: silence_ms}
        self._dial(zmq.PUSH, plan.layout.requests, heartbeats)
        self._open(plan.layout, plan.connections)
        self.inlets = [*self.results, self.control] if self.control else self.results

    # Each mode has its own

    def _open(self, layout: Layout, connections: int) -> None:
        raise NotImplementedError

    def subscribe(self, lane: Lane, wire_id: str) -> None:
        """Ask for a request's results to come by this lane."""

    def _stamp(self, message: Fields) -> Fields:
        return message

    def _on_up(self, lane: Lane, now: float) -> None:
        """A lane has come up."""

    # They share the rest

    def _dial(self, kind: int, endpoint: Endpoint, options: Options | None = None) -> Lane:
        lane = Lane(self.wiring.connect(kind, endpoint, options), self._made_at)
        self._dialed.append(lane)
        self.every.append(lane)
        return lane

    def down_since(self) -> float | None:
        """Since when a lane that requests need has been down, if one is."""
        times = [lane.down_since for lane in self._dialed if lane is not self.control]
        return min((time for time in times if time is not None), default=None)

    def frames(self, message: Fields, lane: Lane) -> list[bytes]:
        if lane is self.control:
            return [b"", packing.pack(message)]
        return [self._plan.encode(self._stamp(message))]

    def checked_frames(self, message: Fields, lane: Lane) -> list[bytes]:
        try:
            frames = self.frames(message, lane)
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"the request can't be sent: {error}") from None
        size = len(frames[-1])
        largest = self._plan.limits.message_bytes
        if size > largest:
            raise InvalidRequest(f"the request has {size} bytes: message_bytes is {largest}")
        if sum(len(waiting[-1]) for waiting in lane.unsent) > largest:
            raise Overloaded("the engine is not reading its requests")
        return frames

    def receive(
        self, ready: Container[object], now: float
    ) -> tuple[list[tuple[Lane, bytes]], list[Lane]]:
        """The frames that have come, and the lanes that have dropped since the last call.

        What came before a drop is good. What comes after one may lie beyond a gap, so is left out.
        """
        inlets = [lane for lane in self.inlets if lane.channel.socket in ready]
        arrivals = [(lane, parts[-1]) for lane in inlets for parts in lane.channel.receive()]
        dropped = self._watch(now)
        for lane in [lane for lane in dropped if lane in self.inlets]:
            while not lane.is_up and (more := lane.channel.receive()):
                arrivals += [(lane, parts[-1]) for parts in more]
                dropped += self._watch(now)
        back_up = [lane for lane in dropped if lane.is_up]
        return [(lane, frame) for lane, frame in arrivals if lane not in back_up], dropped

    def _watch(self, now: float) -> list[Lane]:
        dropped = [lane for lane in self.every if has_dropped(lane.monitor)]
        for lane in dropped:
            lane.down_since = now
            lane.unsent.clear()
        for lane in self.every:
            if lane.monitor.up and not lane.is_up:
                lane.down_since = None
                self._on_up(lane, now)
        return dropped

    def flush(self) -> bool:
        """Returns whether a lane that is up is too full to take all that waits."""
        for lane in (*self.inlets, self.requests):  # a subscription leaves ahead of its request
            while lane.unsent and lane.is_up and lane.channel.send(*lane.unsent[0]):
                lane.unsent.popleft()
        return any(lane.unsent and lane.is_up for lane in self.every)

    def redial(self) -> None:
        for lane in self._dialed:
            if not lane.is_up:
                lane.channel.redial()


class QueryLanes(Lanes):
    """A pool of DEALERs. Each request is subscribed to by its id, on one of them."""

    def _open(self, layout: Layout, connections: int) -> None:
        for _ in range(connections):
            self.results.append(self._dial(zmq.DEALER, layout.results, _FOR_READING))

    def subscribe(self, lane: Lane, wire_id: str) -> None:
        lane.unsent.append([b"", wire_id.encode()])


class StepLanes(Lanes):
    """One DEALER for all results, and one for commands."""

    def _open(self, layout: Layout, connections: int) -> None:
        assert layout.control
        self.results.append(self._dial(zmq.DEALER, layout.results, _FOR_READING))
        self.control = self._dial(zmq.DEALER, layout.control, _FOR_READING)

    def subscribe(self, lane: Lane, wire_id: str) -> None:
        """Any name will do. Asking again takes the stream back from another client."""
        lane.unsent.append([b"", wire_id.encode()])

    def _on_up(self, lane: Lane, now: float) -> None:
        if lane in self.results:
            self.subscribe(lane, "fdcomm")
            self.ready_at = now + SETTLE


class WorkerLanes(Lanes):
    """A PULL, bound at a path that has our pid in it. Each message names that pid."""

    def _open(self, layout: Layout, connections: int) -> None:
        channel = self._bind(layout)
        channel.monitor = Monitor(channel.socket)
        lane = Lane(channel, self._made_at)  # it is down until the engine has a result for us
        self.results.append(lane)
        self.every.append(lane)

    def _bind(self, layout: Layout) -> Channel:
        for pid in range(os.getpid(), 64 * PIDS, PIDS):
            with contextlib.suppress(ConfigError):
                self._pid = pid
                return self.wiring.bind(zmq.PULL, layout.worker(pid))
        raise ConfigError(f"can't bind {layout.worker(os.getpid())}")

    def _stamp(self, message: Fields) -> Fields:
        return {**message, "zmq_worker_pid": self._pid}


_LANES: dict[str, type[Lanes]] = {
    "per-query": QueryLanes,
    "per-step": StepLanes,
    "per-worker": WorkerLanes,
}


def open_lanes(plan: Plan, io: IoThread, now: float) -> Lanes:
    largest = max(plan.limits.message_bytes, Limits.message_bytes) + HEADROOM_BYTES
    sockets = Sockets("client", largest, "", False)
    # libzmq's queue fills only while the I/O thread is held up, and then to about one budget.
    queue_length = min(max(plan.limits.cache_bytes // BATCH_BYTES, 64), 100_000)
    wiring = Wiring(sockets, {zmq.RCVHWM: queue_length}, plan.watcher)
    try:
        lanes = _LANES[plan.layout.mode](wiring, plan, now)
    except BaseException:
        sockets.close()
        raise
    for lane in lanes.every:
        io.watch(lane.monitor.socket)
    for lane in lanes.inlets:
        io.watch(lane.channel.socket)
    return lanes
