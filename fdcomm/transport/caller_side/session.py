"""One process's session with one engine.

The I/O thread owns the result sockets and the monitors, and makes every delivery, so a reader sees
outputs in order. `_lock` guards the rest: the subscriptions and the health. Messages are posted
under it, which keeps them in order, and are sent after it unless the poster waits for the answer.
Deliveries, and so callbacks, run outside it.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import threading
from typing import Any, Callable

from ... import errors
from ...errors import Closed, ConfigError, Error, InvalidRequest, Timeout, copy_of
from ...messages import Output
from ...metrics import Metrics, Samples
from .. import wire
from ..clock import PatientClock
from ..modes import Mode, mode_named
from .health import Health
from .links import Links, Settings
from .receiver import Subscriptions
from .stream import Reader

logger = logging.getLogger(__name__)


class Connection:
    _links: Links  # made at first use, with the thread

    def __init__(self, settings: Settings) -> None:
        self.pid = os.getpid()
        self._settings = settings
        self._limits = settings.limits
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._clock = PatientClock(longest_gap=2 * self._limits.sync_interval)
        self._health = Health(settings.address, self._limits)
        self._metrics = Metrics()
        self._mode: Mode | None = None
        self._reply_to: str | None = None
        self._pool: dict[str, Subscriptions] = {}  # one for each DEALER
        self._unanswered: set[str] = (
            set()
        )  # the pool's members that need a status before more is submitted
        self._last_sync = ("", 0, 0.0)  # from whom, its number, and when it left
        self._others_load = 0  # the engine's requests that aren't ours
        self._closed = False
        self.abandoned = (
            False  # its Client was collected, perhaps on a thread that can't take the lock
        )
        self._thread: threading.Thread | None = None

    # For any thread

    def add(self, reader: Reader, timeout: float, is_work: bool, confirm: bool) -> None:
        """Start reading on the least loaded connection. `confirm` waits until the engine has agreed."""
        if threading.current_thread() is self._thread:
            if confirm or not is_work:
                raise Error(
                    "a callback can't wait for the engine, whose answer would come on this very thread"
                )
            timeout = 0
        with self._lock:
            self._wait(
                lambda: not self._unanswered and self._health.down_since is None, timeout, is_work
            )
            size, largest = len(reader.submission or ""), self._health.message_bytes
            if size > largest:
                raise InvalidRequest(f"the request has {size} bytes: message_bytes is {largest}")
            min(self._pool.values(), key=lambda member: len(member.open)).add(reader)
            if confirm:
                try:
                    self._wait(lambda: reader.confirmed or reader.ended, timeout, is_work=False)
                except BaseException:
                    self.leave(reader)
                    raise
                if not reader.confirmed:
                    raise copy_of(reader.failure or Closed("the stream was closed"))
        self._links.uplink.flush()

    def check(self, timeout: float) -> None:
        with self._lock:
            self._wait(
                lambda: self._health.served and not self._health.draining, timeout, is_work=True
            )

    def _wait(self, done: Callable[[], bool], timeout: float, is_work: bool) -> None:
        self._reach_out()
        if not (done() or self._closed):
            self._links.uplink.flush()
            if not self._changed.wait_for(lambda: self._obstacle(is_work) or done(), timeout):
                raise Timeout(
                    f"the engine at {self._settings.address} gave no answer in {timeout} s"
                )
        obstacle = self._obstacle(is_work)
        if obstacle is not None:
            raise copy_of(obstacle)

    def _obstacle(self, is_work: bool) -> Error | None:
        if self._closed:
            return Closed("the client is closed")
        now = self._clock.now()
        return self._health.outage(now) or (
            self._health.unfit_for_work(now, not self._unanswered) if is_work else None
        )

    def make_room(self, reader: Reader) -> None:
        if self.pid == os.getpid():
            with self._lock:
                for member in self._pool.values():
                    if member.open.get(reader.key) is reader and reader.needs_room:
                        member.sync()
            self._links.uplink.flush()

    def leave(self, reader: Reader) -> None:
        if self.pid == os.getpid():
            with self._lock:
                for member in self._pool.values():
                    if member.open.get(reader.key) is reader:
                        member.leave(reader)
            self._links.uplink.flush()

    def load(self) -> float:
        with self._lock:
            self._reach_out()
            if (
                self._unanswered
                or self._health.down_since is not None
                or self._obstacle(is_work=True)
            ):
                return math.inf
            return self._others_load + self._open_streams()

    def metrics(self) -> Samples:
        with self._lock:
            return (
                {**self._links.sockets.samples(), **self._metrics.samples()} if self._thread else {}
            )

    def close(self) -> None:
        if self.pid != os.getpid():
            return
        with self._lock:
            if self._thread is not None and not self._closed:
                self._links.waker.wake()
            self._closed = True
            self._changed.notify_all()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(1.9)

    # Under the lock

    def _reach_out(self) -> None:
        if self._closed:
            return
        if self._health.refusal is not None:  # its cause may have gone, so ask again
            self._health.start_over()
            self._sync_all()
            self._links.uplink.flush()
        if self._thread is None:
            self._links = Links(self._settings, self._clock.now())
            self._on_new_links()
            self._thread = threading.Thread(target=self._run, name="fdcomm-client", daemon=True)
            self._thread.start()
            atexit.register(self.close)  # so the engine hears at once, and no socket file stays

    def _on_new_links(self) -> None:
        """Something may have been lost, or the engine may be a new one: submit nothing until it answers."""
        links, mode = self._links, self._mode.name if self._mode else None
        self._pool = {
            name: self._pool.get(name) or Subscriptions(name, links.uplink.post)
            for name in links.dealers
        }
        for member in self._pool.values():
            member.set_route(mode, self._reply_to)
        self._unanswered = set(self._pool)
        self._health.down_since, self._health.asked_at = (
            min(links.down.values(), default=None),
            None,
        )
        self._sync_all()

    def _sync_all(self) -> None:
        if self._health.down_since is None and self._health.refusal is None:
            for member in self._pool.values():
                member.sync()
                self._last_sync = member.name, member.n, self._clock.now()
            if self._health.asked_at is None:
                self._health.asked_at = self._clock.now()

    def _fail_all(self, error: Error) -> None:
        for member in self._pool.values():
            member.fail_all(error)

    def _open_streams(self) -> int:
        return sum(len(member.open) for member in self._pool.values())

    # The I/O thread

    def _run(self) -> None:
        tick_at = 0.0
        try:
            while not (self._closed or self.abandoned):
                frames, news_of_links = self._links.wait(tick_at - self._clock.now())
                with self._lock:
                    members, now = list(self._pool.values()), self._clock.tick()
                    for channel, frame in frames:
                        try:
                            self._handle(wire.decode(frame, wire.DOWN), now)
                        except (
                            ValueError,
                            LookupError,
                            TypeError,
                            AttributeError,
                            ArithmeticError,
                        ) as error:
                            channel.reject(wire.BadMessage(f"{error!r:.100}"))
                    if news_of_links:
                        self._watch_links(now)
                    if now >= tick_at:
                        tick_at = now + self._tick(now)
                self._links.uplink.flush()
                self._deliver(members)
        except Exception:
            logger.exception("the client's I/O thread failed")  # closing tells every waiter
        finally:
            self._shut_down()

    def _handle(self, message: wire.Message, now: float) -> None:
        member = self._pool.get(message["to"])
        if member is None:
            return  # meant for an earlier owner of this port
        if message["type"] == "refuse":
            self._on_refusal(errors.from_dict(message["error"]), message.get("mode"), now)
        elif message["v"] != wire.VERSION:
            raise wire.BadMessage("another version of the protocol")
        elif message["type"] == "out":
            member.on_out(message["runs"])
        elif (
            message["type"] == "status"
            and message.get("message_bytes", 0) > self._links.largest_output
        ):
            sizes = f"{message['message_bytes']}, above this client's {self._limits.message_bytes}"
            self._on_refusal(ConfigError(f"the engine's message_bytes is {sizes}"), None, now)
        elif message["type"] == "status":
            member.on_status(message)
            self._health.on_status(message)
            self._others_load = max(self._health.load - self._open_streams(), 0)
            self._unanswered.discard(member.name)
            name, n, sent_at = self._last_sync
            if (member.name, message["n"]) == (
                name,
                n,
            ):  # there and back: two hosts' clocks can't be compared
                self._metrics.observe(
                    "fdcomm_round_trip_seconds", max(now - sent_at, 0), self._settings.address
                )
                self._last_sync = "", 0, sent_at
            self._changed.notify_all()

    def _on_refusal(self, error: Error, engines_mode: object, now: float) -> None:
        """A client starts with no mode. The first refusal names the engine's, and the sockets follow."""
        wrong_mode = error.code == "wrong_mode"
        if wrong_mode and self._mode is not None and self._mode.name == engines_mode:
            return  # it answers a sync from before the mode was known
        self._fail_all(error)
        self._health.start_over(None if wrong_mode else error)
        if wrong_mode:
            self._adopt(mode_named(engines_mode), now)
        self._on_new_links()
        self._changed.notify_all()

    def _adopt(self, mode: Mode, now: float) -> None:
        address, wanted, self._mode = self._settings.address, self._settings.mode, None
        try:
            if wanted is not None and wanted != mode:
                raise ConfigError(f"the engine at {address} is {mode.name}, not {wanted.name}")
            self._reply_to, self._mode = self._links.fit(mode, now), mode
        except Error as error:
            self._health.start_over(copy_of(error))

    def _watch_links(self, now: float) -> None:
        if self._links.update(now):
            if self._mode is not None and not self._links.down and self._links.reply_file_is_gone():
                self._adopt(self._mode, now)
            self._on_new_links()
        self._health.handshake_failed = self._links.handshake_failed()

    def _tick(self, now: float) -> float:
        """Returns the seconds until the next one."""
        outage = self._health.outage(now)
        if outage is not None:
            self._fail_all(outage)
        for member in self._pool.values():
            member.check_timers(now)
        busy = self._unanswered or any(
            member.open or member.dropped for member in self._pool.values()
        )
        if busy or now - self._last_sync[2] >= self._health.idle_sync_interval():
            self._sync_all()
        self._links.redial(now)
        self._changed.notify_all()  # deadlines pass without any message
        interval = self._limits.sync_interval
        # Idle, rest more, unless the lease is so short that a late sync could let it lapse.
        return 2 * interval if not busy and self._health.lease >= 16 * interval else interval

    def _deliver(self, members: list[Subscriptions]) -> None:
        for member in members:
            # Only this thread touches `arrived`, so it needs no lock.
            arrived: dict[Any, list[Output]] = member.arrived
            member.arrived = {}
            for reader, outputs in arrived.items():
                reader.deliver(outputs, self)

    def _shut_down(self) -> None:
        with self._lock:
            self._closed = True
            self._fail_all(Closed("the client is closed"))
            for member in self._pool.values():
                member.say_goodbye()
            self._changed.notify_all()
        self._links.uplink.flush()  # first, as a callback may be slow
        self._deliver(list(self._pool.values()))
        self._links.close()
        atexit.unregister(self.close)
