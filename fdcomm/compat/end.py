"""What every end of FastDeploy's wire is made of: some sockets, one I/O thread and one lock.

The I/O thread owns the sockets that it polls. It waits without `_lock`, and does all else under it:
it reads, takes a turn, and wakes whoever waits. The lock also guards all that a subclass adds.
"""

from __future__ import annotations

import math
import threading
from typing import Any, Callable

import zmq

from ..errors import Closed, ConfigError
from ..limits import HEADROOM_BYTES, Limits
from ..metrics import Samples
from ..transport.addresses import Endpoint, is_loopback
from ..transport.channel import Channel, Monitor
from ..transport.clock import PatientClock
from ..transport.closing import Closing
from ..transport.io_thread import IoThread
from ..transport.sockets import Options, Sockets
from ..transport.trace import Trace, watcher
from .frames import describe

RETRY = 0.005  # seconds between tries of a socket that is full or has no peer

# A socket whose queue is full stops answering heartbeats. They would cut that link, and lose what
# it holds. This wire has no window to keep queues short, so a link that carries messages has none.
NO_HEARTBEATS: Options = {zmq.HEARTBEAT_IVL: 0}


class End(Closing):
    def __init__(
        self, side: str, limits: Limits, largest: int, insecure: bool, trace: Trace | None = None
    ) -> None:
        self.limits = limits
        self._sockets = Sockets(side, largest + HEADROOM_BYTES, "", insecure)
        self._insecure = insecure
        self._watcher = watcher(trace, side, describe)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._clock = PatientClock(longest_gap=2 * limits.sync_interval)
        self._io = IoThread("fdcomm-dialect", self._run, self._clean_up, self.close)
        self._handlers: dict[Channel, Callable[..., None]] = {}  # read in this order
        self._closed = False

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

    def _bind(self, kind: int, endpoint: Endpoint, options: Options) -> Channel:
        if endpoint.host and not (self._insecure or is_loopback(endpoint.host)):
            remedy = "as FastDeploy's wire has no secret: pass --insecure"
            raise ConfigError(f"refusing to bind {endpoint}, {remedy}")
        channel = self._sockets.bind(kind, endpoint, options)
        channel.watcher = self._watcher
        return channel

    def _connect(self, kind: int, endpoint: Endpoint, options: Options) -> Channel:
        channel = self._sockets.connect(kind, endpoint, options, monitored=True)
        channel.watcher = self._watcher
        return channel

    def _listen(self, channel: Channel, handler: Callable[..., None]) -> None:
        """`handler` is called with each message's frames."""
        self._handlers[channel] = handler
        self._io.watch(channel.socket)

    def _check_open(self) -> None:
        """Call it before taking the lock, which a forked child may find taken for ever."""
        name = type(self).__name__
        self._io.check_process(name)
        if self._closed:
            raise Closed(f"the {name.lower()} is closed")

    def _wait_for(self, has_come: Callable[[], Any], timeout: float | None) -> bool:
        if timeout is not None:
            timeout = min(timeout, threading.TIMEOUT_MAX / 2)
        result = self._changed.wait_for(lambda: self._closed or has_come(), timeout)
        self._check_open()
        return bool(result)

    # The I/O thread

    def _tidy(self, now: float) -> None:
        """Called about once in each `sync_interval`."""

    def _take_turn(self, now: float) -> float | None:
        """Called after each read. Returns the seconds until another is due, or None to stop."""
        return None if self._closed else math.inf

    def _run(self) -> None:
        tidy_at = 0.0
        wait: float | None = 0.0
        while wait is not None:
            ready = self._io.poll(min(wait, tidy_at - self._clock.now()))
            with self._lock:
                now = self._clock.tick()
                for channel, handler in self._handlers.items():
                    if channel.socket in ready:
                        _read(channel, handler)
                if now >= tidy_at:
                    tidy_at = now + self.limits.sync_interval
                    self._tidy(now)
                wait = self._take_turn(now)
                self._changed.notify_all()

    def _clean_up(self) -> None:
        with self._lock:
            self._closed = True
            self._changed.notify_all()
        self._sockets.close()


def _read(channel: Channel, handler: Callable[..., None]) -> None:
    for parts in channel.receive():
        try:
            handler(*parts)
        except Exception as error:  # there is nobody to tell
            channel.reject(ValueError(f"{type(error).__name__}: {error!s:.300}"))


def has_dropped(monitor: Monitor) -> bool:
    """Whether the link went down since the last call, even if it is up again."""
    was_up = monitor.up
    return monitor.update() and (was_up or not monitor.up)
