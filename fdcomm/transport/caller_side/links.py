"""A client's sockets to one engine, and which of them are down.

The connection's I/O thread alone reads and changes them. Others only send, through `uplink`.
"""

from __future__ import annotations

import contextlib
import math
import os
from typing import Any, NamedTuple

import zmq

from ...limits import HEADROOM_BYTES, Limits
from ...messages import new_id
from ..addresses import advertised, channel_of, parse_endpoint, reply_endpoint
from ..modes import Mode
from ..sockets import Channel, Monitor, Sockets, Waker, Watcher
from .uplink import Uplink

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


class Links:
    """At first a PUSH and one DEALER, which is all that it takes to learn the engine's mode."""

    def __init__(self, settings: Settings, now: float) -> None:
        self._settings = settings
        self._tag = new_id()[:8]
        self.largest_output = max(settings.limits.message_bytes, Limits.message_bytes)
        self.sockets = Sockets(
            "client", self.largest_output + HEADROOM_BYTES, settings.secret, settings.insecure
        )
        self._poller = zmq.Poller()
        self._monitors: dict[Channel, Monitor] = {}
        self._redial_at = now
        self._pull: Channel | None = None
        self.dealers: dict[str, Channel] = {}  # by the name that the engine knows each by
        self.down: dict[Channel, float] = {}  # and since when
        try:
            requests = self._dial(zmq.PUSH, "requests", {}, now)
            self._add_dealer(now)
            self.waker = Waker()
        except BaseException:
            self.sockets.close()
            raise
        self.uplink = Uplink(requests, self.waker.wake)
        self._poller.register(self.waker.fd, zmq.POLLIN)

    def _dial(self, kind: int, channel_name: str, options: dict[int, Any], now: float) -> Channel:
        channel = self.sockets.connect(
            kind, channel_of(self._settings.address, channel_name), options, monitored=True
        )
        assert channel.monitor
        channel.watcher, self._monitors[channel], self.down[channel] = (
            self._settings.watcher,
            channel.monitor,
            now,
        )
        self._poller.register(channel.monitor.socket, zmq.POLLIN)
        return channel

    def _add_dealer(self, now: float) -> None:
        name = f"client-{self._tag}" + (f".{len(self.dealers)}" if self.dealers else "")
        # It only receives, and IMMEDIATE would discard what is unread when the link goes down.
        self.dealers[name] = self._dial(
            zmq.DEALER, "results", {zmq.IDENTITY: name.encode(), zmq.IMMEDIATE: 0}, now
        )
        self._poller.register(self.dealers[name].socket, zmq.POLLIN)

    def fit(self, mode: Mode, now: float) -> str | None:
        """Have the sockets that this mode takes. Returns where the engine is to connect, if it is to."""
        settings = self._settings
        if self._pull is not None and self.reply_file_is_gone():
            self._poller.unregister(self._pull.socket)
            self.sockets.close_channel(self._pull)
            self._pull = None
        if mode.pushed and self._pull is None:
            bind = settings.reply_bind
            endpoint = parse_endpoint(bind) if bind else reply_endpoint(settings.address, self._tag)
            self._pull = self.sockets.bind(zmq.PULL, endpoint, claim=bool(bind))
            self._pull.watcher = settings.watcher
            self._poller.register(self._pull.socket, zmq.POLLIN)
        size = 1 if mode.batched else settings.connections
        while len(self.dealers) < size:
            self._add_dealer(now)
        while len(self.dealers) > size:  # the engine came back in another mode
            _, dealer = self.dealers.popitem()
            self._poller.unregister(dealer.socket)
            self._poller.unregister(self._monitors.pop(dealer).socket)
            self.down.pop(dealer, None)
            self.sockets.close_channel(dealer)
        return (
            advertised(self._pull.endpoint, settings.reply_address, settings.address)
            if self._pull
            else None
        )

    def reply_file_is_gone(self) -> bool:
        """A service manager may empty the engine's directory between two runs."""
        path = self._pull.endpoint.path if self._pull and not self._settings.reply_bind else ""
        return bool(path) and not os.path.exists(path)

    def wait(self, seconds: float) -> tuple[list[tuple[Channel, bytes]], bool]:
        """The frames that came, and whether a monitor may have news."""
        ready = dict(self._poller.poll(math.ceil(max(seconds, 0) * 1000)))
        if ready.pop(self.waker.fd, None):
            self.waker.clear()
        inlets = [
            channel
            for channel in (self._pull, *self.dealers.values())
            if channel and channel.socket in ready
        ]
        others_are_ready = len(ready) > len(inlets)
        return [
            (channel, frame) for channel in inlets for frame in channel.receive()
        ], others_are_ready

    def update(self, now: float) -> bool:
        """Read the monitors. Returns whether any link came up or went down."""
        changed = [channel for channel, monitor in self._monitors.items() if monitor.update()]
        for channel in changed:
            if self._monitors[channel].up:
                self.down.pop(channel, None)
            else:
                self.down[channel] = now
        return bool(changed)

    def handshake_failed(self) -> bool:
        return any(monitor.handshake_failed for monitor in self._monitors.values())

    def redial(self, now: float) -> None:
        # The caller holds the connection's lock, which a sender's trace may want, so this can't wait for one.
        if now >= self._redial_at and self.uplink.lock.acquire(blocking=False):
            try:
                self._redial_at = now + REDIAL_INTERVAL
                for channel, since in self.down.items():
                    if now - since > REDIAL_INTERVAL:
                        channel.redial()
            finally:
                self.uplink.lock.release()

    def close(self) -> None:
        self.uplink.close()
        self.waker.close()
        self.sockets.close()
        if self._pull is not None and self._pull.endpoint.path and not self._settings.reply_bind:
            with contextlib.suppress(OSError):
                os.unlink(self._pull.endpoint.path)
