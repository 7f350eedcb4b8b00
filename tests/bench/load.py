"""A cheap, bounded load generator for any OpenAI-style server.

One thread and one selector drive N keep-alive connections in a closed loop. While the clock
runs, bodies are de-chunked and scanned but never JSON-decoded, so the client costs less than
the server. They are kept, for the caller to check afterwards.
"""

from __future__ import annotations

import json
import selectors
import socket
import time
from collections import Counter
from typing import Any, Callable, NamedTuple

from .processes import PATIENCE
from .work import Failed

_EVENT = b"\ndata:"


class Load(NamedTuple):
    bodies: list[bytes]
    seconds: float
    cpu_seconds: float  # of the generator itself
    firsts: list[float]  # from each request, connecting included, to its first event or reply
    gaps: list[float]  # between a stream's event-bearing reads


def post(route: str = "completions", close: bool = False, **fields: Any) -> bytes:
    prompt = fields.pop("prompt", "Once upon a time")
    if route == "responses":
        fields.update(input=prompt, max_output_tokens=fields.pop("max_tokens"))
    elif route == "chat/completions":
        fields.update(messages=[{"role": "user", "content": prompt}], ignore_eos=True)
    else:
        fields.update(prompt=prompt, ignore_eos=True)
    body = json.dumps({"model": "default", **fields})
    connection = "Connection: close\r\n" if close else ""
    return (
        f"POST /v1/{route} HTTP/1.1\r\nHost: 127.0.0.1\r\nAccept: */*\r\n{connection}"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    ).encode()


def get(path: str) -> bytes:
    return f"GET {path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAccept: */*\r\n\r\n".encode()


class _Response:
    """Incremental reader of one HTTP/1.x response. Raises ValueError on a bad one."""

    def __init__(self) -> None:
        self.last_event = time.perf_counter()  # until the first event: when the request began
        self.events = 0  # "data:" lines, [DONE] included
        self.keep_alive = True
        self.pieces: list[bytes] = []
        self._buffer = b""
        self._tail = b"\n"  # the body's last bytes, for markers split between reads
        self._in_body = self._chunked = False
        self._remaining: int | None = None  # None: the body ends when the socket closes

    def feed(self, data: bytes) -> bool:
        """Consume one read (empty at end of file); return True once complete."""
        if not data:
            if self._in_body and not self._chunked and self._remaining is None:
                self.keep_alive = False
                return True
            raise ValueError("closed early")
        data = self._buffer + data
        self._buffer = b""
        if not self._in_body:
            head, found, rest = data.partition(b"\r\n\r\n")
            if not found:
                self._buffer = data
                return False
            self._read_head(head.decode("latin-1").lower())
            data = rest
        if self._chunked:
            return self._read_chunks(data)
        self._scan(data)
        if self._remaining is None:
            return False
        self._remaining -= len(data)
        return self._remaining <= 0

    def ends_well(self) -> bool:
        """A Responses stream has no [DONE]. It ends with the whole response."""
        has_done = self._tail.rstrip().endswith((b"\ndata: [DONE]", b"\ndata:[DONE]"))
        return has_done or b"event: response.incomplete" in b"".join(self.pieces[-4:])

    def _read_head(self, head: str) -> None:
        status, *lines = head.split("\r\n")
        if status[9:12] != "200":
            raise ValueError(f"status {status[9:12]}")
        headers = {k: v.strip() for k, _, v in (line.partition(":") for line in lines)}
        self._in_body = True
        self._chunked = headers.get("transfer-encoding") == "chunked"
        self.keep_alive = status.startswith("http/1.1") and headers.get("connection") != "close"
        if "content-length" in headers:
            self._remaining = int(headers["content-length"])

    def _read_chunks(self, data: bytes) -> bool:
        pieces = []
        at = 0
        size = -1
        while size and (eol := data.find(b"\r\n", at)) >= 0:
            announced = int(data[at:eol].partition(b";")[0], 16)
            end = eol + 2 + announced
            if end + 2 > len(data):
                break
            pieces.append(data[eol + 2 : end])
            at = end + 2
            size = announced
        self._buffer = data[at:]
        self._scan(b"".join(pieces))
        return size == 0

    def _scan(self, body: bytes) -> None:
        self.pieces.append(body)
        body = self._tail + body
        self.events += body.count(_EVENT, max(0, len(self._tail) - len(_EVENT) + 1))
        self._tail = body[-32:]


def run_load(
    port: int,
    requests: list[bytes],
    connections: int,
    stream: bool,
    at_first_end: Callable[[], object] | None = None,
) -> Load:
    """Send the requests to a loopback port. Raises Failed unless all end well within PATIENCE.

    ``at_first_end`` is called when the first reply is complete, while the others are still open.
    """
    selector = selectors.DefaultSelector()
    live: dict[socket.socket, _Response] = {}
    unsent: dict[socket.socket, bytes] = {}
    errors: Counter[str] = Counter()
    firsts: list[float] = []
    gaps: list[float] = []
    done: list[_Response] = []
    waiting = requests[::-1]

    def close(sock: socket.socket) -> None:
        selector.unregister(sock)
        del live[sock]
        unsent.pop(sock, None)
        sock.close()

    def connect() -> None:
        sock = socket.socket()
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        live[sock] = _Response()
        unsent[sock] = waiting.pop()
        selector.register(sock, selectors.EVENT_WRITE, sock)
        sock.connect_ex(("127.0.0.1", port))  # a refusal surfaces in write()

    def write(sock: socket.socket, data: bytes) -> None:
        sent = sock.send(data)
        if sent < len(data):
            unsent[sock] = data[sent:]
            selector.modify(sock, selectors.EVENT_WRITE, sock)
        elif unsent.pop(sock, None):
            selector.modify(sock, selectors.EVENT_READ, sock)

    def read(sock: socket.socket, response: _Response) -> bool:
        seen = response.events
        finished = response.feed(sock.recv(65536))
        if response.events > seen if stream else finished:
            now = time.perf_counter()
            (gaps if stream and seen else firsts).append(now - response.last_event)
            response.last_event = now
        if finished and stream and not response.ends_well():
            raise ValueError("no [DONE]")
        return finished

    own_cpu = time.process_time()
    start = time.perf_counter()
    try:
        while (live or waiting) and (left := start + PATIENCE - time.perf_counter()) > 0:
            while len(live) < connections and waiting:
                connect()
            for key, ready in selector.select(left):
                sock = key.data
                response = live[sock]
                try:
                    if sock in unsent and ready & selectors.EVENT_WRITE:
                        write(sock, unsent[sock])
                    elif read(sock, response):
                        if at_first_end and not done:
                            at_first_end()
                        done.append(response)
                        if response.keep_alive and waiting:
                            live[sock] = _Response()
                            write(sock, waiting.pop())
                        else:
                            close(sock)
                except (OSError, ValueError) as error:
                    errors[str(error)] += 1
                    close(sock)
        elapsed = time.perf_counter() - start
        own_cpu = time.process_time() - own_cpu
    finally:
        for sock in list(live):
            close(sock)
        selector.close()
    if len(done) < len(requests):
        why = dict(errors) or "the others timed out"
        raise Failed(f"{len(done)} of {len(requests)} requests ended well: {why}")
    return Load([b"".join(response.pieces) for response in done], elapsed, own_cpu, firsts, gaps)
