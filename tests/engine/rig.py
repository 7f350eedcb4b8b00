"""What the engine's tests share."""

import contextlib
import queue
import tempfile
import threading

import fdcomm
from fdcomm.rows import output_of

from ..outputs import merged
from ..support import PATIENCE, running, serving, wait_until

CHAT = "/v1/chat/completions"


@contextlib.contextmanager
def over_http(engine, **arguments):
    """The engine behind an endpoint, all in this process. Yields an `Http`."""
    with tempfile.TemporaryDirectory(prefix="fd-", dir="/tmp") as directory:
        address = f"ipc://{directory}/engine"
        client = fdcomm.Client(address, connect_timeout=PATIENCE)
        pipeline = fdcomm.Pipeline(client, trust_request_chat_template=True)
        with running(engine, address, **arguments), client, serving(pipeline) as http:
            yield http


class Desk:
    """Stands in for a Server, so that a test decides what waits when the runner looks."""

    def __init__(self):
        self.waiting = queue.Queue()
        self.given_up = queue.Queue()
        self.outputs = []
        self.figures = {}

    def put(self, *prompts, **fields):
        """Each request's id is its prompt."""
        for prompt in prompts:
            self.waiting.put(fdcomm.Request(prompt, prompt, **fields))

    def ending(self, request_id):
        def find():
            mine = [output for output in self.outputs if output.request_id == request_id]
            return [output for output in mine if output.finish_reason or output.error]

        [ending] = wait_until(find, f"the end of {request_id}")
        return ending

    @contextlib.contextmanager
    def running(self, engine, **arguments):
        runner = fdcomm.Runner(self, engine, **arguments)
        thread = threading.Thread(target=runner.run, daemon=True)
        thread.start()
        try:
            yield runner
        finally:
            runner.stop()
            self.waiting.put(None)  # ends an idle wait
            thread.join(PATIENCE)
        assert not thread.is_alive(), "the runner didn't stop"

    # What the runner calls

    def receive(self, timeout=None):
        with contextlib.suppress(queue.Empty):
            return self.waiting.get(timeout=timeout)

    def send_rows(self, step):
        self.outputs += [output_of(row, request_id) for request_id, row in step]

    def cancelled(self):
        return [self.given_up.get() for _ in range(self.given_up.qsize())]

    def report(self, **figures):
        self.figures.update(figures)

    def drain(self):
        return False


def answer(engine, threads=None, **fields):
    """All the outputs of one request, merged."""
    desk = Desk()
    desk.put("a", **fields)
    with desk.running(engine, threads=threads):
        desk.ending("a")
    return merged(desk.outputs)
