"""An engine that has its own loop, wired to `Server` alone. It works with a PARTS=transport copy.

    python docs/examples/existing_loop.py ipc:///tmp/countdown
    python -m fdcomm complete --connect ipc:///tmp/countdown 10

There is no Runner here, so max_tokens, stop strings and usage are the loop's to honour. It does the first.
"""

import contextlib
import signal
import sys
import time

import fdcomm


class Countdown:
    """Stands for the engine that you have. It knows nothing of fdcomm."""

    def __init__(self):
        self.jobs = {}

    def start(self, name, number, most_steps):
        self.jobs[name] = list(range(number, -1, -1)[:most_steps])

    def step(self):
        time.sleep(0.005)
        results = [(name, numbers.pop(0), not numbers) for name, numbers in self.jobs.items()]
        self.jobs = {name: numbers for name, numbers in self.jobs.items() if numbers}
        return results


def admit(server, engine, request):
    if not (request.prompt.isdecimal() and len(request.prompt) <= 5):
        error = fdcomm.InvalidRequest("the prompt must be a number below 100000", "prompt")
        server.send([fdcomm.Output(request.id, error=error)])
    elif request.max_tokens == 0:
        server.send([fdcomm.Output(request.id, finish_reason="length")])
    else:
        engine.start(request.id, int(request.prompt), request.max_tokens)


def serve(server, engine):
    while True:
        # Wait for a request only when there is nothing else to do.
        while request := server.receive(timeout=0 if engine.jobs else 1):
            admit(server, engine, request)
        for request_id in server.cancelled():
            engine.jobs.pop(request_id, None)
        server.send(
            fdcomm.Output(
                name,
                f"{number} ",
                finish_reason="stop" if number == 0 else "length" if last else None,
            )
            for name, number, last in engine.step()
        )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), fdcomm.Server(sys.argv[1]) as server:
        print("the engine is ready at", server.address, flush=True)
        serve(server, Countdown())
