"""Many threads share the way up, and none waits for another."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import zmq

import fdcomm
from fdcomm.limits import BATCH_BYTES, FRAME_MESSAGES
from fdcomm.transport.caller_side.uplink import MOST_FRAMES, WORTH_A_FRAME, Uplink

from ..support import PATIENCE, total, wait_until


class Recorder:
    """In place of a channel."""

    def __init__(self):
        self.frames = []
        self.calls_for_help = []
        self.uplink = Uplink(lambda: self.calls_for_help.append(True))
        self.uplink.channel = self
        self.during_send = lambda: None

    def send(self, frame):
        self.frames.append(frame)
        self.during_send()


def test_messages_left_to_the_io_thread_call_it_once_and_share_a_frame():
    channel = Recorder()
    for _ in range(2):
        for message in (b"a", b"b"):
            channel.uplink.post(message)
            channel.uplink.flush_soon()
        channel.uplink.flush()
    assert channel.frames == [b"a\nb", b"a\nb"]
    assert len(channel.calls_for_help) == 2


def test_enough_messages_for_a_frame_do_not_wait_for_the_io_thread():
    channel = Recorder()
    for _ in range(WORTH_A_FRAME):
        assert channel.frames == []
        channel.uplink.post(b"a")
        channel.uplink.flush_soon()
    assert [frame.count(b"a") for frame in channel.frames] == [WORTH_A_FRAME]


def test_a_thread_that_finds_the_socket_taken_leaves_its_message_to_the_holder():
    channel = Recorder()
    sending = threading.Event()
    others_have_left = threading.Event()
    channel.during_send = lambda: sending.set() or others_have_left.wait(PATIENCE)
    channel.uplink.post(b"first")
    with ThreadPoolExecutor(1) as pool:
        holder = pool.submit(channel.uplink.flush)
        assert sending.wait(PATIENCE)
        for message in (b"second", b"third"):
            channel.uplink.post(message)
            channel.uplink.flush()
        assert channel.frames == [b"first"]
        others_have_left.set()
        holder.result(PATIENCE)
    assert channel.frames == [b"first", b"second\nthird"]


def test_a_large_message_travels_alone():
    channel = Recorder()
    messages = [b"a", b"b" * BATCH_BYTES, b"c" * (BATCH_BYTES + 1), b"d"]
    for message in messages:
        channel.uplink.post(message)
    channel.uplink.flush()
    assert channel.frames == messages


def test_a_frame_holds_no_more_messages_than_the_engine_reads():
    channel = Recorder()
    for _ in range(FRAME_MESSAGES + 1):
        channel.uplink.post(b"x")
    channel.uplink.flush()
    assert [frame.count(b"x") for frame in channel.frames] == [FRAME_MESSAGES, 1]


def test_a_ctrl_c_just_after_the_lock_is_taken_leaves_it_free():
    channel = Recorder()
    lock = channel.uplink.lock

    def interrupted(blocking):
        lock.acquire()
        raise KeyboardInterrupt

    channel.uplink.lock = SimpleNamespace(acquire=interrupted, release=lock.release)
    channel.uplink.post(b"x")
    with pytest.raises(KeyboardInterrupt):
        channel.uplink.flush()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lock.acquire, blocking=False).result(PATIENCE)


def test_the_goodbye_does_not_wait_for_a_slow_callback(ipc):
    released = threading.Event()
    with fdcomm.Server(ipc, lease=600) as server, fdcomm.Client(ipc) as client, ThreadPoolExecutor(
        1
    ) as pool:
        stream = client.generate("p", on_outputs=lambda outputs: released.wait(2 * PATIENCE))
        assert server.receive(PATIENCE).id == stream.id
        pool.submit(client.close)
        assert wait_until(server.cancelled, "the abort") == [stream.id]
        released.set()


def test_a_sender_that_others_keep_busy_hands_over_to_the_io_thread():
    channel = Recorder()
    channel.during_send = lambda: channel.uplink.post(b"more")
    channel.uplink.post(b"mine")
    channel.uplink.flush()
    assert (len(channel.frames), channel.calls_for_help) == (MOST_FRAMES, [True])


def test_closing_sends_what_was_posted_and_nothing_later():
    channel = Recorder()
    channel.uplink.post(b"bye")
    channel.uplink.detach()
    channel.uplink.post(b"late")
    channel.uplink.flush()
    assert channel.frames == [b"bye"]


def test_the_engine_reads_each_good_line_of_a_frame_up_to_the_limit(ipc):
    with fdcomm.Server(ipc, "per-query") as server, zmq.Context() as context:  # noqa: SIM117
        with context.socket(zmq.PUSH) as up, context.socket(zmq.DEALER) as down:
            up.linger = 0
            down.linger = 0
            down.identity = b"me"
            up.connect(f"{ipc}.requests")
            down.connect(f"{ipc}.results")
            numbers = iter(range(10**6))

            def line(**fields):
                return json.dumps(
                    {"v": 1, "from": "me", "n": next(numbers), "mode": "per-query", **fields}
                )

            wait_until(
                lambda: up.send_string(line(type="sync", epoch="", want={})) or down.poll(100),
                "a status",
            )
            epoch = down.recv_json()["epoch"]
            a, b, c, d = (
                line(type="submit", epoch=epoch, stream=f"{name}#1", limit=1, request={})
                for name in "abcd"
            )
            up.send_string("\n".join([a, "garbage", b, ""]))
            up.send_string('{"v":0}\n' * 100_000 + c)
            up.send_string(d)
            assert [server.receive(PATIENCE).id for _ in range(3)] == ["a", "b", "d"]
            assert total(server.metrics(), "fdcomm_messages_rejected_total") == 2
