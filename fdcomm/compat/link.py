"""A client's sockets to a FastDeploy engine: messages go out, and results come back by id.

    per-query    a pool of DEALERs; each request is subscribed to by its id, on one of them
    per-step     one DEALER for all results, and one for commands
    per-worker   a PULL, bound at a path that has the pid which each message names

The I/O thread owns the sockets. Other threads add to a connection's unsent messages, and wake it.
`_lock` guards those messages, the open requests and what has arrived.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
from collections import OrderedDict, deque
from dataclasses import dataclass
from itertools import cycle
from typing import Any, Callable, Container, NamedTuple, Union

import zmq

from ..errors import (
    Closed,
    ConfigError,
    EngineError,
    Error,
    InvalidRequest,
    Overloaded,
    Timeout,
    Unavailable,
)
from ..limits import BATCH_BYTES, HEADROOM_BYTES, REMEMBERED_IDS, Limits
from ..metrics import Samples
from ..transport.addresses import Endpoint
from ..transport.channel import Channel, Monitor, Watcher
from ..transport.clock import PatientClock
from ..transport.io_thread import IoThread
from ..transport.socket_files import check_owner
from ..transport.sockets import ALWAYS_HEARTBEAT, Options, Sockets
from ..transport.wire import Fields
from . import frames, packing
from .frames import OURS, RETRY
from .settings import Layout

logger = logging.getLogger(__name__)

# Nothing acknowledges a per-step subscription. Until FastDeploy has read it, at a poll of 1 ms, it
# sends results to the previous subscriber.
SETTLE = 0.05  # seconds
# A closing engine's request link drops first, so its last results get this long to arrive.
LAST_RESULTS = 0.25  # seconds
# This is above every real pid. A second client in one process adds it, to have a file of its own.
PIDS = 2**22

Arrival = Union[Fields, Error]  # a result, or why no more will come


class Settings(NamedTuple):
    layout: Layout
    connections: int
    encode: Callable[[Fields], bytes]
    abort_status: int | None
    watcher: Watcher | None
    limits: Limits


class Connection:
    """One socket, and the messages that wait to leave by it."""

    def __init__(self, channel: Channel) -> None:
        assert channel.monitor
        self.channel = channel
        self.monitor = channel.monitor
        self.down_since: float | None = 0.0
        self.unsent: deque[list[bytes]] = deque()

    @property
    def is_up(self) -> bool:
        return self.down_since is None


@dataclass
class Open:
    """A request or a command whose last result has yet to come."""

    inlet: Connection
    fails_at: float = math.inf


class Link:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._layout = settings.layout
        self._limits = settings.limits
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._clock = PatientClock(longest_gap=2 * self._limits.sync_interval)
        self._io = IoThread("fdcomm-link", self._run, self._clean_up, self.close)
        self._open: dict[str, Open] = {}
        self._given_up: OrderedDict[str, None] = OrderedDict()  # their results may still come
        self._replies: dict[str, Arrival | None] = {}  # to the commands that are waiting
        self._arrived: list[tuple[str, Arrival]] = []
        self._arrived_bytes = 0
        self._patience = self._limits.connect_timeout  # with a link that is down
        self._ready_at = 0.0
        self._closed = False
        self.engine_is_fdcomm = False

        largest = max(self._limits.message_bytes, Limits.message_bytes) + HEADROOM_BYTES
        self._sockets = Sockets("client", largest, "", False)
        # libzmq's queue fills only while the I/O thread is held up, and then to about one budget.
        queue_length = min(max(self._limits.cache_bytes // BATCH_BYTES, 64), 100_000)
        self._wiring = frames.Wiring(self._sockets, {zmq.RCVHWM: queue_length}, settings.watcher)
        with frames.starting(self._io, self._sockets, self.close):
            self._make_sockets()

    def _make_sockets(self) -> None:
        layout = self._layout
        self._requests = self._dial(zmq.PUSH, layout.requests, {})
        # This one carries nothing but heartbeats, which show a frozen engine. Cutting it fails
        # every stream, so that takes a whole grace of silence.
        silence_ms = max(int(self._limits.grace * 1000), 750)
        heartbeats = {**ALWAYS_HEARTBEAT, zmq.HEARTBEAT_TIMEOUT: silence_ms}
        self._needed = [self._requests, self._dial(zmq.PUSH, layout.requests, heartbeats)]
        self._stamp: Fields = {}  # goes into each message
        # IMMEDIATE would make a drop discard what has arrived but is unread.
        for_reading: Options = {zmq.IMMEDIATE: 0}
        if layout.mode == "per-worker":  # its link is down until the engine has a result for us
            self._results = [self._bind_as_worker()]
        else:
            count = self._settings.connections if layout.mode == "per-query" else 1
            self._results = [
                self._dial(zmq.DEALER, layout.results, for_reading) for _ in range(count)
            ]
            self._needed += self._results
        self._turns = cycle(self._results)
        self._inlets = list(self._results)
        self._control = None
        if layout.control is not None:
            self._control = self._dial(zmq.DEALER, layout.control, for_reading)
            self._inlets.append(self._control)
        # In the order of sending: a subscription leaves ahead of its request.
        self._connections = list(dict.fromkeys([*self._inlets, *self._needed]))

    def _dial(self, kind: int, endpoint: Endpoint, options: Options) -> Connection:
        return Connection(self._wiring.connect(kind, endpoint, options))

    def _bind_as_worker(self) -> Connection:
        for pid in range(os.getpid(), 64 * PIDS, PIDS):
            with contextlib.suppress(ConfigError):
                channel = self._wiring.bind(zmq.PULL, self._layout.worker(pid))
                channel.monitor = Monitor(channel.socket)
                self._stamp = {"zmq_worker_pid": pid}
                return Connection(channel)
        raise ConfigError(f"can't bind {self._layout.worker(os.getpid())}")

    # For any thread

    def wait_until_up(self, timeout: float) -> None:
        with self._lock:
            if not self._changed.wait_for(self._is_up, timeout):
                raise self._no_answer(timeout)

    def is_up(self) -> bool:
        with self._lock, contextlib.suppress(Error):
            return self._is_up()
        return False

    def send(self, wire_id: str, message: Fields) -> None:
        """Send a request or a command, and take its results until the last, or until `forget`."""
        control = self._control if "cmd" in message else None
        outlet = control or self._requests
        try:
            parts = [b"", packing.pack(message)] if control else [self._encode(message)]
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"the request can't be sent: {error}") from None
        size = len(parts[-1])
        largest = self._limits.message_bytes
        if size > largest:
            raise InvalidRequest(f"the request has {size} bytes: message_bytes is {largest}")

        with self._lock:
            if not self._is_up():
                raise self._dropped()
            if wire_id in self._open or wire_id in self._given_up:
                raise InvalidRequest(f"request id {wire_id!r} is in use: an id serves once", "id")
            if sum(len(waiting[-1]) for waiting in outlet.unsent) > largest:
                raise Overloaded("the engine is not reading its requests")
            inlet = control or next(self._turns)
            self._open[wire_id] = Open(inlet)
            if control is None:  # in per-step mode, this takes the stream back from another client
                self._subscribe(inlet, wire_id)
            outlet.unsent.append(parts)
            self._io.wake()

    def take(self, timeout: float) -> list[tuple[str, Arrival]]:
        """What has come for requests since the last call, in order, each with its id."""
        with self._lock:
            self._changed.wait_for(lambda: self._arrived, timeout)
            arrived = self._arrived
            self._arrived = []
            self._arrived_bytes = 0
            self._changed.notify_all()
            return arrived

    def forget(self, wire_id: str) -> None:
        """Take no more of a request's results. If it has not finished, abort it."""
        with self._lock:
            if self._open.pop(wire_id, None) is None:
                return
            self._given_up[wire_id] = None
            if len(self._given_up) > REMEMBERED_IDS:
                self._given_up.popitem(last=False)
            if self._settings.abort_status is not None:
                abort = {"request_id": wire_id, "status": self._settings.abort_status}
                self._requests.unsent.append([self._encode(abort)])
                self._io.wake()

    def ask(self, command_id: str, message: Fields, timeout: float) -> Fields:
        """Send a command, and wait for its one result."""
        with self._lock:
            self.wait_until_up(timeout)
            try:
                self._replies[command_id] = None
                self.send(command_id, message)
                self._changed.wait_for(lambda: self._replies[command_id], timeout)
            finally:
                reply = self._replies.pop(command_id)
                self._open.pop(command_id, None)
        if reply is None:
            raise self._no_answer(timeout)
        if isinstance(reply, Error):
            raise reply
        return reply

    def metrics(self) -> Samples:
        with self._lock:
            return self._sockets.samples()

    def close(self) -> None:
        if not self._io.is_forked:
            with self._lock:
                self._closed = True
                self._changed.notify_all()
                self._io.wake()
            self._io.join()

    def _encode(self, message: Fields) -> bytes:
        return self._settings.encode({**message, **self._stamp})

    def _no_answer(self, timeout: float) -> Timeout:
        return Timeout(f"the engine at {self._layout.address} gave no answer in {timeout:g} s")

    def _dropped(self) -> Unavailable:
        return Unavailable(f"the link to {self._layout.address} dropped, so outputs may be lost")

    # Under the lock

    def _is_up(self) -> bool:
        """Raises once waiting is of no use."""
        if self._closed:
            raise Closed("the client is closed")
        now = self._clock.now()
        for connection in self._needed:
            if connection.monitor.is_stranger:
                check_owner(connection.channel.endpoint.file)
            if connection.down_since is not None and now - connection.down_since > self._patience:
                where = f"in {self._layout.mode} mode is reachable at {self._layout.address}"
                raise Unavailable(f"no FastDeploy engine {where}")
        return now >= self._ready_at and all(each.is_up for each in self._needed)

    def _subscribe(self, inlet: Connection, name: str) -> None:
        if self._layout.mode != "per-worker":
            inlet.unsent.append([b"", name.encode()])

    def _deliver(self, wire_id: str, arrival: Arrival) -> None:
        if wire_id in self._replies:
            self._replies[wire_id] = self._replies[wire_id] or arrival
        else:
            self._arrived.append((wire_id, arrival))

    # The I/O thread

    def _run(self) -> None:
        for connection in self._connections:
            self._io.watch(connection.monitor.socket)
        for inlet in self._inlets:
            self._io.watch(inlet.channel.socket)
        tick_at = 0.0
        wait = 0.0
        while not self._closed:
            ready = self._io.poll(wait)
            with self._lock:
                now = self._clock.tick()
                self._read(ready, now)
                if now >= tick_at:
                    tick_at = now + self._limits.sync_interval
                    self._tick(now)
                is_full = self._flush()
                wait = RETRY if is_full or now < self._ready_at else tick_at - now
                self._changed.notify_all()
                # Read no more until `take` has had this much.
                self._changed.wait_for(lambda: self._closed or self._arrived_bytes < BATCH_BYTES)

    def _read(self, ready: Container[Any], now: float) -> None:
        """What came before a drop is good. What comes after one may lie beyond a gap."""
        inlets = [each for each in self._inlets if each.channel.socket in ready]
        messages = [(inlet, parts) for inlet in inlets for parts in inlet.channel.receive()]
        dropped = self._watch(now)
        for inlet in [each for each in dropped if each in self._inlets]:
            while not inlet.is_up and (more := inlet.channel.receive()):
                messages += [(inlet, parts) for parts in more]
                dropped += self._watch(now)
        for inlet, parts in messages:
            if not (inlet in dropped and inlet.is_up):
                self._on_frame(inlet, parts[-1])
        if dropped:
            self._on_drop(dropped, now)

    def _watch(self, now: float) -> list[Connection]:
        """Returns the connections that have dropped since the last call."""
        dropped = [each for each in self._connections if frames.has_dropped(each.monitor)]
        for connection in dropped:
            connection.down_since = now
            connection.unsent.clear()
        for connection in self._connections:
            if connection.monitor.up and not connection.is_up:
                connection.down_since = None
                if self._layout.mode == "per-step" and connection in self._results:
                    self._subscribe(connection, "fdcomm")  # any name will do
                    self._ready_at = now + SETTLE
                if all(each.is_up for each in self._needed):
                    self._patience = self._limits.grace
                    if connection in self._needed:
                        logger.info("the engine at %s is up", self._layout.address)
        return dropped

    def _on_drop(self, dropped: list[Connection], now: float) -> None:
        self.engine_is_fdcomm = False  # another may take its place
        requests_dropped = any(each not in self._inlets for each in dropped)
        for wire_id, request in self._open.items():
            if request.inlet in dropped:
                self._deliver(wire_id, self._dropped())
            elif requests_dropped:
                request.fails_at = min(request.fails_at, now + LAST_RESULTS)

    def _on_frame(self, inlet: Connection, frame: bytes) -> None:
        id_key = "task_id" if inlet is self._control else "request_id"
        try:
            for result in frames.results_in(frames.decode(frame)):
                if result[id_key] in self._open:
                    self._on_result(result[id_key], result)
        except (ValueError, TypeError, LookupError) as error:
            inlet.channel.reject(ValueError(f"{error!r:.200}"))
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
            self.engine_is_fdcomm = OURS in result["outputs"]
        if result.get("finished", True):
            del self._open[wire_id]

    def _tick(self, now: float) -> None:
        for connection in self._connections:
            if not connection.is_up and connection.channel.socket.type != zmq.PULL:
                connection.channel.redial()
        for wire_id, request in self._open.items():
            if now >= request.fails_at:
                self._deliver(wire_id, self._dropped())

    def _flush(self) -> bool:
        """Returns whether a connection that is up is too full to take all that waits."""
        for each in self._connections:
            while each.unsent and each.is_up and each.channel.send(*each.unsent[0]):
                each.unsent.popleft()
        return any(each.unsent and each.is_up for each in self._connections)

    def _clean_up(self) -> None:
        with self._lock:
            self._closed = True
            for wire_id in self._open:
                self._deliver(wire_id, Closed("the client is closed"))
            self._flush()  # the last aborts
            self._changed.notify_all()
        self._sockets.close()
