"""The engine's process is killed in mid-stream. The caller gets an error; the client lives on."""

import contextlib
import subprocess
import sys
import time

import lab

import fdcomm


def be_the_engine(address):
    """It finishes a request only if the prompt is "finish"."""
    with fdcomm.Server(address, trace=lab.trace) as server:
        while True:
            request = server.receive()
            reason = "stop" if request.prompt == "finish" else None
            server.send([fdcomm.Output(request.id, "one", finish_reason=reason)])


@contextlib.contextmanager
def engine_process(address):
    with subprocess.Popen([sys.executable, __file__, address]) as process:
        try:
            yield process
        finally:
            process.kill()


def is_served(client):
    try:
        client.check()
    except fdcomm.Unavailable:
        return False
    return True


if len(sys.argv) > 1:
    be_the_engine(sys.argv[1])

with lab.address() as address, fdcomm.Client(address, grace=1.0, trace=lab.trace) as client:
    with engine_process(address):
        lab.wait_until(lambda: is_served(client))
        stream = client.generate("go on", id="a")
        next(stream)
    killed_at = time.monotonic()
    lab.say("The engine is killed. The client's grace is 1 s.")
    try:
        next(stream)
    except fdcomm.Unavailable:
        lab.say(f"The caller gets Unavailable after {time.monotonic() - killed_at:.1f} s.")
    else:
        raise AssertionError("a dead engine answered")

    with engine_process(address):
        lab.say("A new engine starts, with a new epoch.")
        lab.wait_until(lambda: is_served(client))
        assert lab.text_of(client.generate("finish", id="b")) == "one"
        lab.say("The same client is served again.")

lab.finish(
    read={
        "transport/channel.py:Monitor.update": "libzmq reports that the link is down",
        "transport/caller_side/health.py:Health.outage": "after the grace, that is an error",
        "transport/caller_side/receiver.py:Receiver.check_epoch": "a new epoch fails what is open",
    },
    exercise="Set grace=10, and start the new engine before reading on. How soon does the stream "
    "fail now, and with what message? Then freeze the engine with SIGSTOP: its socket stays open, "
    "so what notices?",
)
