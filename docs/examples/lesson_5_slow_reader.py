"""One caller stops reading. Its outputs wait in the engine's cache, and the other caller isn't held up."""

import lab

import fdcomm


def eight_outputs(request_id):
    return [
        fdcomm.Output(request_id, str(at), finish_reason="stop" if at == 7 else None)
        for at in range(8)
    ]


with lab.address() as address, fdcomm.Server(address, trace=lab.trace) as server:
    lab.say("Two requests share a client whose window is four outputs.")
    with fdcomm.Client(address, window=4, trace=lab.trace) as client:
        with lab.hushed():
            client.check()
        slow, fast = client.generate(id="slow"), client.generate(id="fast")
        requests = [server.receive(), server.receive()]
        lab.say("The engine makes eight outputs for each. Only one caller reads.")
        server.send([output for request in requests for output in eight_outputs(request.id)])

        assert "".join(output.text for output in fast) == "01234567"
        waiting = server.metrics()["fdcomm_cached_requests"]
        lab.say(f"The fast reader is done. {waiting} request still has outputs in the cache.")
        assert waiting == 1

        assert "".join(output.text for output in slow) == "01234567"
        lab.say("The slow reader has caught up, with nothing lost.")

lab.finish(
    read={
        "transport/caller_side/receiver.py:Subscriptions.sync": "limit is what the reader has consumed, plus the window",
        "transport/engine_side/sender.py:Subscriber._send_outputs": "nothing at or past the limit is sent",
        "transport/engine_side/result_cache.py:ResultCache.make_room": "over budget, the request with the most unread fails",
    },
    exercise="Give the Server cache_bytes=20000, and send the slow request 1,000 outputs. Who gets which error, "
    "and how does the engine learn that it can stop?",
)
