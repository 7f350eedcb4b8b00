"""The same engine step in each mode. What callers read is the same; only grouping and addressing differ."""

import contextlib

import lab

import fdcomm


def one_step(mode, owners):
    """`owners` says which client, 0 or 1, makes each request."""
    with lab.address() as address, contextlib.ExitStack() as stack:
        server = stack.enter_context(fdcomm.Server(address, mode))
        clients = [
            stack.enter_context(fdcomm.Client(address, connections=1, trace=outputs_only))
            for _ in range(2)
        ]
        streams = [clients[owner].generate(id=name) for name, owner in owners.items()]
        requests = [server.receive() for _ in streams]
        server.send(
            [
                fdcomm.Output(request.id, request.id.upper(), finish_reason="stop")
                for request in requests
            ]
        )
        assert [next(stream).text for stream in streams] == ["A", "B", "C"]
        if mode == "per-step":
            try:
                clients[1].generate()
            except fdcomm.Busy as error:
                lab.say(f"A second client gets Busy: {error}.")
            else:
                raise AssertionError("a per-step engine took two clients")


def outputs_only(line):
    if "  out  " in line:
        lab.trace(line)


lab.say("per-query: a message for each request.")
one_step("per-query", {"a": 0, "b": 0, "c": 1})
lab.say("per-worker: a message for each client.")
one_step("per-worker", {"a": 0, "b": 0, "c": 1})
lab.say("per-step: one message, so one client.")
one_step("per-step", {"a": 0, "b": 0, "c": 0})

lab.finish(
    read={
        "transport/modes.py:Mode": "a mode is three booleans",
        "transport/engine_side/sender.py:Subscriber._send_outputs": "`batched` decides how much fills a message",
        "transport/engine_side/dispatcher.py:Dispatcher._admit": "`exclusive` turns a second client away",
        "transport/engine_side/result_sockets.py:ResultRoutes.send": "`pushed` picks the socket",
    },
    exercise="A step has 256 requests from 4 clients. Predict each mode's number of messages, then try it.",
)
