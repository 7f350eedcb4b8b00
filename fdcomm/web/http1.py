"""One HTTP/1.x connection: strict parsing, and a deadline on every wait.

`http.server`'s own parser is several times slower, and lenient about where a request ends. The socket
never blocks: the connection's thread waits in `poll`, and `write_now`, which the Client's thread calls
only while that one is asleep, doesn't wait at all.
"""

from __future__ import annotations

import contextlib
import math
import re
import select
import socket
import time
from typing import NamedTuple

from ..limits import Limits
from .errors import Disconnected, Refused

MOST_HEADERS = 100
LINGER = 2.0  # seconds of discarding an unread body, since closing on it would reset our reply too

_TOKEN = r"[-!#$%&'*+.^_`|~0-9A-Za-z]+"
_REQUEST_LINE = re.compile(rf"({_TOKEN}) (?:https?://[!-.0-~]+)?(/[!-~]*|\*) HTTP/([0-9]\.[0-9])")
_HEADER = re.compile(rf"({_TOKEN}):([\t -~\x80-\xff]*)")
_CHUNK_SIZE = re.compile(rb"([0-9A-Fa-f]{1,16})[ \t]*(?:;[\t -~]*)?")
_PLAUSIBLE_START = re.compile(rb"[ -~]*(?:\r?\Z| HTTP/[0-9]\.[0-9]\r\n)")
_HEAD_END = re.compile(rb"\n\r?\n")
_HUNG_UP = getattr(select, "POLLRDHUP", 0)


class Head(NamedTuple):
    method: str
    path: str
    version: str
    headers: dict[str, str]
    length: int | None  # of the body; None if it comes in chunks

    @property
    def keep_alive(self) -> bool:
        asked = self.headers.get("connection", "").lower()
        return "keep-alive" in asked if self.version == "1.0" else "close" not in asked


def parse_head(data: bytes) -> Head:
    """Parse a request line and its headers, without the blank line that ends them."""
    first, *lines = data.decode("latin-1").split("\r\n")
    request = _REQUEST_LINE.fullmatch(first)
    if request is None:
        raise Refused(400, "the request line is malformed, or a line doesn't end in CR LF")
    method, target, version = request.groups()
    if version not in ("1.0", "1.1"):
        raise Refused(505, "only HTTP/1.0 and HTTP/1.1 are spoken here")
    if len(lines) > MOST_HEADERS:
        raise Refused(431, f"there are more than {MOST_HEADERS} headers")
    headers: dict[str, str] = {}
    for line in lines:
        header = _HEADER.fullmatch(line)
        if header is None:
            raise Refused(400, "a header line is malformed")
        name, value = header[1].lower(), header[2].strip(" \t")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return Head(method, target.partition("?")[0], version, headers, _body_length(headers, version))


def _body_length(headers: dict[str, str], version: str) -> int | None:
    """A proxy in front must find the request's end where we do, so anything doubtful is refused."""
    if "transfer-encoding" in headers:
        if (
            "content-length" in headers
            or version == "1.0"
            or headers["transfer-encoding"].lower() != "chunked"
        ):
            raise Refused(
                400, "Transfer-Encoding must be chunked alone, in HTTP/1.1, without Content-Length"
            )
        return None
    length = headers.get("content-length", "0")
    if not (length.isascii() and length.isdigit() and len(length) <= 30):
        raise Refused(400, "Content-Length must be one decimal number")
    return int(length)


class HttpConnection:
    def __init__(self, sock: socket.socket, limits: Limits) -> None:
        self._socket = sock
        self._limits = limits
        self._input = bytearray()
        self._unsent = b""
        self._deadline = 0.0
        self.chunked = False  # how `framed` wraps the body of the reply under way
        self.input_unread = False  # part of the request is still on its way
        sock.setblocking(False)

    # Reading

    def wait_for_request(self) -> bool:
        """False if the client closes, or stays idle too long."""
        self._deadline = time.monotonic() + self._limits.idle_timeout
        try:
            while (
                not self._input.strip(b"\r\n") and len(self._input) < 8
            ):  # some clients add blank lines
                self._fill()
        except Refused:
            return False
        return True

    def read_head(self) -> Head:
        self._deadline = time.monotonic() + self._limits.request_timeout
        self.input_unread = True
        while self._input.startswith(b"\r\n"):
            del self._input[:2]
        largest, searched = self._limits.header_bytes, 0
        while not (end := _HEAD_END.search(self._input, max(searched - 2, 0), largest)):
            if not _PLAUSIBLE_START.match(
                self._input, 0, 1024
            ):  # TLS, say: no blank line will ever come
                raise Refused(400, "this is not an HTTP request")
            if len(self._input) >= largest:
                raise Refused(431, f"the request line and headers exceed {largest} bytes")
            searched = len(self._input)
            self._fill()
        data = self._take(end.end())
        if not data.endswith(b"\r\n\r\n"):
            raise Refused(400, "lines must end in CR LF")
        head = parse_head(data[:-4])
        self.input_unread = head.length != 0
        return head

    def read_body(self, head: Head) -> bytes:
        self._check_size(head.length or 0)
        if head.version == "1.1" and head.headers.get("expect", "").lower() == "100-continue":
            self.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = self._read_chunks() if head.length is None else self._take(head.length)
        self.input_unread = False
        return body

    def _read_chunks(self) -> bytes:
        body = bytearray()
        while True:
            size = _CHUNK_SIZE.fullmatch(self._take_line())
            if size is None:
                raise Refused(400, "a chunk's size is malformed")
            length = int(size[1], 16)
            if not length:
                break
            self._check_size(len(body) + length)
            body += self._take(length)
            if self._take(2) != b"\r\n":
                raise Refused(400, "a chunk is longer than its size says")
        for _ in range(MOST_HEADERS):
            trailer = self._take_line()
            if not trailer:
                return bytes(body)
            if not _HEADER.fullmatch(trailer.decode("latin-1")):
                break
        raise Refused(400, "the trailers are malformed, or too many")

    def _check_size(self, size: int) -> None:
        if size > self._limits.body_bytes:
            raise Refused(
                413, f"the body exceeds {self._limits.body_bytes} bytes", "body_too_large"
            )

    def _take_line(self) -> bytes:
        while (end := self._input.find(b"\n", 0, 4096)) < 0 and len(self._input) < 4096:
            self._fill()
        line = self._take(end + 1)
        if not line.endswith(b"\r\n"):
            raise Refused(400, "a line of the chunked body is too long, or doesn't end in CR LF")
        return line[:-2]

    def _take(self, size: int) -> bytes:
        while len(self._input) < size:
            self._fill()
        data = bytes(self._input[:size])
        del self._input[:size]
        return data

    def _fill(self) -> None:
        if (
            not self._poll(select.POLLIN, self._deadline - time.monotonic())
            or time.monotonic() > self._deadline
        ):
            raise Refused(
                408, f"the request took over {self._limits.request_timeout} s to arrive", "timeout"
            )
        try:
            data = self._socket.recv(65536)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            raise Refused(400, "the connection closed in the middle of the request")
        self._input += data

    def _poll(self, events: int, seconds: float) -> bool:
        poller = select.poll()  # select() fails on descriptors above 1,023
        poller.register(self._socket, events)
        return bool(poller.poll(math.ceil(max(seconds, 0) * 1000)))

    def connected(self) -> bool:
        if _HUNG_UP:  # it shows even behind unread bytes
            return not self._poll(_HUNG_UP, 0)
        try:
            return not self._poll(select.POLLIN, 0) or bool(self._socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    # Writing

    def framed(self, data: bytes) -> bytes:
        return b"%x\r\n%b\r\n" % (len(data), data) if self.chunked and data else data

    def write_now(self, data: bytes) -> bool:
        """Write part of a body without blocking. False means that the rest waits for the next `send`."""
        data = self.framed(data)
        try:
            sent = self._socket.send(data)
        except OSError:  # full or broken: `send` will find out which
            sent = 0
        self._unsent = data[sent:]
        return not self._unsent

    def send(self, data: bytes) -> None:
        view, self._unsent = memoryview(self._unsent + data), b""
        while view:
            try:
                view = view[self._socket.send(view) :]
            except BlockingIOError:
                if not self._poll(select.POLLOUT, self._limits.write_timeout):
                    raise Disconnected("the client stopped reading") from None
            except OSError:
                raise Disconnected("the client left") from None

    def finish(self) -> None:
        if self.input_unread:
            self._deadline = time.monotonic() + LINGER
            with contextlib.suppress(OSError, Refused):
                self._socket.shutdown(socket.SHUT_WR)
                while True:
                    self._input.clear()
                    self._fill()
