"""The endpoint on `http.server`: `Handler` answers a connection, and `WebServer` gives it a thread.

The thread in `serve_forever` accepts, and owns `_turned_away`. A connection has one of `threads`
while it has requests, and waits in `_idle` between them. `_lock` guards the table of connections
and whether we accept.
"""

from __future__ import annotations

import contextlib
import errno
import io
import logging
import socket
import sys
import threading
import time
from collections import deque
from email.utils import formatdate
from functools import lru_cache, partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Iterable, Iterator

from ..errors import ConfigError
from ..limits import KIB
from .access import Access
from .app import App, Incoming, Response
from .connection import SocketReader, SocketWriter
from .errors import Disconnected, Headers, Refused
from .idle import IdleConnections
from .parsing import PIECE_BYTES, read_body, read_head
from .pipeline import Pipeline
from .reply import Reply
from .threads import Threads

logger = logging.getLogger(__name__)

BACKLOG = 4096  # http.server's own is 5, which resets a burst of connections
STAY_SECONDS = 0.02  # a thread waits so long for the next request, before it leaves the connection
CROWD = 64  # with more threads at work it leaves at once, or they could all wake together
LINGER_SECONDS = 2.0  # closing on unread input would reset the caller before it has read our reply
MOST_TURNED_AWAY = 64  # connections beyond max_connections that linger
DESCRIPTOR_WAIT = 0.05  # seconds between tries to accept, while the process has no descriptor


class Handler(BaseHTTPRequestHandler):
    """The base class's loop reads a request line, then calls `parse_request` and a `do_` method."""

    server: WebServer
    raw_requestline: bytes
    rfile: io.BufferedReader
    wfile: SocketWriter  # type: ignore[assignment]
    command = ""  # for a refusal before any request line

    is_idle = False  # the connection stays open after this handler has ended
    _has_served = False
    _input_unread = False  # part of a request is still on its way

    def do_POST(self) -> None:
        """The app finds the route and starts the call. However a stream ends, close it."""
        status, headers, body = self._ask_app()  # the body is bytes, or a streamed Reply
        keep_alive = self.head.keep_alive and not self._input_unread and not self.server.draining
        if isinstance(body, bytes):
            self.send_whole(status, headers, body, keep_alive)
            return
        try:
            self.send_events(headers, body, keep_alive)
        finally:
            body.close()

    # The same steps. The app knows each route's methods, and reads only a POST's body.
    do_GET = do_HEAD = do_DELETE = do_OPTIONS = do_PUT = do_PATCH = do_POST  # noqa: N815

    def send_events(self, headers: Headers, reply: Reply, keep_alive: bool) -> None:
        # In chunks, a stream that is cut looks cut. HTTP/1.0 can only end one by closing.
        is_chunked = self.head.version == "1.1"
        if is_chunked:
            headers.append(("Transfer-Encoding", "chunked"))
        self._send_head(200, headers, keep_alive and is_chunked)
        self.wfile.chunked = is_chunked
        # The Client's thread writes most tokens itself.
        # This loop writes the first, the last and any backlog.
        reply.writer = self.wfile
        for data in reply:
            self.wfile.write(data)
            if reply.is_last_write:
                # In the same packet, or a caller that stops at [DONE] would lose its connection.
                self.wfile.end_chunks()
            self.wfile.flush()

    def send_whole(self, status: int, headers: Headers, body: bytes, keep_alive: bool) -> None:
        self._send_head(status, headers, keep_alive)
        if self.command != "HEAD":
            self.wfile.write(body)
        self.wfile.flush()

    def refuse(self, error: Refused) -> None:
        status, headers, body = self.server.app.refuse(Incoming(), error)
        assert isinstance(body, bytes)
        with contextlib.suppress(Disconnected):
            self.send_whole(status, headers, body, keep_alive=False)

    def _send_head(self, status: int, headers: Headers, keep_alive: bool) -> None:
        """In place of `send_header` and `end_headers`, which would delay a first token by 4%."""
        self.close_connection = not keep_alive  # the base class's loop goes by it
        reason, _ = self.responses.get(status, ("", ""))
        head = f"HTTP/1.1 {status} {reason}\r\nDate: {_date(int(time.time()))}\r\n"
        for name, value in headers:
            head += f"{name}: {value}\r\n"
        head += f"Connection: {'keep-alive' if keep_alive else 'close'}\r\n\r\n"
        self.wfile.write(head.encode("latin-1"))

    # Reading a request

    def setup(self) -> None:
        self._input = SocketReader(self.request)
        self.rfile = io.BufferedReader(self._input, KIB)  # small, since each open stream holds it
        self.wfile = SocketWriter(self.request, self.server.limits.write_timeout)

    def handle_one_request(self) -> None:
        self.close_connection = True
        try:
            if self._wait_for_request():
                super().handle_one_request()
        except Refused as error:
            self.refuse(error)
        except Disconnected:
            self.close_connection = True

    def _wait_for_request(self) -> bool:
        """False if none comes: the connection has closed, or `is_idle`."""
        is_crowded = self._has_served and self.server.threads.working > CROWD
        self._input.allow(0 if is_crowded else STAY_SECONDS)
        try:
            first_byte = self.rfile.peek(1)[:1]
        except Refused:  # the time is up
            self.is_idle = True
            return False
        if not first_byte:  # the caller has closed
            return False
        self._has_served = True
        self._input_unread = True
        self._input.allow(self.server.limits.request_timeout)
        self.command = ""
        if not (first_byte.isalpha() or first_byte == b"\r"):  # else no line end may ever come
            raise Refused(400, "this is not an HTTP request: for https, put a proxy in front")
        return True

    def parse_request(self) -> bool:
        if self.raw_requestline == b"\r\n":  # some clients send one after a body
            self._input_unread = False
            self.close_connection = False
            return False
        self.head = read_head(self.raw_requestline, self.rfile, self.server.limits)
        self.command = self.head.method
        self._input_unread = self.head.length != 0
        return True

    def _read_body(self) -> Iterator[bytes]:
        head = self.head
        pieces = read_body(head.length, self.rfile, self.server.limits)
        if head.version == "1.1" and head.headers.get("expect", "").lower() == "100-continue":
            self.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self.wfile.flush()
        for piece in pieces:
            paused_at = time.monotonic()
            yield piece
            self._input.deadline += time.monotonic() - paused_at  # our wait for memory, not theirs
        self._input_unread = False

    def _ask_app(self) -> Response:
        head = self.head
        has_address = isinstance(self.client_address, tuple)  # not on a unix socket
        peer = self.client_address[0] if has_address else ""
        connected = self._input.is_connected
        request = Incoming(
            head.method, head.path, head.headers, self._read_body, connected, head.query, peer
        )
        if self.server.draining:
            error = Refused(503, "the server is shutting down", "unavailable")
            return self.server.app.refuse(request, error)
        return self.server.app.respond(request)

    def finish(self) -> None:
        if self._input_unread:
            self._input.allow(LINGER_SECONDS)
            with contextlib.suppress(OSError, Refused):
                self.request.shutdown(socket.SHUT_WR)
                while self.rfile.read(PIECE_BYTES):
                    pass

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """For an unknown method, or a request line above 64 KiB."""
        self.refuse(Refused(int(code), self.responses[code][1].lower()))


class TurnAway(Handler):
    """For a connection beyond max_connections. It reads nothing, and so never waits."""

    def handle(self) -> None:
        message = f"max_connections is {self.server.limits.max_connections}"
        self.refuse(Refused(503, message, "overloaded"))


@lru_cache(maxsize=1)  # formatting it costs more than the rest of a head
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        if not 0 <= port < 65536:
            raise ValueError("a port is from 0 to 65535")
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, ValueError, TypeError) as error:
        message = str(getattr(error, "strerror", error))
        reason = message.partition(" (")[0].lower()  # the rest repeats the address
        raise ConfigError(f"can't listen on {host}:{port}: {reason}") from None
    _send_without_delay(listener)
    return listener


def _send_without_delay(listener: socket.socket) -> None:
    """Or a token can wait 40 ms for an acknowledgement. New connections inherit it."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _refuse_green_sockets() -> None:
    """A connection goes from thread to thread, which only a fully patched gevent allows."""
    library = socket.socket.__module__.partition(".")[0]
    if library == "gevent" and sys.modules["gevent.monkey"].is_module_patched("threading"):
        return
    if library in ("gevent", "eventlet"):
        raise ConfigError(f"WebServer can't use {library}'s sockets: give its server a WsgiApp")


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
        _refuse_green_sockets()
        access = Access(api_key, allow_origin, allow_anyone)
        if listener is None:
            access.check_host(host)
        elif listener.family != socket.AF_UNIX:
            access.check_host(listener.getsockname()[0])
            _send_without_delay(listener)
        self.app = App(pipeline, access, keepalive)
        self.limits = pipeline.limits
        self.threads = Threads()
        self.draining = False
        self._accepting = False
        self._idle: IdleConnections | None = None  # not yet, as the process may still fork
        self._turned_away: deque[tuple[float, socket.socket]] = deque()
        self._lock = threading.Lock()
        self._one_closed = threading.Condition(self._lock)
        self._addresses: dict[socket.socket, Any] = {}  # of every open connection

        listener = listener or listen(host, port)
        listener.setblocking(False)  # another worker may accept first
        super().__init__(listener.getsockname(), Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener

    def serve_forever(self, poll_interval: float = 0.5) -> None:
        with self._lock:
            if self.draining:
                return
            self._accepting = True
        super().serve_forever(poll_interval)

    def drain(self, timeout: float) -> bool:
        """Stop accepting, close idle connections and wait for the rest. Says whether all ended."""
        with self._lock:
            was_accepting = self._accepting
            self._accepting = False
            self.draining = True
        if was_accepting:
            self.shutdown()  # it would wait for ever for a loop that never began
        self.server_close()
        with self._lock:
            return self._one_closed.wait_for(lambda: not self._addresses, timeout)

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
                self._addresses[request] = client_address
                return True
        TurnAway(request, client_address, self)
        with contextlib.suppress(OSError):  # no descriptor
            self._turned_away.append((time.monotonic() + LINGER_SECONDS, request.dup()))
        return False

    def process_request(self, request: Any, client_address: Any) -> None:
        if self._idle is None:
            timeout = self.limits.idle_timeout
            self._idle = IdleConnections(timeout, self._give_a_thread, self.shutdown_request)
        self._give_a_thread(request)

    def _give_a_thread(self, connection: socket.socket) -> None:
        self.threads.submit(partial(self._serve, connection))

    def _serve(self, connection: socket.socket) -> None:
        assert self._idle is not None
        address = self._addresses[connection]
        try:
            handler_class: Any = self.RequestHandlerClass
            if handler_class(connection, address, self).is_idle:
                self._idle.add(connection)
                return
        except BaseException:  # a subclass of the pipeline may even call sys.exit()
            self.handle_error(connection, address)
        self.shutdown_request(connection)

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.exception("a connection's thread failed")

    def shutdown_request(self, request: Any) -> None:
        with self._lock:  # first, so that a caller who sees the close finds its place free
            self._addresses.pop(request, None)
            if self.draining:
                self._one_closed.notify_all()
        super().shutdown_request(request)

    def service_actions(self) -> None:
        self.threads.wake_one()
        while self._turned_away:
            close_at, connection = self._turned_away[0]
            if len(self._turned_away) <= MOST_TURNED_AWAY and time.monotonic() < close_at:
                break
            self._turned_away.popleft()
            connection.close()

    def server_close(self) -> None:
        super().server_close()
        while self._turned_away:
            _, connection = self._turned_away.pop()
            connection.close()
        if self._idle is not None:
            self._idle.close()
