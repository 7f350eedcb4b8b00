"""The same step in each mode. Callers read the same outputs, in different messages."""

import contextlib
import re

import lab

import fdcomm


def trace_outputs(name):
    """A trace that shows only outputs, and calls its client by this name."""

    def trace(line):
        if "  out  " in line:
            lab.trace(re.sub(r"client-\S+", name, line))

    return trace


def one_step(mode, owners):
    """`owners` maps a request's id to the name of the client that makes it."""
    with lab.address() as address, contextlib.ExitStack() as stack:
        server = stack.enter_context(fdcomm.Server(address, mode))
        clients = {}
        for name in ("client1", "client2"):
            client = fdcomm.Client(address, connections=1, trace=trace_outputs(name))
            clients[name] = stack.enter_context(client)

        streams = [clients[owner].generate(id=request_id) for request_id, owner in owners.items()]
        batch = [server.receive() for _ in streams]
        server.send([fdcomm.Output(request.id, "hi", finish_reason="stop") for request in batch])
        for stream in streams:
            assert lab.text_of(stream) == "hi"

        if mode == "per-step":
            try:
                clients["client2"].generate()
            except fdcomm.Busy as error:
                lab.say(f"A second client gets Busy: {error}.")
            else:
                raise AssertionError("a per-step engine took two clients")


lab.say("per-query: a message for each request.")
one_step("per-query", {"a": "client1", "b": "client1", "c": "client2"})
lab.say("per-worker: a message for each client.")
one_step("per-worker", {"a": "client1", "b": "client1", "c": "client2"})
lab.say("per-step: one message, so one client.")
one_step("per-step", {"a": "client1", "b": "client1", "c": "client1"})

lab.finish(
    read={
        "transport/modes.py:send_per_query": "a run is a message, on the ROUTER",
        "transport/modes.py:send_per_step": "a step is a message",
        "transport/modes.py:send_per_worker": "each client has a PUSH of its own",
        "transport/engine_side/dispatcher.py:Dispatcher.send_outputs": "hands the runs to the mode",
    },
    exercise="A step has 256 requests. They come from 4 clients, or in per-step mode from one. "
    "Predict each mode's number of messages, then try it.",
)
