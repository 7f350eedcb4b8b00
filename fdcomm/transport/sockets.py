"""Makes ZeroMQ sockets, with the options and the encryption that every link needs.

Nothing here locks: a `Sockets` belongs to one thread, or to its user's lock.
"""

from __future__ import annotations

import errno
import functools
import os
import resource
import sys
import weakref
from typing import Any, Dict

import zmq
from zmq.utils import z85

from ..errors import ConfigError, Overloaded
from ..metrics import Samples, labelled
from .addresses import Endpoint, Lookup, is_loopback, is_numeric, parse_endpoint, resolve
from .channel import COUNTERS, Channel, Monitor
from .socket_files import PathClaim, check_owner

Options = Dict[int, Any]

LINGER_MS = 500  # how long closing waits for unsent messages
CONNECT_MS = 500
HANDSHAKE_MS = 1250  # it takes two round trips
CURVE_HANDSHAKE_MS = 3000  # and this one three and a half
SPARE_DESCRIPTORS = 12  # a socket is made only with these to spare: libzmq aborts if it runs out

# libzmq's own thread sends and answers heartbeats, so they go on while Python holds the GIL.
ALWAYS_HEARTBEAT: Options = {zmq.HEARTBEAT_IVL: 250}

_OPTIONS: Options = {
    zmq.HEARTBEAT_TIMEOUT: 750,
    # With these two, an outage under a second is over before the default grace is.
    zmq.RECONNECT_IVL: 100,
    zmq.CONNECT_TIMEOUT: CONNECT_MS,
    zmq.LINGER: LINGER_MS,
    zmq.SNDHWM: 4096,
    # Windows bound what is in flight. This is far above them, since a full queue stops heartbeats.
    zmq.RCVHWM: 100_000,
    zmq.BACKLOG: 1024,
}
# Report a missing peer, and let one that reconnects replace its old self.
_ROUTER_OPTIONS: Options = {zmq.ROUTER_MANDATORY: 1, zmq.ROUTER_HANDOVER: 1}


class Sockets:
    """One party's sockets, in a context of its own: the host program's is left alone."""

    def __init__(self, side: str, largest: int, secret: str | None, insecure: bool) -> None:
        self._side = side
        self.largest = largest
        self._secret = _clean_secret(secret)
        if self._secret and not zmq.has("curve"):
            raise ConfigError("a secret is set, but this libzmq was built without CURVE")
        self._insecure = insecure
        self.handshake_ms = CURVE_HANDSHAKE_MS if self._secret else HANDSHAKE_MS
        self._context: zmq.Context[Any] | None = None  # made with the first socket
        self._channels: dict[Channel, None] = {}
        self._claims: dict[Channel, PathClaim] = {}
        self._lookups: weakref.WeakValueDictionary[str, Lookup] = weakref.WeakValueDictionary()
        self._counts = dict.fromkeys(COUNTERS, 0)

    def bind(
        self, kind: int, endpoint: Endpoint, options: Options | None = None, claim: bool = True
    ) -> Channel:
        if endpoint.host:
            check_may_bind(endpoint, self._secret, self._insecure)
            endpoint = endpoint._replace(host=resolve(endpoint.host))
        channel = self._make(kind, endpoint, options or {})
        socket = channel.socket
        try:
            if claim and endpoint.file:
                self._claims[channel] = PathClaim(endpoint.file)
            if self._secret:
                socket.curve_publickey, socket.curve_secretkey = _key_pair(self._secret, "binder")
                socket.curve_server = True
            socket.bind(str(endpoint))
        except ConfigError:
            self.close_channel(channel)
            raise
        except zmq.ZMQError as error:
            self.close_channel(channel)
            reason = os.strerror(error.errno or 0).lower()
            raise ConfigError(f"can't bind {endpoint}: {reason}") from None
        if endpoint.host:  # the port may have been left to the system
            channel.endpoint = parse_endpoint(socket.getsockopt_string(zmq.LAST_ENDPOINT))
        return channel

    def connect(
        self, kind: int, endpoint: Endpoint, options: Options | None = None, monitored: bool = False
    ) -> Channel:
        """A `monitored` link is one to an address that anybody may know, such as an engine's."""
        if monitored and endpoint.file:
            check_owner(endpoint.file)
        # IMMEDIATE: while the link is down a send fails, rather than waiting in a queue unseen.
        heartbeats = ALWAYS_HEARTBEAT if monitored else {}
        channel = self._make(kind, endpoint, {zmq.IMMEDIATE: 1, **heartbeats, **(options or {})})
        socket = channel.socket
        if self._secret:
            socket.curve_publickey, socket.curve_secretkey = _key_pair(self._secret, "connector")
            socket.curve_serverkey = _key_pair(self._secret, "binder")[0]
        if endpoint.host and not is_numeric(endpoint.host):
            channel.lookup = self._lookups.setdefault(endpoint.host, Lookup(endpoint.host))
        try:
            if monitored:
                channel.monitor = Monitor(socket, file=endpoint.file)
            channel.redial()
        except zmq.ZMQError as error:
            self.close_channel(channel)
            raise ConfigError(f"can't connect to {endpoint}: {error}") from None
        return channel

    def _make(self, kind: int, endpoint: Endpoint, options: Options) -> Channel:
        if descriptor_limit() - count_descriptors() < SPARE_DESCRIPTORS:
            raise Overloaded(f"the {self._side} is out of file descriptors: raise ulimit -n")
        try:
            self._context = self._context or zmq.Context()
            channel = Channel(self._context.socket(kind), kind, endpoint, self._counts)
        except zmq.ZMQError as error:
            raise ConfigError(f"can't make a socket for {endpoint}: {error}") from None
        self._channels[channel] = None
        every = {
            **_OPTIONS,
            # A Unix socket can't be partitioned, so there only an end that asks for it pings.
            **(ALWAYS_HEARTBEAT if endpoint.host else {}),
            **(_ROUTER_OPTIONS if kind == zmq.ROUTER else {}),
            zmq.HANDSHAKE_IVL: self.handshake_ms,
            zmq.MAXMSGSIZE: self.largest,
            zmq.IPV6: int(":" in endpoint.host),
            **options,
        }
        for option, value in every.items():
            channel.socket.setsockopt(option, value)
        return channel

    def close_channel(self, channel: Channel, linger_ms: int = 0) -> None:
        del self._channels[channel]
        channel.close(linger_ms)
        if channel in self._claims:
            self._claims.pop(channel).release()

    def close(self) -> None:
        for channel in self._channels:
            channel.close(LINGER_MS)
        if self._context is not None:
            # Not term(), which would wait for ever for a socket whose making a Ctrl-C cut short.
            self._context.destroy()
        while self._claims:
            self._claims.popitem()[1].release()

    def samples(self) -> Samples:
        return {
            labelled(f"fdcomm_{name}_total", side=self._side): count
            for name, count in self._counts.items()
        }


# Secrets


def _clean_secret(secret: str | None) -> str:
    """Empty if there is none: `secret` is "", or else the variable is not set."""
    given = os.environ.get("FDCOMM_SECRET") if secret is None else secret or None
    if given is None:
        return ""
    clean = os.fsdecode(given).strip()  # one that was read from a file ends in a newline
    if not clean:  # usually a variable that was never set, so it must not turn encryption off
        remedy = "give it a value, or unset it"
        raise ConfigError(f"the secret (FDCOMM_SECRET) is empty or only white space: {remedy}")
    return clean


def check_may_bind(endpoint: Endpoint, secret: str | None, insecure: bool) -> None:
    if endpoint.host and not (_clean_secret(secret) or insecure or is_loopback(endpoint.host)):
        remedy = "set FDCOMM_SECRET, or pass --insecure"
        raise ConfigError(f"refusing to bind {endpoint} without a secret: {remedy}")


@functools.lru_cache(maxsize=8)
def _key_pair(secret: str, role: str) -> tuple[bytes, bytes]:
    """The binder's public key comes from the secret and is never sent.

    So only those who share the secret can finish a handshake, with no authenticator thread.
    """
    import hashlib  # here, as OpenSSL adds 4 MiB to a process that has no secret

    salt = b"fdcomm curve " + role.encode()
    seed = hashlib.pbkdf2_hmac("sha256", os.fsencode(secret), salt, 50_000)
    private = z85.encode(seed)  # type: ignore[no-untyped-call, unused-ignore]
    return zmq.curve_public(private), private


# File descriptors


def descriptor_limit() -> int:
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def count_descriptors() -> int:
    try:
        return len(os.listdir("/dev/fd"))
    except OSError as error:
        return descriptor_limit() if error.errno == errno.EMFILE else 0
