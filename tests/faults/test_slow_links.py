"""Links that are narrow or long, and host names that are slow to resolve."""

import queue
import socket
import threading
import time

import pytest

import fdcomm
from fdcomm.limits import KIB, MIB
from fdcomm.splitwise import Connector
from fdcomm.transport.addresses import Lookup

from ..engines import count, counted
from ..support import PATIENCE, free_port, running, tcp_address, text_of, wait_until
from .puppet import digest
from .rig import SOAK, assert_serves, cases, one_mode, steady_stream

RATE = 10_000_000 / 8  # bytes a second
SLOW_NAME = "slow-peer.invalid"


def texts_of(stream):
    return (output.text for output in stream)


@one_mode("per-worker")
@cases("size", ["largest"], full=[3_000_000, "largest"])  # each outlasts a heartbeat
def test_a_large_prompt_and_a_large_output_cross_a_narrow_link_beside_a_stream(rig, size):
    rig.shrink(message_bytes=2 * MIB)
    if size == "largest":
        size = rig.limits.message_bytes - KIB
    relay, replies = rig.engine_behind_proxy("--step-ms", 20, link={"bytes_per_second": RATE})
    client = rig.client(**replies)
    assert_serves(client)
    link_time = size / RATE
    allowed = round(link_time * 1.2 + 0.5, 1)
    what = f"{size / 1e6:.0f} MB at 10 Mbit/s"

    texts = texts_of(client.generate("near"))
    with steady_stream(rig, texts, "near", allowed, f"longest gap beside {what}"):
        began = time.monotonic()
        prompt = "0123456789" * (size // 10)
        with rig.within(allowed, f"a prompt of {what}"):
            assert text_of(client.generate(prompt, label="up", max_tokens=1)) == "up0 "
        assert rig.journal("digest") == [digest(prompt)]

        with rig.within(allowed, f"an output of {what}"):
            text = text_of(client.generate("down", pad=size, max_tokens=1))
        assert text.rstrip(".") == "down0 "
        assert text.count(".") == size
        assert time.monotonic() - began > 1.9 * link_time, "the relay doesn't throttle"
    assert relay.hang_ups == 0


@one_mode("per-worker")
def test_an_encrypted_link_with_a_long_round_trip_connects(rig):
    rig.shrink(connect_timeout=PATIENCE)
    relay, replies = rig.engine_behind_proxy(
        link={"round_trip": 0.4}, env={"FDCOMM_SECRET": "open sesame"}
    )
    client = rig.client(secret="open sesame", **replies)
    with rig.within(5, "connecting with a secret over a round trip of 400 ms"):
        client.check()
    began = time.monotonic()
    assert text_of(client.generate("far", max_tokens=100)) == counted("far", 100)
    assert time.monotonic() - began > 0.4, "the relay doesn't delay"
    assert relay.hang_ups == 0


class SlowResolver:
    """Says that SLOW_NAME is 127.0.0.1, but only after some seconds, and not before `allow`."""

    def __init__(self):
        self.seconds = 4 if SOAK else 1.2  # either outlasts a heartbeat
        self._resolve = socket.getaddrinfo
        self._asked = threading.Event()
        self._allowed = threading.Event()

    def __call__(self, host, port, family=0, type=0, proto=0, flags=0):
        if host == SLOW_NAME and not flags & socket.AI_NUMERICHOST:
            self._asked.set()
            time.sleep(self.seconds)
            self._allowed.wait(2 * PATIENCE)
            host = "127.0.0.1"
        return self._resolve(host, port, family, type, proto, flags)

    def wait_until_asked(self):
        assert self._asked.wait(PATIENCE), "nobody looked the name up"

    def allow(self):
        self._allowed.set()


@pytest.fixture
def resolver(monkeypatch):
    resolver = SlowResolver()
    monkeypatch.setattr(socket, "getaddrinfo", resolver)
    yield resolver
    resolver.allow()


def by_slow_name(address):
    return address.replace("127.0.0.1", SLOW_NAME)


def assert_not_ready(client):
    with pytest.raises((fdcomm.Unavailable, fdcomm.Timeout)):
        client.check(0.1)


def client_with_a_slow_name(rig):
    """It has the engine connect to it by that name."""
    reply_bind = f"tcp://127.0.0.1:{free_port()}"
    return rig.client(
        reply_bind=reply_bind, reply_address=by_slow_name(reply_bind), connect_timeout=PATIENCE
    )


@pytest.mark.parametrize("mode", ["per-worker"])
def test_a_clients_slow_name_delays_only_that_client(rig, resolver):
    rig.address = tcp_address()
    with running(count, rig.address, step_ms=5):
        texts = texts_of(rig.client().generate("near"))
        with steady_stream(rig, texts, "near", 0.5, "longest gap beside a slow name"):
            delayed = rig.background(assert_serves, client_with_a_slow_name(rig))
            resolver.wait_until_asked()
            assert_serves(rig.client(), "newcomer")
            assert not delayed.done()
            resolver.allow()
            delayed.result(PATIENCE)


@one_mode("per-worker")
def test_a_client_reaches_an_engine_by_a_slow_name(rig, resolver):
    address = tcp_address()
    rig.address = by_slow_name(address)
    with running(count, address, rig.mode):
        client = rig.client(connect_timeout=PATIENCE)
        with rig.within(1, "a short timeout holds while a name resolves"):
            assert_not_ready(client)
        resolver.wait_until_asked()
        resolver.allow()
        assert_serves(client)


@pytest.mark.parametrize("mode", ["per-worker"])
def test_closing_does_not_wait_for_a_name(rig, resolver):
    rig.address = tcp_address()
    with fdcomm.Server(rig.address) as server:
        rig.background(client_with_a_slow_name(rig).check)
        resolver.wait_until_asked()
        with rig.within(2, "close() returns while a name resolves"):
            server.close()

    rig.address = by_slow_name(rig.address)
    client = rig.client(connect_timeout=PATIENCE)
    assert_not_ready(client)
    waiting = rig.background(client.generate, "never")
    with rig.within(2, "close() returns while a name resolves"):
        client.close()
    assert isinstance(waiting.exception(PATIENCE), fdcomm.Closed)


@pytest.mark.parametrize("mode", ["per-worker"])
def test_a_nodes_slow_name_delays_only_that_node(rig, resolver):
    near = tcp_address()
    far = tcp_address()
    arrived = queue.Queue()
    sender = Connector(tcp_address(), arrived.put)
    with sender, Connector(near, arrived.put), Connector(far, arrived.put):
        delayed = sender.send(by_slow_name(far), "prefill", "far", {})
        resolver.wait_until_asked()
        with rig.within(1, "a message to a node, beside a slow name"):
            sender.send(near, "prefill", "near", {}).result(PATIENCE)
        assert not delayed.done()
        resolver.allow()
        delayed.result(PATIENCE)
    assert [arrived.get_nowait().request_id for _ in range(2)] == ["near", "far"]


def test_a_name_that_has_just_been_found_is_not_taken_for_an_unknown_one():
    lookup = Lookup("localhost")
    assert not lookup.found_nothing
    wait_until(lookup.latest)
    assert not lookup.found_nothing


@pytest.mark.parametrize("mode", ["per-worker"])
def test_a_slow_name_to_bind_is_resolved_only_by_the_constructor(rig, resolver):
    rig.address = tcp_address()
    resolver.allow()
    with running(count, rig.address):
        client = rig.client(reply_bind=f"tcp://{SLOW_NAME}:*", connect_timeout=PATIENCE)
        resolver.seconds = None  # any further lookup raises
        assert_serves(client)
