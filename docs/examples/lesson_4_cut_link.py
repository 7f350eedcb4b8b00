"""The connection breaks with the last output inside it. No later output can reveal that gap, but a status does."""

import contextlib
import select
import socket
import threading

import lab

import fdcomm

has_cut = threading.Event()


def cable(near_path, far_path):
    """Relay one Unix socket to another. The first time that it sees "three", it hangs up."""

    def relay(listener):
        while True:
            with contextlib.suppress(OSError), listener.accept()[0] as near, socket.socket(
                socket.AF_UNIX
            ) as far:
                far.connect(far_path)
                carry(near, far)

    threading.Thread(
        target=relay, args=[socket.create_server(near_path, family=socket.AF_UNIX)], daemon=True
    ).start()


def carry(near, far):
    while True:
        for source in select.select([near, far], [], [])[0]:
            data = source.recv(65536)
            if not data:
                return
            if b'"three"' in data and not has_cut.is_set():
                has_cut.set()
                lab.say("The cable swallows the last output, and breaks.")
                return
            (far if source is near else near).sendall(data)


with lab.address() as address, fdcomm.Server(address, "per-step", trace=lab.trace) as server:
    path = address[len("ipc://") :]
    for channel in ("requests", "results"):
        cable(f"{path}-cable.{channel}", f"{path}.{channel}")

    with fdcomm.Client(f"{address}-cable", trace=lab.trace) as client:
        with lab.hushed():
            client.check()
        stream = client.generate("Count", id="a")
        server.receive()
        server.send([fdcomm.Output("a", "one "), fdcomm.Output("a", "two ")])
        text = next(stream).text + next(stream).text
        server.send([fdcomm.Output("a", "three", finish_reason="stop")])
        text += "".join(output.text for output in stream)
        lab.say(f"The caller read {text!r}, and saw no error.")
        assert text == "one two three" and has_cut.is_set()

lab.finish(
    read={
        "transport/caller_side/session.py:Connection._on_new_links": "a link that comes back causes a sync",
        "transport/caller_side/receiver.py:Subscriptions.on_status": "sent > next means a loss, so the client asks for a redo",
        "transport/engine_side/dispatcher.py:Dispatcher._sync": "the engine moves the cursor back",
    },
    exercise="Make the cable lose the submit, by looking for the prompt. Which field of the status repairs that, "
    "and why can't the request run twice?",
)
