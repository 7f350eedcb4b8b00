"""ZeroMQ sockets with the options, counters and encryption that every link needs.

Nothing here blocks, and nothing here locks: a socket belongs to one thread, or to its user's lock.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import socket
import struct
from collections import Counter
from typing import Any, Callable

import zmq
from zmq.utils import z85

from ..errors import ConfigError
from ..messages import new_id
from ..metrics import Samples, labelled
from .addresses import Endpoint, PathClaim, is_loopback, parse_endpoint, resolve

logger = logging.getLogger(__name__)

HEARTBEAT_MS = 250
LINGER_MS = 500  # how long closing waits for unsent messages
READ_AT_ONCE = 1024  # frames, so that a flood can't keep a thread from its timers

_OPTIONS: dict[int, Any] = {
    # libzmq's own thread sends and answers heartbeats, so they go on while Python holds the GIL.
    zmq.HEARTBEAT_IVL: HEARTBEAT_MS,
    zmq.HEARTBEAT_TIMEOUT: 750,
    # With these, an outage under a second is over before the default grace is.
    zmq.RECONNECT_IVL: 100,
    zmq.CONNECT_TIMEOUT: 500,
    zmq.HANDSHAKE_IVL: 1000,
    zmq.LINGER: LINGER_MS,
    zmq.SNDHWM: 4096,
    # Windows bound what is in flight. This is far above them, as a full queue also stops heartbeats.
    zmq.RCVHWM: 100_000,
    zmq.BACKLOG: 1024,
}
# Plain ints: pyzmq's enums cost more than the send itself.
_NOW, _MORE = int(zmq.DONTWAIT), int(zmq.DONTWAIT | zmq.SNDMORE)

Watcher = Callable[[bool, bytes], None]  # is shown each frame, and whether it was sent or received


@functools.lru_cache(maxsize=8)
def _key_pair(secret: str, role: str) -> tuple[bytes, bytes]:
    """The binder's public key comes from the secret and is never sent, so only those who share the
    secret can finish a CURVE handshake. No authenticator thread is needed."""
    import hashlib  # here, as OpenSSL adds 4 MiB to a process that has no secret

    seed = hashlib.pbkdf2_hmac(
        "sha256", os.fsencode(secret), b"fdcomm curve " + role.encode(), 50_000
    )
    private = z85.encode(seed)  # type: ignore[no-untyped-call, unused-ignore]
    return zmq.curve_public(private), private


def _secret_or_default(secret: str | None) -> str:
    return os.environ.get("FDCOMM_SECRET", "") if secret is None else secret


def check_may_bind(endpoint: Endpoint, secret: str | None, insecure: bool) -> None:
    if endpoint.host and not (_secret_or_default(secret) or insecure or is_loopback(endpoint.host)):
        raise ConfigError(
            f"refusing to bind {endpoint} without a secret: set FDCOMM_SECRET, or pass --insecure"
        )


class Sockets:
    """Makes and closes one party's sockets, in a context of its own: the host program's is left alone."""

    def __init__(self, side: str, largest: int, secret: str | None, insecure: bool) -> None:
        self._side = side
        self._largest = largest
        self._secret = _secret_or_default(secret)
        if self._secret and not zmq.has("curve"):
            raise ConfigError("a secret is set, but this libzmq was built without CURVE")
        self._insecure = insecure
        self._context: zmq.Context[Any] = zmq.Context()
        self._channels: dict[Channel, None] = {}
        self._claims: list[PathClaim] = []
        self._retired: Counter[str] = Counter()

    def bind(
        self,
        kind: int,
        endpoint: Endpoint,
        options: dict[int, Any] | None = None,
        claim: bool = True,
    ) -> Channel:
        if endpoint.host:
            check_may_bind(endpoint, self._secret, self._insecure)
            endpoint = endpoint._replace(host=resolve(endpoint.host))
        elif claim:
            self._claims.append(PathClaim(endpoint.path))
        channel = self._make(kind, endpoint, options)
        if self._secret:
            channel.socket.curve_publickey, channel.socket.curve_secretkey = _key_pair(
                self._secret, "binder"
            )
            channel.socket.curve_server = True
        try:
            channel.socket.bind(str(endpoint))
        except zmq.ZMQError as error:
            self.close_channel(channel)
            raise ConfigError(
                f"can't bind {endpoint}: {os.strerror(error.errno or 0).lower()}"
            ) from None
        if endpoint.host:  # the port may have been left to the system
            channel.endpoint = parse_endpoint(channel.socket.getsockopt_string(zmq.LAST_ENDPOINT))
        return channel

    def connect(
        self,
        kind: int,
        endpoint: Endpoint,
        options: dict[int, Any] | None = None,
        monitored: bool = False,
    ) -> Channel:
        # IMMEDIATE: while the link is down a send fails, rather than waiting in a queue unseen.
        channel = self._make(kind, endpoint, {zmq.IMMEDIATE: 1, **(options or {})}, monitored)
        if self._secret:
            channel.socket.curve_publickey, channel.socket.curve_secretkey = _key_pair(
                self._secret, "connector"
            )
            channel.socket.curve_serverkey = _key_pair(self._secret, "binder")[0]
        try:
            channel.monitor = Monitor(channel.socket) if monitored else None
            channel.socket.connect(str(endpoint))
        except zmq.ZMQError as error:
            self.close_channel(channel)
            raise ConfigError(f"can't connect to {endpoint}: {error}") from None
        return channel

    def _make(
        self, kind: int, endpoint: Endpoint, options: dict[int, Any] | None, monitored: bool = False
    ) -> Channel:
        try:
            channel = Channel(self._context.socket(kind), endpoint)
        except zmq.ZMQError as error:
            raise ConfigError(f"can't make a socket for {endpoint}: {error}") from None
        every = {**_OPTIONS, zmq.MAXMSGSIZE: self._largest, zmq.IPV6: int(":" in endpoint.host)}
        # A Unix socket can't be partitioned, so only the end that watches it pings. That halves idle CPU.
        if endpoint.path and not monitored:
            every[zmq.HEARTBEAT_IVL] = 0
        every.update(options or {})
        if (
            kind == zmq.ROUTER
        ):  # report a missing peer, and let one that reconnects replace its old self
            every.update({zmq.ROUTER_MANDATORY: 1, zmq.ROUTER_HANDOVER: 1})
        for option, value in every.items():
            channel.socket.setsockopt(option, value)
        self._channels[channel] = None
        return channel

    def close_channel(self, channel: Channel) -> None:
        del self._channels[channel]
        self._retired.update(channel.counts())
        channel.close(linger_ms=0)

    def close(self) -> None:
        for channel in self._channels:
            channel.close(LINGER_MS)
        self._context.term()
        while self._claims:
            self._claims.pop().release()

    def samples(self) -> Samples:
        """Counters by address. Closed sockets share one label, so that labels don't pile up."""
        samples: Counter[str] = Counter()
        rows = [(str(channel.endpoint), channel.counts()) for channel in self._channels]
        for address, counts in [*rows, ("closed", self._retired)]:
            for name, count in counts.items():
                samples[labelled(f"fdcomm_{name}_total", side=self._side, address=address)] += count
        return dict(samples)


class Channel:
    """One socket and its counters."""

    def __init__(self, zmq_socket: zmq.Socket[bytes], endpoint: Endpoint) -> None:
        self.socket = zmq_socket
        self.endpoint = endpoint
        self.monitor: Monitor | None = None
        self.watcher: Watcher | None = None
        self.messages_sent = self.bytes_sent = self.sends_failed = 0
        self.messages_received = self.bytes_received = self.messages_rejected = 0

    def counts(self) -> dict[str, int]:
        names = "messages_sent bytes_sent sends_failed messages_received bytes_received messages_rejected"
        return {name: getattr(self, name) for name in names.split()}

    def send(self, frame: bytes, to: bytes | None = None) -> bool:
        """Send now or not at all. On a ROUTER, `to` names the peer."""
        for _ in range(2):
            try:
                if to is not None:
                    self.socket.send(to, _MORE)
                self.socket.send(frame, _NOW)
            except zmq.ZMQError:
                # A send looks for new connections only about once a millisecond; this looks at once.
                self.socket.getsockopt(zmq.EVENTS)
                continue
            self.messages_sent += 1
            self.bytes_sent += len(frame)
            if self.watcher:
                self.watcher(True, frame)
            return True
        self.sends_failed += 1
        return False

    def receive(self) -> list[bytes]:
        """The frames that are waiting."""
        frames: list[bytes] = []
        try:
            for _ in range(READ_AT_ONCE):
                frames.append(self.socket.recv(_NOW))
        except zmq.Again:
            pass
        self.messages_received += len(frames)
        self.bytes_received += sum(map(len, frames))
        if self.watcher:
            for frame in frames:
                self.watcher(False, frame)
        return frames

    def reject(self, reason: Exception) -> None:
        """Count a frame that made no sense. Only the 1st, 2nd, 4th, 8th... are logged."""
        self.messages_rejected += 1
        if self.messages_rejected & (self.messages_rejected - 1) == 0:
            logger.warning(
                "ignored bad message %d on %s: %s", self.messages_rejected, self.endpoint, reason
            )

    def redial(self) -> None:
        """libzmq never reconnects after a failed handshake or an oversized frame."""
        with contextlib.suppress(zmq.ZMQError):
            self.socket.disconnect(str(self.endpoint))
        self.socket.connect(str(self.endpoint))

    def close(self, linger_ms: int) -> None:
        if self.monitor and not self.socket.closed:
            self.socket.disable_monitor()  # first, or libzmq's thread blocks on an event that nobody reads
            self.monitor.socket.close(0)
        self.socket.close(linger_ms)


class Monitor:
    """Whether a connecting socket's link is up. Poll `socket`, then call `update`."""

    def __init__(self, watched: zmq.Socket[bytes]) -> None:
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        self.socket = watched.get_monitor_socket(events, f"inproc://monitor-{new_id()}")
        self.up = False
        self.handshake_failed = False  # something listens there, but it hung up or never answered

    def update(self) -> bool:
        """Returns whether the link came up or went down, even if it is now as it was before."""
        changed = False
        while self.socket.poll(0):
            (event,) = struct.unpack_from("=H", self.socket.recv_multipart()[0])
            if event == zmq.EVENT_HANDSHAKE_SUCCEEDED:
                self.up, self.handshake_failed, changed = True, False, True
            elif event == zmq.EVENT_DISCONNECTED:
                self.up, self.handshake_failed, changed = False, not self.up, changed or self.up
        return changed


class Waker:
    """Lets any thread end another's poll."""

    def __init__(self) -> None:
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self.fd = self._reader.fileno()

    def wake(self) -> None:
        with contextlib.suppress(OSError):  # full means awake already; closed means nobody is left
            self._writer.send(b"!")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._reader.recv(4096)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
