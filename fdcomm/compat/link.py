"""A client's sockets to a FastDeploy engine: messages go out, and results come back by id.

    per-query    a pool of DEALERs; each request is subscribed to by its id, on one of them
    per-step     one DEALER for all results, and one for commands
    per-worker   a PULL, bound at a path that has the pid which each message names

Nothing is acknowledged, so there is one rule for faults: if a socket drops, all that is open
fails, once the results from before the drop have been read. The control socket fails only commands.

The I/O thread owns the sockets. Other threads add to the unsent messages, and wake it. `_lock`
guards those messages, the open requests and what has arrived.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import time
from collections import OrderedDict, deque
from itertools import cycle
from typing import Iterable, Union

import zmq

from .. import errors
from ..errors import ConfigError, EngineError, Error, InvalidRequest, Timeout, Unavailable
from ..limits import BATCH_BYTES, REMEMBERED_IDS, Limits
from ..transport.addresses import Endpoint
from ..transport.channel import Channel, Monitor
from ..transport.socket_files import check_owner
from ..transport.sockets import ALWAYS_HEARTBEAT, Options
from ..transport.wire import Fields, to_json
from . import frames, packing, pickles
from .end import NO_HEARTBEATS, RETRY, End, has_dropped
from .settings import Layout, Settings

logger = logging.getLogger(__name__)

# Nothing acknowledges a per-step subscription. Until FastDeploy has read it, at a poll of 1 ms, it
# sends results to the previous subscriber.
SETTLE = 0.05  # seconds
# A closing engine's request link drops first, so its last results get this long to arrive.
LAST_RESULTS = 0.25  # seconds
# This is above every real pid. A second client in one process adds it, to have a file of its own.
PIDS = 2**22

Arrival = Union[Fields, Error]  # a result, or why no more will come


class Link(End):
    def __init__(self, layout: Layout, settings: Settings, limits: Limits) -> None:
        largest = max(limits.message_bytes, Limits.message_bytes)
        super().__init__("client", limits, largest, False, settings.trace)
        self._layout = layout
        self._settings = settings
        self._monitors: dict[Channel, Monitor] = {}
        self._unsent: dict[Channel, deque[list[bytes]]] = {}
        self._unread: list[tuple[Channel, bytes]] = []  # until the monitors have been looked at
        self._stamp: Fields = {}  # goes into each message
        self._open: set[str] = set()  # requests and commands whose last result has yet to come
        self._given_up: OrderedDict[str, None] = OrderedDict()  # their results may still come
        self._replies: dict[str, Arrival | None] = {}  # to the commands that are waiting
        self._arrived: list[tuple[str, Arrival]] = []
        self._arrived_bytes = 0
        self._ready_at = math.inf  # from when it takes requests. Never, while it is down
        self._gone_at = limits.connect_timeout  # from when an engine that is down is not awaited
        self._cut: set[Channel] = set()  # the sockets that have dropped
        self._fail_at = math.inf  # after a drop, when all that is open fails
        self.engine_is_fdcomm = False
        with self._io.starting(self._sockets.close):
            self._make_sockets(layout)

    def _make_sockets(self, layout: Layout) -> None:
        """They send in this order, so that a subscription leaves ahead of its request."""
        # libzmq's queue fills only while the I/O thread is held up, and then to about one budget.
        queue_length = min(max(self.limits.cache_bytes // BATCH_BYTES, 64), 100_000)
        # IMMEDIATE would make a drop discard what has arrived but is unread.
        reading: Options = {**NO_HEARTBEATS, zmq.RCVHWM: queue_length, zmq.IMMEDIATE: 0}
        self._control = layout.control and self._dial(zmq.DEALER, layout.control, reading)
        count = {"per-query": self._settings.connections, "per-step": 1}.get(layout.mode, 0)
        self._dealers = [self._dial(zmq.DEALER, layout.results, reading) for _ in range(count)]
        self._turns = cycle(self._dealers)
        self._requests = self._dial(zmq.PUSH, layout.requests, NO_HEARTBEATS)
        # This one carries nothing but heartbeats, which show a frozen engine. Cutting it fails
        # every stream, so that takes a whole grace of silence.
        silence_ms = max(int(self.limits.grace * 1000), 750)
        heartbeats = {**ALWAYS_HEARTBEAT, zmq.HEARTBEAT_TIMEOUT: silence_ms}
        pulse = self._dial(zmq.PUSH, layout.requests, heartbeats)
        # Not a worker's PULL, which is down until the engine has a result for it.
        self._needed = [*self._dealers, self._requests, pulse]
        if layout.mode == "per-worker":
            self._bind_as_worker(reading)

    def _dial(self, kind: int, endpoint: Endpoint, options: Options) -> Channel:
        return self._add(self._connect(kind, endpoint, options))

    def _bind_as_worker(self, options: Options) -> Channel:
        for pid in range(os.getpid(), 64 * PIDS, PIDS):
            with contextlib.suppress(ConfigError):
                self._stamp = {"zmq_worker_pid": pid}
                return self._add(self._bind(zmq.PULL, self._layout.worker(pid), options))
        raise ConfigError(f"can't bind {self._layout.worker(os.getpid())}")

    def _add(self, channel: Channel) -> Channel:
        channel.monitor = channel.monitor or Monitor(channel.socket)
        self._monitors[channel] = channel.monitor
        self._unsent[channel] = deque()
        self._io.watch(channel.monitor.socket)
        self._listen(channel, lambda *parts: self._unread.append((channel, parts[-1])))
        return channel

    # For any thread

    def wait_until_up(self, timeout: float) -> None:
        with self._lock:
            if not self._wait_for(self._check_up, timeout):
                raise self._no_answer(timeout)

    def is_up(self) -> bool:
        return self._clock.now() >= self._ready_at

    def send(self, wire_id: str, message: Fields) -> None:
        """Send a request or a command, and take its results until the last, or until `forget`."""
        control = self._control if "cmd" in message else None
        frame = errors.sendable(packing.pack if control else self._encode, message)
        size = len(frame)
        largest = self.limits.message_bytes
        if size > largest:
            raise InvalidRequest(f"the request has {size} bytes: message_bytes is {largest}")

        with self._lock:
            unsent = self._unsent[control or self._requests]
            if not self._check_up():
                raise self._dropped()
            if wire_id in self._open or wire_id in self._given_up:
                raise InvalidRequest(f"request id {wire_id!r} is in use: an id serves once", "id")
            if sum(len(waiting[-1]) for waiting in unsent) > largest:
                raise errors.Overloaded("the engine is not reading its requests")
            self._open.add(wire_id)
            if not control:  # in per-step mode, this takes the stream back from another client
                self._subscribe(wire_id)
            unsent.append([b"", frame] if control else [frame])
            self._io.wake()

    def take(self, timeout: float) -> list[tuple[str, Arrival]]:
        """What has come for requests since the last call, in order, each with its id."""
        with self._lock:
            self._wait_for(lambda: self._arrived, timeout)
            arrived = self._arrived
            self._arrived = []
            self._arrived_bytes = 0
            self._changed.notify_all()
            return arrived

    def forget(self, wire_id: str) -> None:
        """Take no more of a request's results. If it has not finished, abort it."""
        with self._lock:
            if wire_id not in self._open:
                return
            self._open.remove(wire_id)
            self._given_up[wire_id] = None
            if len(self._given_up) > REMEMBERED_IDS:
                self._given_up.popitem(last=False)
            if self._settings.abort_status is not None:
                abort = {"request_id": wire_id, "status": self._settings.abort_status}
                self._unsent[self._requests].append([self._encode(abort)])
                self._io.wake()

    def ask(self, command_id: str, message: Fields, timeout: float) -> Fields:
        """Send a command, and wait for its one result."""
        with self._lock:
            self.wait_until_up(timeout)
            try:
                self._replies[command_id] = None
                self.send(command_id, message)
                self._wait_for(lambda: self._replies[command_id], timeout)
            finally:
                reply = self._replies.pop(command_id)
                self._open.discard(command_id)
        if not isinstance(reply, dict):
            raise reply or self._no_answer(timeout)
        return reply

    def _encode(self, message: Fields) -> bytes:
        message = {**message, **self._stamp}
        if self._settings.envelope:
            message = {"__meta": {"send_ts": time.perf_counter()}, "data": message}
        is_pickled = self._settings.request_codec == "pickle"
        return pickles.dumps(message) if is_pickled else to_json(message).encode()

    def _no_answer(self, timeout: float) -> Timeout:
        return Timeout(f"the engine at {self._layout.address} gave no answer in {timeout:g} s")

    def _dropped(self) -> Unavailable:
        return Unavailable(f"the link to {self._layout.address} dropped, so outputs may be lost")

    # Under the lock

    def _check_up(self) -> bool:
        """As `is_up`, but it raises once waiting is of no use."""
        for channel in self._needed:
            if self._monitors[channel].is_stranger:
                check_owner(channel.endpoint.file)
        if self._clock.now() > self._gone_at:
            where = f"in {self._layout.mode} mode is reachable at {self._layout.address}"
            raise Unavailable(f"no FastDeploy engine {where}")
        return self.is_up()

    def _subscribe(self, name: str) -> None:
        if self._dealers:
            self._unsent[next(self._turns)].append([b"", name.encode()])

    def _deliver(self, wire_id: str, arrival: Arrival) -> None:
        if wire_id in self._replies:
            self._replies[wire_id] = self._replies[wire_id] or arrival
        else:
            self._arrived.append((wire_id, arrival))

    # The I/O thread

    def _tidy(self, now: float) -> None:
        for channel, monitor in self._monitors.items():
            if not monitor.up and channel.socket.type != zmq.PULL:
                channel.redial()

    def _take_turn(self, now: float) -> float | None:
        self._note_drops(now)
        backlogs = self._cut.intersection(inlet for inlet, _ in self._unread)
        # What came on a socket that is up again may lie beyond a gap, so the errors go first.
        if any(self._monitors[inlet].up for inlet in backlogs):
            self._fail_all()
        for inlet, frame in self._unread:
            self._on_frame(inlet, frame)
        self._unread.clear()
        if self._control and has_dropped(self._monitors[self._control]):
            self._unsent[self._control].clear()
            self._fail(self._replies)
        if now >= self._fail_at and not backlogs:
            self._fail_all()
        self._note_state(now)
        is_full = self._flush()
        if self._closed:
            return None
        if self._arrived_bytes >= BATCH_BYTES:  # read no more until `take` has had this much
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._closed or not self._arrived_bytes)
        is_waiting = self._cut or now < self._ready_at < math.inf
        return RETRY if is_full or is_waiting else math.inf

    def _note_drops(self, now: float) -> None:
        for channel, monitor in self._monitors.items():
            if channel is not self._control and has_dropped(monitor):
                self._cut.add(channel)
                self._unsent[channel].clear()
                self._ready_at = math.inf
                self._fail_at = min(self._fail_at, now + (LAST_RESULTS if self._open else 0))
                self.engine_is_fdcomm = False  # another may take its place

    def _fail_all(self) -> None:
        self._cut.clear()
        self._fail_at = math.inf
        self._fail(self._open)

    def _fail(self, wire_ids: Iterable[str]) -> None:
        for wire_id in wire_ids:
            self._deliver(wire_id, self._dropped())

    def _note_state(self, now: float) -> None:
        if not all(self._monitors[channel].up for channel in self._needed):
            if self._gone_at == math.inf:
                self._gone_at = now + self.limits.grace
            return
        if self._gone_at < math.inf:
            self._gone_at = math.inf
            logger.info("the engine at %s is up", self._layout.address)
        if self._ready_at == math.inf and not self._cut:
            self._ready_at = now
            if self._layout.mode == "per-step":
                self._subscribe("fdcomm")  # any name will do
                self._ready_at += SETTLE

    def _on_frame(self, inlet: Channel, frame: bytes) -> None:
        id_key = "task_id" if inlet is self._control else "request_id"
        try:
            for result in frames.results_in(frames.decode(frame)):
                if result[id_key] in self._open:
                    self._on_result(result[id_key], result)
        except (ValueError, TypeError, LookupError) as error:
            inlet.reject(ValueError(f"{error!r:.200}"))
            cause = f"the engine sent a frame that can't be read: {error}"
            # Every codec spells ids out, so even this frame shows whose outputs it held.
            for wire_id in self._open:
                if wire_id.encode() in frame:
                    self._deliver(wire_id, EngineError(cause))
        if self._arrived:
            self._arrived_bytes += len(frame)

    def _on_result(self, wire_id: str, result: Fields) -> None:
        self._deliver(wire_id, result)
        if type(result.get("outputs")) is dict:
            self.engine_is_fdcomm = frames.OURS in result["outputs"]
        if result.get("finished", True):
            self._open.remove(wire_id)

    def _flush(self) -> bool:
        """Returns whether a socket that is up is too full to take all that waits."""
        is_full = False
        for channel, unsent in self._unsent.items():
            if self._monitors[channel].up:
                while unsent and channel.send(*unsent[0]):
                    unsent.popleft()
                is_full |= bool(unsent)
        return is_full
