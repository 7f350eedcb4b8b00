"""A client's sockets to one engine, and which of them are down.

The session's I/O thread alone makes, reads and closes them. Others only send, through `uplink`.
"""

from __future__ import annotations

import contextlib
import os
from typing import NamedTuple

import zmq

from ...limits import HEADROOM_BYTES, PIECE_BYTES, Limits
from ...messages import new_id
from ..addresses import Endpoint, channel_of, interface_towards, parse_endpoint
from ..channel import Channel, Monitor, Watcher
from ..io_thread import IoThread
from ..socket_files import reply_file
from ..sockets import LINGER_MS, Options, Sockets
from .uplink import Uplink


class Settings(NamedTuple):
    address: str
    mode: str | None
    connections: int
    reply_bind: str | None
    reply_address: str | None
    secret: str | None
    insecure: bool
    watcher: Watcher | None
    limits: Limits


class Links:
    def __init__(self, settings: Settings, io: IoThread) -> None:
        self._settings = settings
        self._io = io
        self.largest_output = max(settings.limits.message_bytes, Limits.message_bytes)
        largest = self.largest_output + HEADROOM_BYTES
        self.sockets = Sockets("client", largest, settings.secret, settings.insecure)
        self.uplink = Uplink(io.wake)
        self.is_open = False
        self._tag = ""
        self._monitors: dict[Channel, Monitor] = {}  # of each socket that connects
        self._pull: Channel | None = None  # in per-worker mode
        self.dealers: dict[str, Channel] = {}  # by the name that the engine knows each by
        self.down: dict[Channel, float] = {}  # and since when

    # Making and closing sockets

    def open(self, now: float) -> None:
        """A PUSH and one DEALER are all that it takes to learn the engine's mode."""
        self._tag = new_id()[:8]
        try:
            requests = self._connect(zmq.PUSH, "requests", {}, now)
            self._add_dealer(now)
        except Exception:
            self.close()
            raise
        self.uplink.channel = requests
        self.is_open = True

    def open_for_mode(self, mode: str, now: float) -> str | None:
        """Have the sockets that this mode takes. Returns where the engine is to connect, if so."""
        if self.pull_file_is_gone():
            self.close_pull()
        if mode == "per-worker" and self._pull is None:
            self._pull = self._listen()
        count = self._settings.connections if mode == "per-query" else 1
        while len(self.dealers) < count:
            self._add_dealer(now)
        while len(self.dealers) > count:  # the engine came back in another mode
            self._close_last_dealer()
        return self._advertised(self._pull.endpoint) if self._pull else None

    def close(self) -> None:
        """Detach the uplink first."""
        self.is_open = False
        self.close_pull()
        while self.dealers:
            self._close_last_dealer()
        for requests in list(self._monitors):
            self._disconnect(requests, LINGER_MS)  # so that the goodbye leaves

    def _connect(self, kind: int, channel_name: str, options: Options, now: float) -> Channel:
        endpoint = channel_of(self._settings.address, channel_name)
        channel = self.sockets.connect(kind, endpoint, options, monitored=True)
        assert channel.monitor
        channel.watcher = self._settings.watcher
        self._monitors[channel] = channel.monitor
        self.down[channel] = now
        self._io.watch(channel.monitor.socket)
        return channel

    def _disconnect(self, channel: Channel, linger_ms: int = 0) -> None:
        self._io.unwatch(self._monitors.pop(channel).socket)
        self.down.pop(channel, None)
        self.sockets.close_channel(channel, linger_ms)

    def _add_dealer(self, now: float) -> None:
        name = f"client-{self._tag}"
        if self.dealers:
            name += f".{len(self.dealers)}"
        # It only receives, and IMMEDIATE would discard what is unread when the link goes down.
        options: Options = {zmq.IDENTITY: name.encode(), zmq.IMMEDIATE: 0}
        self.dealers[name] = self._connect(zmq.DEALER, "results", options, now)
        self._io.watch(self.dealers[name].socket)

    def _close_last_dealer(self) -> None:
        _, dealer = self.dealers.popitem()
        self._io.unwatch(dealer.socket)
        self._disconnect(dealer)

    # The PULL that a per-worker client binds

    def _listen(self) -> Channel:
        """Where the user says; or else beside the engine's files, or on the way to its host."""
        engine = parse_endpoint(self._settings.address)
        given = self._settings.reply_bind
        if given:
            endpoint = parse_endpoint(given)
        elif engine.path:
            endpoint = Endpoint(path=reply_file(engine.path, self._tag))
        else:
            endpoint = Endpoint(host=self._own_host())
        pull = self.sockets.bind(zmq.PULL, endpoint, claim=bool(given))
        pull.watcher = self._settings.watcher
        self._io.watch(pull.socket)
        return pull

    def _own_host(self) -> str:
        dealer = next(iter(self.dealers.values()))
        return interface_towards(dealer.dialed or dealer.endpoint)

    def _advertised(self, bound: Endpoint) -> str:
        """Whatever `reply_address` leaves open comes from the socket."""
        given = self._settings.reply_address
        endpoint = parse_endpoint(given) if given else bound
        if endpoint.host in ("0.0.0.0", "::"):
            endpoint = endpoint._replace(host=self._own_host())
        return str(endpoint._replace(port=endpoint.port or bound.port))

    def _pull_file(self) -> str:
        """The file that this client chose, if it did."""
        return self._pull.endpoint.file if self._pull and not self._settings.reply_bind else ""

    def pull_file_is_gone(self) -> bool:
        """A service manager may empty the engine's directory between two runs."""
        path = self._pull_file()
        return bool(path) and not os.path.exists(path)

    def close_pull(self) -> None:
        if self._pull is not None:
            self._io.unwatch(self._pull.socket)
            self.sockets.close_channel(self._pull)
            with contextlib.suppress(OSError):
                os.unlink(self._pull_file())
            self._pull = None

    # Using them

    def receive(self, seconds: float) -> tuple[list[tuple[Channel, bytes]], bool]:
        """Wait for messages. Returns those that came, and whether a monitor has news."""
        ready = self._io.poll(seconds)
        messages = []
        for channel in (self._pull, *self.dealers.values()):
            if channel is not None and ready.pop(channel.socket, 0):
                for pieces in channel.receive(piece_bytes=PIECE_BYTES):
                    messages.append((channel, b"".join(pieces)))
        return messages, bool(ready)

    def update(self, now: float) -> bool:
        """Read the monitors. Returns whether any link came up or went down."""
        changed = [channel for channel, monitor in self._monitors.items() if monitor.update()]
        for channel in changed:
            if self._monitors[channel].up:
                self.down.pop(channel, None)
            else:
                self.down[channel] = now
        return bool(changed)

    def is_half_cut(self) -> bool:
        monitors = self._monitors.values()
        is_one_cut = any(monitor.down_at and not monitor.up for monitor in monitors)
        return is_one_cut and any(monitor.up for monitor in monitors)

    def has_met_a_stranger(self) -> bool:
        return any(monitor.is_stranger for monitor in self._monitors.values())

    def why_down(self) -> str:
        address = self._settings.address
        if any(monitor.handshake_failed for monitor in self._monitors.values()):
            return (
                f"the handshake with {address} fails: the engine is frozen or out of file "
                "descriptors, or its secret (FDCOMM_SECRET) is not the same as this client's"
            )
        if any(_is_forbidden(channel.endpoint.file) for channel in self.down):
            return f"permission denied: this user may not open the socket files at {address}"
        return f"no engine is reachable at {address}"

    def redial(self) -> None:
        # The caller holds the session's lock, which a sender's trace may want. So this can't wait.
        if self.down and self.uplink.lock.acquire(blocking=False):
            try:
                for channel in self.down:
                    channel.redial()
            finally:
                self.uplink.lock.release()


def _is_forbidden(path: str) -> bool:
    try:
        os.stat(path)
    except OSError as error:
        return isinstance(error, PermissionError)
    return not os.access(path, os.W_OK, effective_ids=True)
