"""An engine that has its own loop, wired to `Server` alone. It works with a PARTS=transport copy.

    python docs/examples/existing_loop.py ipc://$HOME/.fdcomm-countdown
    python -m fdcomm complete --connect ipc://$HOME/.fdcomm-countdown 10

There is no Runner here, so the loop honours `max_tokens`, `stop` and `echo` itself. It reports the
one option that it reads, and an endpoint then refuses any other.
"""

import contextlib
import logging
import signal
import sys
import time

import fdcomm


class Countdown:
    """Stands for the engine that you have. It knows nothing of fdcomm."""

    def __init__(self):
        self.jobs = {}  # a job's name, and the numbers that it has yet to say

    def start(self, name, number, stride):
        self.jobs[name] = range(number, -1, -stride)

    def step(self):
        """For each job: its name, its next text, and whether that is its last."""
        time.sleep(0.005)
        results = []
        for name, numbers in self.jobs.items():
            results.append((name, f"{numbers[0]} ", len(numbers) == 1))
            self.jobs[name] = numbers[1:]
        return results

    def forget(self, name):
        self.jobs.pop(name, None)


class Reply:
    """Applies a request's fields to the engine's text."""

    def __init__(self, request):
        self.request = request
        self.stops = [stop for stop in request.stop if stop]
        self.tokens = 0
        self.unsent = ""

    def output(self, text, is_last):
        output = fdcomm.Output(self.request.id)
        if self.request.echo and self.tokens == 0:
            output.prompt = {"text": self.request.prompt}
        self.tokens += bool(text)
        text = self.unsent + text
        matches = [text.index(stop) for stop in self.stops if stop in text]
        if matches or is_last:
            output.finish_reason = "stop"
        elif self.tokens == self.request.max_tokens:
            output.finish_reason = "length"

        if output.finish_reason:
            end = min(matches, default=len(text))
            output.usage = {"prompt_tokens": 1, "completion_tokens": self.tokens}
        else:  # hold back as much as could be the start of a stop string
            end = max(len(text) + 1 - max(map(len, self.stops), default=1), 0)
        output.text = text[:end]
        self.unsent = text[end:]
        return output


def admit(server, engine, replies, request):
    stride = request.options.get("stride", 1)
    if not request.prompt.isdecimal() or len(request.prompt) > 5:
        error = fdcomm.InvalidRequest("the prompt must be a number below 100000", "prompt")
        server.send([fdcomm.Output(request.id, error=error)])
    elif type(stride) is not int or stride < 1:
        error = fdcomm.InvalidRequest("stride must be an integer, 1 or more", "stride")
        server.send([fdcomm.Output(request.id, error=error)])
    elif request.max_tokens == 0:
        server.send([Reply(request).output("", is_last=False)])
    else:
        engine.start(request.id, int(request.prompt), stride)
        replies[request.id] = Reply(request)


def step(engine, replies):
    try:
        return [replies[name].output(text, is_last) for name, text, is_last in engine.step()]
    except Exception:
        # Only the log gets the exception's text, which may quote any prompt of the batch.
        logging.exception("a step failed")
        error = fdcomm.EngineError("the engine failed: see its log")
        return [fdcomm.Output(name, error=error) for name in replies]


def forget(engine, replies, request_id):
    engine.forget(request_id)
    replies.pop(request_id, None)


def serve(server, engine):
    server.report(capabilities=["stride"])
    replies = {}
    while True:
        # Wait for a request only when there is nothing else to do.
        while request := server.receive(timeout=0 if replies else 1):
            admit(server, engine, replies, request)
        for request_id in server.cancelled():
            forget(engine, replies, request_id)
        outputs = step(engine, replies)
        server.send(outputs)
        for output in outputs:
            if output.finish_reason or output.error:
                forget(engine, replies, output.request_id)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), fdcomm.Server(sys.argv[1]) as server:
        print("the engine is ready at", server.address, flush=True)
        serve(server, Countdown())
