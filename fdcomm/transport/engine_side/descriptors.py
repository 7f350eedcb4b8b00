"""Keeps an engine from its last file descriptors.

libzmq aborts the process if it can't accept a connection to a Unix socket, and it accepts before
anybody is asked. So clients get places only while many descriptors are spare, and a connection that
takes one of the last is cut at once. Its client dials again, and is then told why it was refused.

Only the Server's I/O thread calls `cut_excess_connections`.
"""

from __future__ import annotations

import contextlib
import socket

import zmq

from ..channel import Channel, Monitor
from ..sockets import SPARE_DESCRIPTORS, count_descriptors, descriptor_limit

MOST_RESERVED = 64  # descriptors that no connection may keep; a third of all, if that is fewer


def _first_reserved() -> int:
    limit = descriptor_limit()
    return limit - min(limit // 3, MOST_RESERVED)


def has_descriptors_for_a_client() -> bool:
    """A few before the reserve are left for clients that are being refused."""
    return count_descriptors() < _first_reserved() - SPARE_DESCRIPTORS


def watch_connections(listener: Channel) -> zmq.Socket[bytes]:
    """Returns a socket that is readable after each new connection."""
    listener.monitor = Monitor(listener.socket, zmq.EVENT_ACCEPTED)
    return listener.monitor.socket


def cut_excess_connections(listener: Channel) -> None:
    """The system hands out the lowest free number, so a high one means that few are left."""
    assert listener.monitor
    for _, descriptor in listener.monitor.events():
        if descriptor >= _first_reserved():
            with contextlib.suppress(OSError):
                _cut(descriptor, listener.endpoint.path)


def _cut(descriptor: int, path: str) -> None:
    with socket.fromfd(descriptor, socket.AF_UNIX, socket.SOCK_STREAM) as connection:
        name = connection.getsockname()
        if isinstance(name, bytes):  # that is how @name reads back
            name = "@" + name[1:].decode(errors="replace")
        if name == path:  # by now the number may be another file's
            connection.shutdown(socket.SHUT_RDWR)
