import contextlib
import json
import os
import queue
import random
import threading
import zlib
from array import array
from concurrent.futures import ThreadPoolExecutor

import pytest
import zmq

import fdcomm
from fdcomm.limits import Limits
from fdcomm.splitwise import Connector, connector
from fdcomm.transport.addresses import channel_of

from ..faults.relay import Cut, Relay
from ..support import PATIENCE, python, tcp_address, total, wait_until

FAILED = "fdcomm_node_messages_failed_total"


@pytest.fixture
def node():
    """Makes connectors, each with its `address` and a queue of what it `got`."""
    with contextlib.ExitStack() as stack:

        def make(address=None, on_message=None, **arguments):
            address = address or tcp_address()
            got = queue.Queue()
            made = stack.enter_context(Connector(address, on_message or got.put, **arguments))
            made.address = address
            made.got = got
            return made

        yield make


def test_a_message_arrives_with_writable_buffers(node, address):
    sender = node()
    receiver = node(address)
    numbers = array("d", [1.5, 2.5])
    sender.send(address, "decode", "r", {"token": "é"}, [numbers, b"", b"abc"]).result(PATIENCE)
    message = receiver.got.get_nowait()
    assert message[:3] == ("decode", "r", {"token": "é"})
    assert [bytes(buffer) for buffer in message.buffers] == [numbers.tobytes(), b"", b"abc"]
    message.buffers[2][0] = ord("x")
    assert bytes(message.buffers[2]) == b"xbc"


@pytest.mark.parametrize("secret", ["", "shared"])
def test_eight_threads_lose_and_mix_no_buffer(node, secret):
    sender = node(secret=secret)
    receiver = node(secret=secret)

    def send(thread):
        dice = random.Random(thread)
        futures = []
        for n in range(100):
            sizes = [dice.choice([1, 300, 70_000]), 2**20 + 5 if n % 50 == 0 else 9]
            buffers = [(f"{thread}:{n};".encode() * size)[:size] for size in sizes]
            body = {"n": n, "sums": list(map(zlib.crc32, buffers))}
            futures.append(sender.send(receiver.address, "decode", str(thread), body, buffers))
        return [future.result(PATIENCE) for future in futures]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(send, range(8)))
    order = {str(thread): [] for thread in range(8)}
    while not receiver.got.empty():
        message = receiver.got.get()
        assert list(map(zlib.crc32, message.buffers)) == message.body["sums"]
        order[message.request_id].append(message.body["n"])
    assert list(order.values()) == [list(range(100))] * 8


def test_a_send_to_nobody_fails_is_counted_and_spoils_no_later_one(node):
    sender = node(connect_timeout=0.1, sync_interval=0.02)
    address = tcp_address()
    with pytest.raises(fdcomm.Unavailable, match=address):
        sender.send(address, "prefill", "lost", {}).result(PATIENCE)
    wait_until(lambda: sender.metrics()[FAILED] == 1)
    receiver = node(address)
    sender._limits = Limits()  # the short wait would race with the handshake
    sender.send(address, "prefill", "next", {}).result(PATIENCE)
    assert receiver.got.get_nowait().request_id == "next"
    assert receiver.got.empty()


def test_a_peer_is_reached_again_after_it_restarts(node):
    sender = node(grace=PATIENCE)
    receiver = node()
    sender.send(receiver.address, "prefill", "first", {}).result(PATIENCE)
    receiver.close()
    future = sender.send(receiver.address, "prefill", "second", {})
    reborn = node(receiver.address)
    future.result(PATIENCE)
    assert reborn.got.get_nowait().request_id == "second"


def test_a_peer_that_takes_nothing_gives_a_timeout(node):
    go_on = threading.Event()
    sender = node(timeout=0.3, sync_interval=0.02)
    stuck = node(on_message=lambda _: go_on.wait(PATIENCE))
    with pytest.raises(fdcomm.Timeout):
        sender.send(stuck.address, "prefill", "r", {}).result(PATIENCE)
    go_on.set()


def test_a_transfer_survives_connections_that_are_cut(node):
    go_on = threading.Event()
    got = []
    sender = node(grace=PATIENCE)
    receiver = node(on_message=lambda message: go_on.wait(PATIENCE) and got.append(message))
    address = tcp_address()
    port = channel_of(address, "nodes").port
    buffer = bytes(range(251)) * 10_000
    with contextlib.closing(Relay({port: channel_of(receiver.address, "nodes").port})) as relay:
        sender.send(address, "prefill", "r", {})  # it holds the receiver up, so nothing can finish
        transfer = sender.send(address, "decode", "r", {}, [buffer])
        wait_until(lambda: total(receiver.metrics(), "fdcomm_bytes_received_total"))
        for way in ("close", "reset"):
            relay.cut(Cut(port, inward=True, way=way, share=0.5))
        go_on.set()
        transfer.result(PATIENCE)
    assert [message.buffers for message in got] == [[], [buffer]]


def test_a_chunk_that_outlasts_the_heartbeats_still_arrives(node):
    sender = node(grace=PATIENCE)
    receiver = node()
    proxy = tcp_address()
    ports = {channel_of(proxy, "nodes").port: channel_of(receiver.address, "nodes").port}
    buffer = bytes(range(250)) * 1000
    with contextlib.closing(Relay(ports, bytes_per_second=len(buffer) / 1.3)):
        sender.send(proxy, "decode", "r", {}, [buffer]).result(PATIENCE)
    assert receiver.got.get_nowait().buffers[0] == buffer


def test_another_secret_delivers_nothing(node):
    sender = node(secret="one", connect_timeout=0.3, sync_interval=0.02)
    receiver = node(secret="other")
    with pytest.raises(fdcomm.Unavailable):
        sender.send(receiver.address, "prefill", "r", {}).result(PATIENCE)
    assert receiver.got.empty()


def test_binding_beyond_loopback_needs_a_secret():
    with pytest.raises(fdcomm.ConfigError, match="FDCOMM_SECRET"):
        Connector(tcp_address().replace("127.0.0.1", "0.0.0.0"), print)


def test_closing_ends_sends_and_removes_files(node, ipc, ipc_directory):
    sender = node(ipc)
    waiting = sender.send(ipc + "-nobody", "prefill", "r", {})
    sender.close()
    for future in (waiting, sender.send(ipc, "prefill", "r", {})):
        assert isinstance(future.exception(0), fdcomm.Closed)
    assert os.listdir(ipc_directory) == []


def test_unfinished_sends_are_bounded(node, monkeypatch):
    monkeypatch.setattr(connector, "UNFINISHED_SENDS", 2)
    sender = node()
    nobody = tcp_address()
    futures = [sender.send(nobody, "prefill", "r", {}) for _ in range(3)]
    assert isinstance(futures[2].exception(0), fdcomm.Overloaded)
    futures[0].cancel()
    assert not sender.send(nobody, "prefill", "r", {}).done()


@pytest.mark.parametrize(
    "message",
    [
        ("other", "r", {}),
        ("decode", 7, {}),
        ("decode", "r", []),
        ("decode", "r", {"a": json.loads("[" * 70 + "]" * 70)}),
        ("decode", "r", {"a": object()}),
        ("decode", "r", {"a": "x" * 2000}),
        ("decode", "r", {}, ["text"]),
        ("decode", "r", {}, [memoryview(b"abcd")[::2]]),
    ],
)
def test_a_message_that_cannot_be_sent_is_refused_at_once(node, message):
    sender = node(message_bytes=1000)
    with pytest.raises(fdcomm.InvalidRequest):
        sender.send(sender.address, *message)


def test_a_bad_address_fails_its_send(node):
    assert isinstance(
        node().send("nowhere", "prefill", "r", {}).exception(PATIENCE), fdcomm.ConfigError
    )


def test_bad_frames_and_a_failing_callback_stop_nothing(node):
    got = []
    receiver = node(on_message=lambda message: got.append(1 / message.body["n"]))
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.connect(str(channel_of(receiver.address, "nodes")))
        for frames in ([b""], [b"[]", b"", b""], [b'{"v":2}'], [b'{"v":1,"type":"chunk"}', b"x"]):
            dealer.send_multipart(frames)
        wait_until(lambda: total(receiver.metrics(), "fdcomm_messages_rejected_total") == 4)
    sender = node()
    for n in (0, 1):
        sender.send(receiver.address, "decode", "r", {"n": n}).result(PATIENCE)
    assert got == [1]


def test_the_trace_names_each_packet_but_no_content(node):
    lines = []
    sender = node(trace=lines.append)
    receiver = node()
    sender.send(
        receiver.address, "decode", "0123456789abcdef" * 2, {"prompt": "private"}, [b"private"]
    ).result(PATIENCE)
    assert lines[:2] == [
        "node   sent  prefill -> decode  decode  01234567; seq 0; 7 bytes follow",
        "node   sent  prefill -> decode  chunk  01234567; seq 1; buffer 0; offset 0",
    ]
    assert lines[-1] == "node   got   node -> node  ack  next 2"


def test_last_words_leave_even_on_a_link_that_is_not_up_yet(ipc, monkeypatch):
    monkeypatch.setattr("fdcomm.splitwise.connector.CLOSE_WAIT", PATIENCE)
    got = []
    with Connector(ipc + "b", got.append), Connector(ipc + "a", got.append) as sender:
        sender.send(ipc + "b", "decode", "r", {})
        sender.close()
        assert [message.request_id for message in got] == ["r"]


FORKS_AND_FORGETS = """
import os, sys
import fdcomm
from fdcomm.splitwise import Connector

address, directory = sys.argv[1:]
connector = Connector(address, lambda message: print("got", message.request_id, flush=True))
connector.send(address, "decode", "before", {}).result(30)
files = os.listdir(directory)
if os.fork() == 0:
    try:
        connector.send(address, "decode", "child", {})
    except fdcomm.Closed as error:
        print(error, flush=True)
    connector.close()
    sys.exit()
assert os.wait()[1] == 0
assert files and os.listdir(directory) == files
connector.send(address, "decode", "after", {}).result(30)
"""


def test_a_forked_child_cannot_use_it_and_exit_leaves_no_files(ipc, ipc_directory):
    result = python("-W", "ignore", "-c", FORKS_AND_FORGETS, ipc, ipc_directory)
    assert result.returncode == 0, result.stderr
    before, refusal, after = result.stdout.splitlines()
    assert (before, after) == ("got before", "got after")
    assert "forked child" in refusal
    assert os.listdir(ipc_directory) == []
