"""One process's sockets to one engine.

The I/O thread owns the result sockets and the monitors, and makes every delivery, so a reader sees
outputs in order. `_lock` guards the rest: the subscriptions, the health and the request socket, on
which any thread sends. Deliveries, and so callbacks, run outside the lock.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import math
import os
import threading
from typing import Any, Callable, NamedTuple, cast

import zmq

from .. import errors
from ..errors import Closed, ConfigError, Error, InvalidRequest, Timeout, copy_of
from ..limits import HEADROOM_BYTES, Limits
from ..messages import Output, new_id
from ..metrics import Metrics, Samples
from . import wire
from .addresses import advertised, channel_of, parse_endpoint, reply_endpoint
from .clock import PatientClock
from .health import Health
from .modes import Mode, mode_named
from .sockets import Channel, Sockets, Waker, Watcher
from .stream import Reader
from .subscriptions import Subscriptions

logger = logging.getLogger(__name__)

REDIAL_INTERVAL = 2.0  # seconds; longer than a handshake may take


class Settings(NamedTuple):
    address: str
    mode: Mode | None
    connections: int
    reply_bind: str | None
    reply_address: str | None
    secret: str | None
    insecure: bool
    watcher: Watcher | None
    limits: Limits


class Connection:
    def __init__(self, settings: Settings) -> None:
        self.pid = os.getpid()
        self._settings = settings
        self._limits = settings.limits
        self._tag = new_id()[:8]
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._clock = PatientClock(longest_gap=2 * self._limits.sync_interval)
        self._health = Health(settings.address, self._limits)
        self._metrics = Metrics()
        self._mode: Mode | None = None
        self._pool: list[Subscriptions] = []  # one for each DEALER
        self._dealers: list[Channel] = []
        self._pull: Channel | None = None
        self._unanswered: set[str] = set()  # the pool's members that need a status before more is submitted
        self._timed_sync = (0, 0.0)  # the latest sync of the first member: its number, and when it left
        self._others_load = 0  # the engine's requests that aren't ours
        self._closed = False
        self._thread: threading.Thread | None = None

    # For any thread

    def add(self, reader: Reader, timeout: float, is_work: bool, confirm: bool) -> None:
        """Start reading on the least loaded connection. `confirm` waits until the engine has agreed."""
        with self._lock:
            self._wait(lambda: not self._unanswered and not self._health.down, timeout, is_work)
            size, largest = len(reader.submission or ""), self._health.message_bytes
            if size > largest:
                raise InvalidRequest(f"the request has {size} bytes: message_bytes is {largest}")
            min(self._pool, key=lambda member: len(member.open)).add(reader)
            if confirm:
                try:
                    self._wait(lambda: reader.confirmed or reader.ended, timeout, is_work=False)
                except BaseException:
                    self.leave(reader)
                    raise
                if not reader.confirmed:
                    raise copy_of(reader.failure or Closed("the stream was closed"))

    def check(self, timeout: float) -> None:
        with self._lock:
            self._wait(lambda: self._health.served, timeout, is_work=True)

    def _wait(self, done: Callable[[], bool], timeout: float, is_work: bool) -> None:
        if self._thread is None and not self._closed:
            self._start()
        if self._health.refusal is not None and not self._closed:  # its cause may have gone, so ask again
            self._health.on_refusal(None)
            self._sync_all()
        if not self._changed.wait_for(lambda: self._obstacle(is_work) or done(), timeout):
            raise Timeout(f"the engine at {self._settings.address} gave no answer in {timeout} s")
        obstacle = self._obstacle(is_work)
        if obstacle is not None:
            raise copy_of(obstacle)

    def _obstacle(self, is_work: bool) -> Error | None:
        if self._closed:
            return Closed("the client is closed")
        now = self._clock.now()
        return self._health.outage(now) or (self._health.unfit_for_work(now) if is_work else None)

    def make_room(self, reader: Reader) -> None:
        if self.pid == os.getpid():
            with self._lock:
                for member in self._pool:
                    if member.open.get(reader.key) is reader and reader.needs_room:
                        member.sync()

    def leave(self, reader: Reader) -> None:
        if self.pid == os.getpid():
            with self._lock:
                for member in self._pool:
                    if member.open.get(reader.key) is reader:
                        member.leave(reader)

    def load(self) -> float:
        with self._lock:
            if self._thread is None and not self._closed:
                self._start()
            if self._unanswered or self._health.down or self._obstacle(is_work=True):
                return math.inf
            return self._others_load + sum(len(member.open) for member in self._pool)

    def metrics(self) -> Samples:
        with self._lock:
            return {**self._sockets.samples(), **self._metrics.samples()} if self._thread else {}

    def close(self) -> None:
        if self.pid != os.getpid():
            return
        atexit.unregister(self.close)
        with self._lock:
            if self._thread is not None and not self._closed:
                self._waker.wake()
            self._closed = True
            self._changed.notify_all()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(1.9)

    # Sockets, under the lock

    def _start(self) -> None:
        settings = self._settings
        largest = max(self._limits.message_bytes, Limits.message_bytes) + HEADROOM_BYTES
        self._sockets = Sockets("client", largest, settings.secret, settings.insecure)
        self._poller = zmq.Poller()
        try:
            self._requests = self._dial(zmq.PUSH, "requests", {})
            self._add_dealer()
        except BaseException:
            self._sockets.close()
            self._health.down.clear()
            raise
        self._waker = Waker()
        self._poller.register(self._waker.fd, zmq.POLLIN)
        self._thread = threading.Thread(target=self._run, name="fdcomm-client", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # so the engine hears at once, and no socket file stays

    def _dial(self, kind: int, channel_name: str, options: dict[int, Any]) -> Channel:
        endpoint = channel_of(self._settings.address, channel_name)
        channel = self._sockets.connect(kind, endpoint, options, monitored=True)
        channel.watcher = self._settings.watcher
        assert channel.monitor
        self._poller.register(channel.monitor.socket, zmq.POLLIN)
        self._health.down[channel] = self._clock.now()
        return channel

    def _add_dealer(self) -> None:
        name = f"client-{self._tag}" + (f".{len(self._pool)}" if self._pool else "")
        self._dealers.append(self._dial(zmq.DEALER, "results", {zmq.IDENTITY: name.encode()}))
        self._poller.register(self._dealers[-1].socket, zmq.POLLIN)
        self._pool.append(Subscriptions(name, self._requests.send))
        self._unanswered.add(name)

    def _adopt(self, mode: Mode) -> None:
        """A client starts with no mode. The engine's refusal names its own, and the sockets follow."""
        settings = self._settings
        if settings.mode is not None and settings.mode != mode:
            raise ConfigError(f"the engine at {settings.address} is {mode.name}, not {settings.mode.name}")
        if mode.pushed and self._pull is None:
            bind = settings.reply_bind
            endpoint = parse_endpoint(bind) if bind else reply_endpoint(settings.address, self._tag)
            self._pull = self._sockets.bind(zmq.PULL, endpoint, claim=bool(bind))
            self._pull.watcher = settings.watcher
            self._poller.register(self._pull.socket, zmq.POLLIN)
            self._health.reply_to = advertised(self._pull.endpoint, settings.reply_address, settings.address)
        size = 1 if mode.batched else settings.connections
        while len(self._pool) < size:
            self._add_dealer()
        while len(self._pool) > size:  # the engine came back in another mode
            dealer = self._dealers.pop()
            assert dealer.monitor
            self._poller.unregister(dealer.socket)
            self._poller.unregister(dealer.monitor.socket)
            self._sockets.close_channel(dealer)
            self._health.down.pop(dealer, None)
            self._unanswered.discard(self._pool[-1].name)
            self._pool[0].arrived.update(self._pool.pop().arrived)
        for member in self._pool:
            member.set_route(mode.name, self._health.reply_to if mode.pushed else None)
        self._mode = mode

    def _sync_all(self) -> None:
        if not self._health.down and self._health.refusal is None:
            now = self._clock.now()
            for member in self._pool:
                member.sync()
            self._timed_sync = self._pool[0].n, now
            if self._health.asked_at is None:
                self._health.asked_at = now

    def _fail_all(self, error: Error) -> None:
        for member in self._pool:
            member.fail_all(error)

    # The I/O thread

    def _run(self) -> None:
        tick_at = redial_at = 0.0
        try:
            while not self._closed:
                ready = dict(self._poller.poll(math.ceil(max(tick_at - self._clock.now(), 0) * 1000)))
                inlets = [channel for channel in (self._pull, *self._dealers) if channel and channel.socket in ready]
                frames = [(channel, frame) for channel in inlets for frame in channel.receive()]
                with self._lock:
                    now = self._clock.tick()
                    for channel, frame in frames:
                        try:
                            self._handle(wire.decode(frame, wire.DOWN), now)
                        except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
                            channel.reject(wire.BadMessage(f"{error!r:.100}"))
                    if len(ready) > len(inlets):
                        self._watch_links(now)
                    if now >= tick_at:
                        tick_at = now + self._limits.sync_interval
                        self._tick(now)
                    if now >= redial_at:
                        redial_at = now + REDIAL_INTERVAL
                        self._redial(now)
                self._deliver()
        except Exception:
            logger.exception("the client's I/O thread failed")  # closing tells every waiter
        finally:
            self._shut_down()

    def _handle(self, message: wire.Message, now: float) -> None:
        for member in self._pool:
            if member.name == message["to"]:
                break
        else:
            return  # meant for an earlier owner of this port
        if message["type"] == "refuse":
            self._on_refusal(message)
        elif message["v"] != wire.VERSION:
            raise wire.BadMessage("another version of the protocol")
        elif message["type"] == "out":
            member.on_out(message["runs"])
        elif message["type"] == "status":
            member.on_status(message)
            self._health.on_status(message)
            self._others_load = max(self._health.load - sum(len(each.open) for each in self._pool), 0)
            self._unanswered.discard(member.name)
            if member is self._pool[0] and message["n"] == self._timed_sync[0]:
                # There and back on one clock: two hosts' clocks can't be compared.
                self._metrics.observe("fdcomm_round_trip_seconds", now - self._timed_sync[1], self._settings.address)
            self._changed.notify_all()

    def _on_refusal(self, message: wire.Message) -> None:
        error = errors.from_json(message["error"])
        wrong_mode = error.code == "wrong_mode"
        if wrong_mode and self._mode is not None and self._mode.name == message["mode"]:
            return  # it answers a sync from before the mode was known
        self._fail_all(error)
        self._unanswered = {member.name for member in self._pool}
        refusal: Error | None = error
        if wrong_mode:
            try:
                self._adopt(mode_named(message["mode"]))
                refusal = None
            except Error as cause:
                refusal = copy_of(cause)
        self._health.on_refusal(refusal)
        self._sync_all()
        self._changed.notify_all()

    def _watch_links(self, now: float) -> None:
        links = [(channel, channel.monitor) for channel in (self._requests, *self._dealers) if channel.monitor]
        changed = [(channel, monitor) for channel, monitor in links if monitor.update()]
        self._health.handshake_failed = any(monitor.handshake_failed for _, monitor in links)
        for channel, monitor in changed:
            if monitor.up:
                self._health.down.pop(channel, None)
            else:
                self._health.down[channel] = now
        if changed:  # something may have been lost, or the engine may be a new one
            self._unanswered = {member.name for member in self._pool}
            self._health.asked_at = None
            self._sync_all()

    def _tick(self, now: float) -> None:
        outage = self._health.outage(now)
        if outage is not None:
            self._fail_all(outage)
        for member in self._pool:
            member.check_timeouts(now)
            for reader in [each for each in member.open.values() if cast(Reader, each).closed]:
                member.leave(reader)
        busy = self._unanswered or any(member.open or member.dropped for member in self._pool)
        if busy or now - self._timed_sync[1] >= self._health.idle_sync_interval():
            self._sync_all()
        self._changed.notify_all()  # deadlines pass without any message

    def _redial(self, now: float) -> None:
        for channel, since in self._health.down.items():
            if now - since > REDIAL_INTERVAL:
                cast(Channel, channel).redial()

    def _deliver(self) -> None:
        for member in self._pool:
            # Only this thread touches `arrived`, so it needs no lock.
            arrived: dict[Any, list[Output]] = member.arrived
            member.arrived = {}
            for reader, outputs in arrived.items():
                reader.deliver(outputs, self)

    def _shut_down(self) -> None:
        with self._lock:
            self._closed = True
            self._fail_all(Closed("the client is closed"))
            for member in self._pool:
                member.say_goodbye()
            self._waker.close()
            self._changed.notify_all()
        self._deliver()
        self._sockets.close()
        if self._pull is not None and self._pull.endpoint.path and not self._settings.reply_bind:
            with contextlib.suppress(OSError):
                os.unlink(self._pull.endpoint.path)
