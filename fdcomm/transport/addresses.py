"""One address names all of an engine's channels."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import re
import socket
from pathlib import Path
from typing import NamedTuple

from ..errors import ConfigError

CHANNELS = ("requests", "results", "nodes")  # over TCP, each takes the next port
_LONGEST_SUFFIX = len(".r01234567")  # a per-worker client's own file
_LONGEST_PATH = 103  # bytes in a Unix socket's path, on every system

_TCP = re.compile(r"tcp://(?:\[([0-9A-Fa-f:.]+)\]|([A-Za-z0-9_.-]+|\*)):([0-9]{1,5}|\*)")


class Endpoint(NamedTuple):
    """Where one socket binds or connects: a path, or else a host and a port (0 for any)."""

    path: str = ""
    host: str = ""
    port: int = 0

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"ipc://{self.path}" if self.path else f"tcp://{host}:{self.port or '*'}"


def parse_endpoint(text: object) -> Endpoint:
    if isinstance(text, str):
        path, tcp = text[len("ipc://") :], _TCP.fullmatch(text)
        if text.startswith("ipc://") and path and path.isprintable():
            path = os.path.abspath(path)  # the other side may have another working directory
            if len(os.fsencode(path)) > _LONGEST_PATH:
                raise ConfigError(f"bad address {text!r}: the path is too long for a Unix socket")
            return Endpoint(path=path)
        if tcp and int(tcp[3].replace("*", "0")) < 65536:
            return Endpoint(
                host=tcp[1] or tcp[2].replace("*", "0.0.0.0"), port=int(tcp[3].replace("*", "0"))
            )
    raise ConfigError(f"bad address {text!r:.200}: use ipc://PATH or tcp://HOST:PORT")


def channel_of(address: str, channel: str) -> Endpoint:
    """The endpoint of one of the CHANNELS of the engine at this address."""
    base = parse_endpoint(address)
    if len(os.fsencode(base.path)) + _LONGEST_SUFFIX > _LONGEST_PATH:
        raise ConfigError(f"bad address {address!r}: the path is too long for a Unix socket")
    if base.path:
        return Endpoint(path=f"{base.path}.{channel}")
    if not 0 < base.port <= 65536 - len(CHANNELS):
        raise ConfigError(
            f"bad address {address!r}: an engine takes {len(CHANNELS)} ports in a row, from 1 to 65535"
        )
    return base._replace(port=base.port + CHANNELS.index(channel))


def reply_endpoint(address: str, tag: str) -> Endpoint:
    """Where a per-worker client binds: beside the engine's files, or on the interface that reaches it."""
    engine = parse_endpoint(address)
    if engine.path:
        return Endpoint(path=f"{engine.path}.r{tag[:8]}")
    host = resolve(engine.host)
    try:
        with socket.socket(
            socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM
        ) as probe:
            probe.connect(
                (host, engine.port)
            )  # sends nothing: it only makes the kernel choose a route
            return Endpoint(host=probe.getsockname()[0])
    except OSError as error:
        raise ConfigError(f"no interface reaches {address}: {error}") from None


def advertised(bound: Endpoint, reply_address: str | None, address: str) -> str:
    """What the engine is told to connect to. Whatever `reply_address` leaves open comes from the socket."""
    endpoint = parse_endpoint(reply_address) if reply_address else bound
    if endpoint.host in ("0.0.0.0", "::"):
        endpoint = endpoint._replace(host=reply_endpoint(address, "").host or "127.0.0.1")
    return str(endpoint._replace(port=endpoint.port or bound.port))


def resolve(host: str) -> str:
    """libzmq binds to numbers, not to names."""
    try:
        return host if ":" in host else socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"can't resolve the host {host!r}: {error}") from None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(resolve(host)).is_loopback
    except ValueError as error:
        raise ConfigError(str(error)) from None


class PathClaim:
    """The sole right to a socket file. libzmq itself lets a second bind steal a live path.

    It is a lock on a file beside the socket, so the kernel frees it however its holder dies, and a
    forked child doesn't inherit it. Such locks don't tell threads apart, so `_held` does.
    """

    _held: dict[tuple[int, str], PathClaim] = {}

    def __init__(self, path: str) -> None:
        self._path, self._lock_path = path, path + ".lock"
        self._key = (os.getpid(), os.path.realpath(self._lock_path))
        if os.path.lexists(path) and not Path(path).is_socket():
            raise ConfigError(f"can't bind ipc://{path}: a file that is not a socket is in the way")
        if self._held.setdefault(self._key, self) is not self:
            raise ConfigError(f"can't bind ipc://{path}: address already in use")
        try:
            self._lock = self._take_lock()
        except OSError as error:
            del self._held[self._key]
            reason = (
                "address already in use" if isinstance(error, BlockingIOError) else error.strerror
            )
            raise ConfigError(f"can't bind ipc://{path}: {reason}") from None

    def _take_lock(self) -> int:
        while True:
            lock = os.open(self._lock_path, os.O_CREAT | os.O_RDWR | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(lock)
                raise
            if os.fstat(lock).st_nlink:
                return lock
            os.close(lock)  # its last holder removed it between our open and our lock

    def release(self) -> None:
        for path in (self._path, self._lock_path):
            with contextlib.suppress(OSError):
                os.unlink(path)
        os.close(self._lock)
        del self._held[self._key]
