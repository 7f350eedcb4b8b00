"""One process's session with one engine.

The I/O thread makes every socket, so that no Ctrl-C can leave one half made. It owns the result
sockets and makes every delivery, so a reader sees outputs in order. `_lock` guards the rest: the
receivers and the health. Messages are queued for sending under it, which keeps them in order.
Deliveries, and so callbacks, run outside it.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import weakref
from typing import Any, Callable

from ... import errors
from ...errors import Closed, ConfigError, Error, InvalidRequest, Overloaded, Timeout, copy_of
from ...metrics import Metrics, Samples
from .. import wire
from ..clock import PatientClock
from ..io_thread import IoThread
from ..modes import check_mode
from .health import Health
from .links import Links, Settings
from .receiver import Receiver
from .rounds import Round
from .stream import Group, Reader

logger = logging.getLogger(__name__)

ROUND_TRIP = "fdcomm_round_trip_seconds"

# What a damaged message can raise. Checking each row first would cost more than reading it.
_DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


class Session:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._address = settings.address
        self._limits = settings.limits
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._io = IoThread("fdcomm-client", self._receive_forever, self._clean_up, self.close)
        self._links = Links(settings, self._io)
        self._uplink = self._links.uplink
        self._clock = PatientClock(longest_gap=2 * self._limits.sync_interval)
        self._health = Health(settings.address, self._limits, self._links.why_down)
        self._metrics = Metrics()

        self._mode: str | None = None
        self._reply_to: str | None = None
        self._receivers: dict[str, Receiver] = {}  # one for each DEALER
        self._unanswered: set[str] = set()  # the receivers that have yet to get a status
        self._groups: weakref.WeakValueDictionary[str, Group] = weakref.WeakValueDictionary()
        self._others_load = 0  # the engine's requests that aren't ours
        self._timed_sync: tuple[str, int] | None = None  # the latest one's name and number
        self._synced_at = 0.0
        self._ticked_at = 0.0
        self._logged_epoch = ""  # of the engine that the log last called up
        self._must_hang_up = False
        self._closed = False
        self.abandoned = False  # its Client was collected, maybe on a thread that has the lock

    # For any thread

    @property
    def is_forked(self) -> bool:
        return self._io.is_forked

    def open(self, reader: Reader, group: str | None, is_work: bool, confirm: bool) -> None:
        """Start a stream on the least loaded DEALER. `confirm` waits until the engine has it."""
        timeout = reader.timer.seconds_left()
        if self._io.is_current:
            if confirm or not is_work:
                raise Error("a callback can't wait for the engine: its answer needs this thread")
            timeout = 0
        with self._lock:
            try:
                self._wait(self._is_ready, timeout, is_work)
            except Error as error:
                error.request_state = "unstarted"
                raise
            size = len(reader.submission or b"")
            largest = self._health.message_bytes
            if size > largest:
                raise InvalidRequest(f"the request has {size} bytes: message_bytes is {largest}")
            if group is not None:
                reader.group = self._groups.setdefault(group, Group())
            receiver = min(self._receivers.values(), key=lambda each: len(each.readers))
            reader.answered = threading.Event() if confirm else None
            receiver.open(reader)
            has_other_streams = len(receiver.readers) > 1
        if has_other_streams and reader.callback is not None:
            self._uplink.flush_soon()  # a busy server, with more calls to come
        else:
            self._uplink.flush()
        if reader.answered:
            self._wait_for_answer(reader, reader.answered, timeout)

    def _wait_for_answer(self, reader: Reader, answered: threading.Event, timeout: float) -> None:
        """Whatever keeps the engine from answering ends every reader, and so this wait."""
        try:
            if not answered.wait(timeout):
                raise self._timeout(timeout)
        except BaseException:
            self.leave(reader)
            raise
        if reader.closed:
            raise copy_of(reader.failure or Closed("the stream was closed"))

    def _timeout(self, seconds: float) -> Timeout:
        return Timeout(f"the engine at {self._address} gave no answer in {seconds:g} s")

    def move_window(self, reader: Reader) -> None:
        if not self.is_forked:
            with self._lock:
                receiver = self._receiver_of(reader)
                if receiver and reader.needs_room:
                    receiver.sync()
            self._uplink.flush()

    def leave(self, reader: Reader) -> None:
        if not self.is_forked:
            with self._lock:
                if receiver := self._receiver_of(reader):
                    receiver.close(reader)
            self._uplink.flush()

    def check(self, timeout: float) -> None:
        health = self._health
        with self._lock:
            self._wait(lambda: health.served and not health.draining, timeout, is_work=True)

    def load(self) -> float:
        with self._lock:
            if not self._is_up():
                return math.inf
            return self._others_load + self._own_load()

    def vitals(self) -> dict[str, Any]:
        with self._lock:
            return {
                "up": int(self._is_up()),
                "linked": self._links.is_open and self._health.down_since is None,
                "store": self._health.has_store,
                "silent_for": self._health.silent_for(self._clock.now(), self._is_ready()),
                "failing": self._health.failing,
                "capabilities": list(self._health.capabilities),
                "model": self._health.model,
            }

    def metrics(self) -> Samples:
        with self._lock:
            return {**self._links.sockets.samples(), **self._metrics.samples()}

    def close(self) -> None:
        if not self.is_forked:
            with self._lock:
                self._closed = True
                self._changed.notify_all()
                self._io.wake()
            self._io.join()

    # Under the lock

    def _wait(self, done: Callable[[], bool], timeout: float, is_work: bool) -> None:
        self._reach_out()
        if not (done() or self._closed):
            self._uplink.flush()
            if not self._changed.wait_for(lambda: self._obstacle(is_work) or done(), timeout):
                raise self._timeout(timeout)
        obstacle = self._obstacle(is_work)
        if obstacle is not None:
            raise copy_of(obstacle)

    def _reach_out(self) -> None:
        if self._closed:
            return
        self._io.start()
        if self._health.refusal is not None:  # its cause may have gone, so ask again
            self._health.start_over()
            self._sync_all()
            self._io.wake()

    def _is_ready(self) -> bool:
        """Every link is up, and the engine has answered on each since it came up."""
        return self._links.is_open and not self._unanswered and self._health.down_since is None

    def _is_up(self) -> bool:
        """Whether the engine could take a request this instant."""
        if self._is_ready() and not self._obstacle(is_work=True):
            return True
        with contextlib.suppress(Overloaded):  # the thread can't start
            self._reach_out()
        return False

    def _obstacle(self, is_work: bool) -> Error | None:
        if self._closed:
            return Closed("the client is closed")
        now = self._clock.now()
        obstacle = self._health.outage(now)
        if obstacle is None and is_work:
            return self._health.unfit_for_work(now, status_is_current=self._is_ready())
        return obstacle

    def _own_load(self) -> int:
        return sum(len(receiver.readers) for receiver in self._receivers.values())

    def _receiver_of(self, reader: Reader) -> Receiver | None:
        for receiver in self._receivers.values():
            if receiver.readers.get(reader.key) is reader:
                return receiver
        return None

    def _sync_all(self) -> None:
        health = self._health
        if health.down_since is not None or health.refusal is not None or self._must_hang_up:
            return
        for receiver in self._receivers.values():
            receiver.sync()
            self._timed_sync = (receiver.name, receiver.n)
            self._synced_at = self._clock.now()
            if health.asked_at is None:
                health.asked_at = self._synced_at

    def _fail_all(self, error: Error) -> None:
        for receiver in self._receivers.values():
            receiver.fail_all(error)

    # The I/O thread

    def _receive_forever(self) -> None:
        tick_at = 0.0
        while not (self._closed or self.abandoned):
            messages, news_of_links = self._links.receive(tick_at - self._clock.now())
            with self._lock:
                receivers = list(self._receivers.values())  # a refusal may replace them
                now = self._clock.tick()
                for channel, line in messages:
                    try:
                        self._handle(wire.decode(line, wire.DOWN), len(line), now)
                    except _DAMAGE as error:
                        channel.reject(wire.BadMessage(f"{error!r:.100}"))
                if not self._links.is_open and self._health.refusal is None:
                    self._open_links(now)
                if news_of_links:
                    self._watch_links(now)
                if now >= tick_at:
                    tick_at = now + self._tick(now)
            if self._must_hang_up:
                self._hang_up()
            self._uplink.flush()
            self._deliver(receivers)

    def _handle(self, message: wire.Fields, size: int, now: float) -> None:
        receiver = self._receivers.get(message["to"])
        if receiver is None or self._must_hang_up:
            return  # it may be meant for an earlier owner of this port
        if message["type"] == "refuse":
            self._on_refusal(errors.from_dict(message["error"]), message.get("mode"), now)
        elif message["v"] != wire.VERSION:
            raise wire.BadMessage("another version of the protocol")
        elif message["type"] == "out":
            receiver.unsynced_bytes += size
            receiver.on_out(message["runs"])
        elif message["type"] == "status":
            self._on_status(receiver, message, now)

    def _on_status(self, receiver: Receiver, status: wire.Fields, now: float) -> None:
        if status.get("message_bytes", 0) > self._links.largest_output:
            sizes = f"{status['message_bytes']}, above this client's {self._limits.message_bytes}"
            self._on_refusal(ConfigError(f"the engine's message_bytes is {sizes}"), None, now)
            return
        self._uplink.in_pieces = wire.joins_pieces(status)
        receiver.on_status(status)
        self._health.on_status(status)
        self._others_load = max(self._health.load - self._own_load(), 0)
        self._unanswered.discard(receiver.name)
        if (receiver.name, status["n"]) == self._timed_sync:
            # There and back, since two hosts' clocks can't be compared.
            self._metrics.observe(ROUND_TRIP, max(now - self._synced_at, 0))
            self._timed_sync = None
        if receiver.epoch != self._logged_epoch:
            self._logged_epoch = receiver.epoch
            logger.info("the engine at %s is up", self._address)
        self._changed.notify_all()

    def _on_refusal(self, error: Error, engines_mode: object, now: float) -> None:
        """A client starts with no mode. The first refusal names it, and the sockets follow."""
        wrong_mode = error.code == "wrong_mode"
        if wrong_mode and self._mode == engines_mode:
            return  # it answers a sync from before the mode was known
        self._fail_all(error)
        self._health.start_over(None if wrong_mode else error)
        self._must_hang_up = isinstance(error, Overloaded)  # it may be short of descriptors
        if wrong_mode:
            self._adopt(check_mode(engines_mode), now)
        self._on_new_links()

    def _adopt(self, mode: str, now: float) -> None:
        wanted = self._settings.mode
        self._mode = None
        try:
            if wanted is not None and wanted != mode:
                raise ConfigError(f"the engine at {self._address} is {mode}, not {wanted}")
            self._reply_to = self._links.open_for_mode(mode, now)
            self._mode = mode
        except Error as error:
            self._health.start_over(copy_of(error))

    def _open_links(self, now: float) -> None:
        try:
            self._links.open(now)
        except Error as error:
            self._health.start_over(copy_of(error))
        self._on_new_links()

    def _watch_links(self, now: float) -> None:
        if self._links.update(now):
            if self._mode is not None and not self._links.down and self._links.pull_file_is_gone():
                self._adopt(self._mode, now)
            self._on_new_links()
        # An engine that is short of descriptors cuts links. One that it left is of no use alone.
        if not self._health.served and self._links.is_half_cut():
            self._must_hang_up = True
        if self._links.has_met_a_stranger():  # connecting afresh then raises why
            self._must_hang_up = True

    def _on_new_links(self) -> None:
        """Messages may have been lost, or the engine may be new. So wait for it to answer."""
        self._receivers = {
            name: self._receivers.get(name) or Receiver(name, self._uplink.post)
            for name in self._links.dealers
        }
        for receiver in self._receivers.values():
            receiver.set_route(self._mode, self._reply_to)
        self._unanswered = set(self._receivers)
        self._uplink.in_pieces = False
        self._health.on_new_links(min(self._links.down.values(), default=None))
        self._sync_all()
        self._changed.notify_all()

    def _tick(self, now: float) -> float:
        """Returns the seconds until the next one."""
        outage = self._health.outage(now)
        if outage is not None:
            self._fail_all(outage)
            if self._logged_epoch:
                self._logged_epoch = ""
                logger.info("the engine at %s is gone: %s", self._address, outage)
        must_sync = bool(self._unanswered)
        for receiver in self._receivers.values():
            for reader in list(receiver.readers.values()):
                if reader.closed:
                    receiver.close(reader)
                elif expiry := reader.check_timer(now - self._ticked_at):
                    receiver.fail(reader, expiry)
            must_sync |= receiver.tick()
        self._ticked_at = now

        is_busy = must_sync or self._own_load() > 0
        if must_sync or now - self._synced_at >= self._health.routine_sync_interval(is_busy):
            self._sync_all()
        self._links.redial()
        self._changed.notify_all()  # deadlines pass without any message
        interval = self._limits.sync_interval
        # Idle, rest more, unless the lease is so short that a late sync could let it lapse.
        may_rest = not is_busy and self._health.lease >= 16 * interval
        return 2 * interval if may_rest else interval

    def _deliver(self, receivers: list[Receiver]) -> None:
        for receiver in receivers:
            arrived = receiver.arrived  # only this thread touches it, so it needs no lock
            if arrived:
                receiver.arrived = {}
                with Round() as round_:
                    for reader, rows in arrived.items():
                        reader.deliver(rows, self, round_)

    def _hang_up(self) -> None:
        with self._lock:
            self._fail_all(errors.engine_lost(f"the engine at {self._address} is gone"))
            # First, as the engine won't remove our file if we are killed after the goodbye.
            self._links.close_pull()
            for receiver in self._receivers.values():
                receiver.send(wire.BYE)
        self._uplink.detach()
        with self._lock:
            self._links.close()
            self._mode = None
            self._reply_to = None
            self._must_hang_up = False
            self._on_new_links()

    def _clean_up(self) -> None:
        with self._lock:
            self._closed = True
            self._fail_all(Closed("the client is closed"))
            self._changed.notify_all()
            receivers = list(self._receivers.values())
        self._hang_up()  # first, as a callback may be slow
        self._deliver(receivers)
        self._links.sockets.close()
