"""`close()` and `fork`.

Each case is a script in a process of its own, where every thread and descriptor is known.
"""

import signal

import pytest

from .rig import cases, one_mode

TOOLS = """
import os, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
from tests.engines import counted
from tests.faults import proc
from tests.support import freeze, text_of, wait_until

def census():
    return proc.threads(os.getpid()), len(proc.descriptors(os.getpid()))

def close_under(party, *waits):
    '''Close from several threads at once, and again. Every wait must end with Closed.'''
    with ThreadPoolExecutor(len(waits) + 3) as pool:
        waiters = [pool.submit(wait) for wait in waits]
        time.sleep(0.2)  # for them to block, though the result must be the same if they haven't
        began = time.monotonic()
        for closer in [pool.submit(party.close) for _ in range(3)]:
            closer.result()
        party.close()
        print("closed in", time.monotonic() - began, flush=True)
        for waiter in waiters:
            assert isinstance(waiter.exception(30), fdcomm.Closed), waiter.exception()
    wait_until(lambda: census() == before, "threads and descriptors to go")

before = census()
"""


def assert_closes(rig, script):
    assert script.wait() == 0
    rig.took(float(script.wait_for(r"closed in (\S+)")[1]), 2, "close() returns")


@one_mode("per-query")
def test_client_with_no_engine_closes_and_wakes_its_waiters(rig):
    source = """
client = fdcomm.Client(client.address, connect_timeout=60)
close_under(
    client,
    lambda: client.generate("a"),
    lambda: client.submit("b"),
    lambda: client.control("get_payload"),
)
"""
    assert_closes(rig, rig.script(TOOLS + source))
    assert rig.files() == []


@one_mode("per-worker")
def test_client_with_unsent_data_closes_and_wakes_its_readers(rig):
    rig.shrink(grace=60)
    engine = rig.engine()
    files = rig.files()
    source = f"""
stream = client.generate("a")
next(stream)
freeze({engine.pid})

def send_much():
    client.generate("big" * 2**20).wait()

close_under(client, stream.wait, send_much, send_much, send_much)
"""
    assert_closes(rig, rig.script(TOOLS + source))
    assert rig.files() == files


@one_mode("per-query")
def test_server_with_unsent_data_closes_and_wakes_its_receivers(rig):
    source = f"""
server = fdcomm.Server(client.address, {rig.mode!r})
print("bound", flush=True)
request = server.receive()
print("received", flush=True)
wait_until(lambda: os.path.exists({str(rig.directory / "slow")!r}))
server.send([fdcomm.Output(request.id, "x" * 65536)] * 500)
server.send([fdcomm.Output(request.id, finish_reason="stop")])
close_under(server, server.receive, server.receive)
"""
    server = rig.script(TOOLS + source)
    server.wait_for("bound")
    rig.shrink(grace=0.5)
    reader = rig.script("client.generate('a').wait()")
    server.wait_for("received")
    reader.signal(signal.SIGSTOP)
    (rig.directory / "slow").touch()
    assert_closes(rig, server)
    reader.signal(signal.SIGCONT)
    assert reader.wait() == 1
    assert "Unavailable" in reader.output
    assert rig.files() == []


@one_mode("per-worker")
def test_process_that_never_closes_its_client_exits_and_its_work_is_aborted(rig):
    rig.shrink(lease=600)
    rig.engine()
    files = rig.files()
    assert rig.script("stream = client.generate('left'); next(stream)").wait() == 0
    rig.wait_for("removed", "left", timeout=20)
    assert rig.files() == files


FORK = """
def read(prompt):
    assert text_of(client.generate(prompt, max_tokens=30)) == counted(prompt, 30)

def fork(work):
    pid = os.fork()
    if pid == 0:
        work()
        sys.exit(0)  # through atexit, which must leave the parent's sockets alone
    return pid

def succeeded(pid):
    return os.waitpid(pid, 0)[1] == 0

read("before")
"""


@cases("mode", ["per-worker"], full=["per-query", "per-worker"])
def test_parent_and_forked_children_each_get_their_own_replies(rig):
    rig.engine()
    files = rig.files()
    source = """
across = client.generate("across", max_tokens=300)
children = [fork(lambda: read(f"child{number}-")) for number in range(2)]
read("during")
assert all(map(succeeded, children))
assert text_of(across) == counted("across", 300)
read("after")
"""
    assert rig.script(TOOLS + FORK + source).wait() == 0
    prompts = ["before", "across", "child0-", "child1-", "during", "after"]
    assert sorted(rig.journal("added")) == sorted(prompts)
    assert rig.files() == files


@pytest.mark.parametrize("mode", ["per-step"])
def test_forked_child_of_a_per_step_client_is_busy_and_then_takes_over(rig):
    rig.engine()
    source = """
def is_busy():
    try:
        read("child")
    except fdcomm.Busy:
        return True

def take_over():
    assert is_busy()
    os.write(tell, b"!")
    wait_until(lambda: not is_busy())

told, tell = os.pipe()
child = fork(take_over)
os.close(tell)
assert os.read(told, 1)
read("still")
client.close()
assert succeeded(child)
"""
    assert rig.script(TOOLS + FORK + source).wait() == 0
    assert rig.journal("added") == ["before", "still", "child"]
