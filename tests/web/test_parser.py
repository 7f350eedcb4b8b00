"""Seeded properties of the HTTP parser, on a socket that delivers bytes in pieces of the test's choosing."""

import http.client
import io
import random

import pytest

from fdcomm.limits import Limits
from fdcomm.web.errors import Refused
from fdcomm.web.http1 import HttpConnection

LIMITS = Limits(header_bytes=2000, body_bytes=500)
SMUGGLED = b"\r\n0\r\n\r\nGET /smuggled HTTP/1.1\r\n\r\n"


class Pieces:
    """The part of a socket that reading uses."""

    def __init__(self, data, dice):
        self.data, self.dice = io.BytesIO(data), dice

    def setblocking(self, flag):
        pass

    def recv(self, size):
        return self.data.read(self.dice.choice([1, 1, 2, 3, 17, 300]) if self.dice else size)


class NeverWaits(HttpConnection):
    def _poll(self, events, seconds):
        return True


def parse(data, dice=None):
    """Each request as its method, path, headers and body; then the status of a refusal, if there is one."""
    connection, found = NeverWaits(Pieces(data, dice), LIMITS), []
    try:
        while connection.wait_for_request():
            head = connection.read_head()
            found.append((head.method, head.path, head.headers, connection.read_body(head)))
    except Refused as error:
        found.append(error.status)
    return found


def random_request(dice):
    """Its bytes, and what they mean."""
    method, path = (
        dice.choice(["GET", "POST", "DELETE"]),
        dice.choice(["/", "/v1/completions", "/a%20b"]),
    )
    body = dice.choice(
        [b"", SMUGGLED, bytes(dice.randrange(256) for _ in range(dice.randrange(60)))]
    )
    headers = {
        f"x-{n}": dice.choice(["", "a: b", "é\tz", "chunked"]) for n in range(dice.randrange(4))
    }
    if dice.random() < 0.5:
        headers["content-length"], framed = str(len(body)), body
    else:
        headers["transfer-encoding"], size = (
            dice.choice(["chunked", "Chunked"]),
            dice.randint(1, 40),
        )
        chunks = [body[at : at + size] for at in range(0, len(body), size)]
        lines = [b"%x\r\n%b\r\n", b"00%X;name=value\r\n%b\r\n"]
        framed = b"".join(dice.choice(lines) % (len(chunk), chunk) for chunk in chunks)
        framed += dice.choice([b"0\r\n\r\n", b"0\r\nTrailer: x\r\n\r\n"])
    target = dice.choice(["", "http://host:80"]) + path + dice.choice(["", "?a=b"])
    fields = [
        dice.choice([name, name.upper()]) + dice.choice([":", ": \t"]) + value
        for name, value in headers.items()
    ]
    head = "\r\n".join([f"{method} {target} HTTP/1.1", *fields, "", ""])
    return head.encode("latin-1") + framed, (method, path, headers, body)


def test_pipelined_requests_are_read_exactly_however_the_bytes_arrive():
    for seed in range(400):
        dice = random.Random(seed)
        requests = [random_request(dice) for _ in range(3)]
        data = b"".join(wire + dice.choice([b"", b"\r\n"]) for wire, _ in requests)
        assert parse(data, dice) == parse(data) == [meaning for _, meaning in requests], seed


def test_a_truncated_request_is_never_taken_for_a_whole_one():
    for seed in range(30):
        wire, _ = random_request(random.Random(seed))
        for cut in range(1, len(wire)):
            assert parse(wire[:cut]) == [400], (seed, cut)


def test_a_damaged_request_is_refused_or_ends_where_another_parser_ends_it():
    taken = refused = 0
    for seed in range(3000):
        dice = random.Random(seed)
        wire = bytearray(random_request(dice)[0])
        for _ in range(dice.randint(1, 2)):
            at = dice.randrange(len(wire))
            wire[at : at + dice.randrange(2)] = dice.choice(
                [b"", *(bytes([byte]) for byte in b"\r\n \t\0:;-+0f\xff")]
            )
        first = parse(bytes(wire))[0]
        assert parse(bytes(wire), dice)[0] == first, seed
        if isinstance(first, int):
            assert first in (400, 413, 505), seed
            refused += 1
        else:
            assert first[3] == body_as_the_standard_library_reads_it(bytes(wire)), seed
            taken += 1
    assert min(taken, refused) > 500


def body_as_the_standard_library_reads_it(wire):
    class Socket:
        def makefile(self, mode):
            return io.BytesIO(b"HTTP/1.1 200 OK\r\n" + wire.lstrip(b"\r\n").partition(b"\n")[2])

    response = http.client.HTTPResponse(Socket())
    response.begin()
    # It doesn't trim the end of a header's value, and without a length it reads to the end.
    if response.headers.get("transfer-encoding", "").strip().lower() == "chunked":
        response.chunked, response.chunk_left = True, None
    return response.read() if response.chunked or response.length is not None else b""


def test_random_bytes_are_refused():
    for seed in range(500):
        dice = random.Random(seed)
        assert parse(bytes(dice.randrange(256) for _ in range(dice.randint(2, 200))), dice) == [
            400
        ], seed


CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
        b"Content-Length: 5\r\n" + CHUNKED + b"0\r\n\r\n",
        *(
            b"Content-Length: %b\r\n\r\nab" % length
            for length in (b"+2", b"-2", b"0x2", b"2 2", b"0_2", b"\xb2", b"")
        ),
        b"Content-Length : 2\r\n\r\nab",
        b"X: y\r\n Content-Length: 2\r\n\r\nab",
        b"X: y\nContent-Length: 2\r\n\r\nab",
        b"X: y\rContent-Length: 2\r\n\r\nab",
        b"X: y\n\n",
        b"Transfer-Encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
        b"Transfer-Encoding: identity\r\n\r\n",
        *(
            CHUNKED + size + b"\r\nab\r\n0\r\n\r\n"
            for size in (b"0x2", b"+2", b"-2", b" 2", b"0_2", b"", b"1", b"2;\n")
        ),
        CHUNKED + b"2\nab\n0\n\n",
        CHUNKED + b"2;" + b"x" * 5000 + b"\r\nab\r\n0\r\n\r\n",
        CHUNKED + b"0\r\nGET / HTTP/1.1\r\n\r\n",
        CHUNKED + b"0\r\n" + b"X: y\r\n" * 200 + b"\r\n",
    ],
    ids=lambda rest: repr(rest[:50]),
)
def test_any_doubt_about_where_a_request_ends_is_a_400(rest):
    assert parse(b"POST / HTTP/1.1\r\n" + rest) == [400]


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"POST / HTTP/1.0\r\n" + CHUNKED + b"0\r\n\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505),
        (b"GET /" + b"a" * 3000 + b" HTTP/1.1\r\n\r\n", 431),
        (b"GET / HTTP/1.1\r\n" + b"X: y\r\n" * 101 + b"\r\n", 431),
        (b"POST / HTTP/1.1\r\nContent-Length: 501\r\n\r\n", 413),
        (b"POST / HTTP/1.1\r\n" + CHUNKED + b"ffffffffffffffff\r\n", 413),
        (b"POST / HTTP/1.1\r\n" + CHUNKED + b"1\r\nx\r\n" * 501, 413),
    ],
    ids=lambda value: repr(value)[:50],
)
def test_each_limit_has_its_status(data, status):
    assert parse(data) == [status]
