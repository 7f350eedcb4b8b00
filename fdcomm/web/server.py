"""The endpoint on `http.server`: it accepts connections, gives them threads, and drains.

The thread in `serve_forever` accepts, and owns `_turned_away`. A connection has a thread of
`pool` while it has a request, and is in `idle` between requests. `_lock` guards whether we
accept, the table of connections, and which of them are in the middle of a request.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import socket
import threading
import time
from collections import deque
from functools import partial
from http.server import ThreadingHTTPServer
from typing import Any, Iterable

from ..errors import ConfigError
from .access import Access
from .app import App
from .errors import Refused
from .handler import Handler, whole_reply
from .http1 import LINGER
from .idle import IdleConnections
from .pipeline import Pipeline
from .threads import Threads

logger = logging.getLogger(__name__)

BACKLOG = 4096  # http.server's own is 5, which resets a burst of connections
MOST_TURNED_AWAY = 64  # connections beyond max_connections, held open while they read their 503
DESCRIPTOR_WAIT = 0.05  # seconds between tries to accept, while the process has no descriptor


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if not 0 <= port < 65536:
            raise ValueError("a port is from 0 to 65535")
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, ValueError, TypeError) as error:
        message = str(getattr(error, "strerror", error))
        reason = message.partition(" (")[0].lower()  # the rest repeats the address
        raise ConfigError(f"can't listen on {host}:{port}: {reason}") from None


class WebServer(ThreadingHTTPServer):
    """Serve a pipeline: `serve_forever()` on one thread, then `drain()` from another."""

    def __init__(
        self,
        pipeline: Pipeline,
        host: str = "127.0.0.1",
        port: int = 8000,
        *,
        api_key: str | None = None,
        listener: socket.socket | None = None,
        allow_origin: str | Iterable[str] = (),
        keepalive: float | None = None,
        allow_anyone: bool = False,
    ) -> None:
        """`listener` takes the place of host and port, for workers that share one."""
        access = Access(api_key, allow_origin, allow_anyone)
        if listener is None:
            access.check_host(host)
        elif listener.family != socket.AF_UNIX:
            access.check_host(listener.getsockname()[0])
        self.app = App(pipeline, access, keepalive)
        self.limits = pipeline.limits
        self.draining = False
        self.idle = IdleConnections(self.limits.idle_timeout, self._serve, self.shutdown_request)
        self.pool = Threads("fdcomm-http")
        self._accepting = False
        self._turned_away: deque[tuple[float, socket.socket]] = deque()
        self._lock = threading.RLock()
        self._one_closed = threading.Condition(self._lock)
        self._addresses: dict[socket.socket, Any] = {}  # of every open connection
        self._busy: set[socket.socket] = set()

        listener = listener or listen(host, port)
        listener.setblocking(False)  # another worker may accept first
        super().__init__(listener.getsockname(), Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener

    def serve_forever(self, poll_interval: float = 0.5) -> None:
        with self._lock:
            if self.draining:
                return
            self.idle.start()
            self._accepting = True
        try:
            super().serve_forever(poll_interval)
        finally:
            while self._turned_away:
                _, connection = self._turned_away.pop()
                connection.close()

    def drain(self, timeout: float) -> bool:
        """Stop accepting, close idle connections and wait for the rest. Says whether all ended."""
        with self._lock:
            was_accepting = self._accepting
            self._accepting = False
            self.draining = True
        if was_accepting:
            self.shutdown()  # it would wait for ever for a loop that never began
        self.socket.close()
        with self._lock:
            for connection in self._addresses.keys() - self._busy:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RD)  # a thread finds the end, and closes it
        self.server_close()
        with self._lock:
            return self._one_closed.wait_for(lambda: not self._addresses, timeout)

    def mark(self, connection: socket.socket, busy: bool) -> bool:
        """Note that a request begins or ends. Returns whether the connection may stay open."""
        with self._lock:
            if busy:
                self._busy.add(connection)
            else:
                self._busy.discard(connection)
            return not self.draining

    # The hooks of http.server, in the order that a connection meets them

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return self.socket.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                # The connection stays in the backlog, so trying again at once would spin.
                time.sleep(DESCRIPTOR_WAIT)
            raise

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._lock:
            if len(self._addresses) < self.limits.max_connections:
                return True
        error = Refused(503, f"max_connections is {self.limits.max_connections}", "overloaded")
        with contextlib.suppress(OSError):
            request.setblocking(False)
            request.send(whole_reply(self.app.refuse(error, {}), closing=True))
            # Closing it now would reset a client that is still sending, before it has read why.
            self._turned_away.append((time.monotonic() + LINGER, request.dup()))
        return False

    def process_request(self, request: Any, client_address: Any) -> None:
        with contextlib.suppress(OSError):
            # Without this, a token can wait 40 ms for an acknowledgement.
            request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self._lock:
            self._addresses[request] = client_address
        self._serve(request)

    def _serve(self, connection: socket.socket) -> None:
        with self._lock:
            address = self._addresses[connection]
        self.pool.submit(partial(self.process_request_thread, connection, address))

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        left_idle = False
        try:
            handler_class: Any = self.RequestHandlerClass
            left_idle = handler_class(request, client_address, self).left_idle
        except Exception:
            self.handle_error(request, client_address)
        finally:
            if not left_idle:
                self.shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.exception("a connection's thread failed")

    def shutdown_request(self, request: Any) -> None:
        with self._lock:
            self._addresses.pop(request, None)
            if self.draining:
                self._one_closed.notify_all()
        super().shutdown_request(request)

    def service_actions(self) -> None:
        self.pool.wake_one()
        while self._turned_away:
            close_at, connection = self._turned_away[0]
            if len(self._turned_away) <= MOST_TURNED_AWAY and time.monotonic() < close_at:
                break
            self._turned_away.popleft()
            connection.close()

    def server_close(self) -> None:
        super().server_close()
        self.idle.close()
        self.pool.close()
