"""One address names all of an engine's channels. Here are its grammar and its hosts.

A `Lookup` has a thread while it works, which only stores its answer.
"""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
import socket
import threading
import time
from typing import NamedTuple

from ..errors import ConfigError

CHANNELS = ("requests", "results", "nodes")  # over TCP, each takes the next port
LOOKUP_WAIT = 0.01  # seconds to wait for a name's first answer: enough for "localhost"
LOOKUP_AGE = 2.0  # seconds after which a name is looked up again, while its link is down

_LONGEST_SUFFIX = len(".r01234567")  # a per-worker client's own file
_LONGEST_PATH = 103  # bytes in a Unix socket's path, on every system
_TCP = re.compile(r"tcp://(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]+|\*)):([0-9]{1,5}|\*)")


class Endpoint(NamedTuple):
    """Where one socket binds or connects: a path, or else a host and a port (0 for any)."""

    path: str = ""
    host: str = ""
    port: int = 0

    def __str__(self) -> str:
        if self.path:
            return f"ipc://{self.path}"
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"tcp://{host}:{self.port or '*'}"

    @property
    def file(self) -> str:
        """Its socket file, if it has one. On Linux, @name is a socket that has none."""
        return "" if self.path.startswith("@") else self.path


def parse_endpoint(text: object) -> Endpoint:
    clean = text.strip() if isinstance(text, str) else ""
    scheme, _, path = clean.partition("://")
    if scheme == "ipc" and path and path.isprintable():
        if not path.startswith("@"):
            path = os.path.abspath(os.path.expanduser(path))  # the peer may work elsewhere
        _check_length(path, text)
        return Endpoint(path=path)
    if tcp := _TCP.fullmatch(clean):
        host = tcp[1] or tcp[2].replace("*", "0.0.0.0")
        port = int(tcp[3].replace("*", "0"))
        if port < 65536:
            return Endpoint(host=host, port=port)
    raise ConfigError(f"bad address {text!r:.200}: use ipc://PATH or tcp://HOST:PORT")


def _check_length(path: str, address: object, room: int = 0) -> None:
    if len(os.fsencode(path)) + room > _LONGEST_PATH:
        raise ConfigError(f"bad address {address!r}: the path is too long for a Unix socket")


def channel_of(address: str, channel: str) -> Endpoint:
    """The endpoint of one of the CHANNELS of the engine at this address."""
    base = parse_endpoint(address)
    if base.path:
        _check_length(base.path, address, _LONGEST_SUFFIX)
        return Endpoint(path=f"{base.path}.{channel}")
    if not 0 < base.port <= 65536 - len(CHANNELS):
        needs = f"{len(CHANNELS)} ports in a row, from 1 to 65535"
        raise ConfigError(f"bad address {address!r}: an engine takes {needs}")
    return base._replace(port=base.port + CHANNELS.index(channel))


# Hosts


def resolve(host: str) -> str:
    """A host as a number. It may block for seconds."""
    if is_numeric(host):
        return host
    try:
        return str(socket.getaddrinfo(host, None, socket.AF_INET)[0][4][0])
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"can't resolve the host {host!r}: {error}") from None


def is_numeric(host: str) -> bool:
    return ":" in host or re.fullmatch(r"[0-9]+(\.[0-9]+){3}", host) is not None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(resolve(host)).is_loopback
    except ValueError as error:
        raise ConfigError(str(error)) from None


def interface_towards(peer: Endpoint) -> str:
    """The address of this machine's that reaches a peer."""
    if peer.path:
        return "127.0.0.1"
    family = socket.AF_INET6 if ":" in peer.host else socket.AF_INET
    try:
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((peer.host, peer.port))  # it sends nothing, but the kernel picks a route
            return str(probe.getsockname()[0])
    except OSError as error:
        raise ConfigError(f"no interface reaches {peer}: {error}") from None


class Lookup:
    """Resolves a name aside. libzmq would do it on the one thread that serves all of its links."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._number: str | None = None
        self._answered_at: float | None = None  # even if the answer was that there is no such host
        self._thread: threading.Thread | None = None

    @property
    def found_nothing(self) -> bool:
        return self._answered_at is not None and self._number is None

    def latest(self) -> str | None:
        """The last answer, if there has been one. If it is old, another is asked for."""
        is_running = self._thread is not None and self._thread.is_alive()
        is_fresh = self._answered_at and time.monotonic() - self._answered_at < LOOKUP_AGE
        if not (is_running or is_fresh):
            is_first = self._thread is None
            self._thread = threading.Thread(target=self._run, name="fdcomm-lookup", daemon=True)
            with contextlib.suppress(RuntimeError):  # no thread to spare: the next call tries again
                self._thread.start()
                self._thread.join(LOOKUP_WAIT if is_first else 0)
        return self._number

    def _run(self) -> None:
        with contextlib.suppress(ConfigError):  # its link stays down, and that is reported
            self._number = resolve(self._name)
        self._answered_at = time.monotonic()
