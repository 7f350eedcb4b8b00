"""The engine's result sockets: a route to each client, as its mode makes it.

They are used only under the Server's lock.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
import socket
import time
from pathlib import Path

import zmq

from .. import wire
from ..addresses import channel_of, parse_endpoint
from ..channel import Watcher
from ..modes import Mode, Route
from ..sockets import CONNECT_MS, Sockets, count_descriptors
from .descriptors import descriptors_for_clients


class ResultSockets:
    def __init__(self, sockets: Sockets, address: str, mode: Mode, watcher: Watcher | None) -> None:
        self._sockets = sockets
        self._mode = mode
        self._routes: dict[str, Route] = {}
        self.router = mode.bind_router(sockets, channel_of(address, "results"))
        self.router.watcher = watcher
        # Only a link with no network under it goes without heartbeats, and only those cut one.
        self.links_can_break = bool(self.router.socket.getsockopt(zmq.HEARTBEAT_IVL))
        self._file_prefix = parse_endpoint(address).file
        self._reply_file = re.compile(re.escape(self._file_prefix) + r"\.r[0-9a-f]{8}")

    def has_descriptors(self) -> bool:
        return count_descriptors() < descriptors_for_clients()

    def open(self, name: str, reply_to: object) -> None:
        route = self._mode.open_route(self._sockets, self._to_dealer(name), reply_to)
        route.channel.watcher = self.router.watcher
        self._routes[name] = route

    def close(self, name: str) -> None:
        channel = self._routes.pop(name).channel
        if channel is not self.router:
            self._sockets.close_channel(channel)
            self._remove_if_dead(channel.endpoint.file)

    def send(self, name: str, *frames: bytes) -> bool:
        channel, envelope = self._routes[name]
        return channel.send(*envelope, *frames)

    def send_refusal(self, name: str, frame: bytes) -> bool:
        return self.router.send(*self._to_dealer(name).envelope, frame)

    def _to_dealer(self, name: str) -> Route:
        return Route(self.router, (name.encode(errors="replace"),))

    def is_connected(self, name: str) -> bool:
        """Every client has a DEALER, and the ROUTER refuses to send to one that has gone."""
        self.tidy()
        return self.send_refusal(name, wire.ping(name))

    def cannot_connect(self, name: str, failing_for: float) -> bool:
        """Whether the engine connects to this client itself, and has had time enough to."""
        channel = self._routes[name].channel
        if channel is self.router:
            return False
        if channel.lookup is not None and channel.dialed is None:
            return channel.lookup.found_nothing
        time_enough = (CONNECT_MS + self._sockets.handshake_ms) / 1000
        return min(time.monotonic() - channel.dialed_at, failing_for) > time_enough

    def tidy(self) -> None:
        """Clients send nothing to the ROUTER, but only a read makes it notice those that left."""
        self.router.messages_rejected += len(self.router.receive())

    def remove_dead_clients_files(self) -> None:
        """It looks in the directory, since a client may have had no route when it died."""
        if self._file_prefix:
            for path in glob.glob(glob.escape(self._file_prefix) + ".r*"):
                self._remove_if_dead(path)

    def _remove_if_dead(self, path: str) -> None:
        """A client that was killed leaves its socket file beside ours."""
        if self._reply_file.fullmatch(path):
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                try:
                    probe.connect(path)
                except ConnectionRefusedError:
                    if Path(path).is_socket():  # any other file refuses too
                        os.unlink(path)
