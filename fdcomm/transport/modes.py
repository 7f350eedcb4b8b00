"""The three send modes, and the engine's sockets that they send on.

A mode decides only how outputs are grouped and addressed. Delivery, replay and their guarantees are
the same in each. Requests travel alike too: a client connects a PUSH to the engine's PULL.

A *run* is some consecutive outputs of one request. `unsent` has the runs that each client is owed,
by cursor. No send blocks. A run that its socket can't take is put back, and leaves later.

All of this is used only under the Server's lock.
"""

from __future__ import annotations

import time
from typing import Dict

import zmq

from ..errors import ConfigError
from . import wire
from .addresses import channel_of, parse_endpoint
from .channel import Channel
from .engine_side.descriptors import has_descriptors_for_a_client
from .engine_side.log import Cursor
from .engine_side.peer import Peer
from .socket_files import remove_dead_reply_files
from .sockets import ALWAYS_HEARTBEAT, CONNECT_MS, Options, Sockets

Unsent = Dict[Peer, Dict[Cursor, str]]


def send_per_query(sockets: ResultSockets, unsent: Unsent) -> None:
    """One message for each request.

    engine: ROUTER (binds) --+--> DEALER (connects)  one client's pool
                             +--> DEALER (connects)
    """
    for peer, runs in unsent.items():
        messages = [peer.encode_out([run]) for run in runs.values()]
        for index, message in enumerate(messages):
            if not sockets.route(peer.name, message):
                peer.put_back(list(runs)[index:])
                break


def send_per_step(sockets: ResultSockets, unsent: Unsent) -> None:
    """One message for the whole step, so there can be only one client.

    engine: ROUTER (binds) -----> DEALER (connects)  the one client
    """
    [(peer, runs)] = unsent.items()
    if not sockets.route(peer.name, peer.encode_out(runs.values())):
        peer.put_back(runs)


def send_per_worker(sockets: ResultSockets, unsent: Unsent) -> None:
    """One message for each client, with that client's share of the step.

    engine: PUSH (connects) ----> PULL (binds)  one client
            PUSH (connects) ----> PULL (binds)  another
    """
    for peer, runs in unsent.items():
        if not sockets.push(peer.name, peer.encode_out(runs.values())):
            peer.put_back(runs)


MODES = {
    "per-query": send_per_query,
    "per-step": send_per_step,
    "per-worker": send_per_worker,
}


def check_mode(name: object) -> str:
    if not isinstance(name, str) or name not in MODES:
        raise ConfigError(f"there is no mode {name!r}: choose from {', '.join(MODES)}")
    return name


class ResultSockets:
    """The ROUTER, and in per-worker mode a PUSH for each client. A send says whether it left.

    Every mode has the ROUTER, since a client that doesn't know the mode yet must be told it.
    """

    def __init__(self, sockets: Sockets, address: str, mode: str) -> None:
        self._sockets = sockets
        self._file = parse_endpoint(address).file
        options: Options = {zmq.MAXMSGSIZE: 1024}  # clients send nothing to it
        if mode == "per-step":  # a client that froze must lose its link, so another can take over
            options.update(ALWAYS_HEARTBEAT)
        self.router = sockets.bind(zmq.ROUTER, channel_of(address, "results"), options)
        self._pushes: dict[str, Channel] = {}  # by the client's name
        # Only a link with no network under it goes without heartbeats, and only those cut one.
        self.links_can_break = bool(self.router.socket.getsockopt(zmq.HEARTBEAT_IVL))

    def route(self, name: str, frames: list[bytes]) -> bool:
        """On a ROUTER, a first frame names the DEALER to send to."""
        return self.router.send(name.encode(errors="replace"), *frames)

    def push(self, name: str, frames: list[bytes]) -> bool:
        return self._pushes[name].send(*frames)

    def connect_back(self, name: str, reply_to: object) -> None:
        """Make the PUSH that leads to a per-worker client."""
        endpoint = parse_endpoint(reply_to)
        if not (endpoint.path or endpoint.port):
            raise ConfigError(f"the reply address {endpoint} needs a port")
        # Over ipc a link ends only with its client. Whoever binds that file next is somebody else.
        options: Options = {zmq.RECONNECT_IVL: -1} if endpoint.path else {}
        self._pushes[name] = self._sockets.connect(zmq.PUSH, endpoint, options)
        self._pushes[name].watcher = self.router.watcher

    def cannot_connect_back(self, name: str, failing_for: float) -> bool:
        """Whether this client has a PUSH, which has had time enough to connect."""
        push = self._pushes.get(name)
        if push is None:
            return False
        if push.lookup is not None and push.dialed is None:
            return push.lookup.found_nothing
        time_enough = (CONNECT_MS + self._sockets.handshake_ms) / 1000
        return min(time.monotonic() - push.dialed_at, failing_for) > time_enough

    def disconnect(self, name: str) -> None:
        push = self._pushes.pop(name, None)
        if push is not None:
            self._sockets.close_channel(push)
            remove_dead_reply_files(self._file, [push.endpoint.file])

    def is_connected(self, name: str) -> bool:
        """The ROUTER refuses to send to a DEALER that has gone."""
        self.tidy()
        return self.route(name, [wire.ping(name)])

    def has_room(self) -> bool:
        return has_descriptors_for_a_client()

    def tidy(self) -> None:
        """The ROUTER notices the clients that have left only when it is asked for a message."""
        if self.router.is_readable():
            for _ in self.router.receive():
                self.router.reject(wire.BadMessage("a message on the result channel"))
