"""One request, from a client's first message to its last.

The main thread plays both the caller and the engine.
"""

import threading

import lab

import fdcomm

with lab.address() as address, fdcomm.Server(address, trace=lab.trace) as server:
    with fdcomm.Client(address, trace=lab.trace) as client:
        lab.say("The client learns the engine's mode from a refusal, and its epoch from a status.")
        client.check()
        thread_names = [thread.name for thread in threading.enumerate()]
        lab.say(f"Threads: {', '.join(thread_names)}")

        stream = client.generate("Say hello", id="a")
        request = server.receive()
        lab.say(f"The engine has the prompt {request.prompt!r}, and takes two steps.")

        server.send([fdcomm.Output("a", "Hello")])
        first = next(stream)
        server.send([fdcomm.Output("a", "!", finish_reason="stop")])
        last = next(stream)
        lab.say(f"The caller read {first.text!r}, then {last.text!r} with its finish reason.")
        assert first.text + last.text == "Hello!"
        assert last.finish_reason == "stop"

    lab.wait_until(lambda: server.metrics()["fdcomm_cache_bytes"] == 0)
    lab.say("The client has left, and the engine's cache is empty.")

lab.finish(
    read={
        "transport/caller_side/receiver.py:Receiver.open": "names the stream and sends the submit",
        "transport/engine_side/dispatcher.py:Dispatcher.on_submit": "opens a log and a cursor",
        "transport/engine_side/dispatcher.py:Dispatcher.publish": "appends a step to the logs",
        "transport/caller_side/receiver.py:Receiver.on_out": "accepts only the next output",
    },
    exercise="After the first output, call stream.close() and print "
    "lab.wait_until(server.cancelled), in place of the second step. Which message goes up, what is "
    "printed, and why must you wait for it?",
)
