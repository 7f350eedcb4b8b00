"""An engine that has its own loop, wired to `Server` alone. It works with a PARTS=transport copy.

    python docs/examples/existing_loop.py ipc:///tmp/countdown
    python -m fdcomm complete --connect ipc:///tmp/countdown 10

There is no Runner here, so max_tokens, stop strings and usage are the loop's to honour. This one
honours only max_tokens.
"""

import contextlib
import signal
import sys
import time

import fdcomm


class Countdown:
    """Stands for the engine that you have. It knows nothing of fdcomm."""

    def __init__(self):
        self.jobs = {}  # a job's name, and the numbers that it has yet to say

    def start(self, name, number, most_steps):
        numbers = list(range(number, -1, -1))
        self.jobs[name] = numbers[:most_steps]

    def step(self):
        """For each job: its name, its next number, and whether that is its last."""
        time.sleep(0.005)
        results = []
        for name, numbers in list(self.jobs.items()):
            number = numbers.pop(0)
            results.append((name, number, not numbers))
            if not numbers:
                del self.jobs[name]
        return results


def admit(server, engine, request):
    if not request.prompt.isdecimal() or len(request.prompt) > 5:
        error = fdcomm.InvalidRequest("the prompt must be a number below 100000", "prompt")
        server.send([fdcomm.Output(request.id, error=error)])
    elif request.max_tokens == 0:
        server.send([fdcomm.Output(request.id, finish_reason="length")])
    else:
        engine.start(request.id, int(request.prompt), request.max_tokens)


def as_output(name, number, is_last):
    output = fdcomm.Output(name, f"{number} ")
    if number == 0:
        output.finish_reason = "stop"
    elif is_last:
        output.finish_reason = "length"
    return output


def serve(server, engine):
    while True:
        # Wait for a request only when there is nothing else to do.
        while request := server.receive(timeout=0 if engine.jobs else 1):
            admit(server, engine, request)
        for request_id in server.cancelled():
            engine.jobs.pop(request_id, None)
        server.send([as_output(*result) for result in engine.step()])


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), fdcomm.Server(sys.argv[1]) as server:
        print("the engine is ready at", server.address, flush=True)
        serve(server, Countdown())
