"""The connection breaks with the last output inside it. Only a status can reveal that gap."""

import contextlib
import select
import socket
import threading

import lab

import fdcomm

CUT_AT = b'"three"'
has_cut = threading.Event()


def lay_cable(near_path, far_path):
    """Relay one Unix socket to another. The first time that it sees CUT_AT, it hangs up."""
    listener = socket.create_server(near_path, family=socket.AF_UNIX)
    threading.Thread(target=relay, args=[listener, far_path], daemon=True).start()


def relay(listener, far_path):
    while True:
        near, _ = listener.accept()
        with contextlib.suppress(OSError), near, socket.socket(socket.AF_UNIX) as far:
            far.connect(far_path)
            carry(near, far)


def carry(near, far):
    while True:
        readable, _, _ = select.select([near, far], [], [])
        for source in readable:
            data = source.recv(65536)
            if not data:
                return
            if CUT_AT in data and not has_cut.is_set():
                has_cut.set()
                lab.say(f"The cable swallows {CUT_AT.decode()}, and breaks.")
                return
            destination = far if source is near else near
            destination.sendall(data)


with lab.address() as address, fdcomm.Server(address, "per-step", trace=lab.trace) as server:
    path = address[len("ipc://") :]
    for channel in ("requests", "results"):
        lay_cable(f"{path}-cable.{channel}", f"{path}.{channel}")

    with fdcomm.Client(f"{address}-cable", trace=lab.trace) as client:
        lab.connect(client)
        stream = client.generate("Count", id="a")
        server.receive()
        server.send([fdcomm.Output("a", "one "), fdcomm.Output("a", "two ")])
        text = next(stream).text + next(stream).text
        server.send([fdcomm.Output("a", "three", finish_reason="stop")])
        text += lab.text_of(stream)
        lab.say(f"The caller read {text!r}, and saw no error.")
        assert text == "one two three"
        assert has_cut.is_set()

lab.finish(
    read={
        "transport/caller_side/session.py:Session._on_new_links": "a new link causes a sync",
        "transport/caller_side/receiver.py:Receiver.repair": "sent > next calls for a redo",
        "transport/engine_side/dispatcher.py:Dispatcher.redo": "the engine moves the cursor back",
    },
    exercise="Make the cable lose the submit, by setting CUT_AT to the prompt. Which field of the "
    "status repairs that, and why can't the request run twice?",
)
