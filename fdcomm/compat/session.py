"""One process's open requests to an engine that speaks FastDeploy's wire.

The I/O thread makes and owns every socket. Other threads add to a lane's unsent messages, and wake
it. `_lock` guards those messages, the exchanges and their backlogs. Deliveries, and so callbacks,
run on the I/O thread outside it. The tokenizer's `decode` runs there too, but under it.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from typing import Any

from ..errors import (
    Closed,
    EngineError,
    Error,
    InvalidRequest,
    Overloaded,
    Timeout,
    Unavailable,
    copy_of,
)
from ..limits import FAILING_AFTER
from ..messages import Output, call_of, is_last
from ..metrics import Samples
from ..transport.caller_side.stream import Reader
from ..transport.caller_side.timer import Progress
from ..transport.clock import PatientClock
from ..transport.io_thread import IoThread
from ..transport.wire import Fields
from . import frames
from .backlog import Backlogs, Exchange, GivenUp
from .lanes import Lane, Lanes, Plan, open_lanes

RETRY = 0.01  # seconds between tries of a socket that is full
# A closing engine's request link drops first, so its last results get this long to arrive.
LAST_RESULTS = 0.25  # seconds


class DialectSession:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._limits = plan.limits
        self._address = plan.layout.address
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._io = IoThread("fdcomm-client", self._run, self._clean_up, self.close)
        self._clock = PatientClock(longest_gap=2 * plan.limits.sync_interval)
        self._lanes: Lanes | None = None
        self._why_no_lanes: Error | None = None
        self._open: dict[str, Exchange] = {}  # by the id on the wire
        self._backlogs = Backlogs()
        self._given_up = GivenUp(plan.limits.stall_timeout)
        self._calls: weakref.WeakValueDictionary[str, Progress] = weakref.WeakValueDictionary()
        self._dropped = Unavailable(f"the link to {self._address} dropped, so outputs may be lost")
        self._failures_in_a_row = 0
        self._was_up = False
        self._closed = False
        self.engine_is_fdcomm = False
        self.abandoned = False  # its Client was collected, maybe on a thread that has the lock

    # For any thread

    @property
    def is_forked(self) -> bool:
        return self._io.is_forked

    def send(self, exchange: Exchange | None, message: Fields | None, timeout: float) -> None:
        """Read an exchange and send a message. A submit only sends, and an attach only reads."""
        if exchange is not None and exchange.results is None and self._io.is_current:
            raise Error("a callback can't wait for the engine: its answer needs this thread")
        with self._lock:
            lanes = self._lanes_when_up(timeout)
            control = lanes.control if message is not None and "cmd" in message else None
            lane = control or lanes.requests
            parts = [] if message is None else lanes.checked_frames(message, lane)
            if exchange is not None:
                exchange.attaching = message is None
                self._begin(exchange, control or min(lanes.results, key=lambda each: each.load))
            if parts:
                lane.unsent.append(parts)
            self._io.wake()

    def fail(self, wire_id: str, error: Error) -> bool:
        """End an exchange without telling the engine. Returns whether it was open."""
        with self._lock:
            exchange = self._open.get(wire_id)
            if exchange is not None:
                self._fail(exchange, error, abort=False)
                self._hold_id(exchange)
                self._io.wake()
            return exchange is not None

    def make_room(self, reader: Reader) -> None:
        assert isinstance(reader, Exchange)
        if not self.is_forked:
            with self._lock:
                self._backlogs.due[reader] = None
                self._io.wake()

    def leave(self, reader: Reader) -> None:
        assert isinstance(reader, Exchange)
        if not self.is_forked:
            with self._lock:
                self._backlogs.discard(reader)
                self._end(reader, abort=True)

    def check(self, timeout: float) -> None:
        with self._lock:
            self._lanes_when_up(timeout)

    def load(self) -> float:
        with self._lock, contextlib.suppress(Error):
            self._lanes_when_up(0)
            return len(self._open)
        return math.inf

    def vitals(self) -> dict[str, Any]:
        """The wire has no status message, so these come from the links and the results alone."""
        is_up = self.load() < math.inf
        return {
            "up": int(is_up),
            "linked": is_up,
            "silent_for": 0.0,
            "failing": self._failures_in_a_row >= FAILING_AFTER,
            "capabilities": [],
        }

    def metrics(self) -> Samples:
        with self._lock:
            return self._lanes.wiring.sockets.samples() if self._lanes else {}

    def close(self) -> None:
        if not self.is_forked:
            with self._lock:
                self._closed = True
                self._changed.notify_all()
                self._io.wake()
            self._io.join()

    # Under the lock

    def _lanes_when_up(self, timeout: float) -> Lanes:
        if not self._closed:
            self._io.start()
        if self._io.is_current:
            timeout = 0  # a callback that waited would keep the links from coming up
        if not self._changed.wait_for(self._is_up, timeout):
            raise Timeout(f"the engine at {self._address} gave no answer in {timeout:g} s")
        assert self._lanes
        return self._lanes

    def _is_up(self) -> bool:
        """Raises once waiting is of no use."""
        if self._closed:
            raise Closed("the client is closed")
        if self._lanes is None:
            if self._why_no_lanes is not None:
                raise copy_of(self._why_no_lanes)
            return False
        now = self._clock.now()
        down_since = self._lanes.down_since()
        if down_since is None:
            return now >= self._lanes.ready_at
        patience = self._limits.grace if self._was_up else self._limits.connect_timeout
        if now - down_since > patience:
            mode = self._plan.layout.mode
            raise Unavailable(
                f"no FastDeploy engine in {mode} mode is reachable at {self._address}"
            )
        return False

    def _begin(self, exchange: Exchange, lane: Lane) -> None:
        assert self._lanes
        is_held = not exchange.attaching and self._given_up.holds(exchange.key, self._clock.now())
        if is_held or exchange.key in self._open:
            raise InvalidRequest(f"request id {exchange.key!r} is already in use", "id")
        call = call_of(exchange.request_id)
        exchange.timer.progress = self._calls.setdefault(call, exchange.timer.progress)
        exchange.lane = lane
        lane.load += 1
        self._open[exchange.key] = exchange
        if lane is not self._lanes.control:
            self._lanes.subscribe(lane, exchange.key)

    def _end(self, exchange: Exchange, abort: bool) -> None:
        if self._open.get(exchange.key) is not exchange:
            return
        assert self._lanes and exchange.lane
        del self._open[exchange.key]
        exchange.lane.load -= 1
        exchange.ended = True
        if not abort:
            return
        self._hold_id(exchange)
        if exchange.abort is not None:
            requests = self._lanes.requests
            requests.unsent.append(self._lanes.frames(exchange.abort, requests))
            self._io.wake()

    def _hold_id(self, exchange: Exchange) -> None:
        link_dropped = exchange.fails_at < math.inf
        if not (exchange.attaching or link_dropped):
            self._given_up.add(exchange.key, self._clock.now())

    def _fail(self, exchange: Exchange, error: Error, abort: bool = True) -> None:
        exchange.failure = copy_of(error)
        self._backlogs.add(exchange, Output(exchange.request_id, error=exchange.failure, count=0))
        self._end(exchange, abort)

    # The I/O thread

    def _run(self) -> None:
        tick_at = 0.0
        ticked_at = 0.0
        wait = 0.0
        while not (self._closed or self.abandoned):
            ready = self._io.poll(wait)
            with self._lock:
                now = self._clock.tick()
                lanes = self._lanes or self._make_lanes(now)
                if lanes is None:
                    wait = self._limits.sync_interval
                    continue
                self._read(lanes, ready, now)
                if now >= tick_at:
                    self._tick(lanes, now, now - ticked_at)
                    ticked_at = now
                    tick_at = now + self._limits.sync_interval
                deliveries = self._backlogs.release()
                self._fail_the_slowest()
                is_full = lanes.flush()
                must_return = is_full or now < lanes.ready_at or self._backlogs.due
                wait = RETRY if must_return else tick_at - now
                self._was_up = self._was_up or lanes.down_since() is None
                self._changed.notify_all()
            self._deliver(deliveries)

    def _deliver(self, deliveries: list[tuple[Exchange, list[Output]]]) -> None:
        for exchange, outputs in deliveries:
            exchange.deliver(outputs, self)

    def _make_lanes(self, now: float) -> Lanes | None:
        try:
            self._lanes = open_lanes(self._plan, self._io, now)
        except Error as error:
            self._why_no_lanes = copy_of(error)
            self._changed.notify_all()
        return self._lanes

    def _read(self, lanes: Lanes, ready: dict[Any, int], now: float) -> None:
        arrivals, dropped = lanes.receive(ready, now)
        for lane, frame in arrivals:
            self._on_frame(lane, frame, "task_id" if lane is lanes.control else "request_id")
        if not dropped:
            return
        self.engine_is_fdcomm = False  # another may take its place
        requests_dropped = any(lane not in lanes.inlets for lane in dropped)
        for exchange in list(self._open.values()):
            if exchange.lane in dropped:
                self._fail(exchange, self._dropped)
            elif requests_dropped:
                exchange.fails_at = min(exchange.fails_at, now + LAST_RESULTS)
        self._given_up.clear()  # their last results may be lost

    def _on_frame(self, lane: Lane, frame: bytes, id_key: str) -> None:
        try:
            for result in frames.results_in(frames.decode(frame)):
                exchange = self._open.get(result[id_key])
                finished = bool(result.get("finished", True))
                if exchange is None:
                    self._given_up.note_result(result[id_key], finished, self._clock.now())
                else:
                    self._on_result(exchange, result, runs_on=not finished)
        except (ValueError, TypeError, LookupError) as error:
            lane.channel.reject(ValueError(f"{error!r:.200}"))
            unreadable = EngineError(f"the engine sent a frame that can't be read: {error}")
            # Every codec spells ids out, so even this frame shows whose outputs it held.
            for wire_id, exchange in list(self._open.items()):
                if wire_id.encode() in frame:
                    self._fail(exchange, unreadable)

    def _on_result(self, exchange: Exchange, result: Fields, runs_on: bool) -> None:
        try:
            outputs = exchange.read(result)
        except Error as error:
            if type(error) is EngineError and exchange.results is not None:
                self._failures_in_a_row += 1
            self._fail(exchange, error, abort=runs_on)
            return
        for output in outputs:
            self._backlogs.add(exchange, output)
        has_ended = bool(outputs) and is_last(outputs[-1])
        if exchange.results is not None:
            self.engine_is_fdcomm = exchange.results.from_fdcomm
            if has_ended:
                self._failures_in_a_row = 0
        if has_ended:
            self._end(exchange, abort=runs_on)  # past a stop string that only we have seen

    def _tick(self, lanes: Lanes, now: float, elapsed: float) -> None:
        lanes.redial()
        self._backlogs.tidy()
        for exchange in list(self._open.values()):
            if exchange.closed:
                self._end(exchange, abort=True)
            elif now >= exchange.fails_at:
                self._fail(exchange, self._dropped)
            elif expiry := exchange.check_timer(elapsed):
                self._fail(exchange, expiry)

    def _fail_the_slowest(self) -> None:
        budget = self._limits.cache_bytes
        for exchange in self._backlogs.shed(budget):
            error = Overloaded(f"too much output was left unread: cache_bytes is {budget}")
            self._fail(exchange, error)

    def _clean_up(self) -> None:
        with self._lock:
            self._closed = True
            for exchange in list(self._open.values()):
                self._fail(exchange, Closed("the client is closed"))
            if self._lanes is not None:
                self._lanes.flush()
            deliveries = self._backlogs.release(everything=True)
            self._changed.notify_all()
        self._deliver(deliveries)
        if self._lanes is not None:
            self._lanes.wiring.sockets.close()
