"""One HTTP/1.x connection: strict parsing, and a deadline on every wait.

`http.server`'s own parser is several times slower, and lenient about where a request ends.

The socket never blocks: the connection's thread waits in `poll`. The Client's thread calls only
`write_now`, which doesn't wait, and only while the connection's thread is asleep.
"""

from __future__ import annotations

import contextlib
import math
import re
import select
import socket
import time
from typing import Iterator, NamedTuple
from urllib.parse import unquote

from ..limits import KIB, Limits
from .decoding import PIECE_BYTES, check_size, content_length
from .errors import Disconnected, Refused

MOST_HEADERS = 100
LINE_BYTES = 4 * KIB  # a line of a chunked body: a chunk's size, or a trailer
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
    path: str  # percent-decoded
    query: str
    version: str
    headers: dict[str, str]  # names in lower case
    length: int | None  # of the body; None if it comes in chunks

    @property
    def keep_alive(self) -> bool:
        asked = self.headers.get("connection", "").lower()
        if self.version == "1.0":
            return "keep-alive" in asked
        return "close" not in asked


def parse_head(data: bytes) -> Head:
    """Parse a request line and its headers, without the blank line that ends them."""
    first, *lines = data.decode("latin-1").split("\r\n")
    request = _REQUEST_LINE.fullmatch(first)
    if request is None:
        raise Refused(400, "the request line is malformed, or a line doesn't end in CR LF")
    method, target, version = request.groups()
    if version not in ("1.0", "1.1"):
        raise Refused(505, "only HTTP/1.0 and HTTP/1.1 are spoken here")
    headers = _parse_headers(lines)
    path, _, query = target.partition("?")
    return Head(method, unquote(path), query, version, headers, _body_length(headers, version))


def _parse_headers(lines: list[str]) -> dict[str, str]:
    if len(lines) > MOST_HEADERS:
        raise Refused(431, f"there are more than {MOST_HEADERS} headers")
    headers: dict[str, str] = {}
    for line in lines:
        header = _HEADER.fullmatch(line)
        if header is None:
            raise Refused(400, "a header line is malformed")
        name = header[1].lower()
        value = header[2].strip(" \t")
        if name not in headers:
            headers[name] = value
        elif name == "host":
            raise Refused(400, "there is more than one Host header")
        else:
            headers[name] += f", {value}"
    return headers


def _body_length(headers: dict[str, str], version: str) -> int | None:
    """A proxy in front must find the request's end where we do, so anything doubtful is refused."""
    if "transfer-encoding" not in headers:
        return content_length(headers.get("content-length", "0"))
    is_chunked = headers["transfer-encoding"].lower() == "chunked"
    if not is_chunked or version == "1.0" or "content-length" in headers:
        rule = "Transfer-Encoding must be chunked alone, in HTTP/1.1, without Content-Length"
        raise Refused(400, rule)
    return None


class HttpConnection:
    __slots__ = ("_deadline", "_input", "_limits", "_socket", "_unsent", "chunked", "input_unread")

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

    def holds_input(self) -> bool:
        """If not, another HttpConnection can go on with the socket."""
        return bool(self._input)

    def is_readable(self, seconds: float) -> bool:
        return self._poll(select.POLLIN, seconds)

    def wait_for_request(self) -> bool:
        """False if the client closes, or stays idle too long."""
        self._deadline = time.monotonic() + self._limits.idle_timeout
        try:
            # Some clients send a blank line or two between requests.
            while len(self._input) < 8 and not self._input.strip(b"\r\n"):
                self._fill()
        except Refused:
            return False
        return True

    def read_head(self) -> Head:
        self._deadline = time.monotonic() + self._limits.request_timeout
        self.input_unread = True
        while self._input.startswith(b"\r\n"):
            del self._input[:2]
        data = self._take(self._find_end_of_head())
        if not data.endswith(b"\r\n\r\n"):
            raise Refused(400, "lines must end in CR LF")
        head = parse_head(data[:-4])
        self.input_unread = head.length != 0
        return head

    def _find_end_of_head(self) -> int:
        largest = self._limits.header_bytes
        start = 0
        while True:
            blank_line = _HEAD_END.search(self._input, start, largest)
            if blank_line:
                return blank_line.end()
            if not _PLAUSIBLE_START.match(self._input, 0, KIB):
                # TLS, for example, in which no blank line will ever come.
                raise Refused(400, "this is not an HTTP request")
            if len(self._input) >= largest:
                raise Refused(431, f"the request line and headers exceed {largest} bytes")
            start = max(len(self._input) - 2, 0)  # the blank line may begin in what we have
            self._fill()

    def read_body(self, head: Head) -> Iterator[bytes]:
        """The body, piece by piece, so that its reader can wait for memory between them."""
        check_size(head.length or 0, self._limits)
        if head.version == "1.1" and head.headers.get("expect", "").lower() == "100-continue":
            self.send(b"HTTP/1.1 100 Continue\r\n\r\n")
        if head.length is None:
            yield from self._read_chunks()
        else:
            yield from self._read_pieces(head.length)
        self.input_unread = False

    def _read_pieces(self, length: int) -> Iterator[bytes]:
        while length:
            piece = self._take(min(length, PIECE_BYTES))
            length -= len(piece)
            paused_at = time.monotonic()
            yield piece
            self._deadline += time.monotonic() - paused_at  # that wait was not the client's fault

    def _read_chunks(self) -> Iterator[bytes]:
        total = 0
        while length := self._read_chunk_size():
            total += length
            check_size(total, self._limits)
            yield from self._read_pieces(length)
            if self._take(2) != b"\r\n":
                raise Refused(400, "a chunk is longer than its size says")
        self._skip_trailers()

    def _read_chunk_size(self) -> int:
        size = _CHUNK_SIZE.fullmatch(self._take_line())
        if size is None:
            raise Refused(400, "a chunk's size is malformed")
        return int(size[1], 16)

    def _skip_trailers(self) -> None:
        for _ in range(MOST_HEADERS):
            trailer = self._take_line()
            if not trailer:
                return
            if not _HEADER.fullmatch(trailer.decode("latin-1")):
                break
        raise Refused(400, "the trailers are malformed, or too many")

    def _take_line(self) -> bytes:
        while b"\n" not in self._input and len(self._input) < LINE_BYTES:
            self._fill()
        line = self._take(self._input.find(b"\n", 0, LINE_BYTES) + 1)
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
        """Add to the input, or else wait until there is more. Its callers loop."""
        seconds_left = self._deadline - time.monotonic()
        if seconds_left < 0:
            timeout = self._limits.request_timeout
            raise Refused(408, f"the request took over {timeout} s to arrive", "timeout")
        try:
            data = self._socket.recv(PIECE_BYTES)
        except BlockingIOError:
            self._poll(select.POLLIN, seconds_left)
            return
        except OSError:
            data = b""
        if not data:
            raise Refused(400, "the connection closed in the middle of the request")
        self._input += data

    def _poll(self, events: int, seconds: float) -> bool:
        poller = select.poll()  # select() fails on descriptors above 1,023
        poller.register(self._socket, events)
        return bool(poller.poll(math.ceil(seconds * 1000)))

    def connected(self) -> bool:
        if _HUNG_UP:  # it shows even behind unread bytes
            return not self._poll(_HUNG_UP, 0)
        if not self._poll(select.POLLIN, 0):
            return True
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    # Writing

    def framed(self, data: bytes) -> bytes:
        if self.chunked and data:
            return b"%x\r\n%b\r\n" % (len(data), data)
        return data

    def write_now(self, data: bytes) -> bool:
        """Write part of a body without blocking. False means that the rest waits for `send`."""
        data = self.framed(data)
        try:
            sent = self._socket.send(data)
        except OSError:  # full or broken: `send` will find out which
            sent = 0
        if sent == len(data):
            return True
        self._unsent = data[sent:]
        return False

    def send(self, data: bytes) -> None:
        rest = memoryview(self._unsent + data)
        self._unsent = b""
        while rest:
            try:
                sent = self._socket.send(rest)
                rest = rest[sent:]
            except BlockingIOError:
                if not self._poll(select.POLLOUT, self._limits.write_timeout):
                    raise Disconnected("the client stopped reading") from None
            except OSError:
                raise Disconnected("the client left") from None

    def finish(self) -> None:
        """Let a client that is still sending read our reply, before the socket is closed."""
        if not self.input_unread:
            return
        self._deadline = time.monotonic() + LINGER
        with contextlib.suppress(OSError, Refused):
            self._socket.shutdown(socket.SHUT_WR)
            while True:
                self._input.clear()
                self._fill()
