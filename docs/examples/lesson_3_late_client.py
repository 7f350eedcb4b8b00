"""Outputs are made before anyone listens. A later client gets those, and then the live ones."""

import lab

import fdcomm

with lab.address() as address, fdcomm.Server(address, trace=lab.trace) as server:
    with fdcomm.Client(address, trace=lab.trace) as early:
        lab.connect(early)
        request_id = early.submit("Count", id="a")
    server.receive()
    server.send([fdcomm.Output("a", word) for word in ("one ", "two ", "three ")])
    lab.say("The submitter has gone. The engine made three outputs, and sent none.")

    with fdcomm.Client(address, trace=lab.trace) as late:
        lab.connect(late)
        stream = late.attach(request_id)
        replayed = lab.text_of(next(stream) for _ in range(3))
        server.send([fdcomm.Output("a", "four", finish_reason="stop")])
        live = lab.text_of(stream)
        lab.say(f"The late client read {replayed!r} from the cache and {live!r} live.")
        assert replayed + live == "one two three four"

        tail = lab.text_of(late.attach(request_id, start=2))
        lab.say(f"The finished result is kept. From output 2 it reads {tail!r}.")
        assert tail == "three four"

lab.finish(
    read={
        "transport/engine_side/dispatcher.py:Dispatcher.attach": "a late reader is a new cursor",
        "transport/engine_side/cache.py:ResultCache.trim": "a kept log is never trimmed",
        "transport/engine_side/cache.py:ResultCache.expire": "it goes after result_ttl",
    },
    exercise="Give the Server result_ttl=0.5, and sleep two seconds before the last attach. "
    "Compare the error with that for an id which never existed. What does the engine remember, to "
    "tell them apart?",
)
