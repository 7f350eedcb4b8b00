"""The engine's result sockets. They are used only under the Server's lock."""

from __future__ import annotations

import contextlib
import os
import re
import socket

import zmq

from ...errors import ConfigError
from ..addresses import channel_of, parse_endpoint
from ..modes import Mode
from ..sockets import HEARTBEAT_MS, Channel, Sockets, Watcher


class ResultRoutes:
    """A ROUTER, bound in every mode so that a refusal has a way back; in per-worker mode, a PUSH per client too."""

    def __init__(self, sockets: Sockets, address: str, mode: Mode, watcher: Watcher | None) -> None:
        self._sockets = sockets
        self._mode = mode
        self._watcher = watcher
        self._reply_file = re.compile(re.escape(parse_endpoint(address).path) + r"\.r[0-9a-f]{8}")
        options: dict[int, int] = {zmq.MAXMSGSIZE: 1024}
        if mode.exclusive:  # a frozen holder must lose its link, for another to take over
            options[zmq.HEARTBEAT_IVL] = HEARTBEAT_MS
        self._router = sockets.bind(zmq.ROUTER, channel_of(address, "results"), options)
        self._router.watcher = watcher
        self._pushers: dict[str, Channel] = {}

    def open(self, name: str, reply_to: object) -> None:
        if self._mode.pushed:
            endpoint = parse_endpoint(reply_to)
            if not (endpoint.path or endpoint.port):
                raise ConfigError(f"the reply address {endpoint} needs a port")
            self._pushers[name] = self._sockets.connect(zmq.PUSH, endpoint)
            self._pushers[name].watcher = self._watcher

    def close(self, name: str) -> None:
        pusher = self._pushers.pop(name, None)
        if pusher is not None:
            self._sockets.close_channel(pusher)
            self._remove_if_dead(pusher.endpoint.path)

    def send(self, name: str, frame: bytes) -> bool:
        if self._mode.pushed:
            return self._pushers[name].send(frame)
        return self._router.send(frame, name.encode(errors="replace"))

    def send_refusal(self, name: str, frame: bytes) -> bool:
        return self._router.send(frame, name.encode(errors="replace"))

    def is_connected(self, name: str, probe: bytes) -> bool:
        self.tidy()
        return self.send(name, probe)

    def tidy(self) -> None:
        """Clients send nothing to the ROUTER, but only reading it makes it notice those that left."""
        self._router.messages_rejected += (
            len(self._router.receive()) // 2
        )  # each comes with its sender's name

    def remove_dead_clients_files(self) -> None:
        for pusher in self._pushers.values():
            self._remove_if_dead(pusher.endpoint.path)

    def _remove_if_dead(self, path: str) -> None:
        """A client that was killed leaves its socket file beside ours."""
        if self._reply_file.fullmatch(path):
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
                probe.setblocking(False)
                try:
                    probe.connect(path)
                except ConnectionRefusedError:
                    os.unlink(path)
