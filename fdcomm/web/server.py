"""The endpoint on `http.server`: one thread accepts, and each connection has a thread of its own.

`_changed` guards whether it accepts, the table of connections, and which are in the middle of a request.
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
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from ..errors import ConfigError
from .app import App, Incoming, Response, error_response
from .errors import Disconnected, Refused
from .http1 import LINGER, Head, HttpConnection
from .pipeline import Pipeline
from .sse import EventStream

logger = logging.getLogger(__name__)

BACKLOG = 4096  # http.server's own is 5, which resets a burst of connections
MOST_TURNED_AWAY = 64  # connections beyond max_connections, held open while they read their 503
_STATUS_LINES = {
    status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus
}


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if not 0 <= port < 65536:
            raise ValueError("a port is from 0 to 65535")
        return socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, ValueError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0].lower()
        raise ConfigError(f"can't listen on {host}:{port}: {reason}") from None


class Handler(BaseHTTPRequestHandler):
    """The base class's loop calls `handle_one_request` until `close_connection` is set."""

    server: WebServer

    def setup(self) -> None:
        with contextlib.suppress(
            OSError
        ):  # without it, a token can wait 40 ms for an acknowledgement
            self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.http = HttpConnection(self.request, self.server.limits)

    def finish(self) -> None:
        self.http.finish()

    def handle_one_request(self) -> None:
        self.close_connection = True
        if not self.http.wait_for_request():
            return
        welcome = self.server.mark(self.request, busy=True)
        head = None
        try:
            try:
                head = self.http.read_head()
                if (
                    not welcome
                ):  # `drain` may have shut this socket for reading, which looks like a disconnect
                    raise Refused(503, "the server is shutting down", "unavailable")
            except Refused as error:
                self._reply(head, error_response(error))
                return
            read_body = partial(self.http.read_body, head)
            incoming = Incoming(
                head.method, head.path, head.headers, read_body, self.http.connected
            )
            self._reply(head, self.server.app.respond(incoming))
        except Disconnected:
            self.close_connection = True
        finally:
            if not self.server.mark(self.request, busy=False):
                self.close_connection = True

    def _reply(self, head: Head | None, response: Response) -> None:
        body, http = response.body, self.http
        self.server.app.count(response.status)
        modern = head is not None and head.version == "1.1"
        reusable = (
            head is not None and head.keep_alive and not (http.input_unread or self.server.draining)
        )
        if isinstance(body, EventStream):
            # In chunks, a stream that is cut looks cut. HTTP/1.0 can only end one by closing.
            http.chunked, self.close_connection = modern, not (reusable and modern)
            try:
                self._stream(
                    _head(
                        response, self.close_connection, "Transfer-Encoding: chunked\r\n" * modern
                    ),
                    body,
                )
            finally:
                body.close()
        else:
            self.close_connection = not reusable
            start = _head(response, self.close_connection, f"Content-Length: {len(body)}\r\n")
            http.send(start if head is not None and head.method == "HEAD" else start + body)

    def _stream(self, start: bytes, events: EventStream) -> None:
        events.direct_write = self.http.write_now
        for data in events:
            # A client that stops at [DONE] keeps its connection only if the last chunk came with it.
            end = b"0\r\n\r\n" if events.over and self.http.chunked else b""
            self.http.send(start + self.http.framed(data) + end)
            start = b""


def _head(response: Response, closing: bool, framing: str) -> bytes:
    headers = "".join([f"{name}: {value}\r\n" for name, value in response.headers])
    connection = "close" if closing else "keep-alive"
    return f"{_STATUS_LINES[response.status]}{headers}{framing}Connection: {connection}\r\n\r\n".encode()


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
    ) -> None:
        """`listener` takes the place of host and port, for workers that share one."""
        listener = listener or listen(host, port)
        super().__init__(listener.getsockname(), Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        listener.setblocking(False)  # another worker may accept first
        self.app = App(pipeline, api_key)
        self.limits = pipeline.limits
        self.draining = False
        self._accepting = False
        self._turned_away: deque[tuple[float, socket.socket]] = (
            deque()
        )  # the accepting thread's own
        self._changed = threading.Condition()
        self._busy: dict[socket.socket, bool] = {}

    def serve_forever(self, poll_interval: float = 0.5) -> None:
        with self._changed:
            if self.draining:
                return
            self._accepting = True
        try:
            super().serve_forever(poll_interval)
        finally:
            while self._turned_away:
                self._turned_away.pop()[1].close()

    def get_request(self) -> tuple[socket.socket, Any]:
        try:
            return self.socket.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                time.sleep(
                    0.05
                )  # the connection stays in the backlog, so trying again at once would spin
            raise

    def verify_request(self, request: Any, client_address: Any) -> bool:
        with self._changed:
            if len(self._busy) < self.limits.max_connections:
                self._busy[request] = False
                return True
        refusal = error_response(
            Refused(503, f"max_connections is {self.limits.max_connections}", "overloaded")
        )
        assert isinstance(refusal.body, bytes)
        self.app.count(refusal.status)
        with contextlib.suppress(OSError):
            request.setblocking(False)
            request.send(
                _head(refusal, True, f"Content-Length: {len(refusal.body)}\r\n") + refusal.body
            )
            # Closing it now would reset a client that is still sending, before it has read why.
            self._turned_away.append((time.monotonic() + LINGER, request.dup()))
        return False

    def service_actions(self) -> None:
        waiting = self._turned_away
        while waiting and (len(waiting) > MOST_TURNED_AWAY or waiting[0][0] < time.monotonic()):
            waiting.popleft()[1].close()

    def shutdown_request(self, request: Any) -> None:
        with self._changed:
            self._busy.pop(request, None)
            self._changed.notify_all()
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.exception("a connection's thread failed")

    def mark(self, connection: socket.socket, busy: bool) -> bool:
        """Returns whether the connection may stay open."""
        with self._changed:
            self._busy[connection] = busy
            return not self.draining

    def drain(self, timeout: float) -> bool:
        """Stop accepting, close idle connections and wait for the rest. Returns whether all ended."""
        with self._changed:
            accepting, self._accepting, self.draining = self._accepting, False, True
        if accepting:
            self.shutdown()  # it would wait for ever for a loop that never began
        self.server_close()
        with self._changed:
            for connection in [connection for connection, busy in self._busy.items() if not busy]:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RD)  # its thread wakes, and closes it
            return self._changed.wait_for(lambda: not self._busy, timeout)
