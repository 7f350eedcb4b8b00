"""One request, from a client's first message to its last. The main thread plays both the caller and the engine."""

import threading

import lab

import fdcomm

with lab.address() as address, fdcomm.Server(address, trace=lab.trace) as server:
    with fdcomm.Client(address, trace=lab.trace) as client:
        lab.say("The client learns the engine's mode from a refusal, and its epoch from a status.")
        client.check()
        lab.say(f"Threads: {', '.join(thread.name for thread in threading.enumerate())}")

        stream = client.generate("Say hello", id="a")
        request = server.receive()
        lab.say(f"The engine has the prompt {request.prompt!r}, and takes two steps.")

        server.send([fdcomm.Output("a", "Hello")])
        first = next(stream)
        server.send([fdcomm.Output("a", "!", finish_reason="stop")])
        last = next(stream)
        lab.say(
            f"The caller read {first.text!r}, then {last.text!r} with the finish reason {last.finish_reason!r}."
        )
        assert (first.text, last.text, list(stream)) == ("Hello", "!", [])

    lab.wait_until(lambda: server.metrics()["fdcomm_cache_bytes"] == 0)
    lab.say("The client has left, and the engine's cache is empty.")

lab.finish(
    read={
        "transport/caller_side/receiver.py:Subscriptions.add": "names the stream and sends the submit",
        "transport/engine_side/dispatcher.py:Dispatcher._submit": "opens a log for the request, with a cursor for its reader",
        "transport/engine_side/dispatcher.py:Dispatcher.publish": "appends a step's outputs to their logs",
        "transport/caller_side/receiver.py:Subscriptions.on_out": "accepts only the output that comes next",
    },
    exercise="Close the stream after its first output. Which message goes up, and what does server.cancelled() give?",
)
