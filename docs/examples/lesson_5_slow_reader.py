"""One caller stops reading. Its outputs wait in the engine's cache, and the other's flow."""

import lab

import fdcomm


def eight_outputs(request_id):
    outputs = [fdcomm.Output(request_id, str(number)) for number in range(8)]
    outputs[-1].finish_reason = "stop"
    return outputs


with lab.address() as address, fdcomm.Server(address, trace=lab.trace) as server:
    lab.say("Two requests share a client whose window is four outputs.")
    with fdcomm.Client(address, window=4, trace=lab.trace) as client:
        lab.connect(client)
        slow = client.generate(id="slow")
        fast = client.generate(id="fast")
        server.receive()
        server.receive()
        lab.say("The engine makes eight outputs for each. Only one caller reads.")
        server.send(eight_outputs("slow") + eight_outputs("fast"))

        assert lab.text_of(fast) == "01234567"
        waiting = server.metrics()["fdcomm_cached_requests"]
        lab.say(f"The fast reader is done. {waiting} request still has outputs in the cache.")
        assert waiting == 1

        assert lab.text_of(slow) == "01234567"
        lab.say("The slow reader has caught up, with nothing lost.")

lab.finish(
    read={
        "transport/caller_side/stream.py:Reader.needs_room": "when to move the limit",
        "transport/engine_side/cache.py:Cursor.take": "nothing at or past the limit is sent",
        "transport/engine_side/cache.py:ResultCache.make_room": "who fails, over the budget",
    },
    exercise="Give the Server cache_bytes=20000, and send the slow request 1,000 outputs with no "
    "finish reason. Who gets which error, and how does the engine learn that it can stop?",
)
