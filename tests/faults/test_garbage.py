"""Nonsense arrives on every socket, in the middle of a stream that must not notice."""

import itertools
import json
import random
import socket

import zmq

import fdcomm
from fdcomm.limits import HEADROOM_BYTES, MIB, Limits
from fdcomm.transport import wire
from fdcomm.transport.addresses import channel_of

from ..engines import counted
from ..support import free_port, total, wait_until
from .rig import Sse, assert_hung_up_on, assert_serves, one_mode

SYNC = {"v": 1, "type": "sync", "from": "stranger", "n": 1, "want": {}}
GARBAGE = [
    b"",
    random.Random(0).getrandbits(4000).to_bytes(500, "big"),
    b"null",
    b"[]",
    b"{}",
    json.dumps(SYNC).encode()[:-7],
    json.dumps({**SYNC, "want": {"a#1": [-1, "x"]}}).encode(),
    json.dumps({**SYNC, "type": ["sync"]}).encode(),
    b'{"v":1,"type":"out","to":3,"runs":[]}',
    b"[" * 1000,
]
DEEP = b"[" * 200_000


def rejected(web):
    return total(web.metrics(), "fdcomm_messages_rejected_total")


def assert_frames_are_rejected(web, kind, port, frames):
    expected = rejected(web) + len(frames)
    with zmq.Context() as context, context.socket(getattr(zmq, kind)) as stranger:
        stranger.linger = 0
        stranger.connect(f"tcp://127.0.0.1:{port}")
        for frame in frames:
            stranger.send(frame)
        wait_until(lambda: rejected(web) == expected, "the frames to be counted")


def announce_frame(kind, size):
    """ZMTP 3.0 by hand: a greeting, a READY command and the head of a frame."""
    ready = b"\x05READY\x0bSocket-Type" + len(kind).to_bytes(4, "big") + kind.encode()
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x00NULL".ljust(55, b"\0")
    return greeting + bytes([4, len(ready)]) + ready + b"\x02" + size.to_bytes(8, "big")


@one_mode("per-worker")
def test_garbage_on_any_socket_is_refused_and_counted_and_the_service_goes_on(rig):
    base = free_port()
    rig.address = f"tcp://127.0.0.1:{base}"
    rig.engine("--step-ms", 20)
    web = rig.endpoint("--reply-bind", f"tcp://127.0.0.1:{base + 3}")
    stream = Sse(web, "calm")

    doors = [("PUSH", base, [*GARBAGE, DEEP]), ("DEALER", base + 1, GARBAGE)]
    if rig.mode == "per-worker":
        doors.append(("PUSH", base + 3, [*GARBAGE, DEEP]))
    too_large = Limits.message_bytes + HEADROOM_BYTES + 1
    for kind, port, frames in doors:
        with rig.within(2, "garbage on a ZeroMQ socket is refused"):
            assert_frames_are_rejected(web, kind, port, frames)
            assert_hung_up_on(port, announce_frame(kind, too_large))
        for noise in (b"GET / HTTP/1.1\r\n\r\n", announce_frame(kind, 100) + b"cut sho"):
            with socket.create_connection(("127.0.0.1", port)) as stranger:
                stranger.sendall(noise)
        assert_serves(web)

    with rig.within(2, "garbage over HTTP is refused"):
        for body in (b"\xff\xfe", b'{"prompt": "cut sho', DEEP):
            assert web.call("POST", "/v1/completions", body)[0] == 400
        too_long = {"Content-Length": str(Limits.body_bytes + MIB)}
        assert web.call("POST", "/v1/completions", b"{}", too_long)[0] == 413
    assert web.metrics()['fdcomm_http_responses_total{status="400"}'] == 3

    assert_serves(web)
    assert "calm" not in rig.journal("removed")
    assert "".join(itertools.islice(stream.texts(), 30)) == counted("calm", 30)


def test_a_message_that_is_too_large_is_refused_in_pieces_too(ipc):
    padded = json.dumps(SYNC).encode() + b" " * (MIB + HEADROOM_BYTES)
    with fdcomm.Server(ipc, message_bytes=MIB) as server, zmq.Context() as context:
        stranger = context.socket(zmq.PUSH)
        stranger.connect(str(channel_of(ipc, "requests")))
        stranger.send_multipart(wire.pieces_of(padded))
        try:
            wait_until(lambda: total(server.metrics(), "fdcomm_messages_rejected_total") == 1)
        finally:
            stranger.close(0)
