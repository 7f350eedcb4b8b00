"""What goes wrong inside a process costs one call, and the next one works."""

import math
import os
import sys
import threading
from types import SimpleNamespace

import pytest
import zmq

import fdcomm
from fdcomm import Output
from fdcomm.transport import channel

from ..engines import count
from ..support import PATIENCE, python, running, text_of


def test_the_cache_holds_none_of_the_engines_own_objects(ipc):
    with fdcomm.Server(ipc) as server, fdcomm.Client(ipc) as client:
        request_id = client.submit("p")
        usage = {"prompt_tokens": 1, "completion_tokens": 1}
        server.send([Output(server.receive(PATIENCE).id, "t", finish_reason="stop", usage=usage)])
        usage["completion_tokens"] = math.nan
        assert list(client.attach(request_id, 1)) == []  # its ending comes in a status
        assert next(client.attach(request_id)).usage["completion_tokens"] == 1


def test_a_report_that_is_not_json_fails_only_its_own_command(ipc):
    with running(count, ipc) as server, fdcomm.Client(ipc) as client:
        server.report(capabilities=[object()], stalled_for=math.nan)
        pytest.raises(fdcomm.EngineError, client.control, "get_payload")
        assert text_of(client.generate("p", max_tokens=1)) == "p0 "


@pytest.fixture
def no_thread_named(monkeypatch):
    """A set of names. The first thread of each that is started fails to."""
    names = set()
    start = threading.Thread.start

    def start_or_fail(thread):
        if thread.name in names:
            names.remove(thread.name)
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_fail)
    return names


def test_a_command_that_gets_no_thread_fails_alone(ipc, no_thread_named):
    with fdcomm.Server(ipc) as server, fdcomm.Client(ipc) as client:
        server.register("answer", lambda: 42)
        no_thread_named.add("fdcomm-command")
        pytest.raises(fdcomm.Overloaded, client.control, "answer")
        assert client.control("answer") == 42


def test_a_first_call_that_gets_no_thread_fails_alone(ipc, no_thread_named):
    with running(count, ipc), fdcomm.Client(ipc) as client, fdcomm.Client(ipc) as never_used_again:
        for each in (client, never_used_again):
            no_thread_named.add("fdcomm-client")
            pytest.raises(fdcomm.Overloaded, each.generate, "p")
        assert text_of(client.generate("p", max_tokens=1)) == "p0 "


def test_a_server_that_gets_no_thread_leaves_nothing(ipc, ipc_directory, no_thread_named):
    no_thread_named.add("fdcomm-server")
    pytest.raises(fdcomm.Overloaded, fdcomm.Server, ipc)
    assert os.listdir(ipc_directory) == []
    fdcomm.Server(ipc).close()


# A real Ctrl-C lands at a random place. This lands one at each function's start in turn.
INTERRUPTED = """
import fdcomm, itertools, sys

def interrupted(action, at):
    calls = itertools.count()
    def trace(frame, event, argument):
        is_a_lock = frame.f_code.co_filename.endswith("threading.py")
        if not is_a_lock and frame.f_code.co_name != "__del__" and next(calls) == at:
            raise KeyboardInterrupt
    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)

with fdcomm.Server(sys.argv[1], "per-query") as server:
    for at in itertools.count(step=3):
        with fdcomm.Client(sys.argv[1], connections=1) as client:
            if not interrupted(lambda: client.control("get_payload"), at):
                break
            assert client.control("get_payload")["mode"] == "per-query"
print(at)
"""


def test_a_ctrl_c_anywhere_in_a_first_call_leaves_a_client_that_works_and_closes(ipc):
    assert int(python("-c", INTERRUPTED, ipc).stdout) > 20


def test_a_context_ends_though_a_ctrl_c_left_one_of_its_sockets_unrecorded(ipc, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr("fdcomm.transport.sockets.Channel", interrupt)
    pytest.raises(KeyboardInterrupt, fdcomm.Server, ipc)


@pytest.mark.parametrize("saved", ["s3cret\n", "s3cret\r\n", " s3cret "])
def test_a_secret_as_it_was_saved_matches_the_clean_one(ipc, saved):
    with running(count, ipc, secret="s3cret"), fdcomm.Client(ipc, secret=saved) as client:
        assert text_of(client.generate("p", max_tokens=1)) == "p0 "


def test_a_blank_secret_does_not_turn_encryption_off(ipc):
    with pytest.raises(fdcomm.ConfigError, match="white space"):
        fdcomm.Server(ipc, secret="\n")


def test_a_tilde_in_an_address_is_the_home_directory(ipc, ipc_directory, monkeypatch):
    monkeypatch.setenv("HOME", ipc_directory)
    with running(count, "ipc://~/engine\n"), fdcomm.Client(ipc) as client:
        assert text_of(client.generate("p", max_tokens=1)) == "p0 "


@pytest.mark.skipif(sys.platform != "linux", reason="abstract sockets are Linux's")
def test_an_abstract_address_makes_no_file(ipc_directory, mode, monkeypatch):
    monkeypatch.chdir(ipc_directory)
    address = f"ipc://@{os.path.basename(ipc_directory)}"
    with running(count, address, mode), fdcomm.Client(address) as client:
        assert text_of(client.generate("p", max_tokens=1)) == "p0 "
        assert os.listdir() == []
        with pytest.raises(fdcomm.ConfigError, match="already in use"):
            fdcomm.Server(address)


def test_a_handshake_far_slower_than_the_links_last_is_given_up_once(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    clock.monotonic = lambda: clock.now
    monkeypatch.setattr(channel, "time", clock)
    unread = []
    events = SimpleNamespace(poll=lambda _: len(unread))
    monitor = channel.Monitor(SimpleNamespace(get_monitor_socket=lambda *_: events))

    def happen(event, then_wait):
        monitor.events = lambda: [(event, 0)]
        monitor.update()
        clock.now += then_wait

    happen(zmq.EVENT_CONNECTED, then_wait=1)
    assert not monitor.give_up_slow_handshake()  # nothing is known of this link yet
    happen(zmq.EVENT_HANDSHAKE_SUCCEEDED, then_wait=60)
    happen(zmq.EVENT_DISCONNECTED, then_wait=0.1)
    happen(zmq.EVENT_CONNECTED, then_wait=2)
    assert not monitor.give_up_slow_handshake()
    clock.now += 1
    unread.append(zmq.EVENT_HANDSHAKE_SUCCEEDED)
    assert not monitor.give_up_slow_handshake()  # it may be this thread that was slow
    unread.clear()
    assert monitor.give_up_slow_handshake()
    assert not monitor.give_up_slow_handshake()


def test_a_sender_never_reads_the_monitor_of_a_link_that_is_down():
    with zmq.Context() as context, context.socket(zmq.PUSH) as socket:
        link = channel.Channel(socket, zmq.PUSH, None, dict.fromkeys(channel.COUNTERS, 0))
        link.lookup = link.monitor = object()  # any use of either raises
        assert link.send(b"a message") is False
