"""Trials of one link, with a fresh process at each end.

The ends are functions in `fdcomm_ends`, `fastdeploy_ends` and `zmq_ends`. The source runs until it
is stopped. The reader does the timing, checks what came and returns the figures.
"""

import contextlib
import random
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path

from ..support import free_port
from .processes import PATIENCE, Contender, Tree, say_ready, wait_until
from .work import Failed, check_texts


@contextlib.contextmanager
def _place():
    """What both ends make their addresses from."""
    with tempfile.TemporaryDirectory(prefix="bench-link-", dir="/tmp") as directory:
        yield {"directory": directory, "ports": [free_port(), free_port()]}


def between(source, reader, **settings):
    with _place() as place, Contender.calling(source, **place, **settings) as first:
        first.ready()
        with Contender.calling(reader, **place, **settings) as second:
            return second.result()


def idle(source, seconds, **settings):
    with _place() as place, Contender.calling(source, **place, **settings) as server:
        return Tree(server.ready().pid).idle(seconds)


# The timing is written once, so that it is the same for every contender.


def time_outputs(generate, streams, tokens):
    """`generate(tokens)` runs all the streams to their ends, and returns the texts of each."""
    generate(2)  # connect, and warm up
    start = time.perf_counter()
    texts = generate(tokens)
    seconds = time.perf_counter() - start
    check_texts(["".join(each) for each in texts], streams, tokens)
    return {"outputs_per_s": streams * tokens / seconds}


def time_attaches(attach, ids, tokens):
    """`attach(id)` yields the texts of a finished request. The first id is for connecting."""
    pauses = random.Random(0)
    waits = []
    texts = []
    for request_id in ids:
        time.sleep(
            pauses.uniform(0.001, 0.003)
        )  # or we would fall into step with a peer that polls
        start = time.perf_counter()
        replay = attach(request_id)
        first = next(replay)
        waits.append(time.perf_counter() - start)
        texts.append(first + "".join(replay))
    check_texts(texts, len(ids), tokens)
    return {"attach_us": statistics.median(waits[1:]) * 1e6}


def kv_bytes(size):
    return random.Random(0).randbytes(size)


def send_in_turn(send, directory, count):
    """`send(0)` connects. Once the reader has that, note the time and send the others."""
    say_ready()
    wait_until(Path(directory, "listening").exists, "the reader")
    send(0)
    wait_until(Path(directory, "connected").exists, "the first message to arrive")
    Path(directory, "start").write_text(
        repr(time.monotonic())
    )  # one clock for all of Linux's processes
    for number in range(1, count + 1):
        send(number)
    signal.pause()


class Arrivals:
    """The reader's side of `send_in_turn`. Any thread may call `take`."""

    STRIDE = (
        4099  # bytes between those checked while the clock runs; the last buffer is checked whole
    )

    def __init__(self, directory, count, size):
        self._directory = Path(directory)
        self._count = count
        self._expected = kv_bytes(size)
        self._sample = self._expected[:: self.STRIDE]
        self._right = []  # for each arrival its number, or -1 if its bytes were wrong
        self._last = None
        self._ended = threading.Event()

    def listening(self):
        (self._directory / "listening").touch()

    def take(self, number, buffer=b""):
        whole = len(buffer) == len(self._expected) and bytes(buffer[:: self.STRIDE]) == self._sample
        self._right.append(number if whole else -1)
        if number == 0:
            (self._directory / "connected").touch()
        if len(self._right) > self._count:
            self._last = time.monotonic(), buffer
            self._ended.set()

    def figures(self):
        if not self._ended.wait(PATIENCE / 2):
            raise Failed(f"{len(self._right)} of {self._count + 1} messages came")
        end, buffer = self._last
        if sorted(self._right) != list(range(self._count + 1)) or bytes(buffer) != self._expected:
            raise Failed("a message was doubled or damaged")
        rate = self._count / (end - float((self._directory / "start").read_text()))
        return (
            {"kv_mib_per_s": rate * len(self._expected) / 2**20}
            if self._expected
            else {"messages_per_s": rate}
        )
