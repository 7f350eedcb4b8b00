"""A client's sockets, and whether they are up. Only the connection's I/O thread touches a socket."""

from __future__ import annotations

import contextlib
import os
from collections import deque
from typing import Any, NamedTuple

import zmq

from ..errors import ConfigError
from ..limits import HEADROOM_BYTES, Limits
from ..transport.addresses import Endpoint
from ..transport.caller_side.links import REDIAL_INTERVAL
from ..transport.sockets import Channel, Monitor, Sockets, Watcher
from . import frames
from .settings import Layout

# Nothing acknowledges a per-step subscription. Until FastDeploy has read it, at a 1 ms poll, it sends
# results to the previous subscriber.
SETTLE = 0.05  # seconds
PIDS = (
    2**22
)  # above every real pid, so that a second client in one process can add it and have a file of its own


class Settings(NamedTuple):
    layout: Layout
    connections: int
    watcher: Watcher | None
    limits: Limits


class Link:
    def __init__(self, channel: Channel, now: float) -> None:
        self.channel = channel
        self.down_since: float | None = now
        self.backlog: deque[tuple[bytes, ...]] = (
            deque()
        )  # any thread may append, under the connection's lock
        self.load = 0  # the open requests whose results come this way


class Links:
    def __init__(self, settings: Settings, now: float) -> None:
        self._settings, layout, limits = settings, settings.layout, settings.limits
        self.sockets = Sockets(
            "client", max(limits.message_bytes, Limits.message_bytes) + HEADROOM_BYTES, "", False
        )
        self.poller = zmq.Poller()
        self.every: list[Link] = []
        self.worker_pid: int | None = None
        self.ready_at = self._redial_at = now
        # A cut link fails its streams, so it takes a whole grace of silence to cut one.
        beating: dict[int, Any] = {zmq.HEARTBEAT_TIMEOUT: max(int(limits.grace * 1000), 750)}
        # IMMEDIATE would make a drop discard what has arrived but is unread.
        reading: dict[int, Any] = {**beating, zmq.IMMEDIATE: 0}
        try:
            self.requests = self._dial(zmq.PUSH, layout.requests, frames.NO_HEARTBEATS, now)
            if layout.mode == "per-worker":
                self._dial(
                    zmq.PUSH, layout.requests, beating, now
                )  # sends nothing: it shows a frozen engine
                self.vital = list(self.every)
                self.results = [
                    self._add(self._bind_as_worker(), now)
                ]  # down until the engine has a result
            else:
                count = settings.connections if layout.mode == "per-query" else 1
                self.results = [
                    self._dial(zmq.DEALER, layout.results, reading, now) for _ in range(count)
                ]
                self.vital = list(self.every)
            self.control = layout.control and self._dial(zmq.DEALER, layout.control, reading, now)
        except BaseException:
            self.sockets.close()
            raise
        self.inlets = [*self.results, self.control] if self.control else self.results
        for link in self.inlets:
            self.poller.register(link.channel.socket, zmq.POLLIN)

    def _dial(self, kind: int, endpoint: Endpoint, options: dict[int, Any], now: float) -> Link:
        return self._add(self.sockets.connect(kind, endpoint, options, monitored=True), now)

    def _bind_as_worker(self) -> Channel:
        for pid in range(os.getpid(), 64 * PIDS, PIDS):
            with contextlib.suppress(ConfigError):
                channel = self.sockets.bind(
                    zmq.PULL, self._settings.layout.worker(pid), frames.NO_HEARTBEATS
                )
                self.worker_pid, channel.monitor = pid, Monitor(channel.socket)
                return channel
        raise ConfigError(f"can't bind {self._settings.layout.worker(os.getpid())}")

    def _add(self, channel: Channel, now: float) -> Link:
        assert channel.monitor
        channel.watcher = self._settings.watcher
        self.poller.register(channel.monitor.socket, zmq.POLLIN)
        self.every.append(Link(channel, now))
        return self.every[-1]

    def down_since(self) -> float | None:
        return min(
            (link.down_since for link in self.vital if link.down_since is not None), default=None
        )

    def watch(self, now: float) -> list[Link]:
        """Returns the links that dropped since the last call."""
        lost = [link for link in self.every if frames.dropped(link.channel)]
        for link in lost:
            link.down_since = now
            link.backlog.clear()
        for link in self.every:
            if link.down_since is not None and frames.is_up(link.channel):
                link.down_since = None
                if self._settings.layout.mode == "per-step" and link in self.results:
                    self.subscribe(link, "")
                    self.ready_at = now + SETTLE
        return lost

    def subscribe(self, link: Link, wire_id: str) -> None:
        """In per-step mode any name will do, and asking again takes the stream back from another client."""
        if self.worker_pid is None:
            link.backlog.append((b"", wire_id.encode() or b"fdcomm"))

    def flush(self) -> bool:
        """Returns whether a link that is up is too full to take its backlog."""
        for link in (*self.inlets, self.requests):  # a subscription leaves ahead of its request
            while (
                link.backlog
                and link.down_since is None
                and not frames.send(link.channel, *link.backlog[0])
            ):
                link.backlog.popleft()
        return any(link.backlog and link.down_since is None for link in self.every)

    def redial(self, now: float) -> None:
        if now >= self._redial_at:
            self._redial_at = now + REDIAL_INTERVAL
            for link in filter(None, (*self.vital, self.control)):
                if link.down_since is not None and now - link.down_since > REDIAL_INTERVAL:
                    link.channel.redial()
