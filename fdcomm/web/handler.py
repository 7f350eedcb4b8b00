"""One thread's turn with one connection: read a request, ask the app, write the reply, repeat."""

from __future__ import annotations

import socket
import time
from email.utils import formatdate
from functools import lru_cache, partial
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import TYPE_CHECKING

from .app import Incoming, Response
from .errors import Disconnected, Refused
from .http1 import Head, HttpConnection
from .sse import EventStream

if TYPE_CHECKING:
    from .server import WebServer

STAY_SECONDS = 0.02  # a thread waits so long for the next request, before it leaves the connection
CROWD = 64  # with more threads at work, a connection queues again for each request

_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}" for status in HTTPStatus}
_LAST_CHUNK = b"0\r\n\r\n"


class Handler(BaseHTTPRequestHandler):
    """The base class's loop calls `handle_one_request` until `close_connection` is set."""

    server: WebServer

    def setup(self) -> None:
        self.http = HttpConnection(self.request, self.server.limits)
        self.left_idle = False  # the connection stays open, and is no longer this thread's
        self._has_served = False

    def finish(self) -> None:
        self.http.finish()

    def handle_one_request(self) -> None:
        self.close_connection = True
        if self._should_leave() and self.server.idle.add(self.request):
            self.left_idle = True
            return
        if not self.http.wait_for_request():
            return
        self._has_served = True
        is_welcome = self.server.mark(self.request, busy=True)
        try:
            self._answer(is_welcome)
        except Disconnected:
            self.close_connection = True
        finally:
            if not self.server.mark(self.request, busy=False):
                self.close_connection = True

    def _should_leave(self) -> bool:
        if self.http.holds_input():
            return False
        if self._has_served and self.server.pool.working > CROWD:
            return True
        return not self.http.is_readable(STAY_SECONDS)

    def _answer(self, is_welcome: bool) -> None:
        app = self.server.app
        try:
            head = self.http.read_head()
        except Refused as error:
            self.http.send(whole_reply(app.refuse(error, {}), closing=True))
            return
        if is_welcome:
            read_body = partial(self.http.read_body, head)
            peer = "" if self.request.family == socket.AF_UNIX else self.client_address[0]
            connected = self.http.connected
            request = Incoming(
                head.method, head.path, head.headers, read_body, connected, head.query, peer
            )
            response = app.respond(request)
        else:
            # `drain` may have shut this socket for reading, which a call would take for a hang-up.
            closing = Refused(503, "the server is shutting down", "unavailable")
            response = app.refuse(closing, head.headers)
        self._reply(head, response)

    def _reply(self, head: Head, response: Response) -> None:
        must_close = self.http.input_unread or self.server.draining
        self.close_connection = must_close or not head.keep_alive
        if isinstance(response.body, bytes):
            with_body = head.method != "HEAD"
            self.http.send(whole_reply(response, self.close_connection, with_body))
            return
        try:
            self._stream(head, response, response.body)
        finally:
            response.body.close()

    def _stream(self, head: Head, response: Response, events: EventStream) -> None:
        # In chunks, a stream that is cut looks cut. HTTP/1.0 can only end one by closing.
        self.http.chunked = head.version == "1.1"
        if self.http.chunked:
            start = _reply_head(response, "Transfer-Encoding: chunked\r\n", self.close_connection)
        else:
            self.close_connection = True
            start = _reply_head(response, "", closing=True)
        events.direct_write = self.http.write_now
        for data in events:
            # A client that stops at [DONE] keeps its connection only if the last chunk came too.
            end = _LAST_CHUNK if events.over and self.http.chunked else b""
            self.http.send(start + self.http.framed(data) + end)
            start = b""


def whole_reply(response: Response, closing: bool, with_body: bool = True) -> bytes:
    assert isinstance(response.body, bytes)
    framing = "" if response.status == 204 else f"Content-Length: {len(response.body)}\r\n"
    head = _reply_head(response, framing, closing)
    return head + response.body if with_body else head


def _reply_head(response: Response, framing: str, closing: bool) -> bytes:
    headers = "".join([f"{name}: {value}\r\n" for name, value in response.headers])
    connection = "close" if closing else "keep-alive"
    return (
        f"{_STATUS_LINES[response.status]}\r\n"
        f"Date: {_date(int(time.time()))}\r\n"
        f"{headers}{framing}"
        f"Connection: {connection}\r\n\r\n"
    ).encode()


@lru_cache(maxsize=1)
def _date(second: int) -> str:
    return formatdate(second, usegmt=True)
