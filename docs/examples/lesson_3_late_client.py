"""Outputs are made before anyone listens. A later client gets them from the cache, and then the live ones."""

import lab

import fdcomm

with lab.address() as address, fdcomm.Server(address, trace=lab.trace) as server:
    with fdcomm.Client(address, trace=lab.trace) as early:
        with lab.hushed():
            early.check()
        request_id = early.submit("Count", id="a")
    server.receive()
    server.send([fdcomm.Output("a", word) for word in ("one ", "two ", "three ")])
    lab.say("The submitter has gone. The engine made three outputs, and sent none.")

    with fdcomm.Client(address, trace=lab.trace) as late:
        with lab.hushed():
            late.check()
        stream = late.attach(request_id)
        replayed = [next(stream).text for _ in range(3)]
        server.send([fdcomm.Output("a", "four", finish_reason="stop")])
        live = [output.text for output in stream]
        lab.say(
            f"The late client read {''.join(replayed)!r} from the cache and {''.join(live)!r} live."
        )
        assert replayed + live == ["one ", "two ", "three ", "four"]

        tail = "".join(output.text for output in late.attach(request_id, start=2))
        lab.say(f"The finished result is kept. From output 2 it reads {tail!r}.")
        assert tail == "three four"

lab.finish(
    read={
        "transport/engine_side/dispatcher.py:Dispatcher._attach": "a late reader is one more cursor in the log",
        "transport/engine_side/result_cache.py:ResultCache.trim": "a kept log is never trimmed",
        "transport/engine_side/result_cache.py:ResultCache.expire": "it goes result_ttl seconds after its end",
    },
    exercise="Give the Server result_ttl=0.5 and sleep a second before the last attach. Compare the error with "
    "that for an id which never existed. What does the engine remember, to tell them apart?",
)
