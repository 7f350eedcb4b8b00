"""Engines whose right reply is known, and engine processes to kill."""

import contextlib
import ctypes
import math
import random
import signal

import fdcomm
from fdcomm.failover import Nodes

from ..support import Process, wait_until

RETRIES = "fdcomm_retries_total"
MISMATCHES = "fdcomm_retry_mismatches_total"
# Bytes, with characters that take several tokens. "<e" and "nd" begin a stop string.
PIECES = [b"a ", b"bc ", b"\xc3", b"\xa9", b"<e", b"nd", b"\xe2\x82", b"\xac"]


class Cycling(fdcomm.Engine):
    """Says PIECES over and over, from a place that the seed decides. It reads `said`.

    The option `hold_at` makes a first run stop short at that token, so that a fault has a known
    place. The prompt "block" holds the GIL.
    """

    capabilities = ("retries", "logprobs", "hold_at", "seconds")

    def __init__(self):
        self.running = {}  # by id: the request, and how many tokens it has had

    def add(self, request):
        if request.prompt == "block":
            hold_the_gil(request.options["seconds"])
        self.running[request.id] = (request, 0)

    def step(self):
        outputs = []
        for request, done in list(self.running.values()):
            if request.said is None and done == request.options.get("hold_at"):
                continue
            end = max(len(request.said or ()), done + 1)
            outputs += [self.token(request, place) for place in range(done, end)]
            self.running[request.id] = (request, end)
        return outputs

    def token(self, request, place):
        piece = PIECES[((request.seed or 0) + place) % len(PIECES)]
        output = fdcomm.Output(request.id, piece, [place])
        if request.logprobs is not None:
            output.logprobs = [{"token": piece.hex(), "logprob": -place / 8, "top": []}]
        return output

    def remove(self, request_id):
        del self.running[request_id]


def hold_the_gil(seconds):
    print("holding the GIL", flush=True)
    ctypes.PyDLL(None).sleep(seconds)


def fickle(request):
    """Claims what it can't keep: every run says something else."""
    run = random.SystemRandom().getrandbits(64)
    while True:
        yield f"{run} "


fickle.capabilities = ("retries",)


class Engines:
    """Engine processes at fixed addresses, any of which can be started again."""

    def __init__(self, stack, address, count, *flags, flags_of=lambda number: ()):
        self._stack = stack
        self._flags = ("--engine", "tests.failover.support:Cycling", *flags)
        self._flags_of = flags_of
        self.addresses = [f"{address}{number}" for number in range(count)]
        self.processes = [None] * count
        for number in range(count):
            stack.callback(self._stop, number)
            self.start(number)
        for process in self.processes:
            process.ready()

    def start(self, number):
        self._stop(number)
        flags = [*self._flags, *self._flags_of(number)]
        self.processes[number] = Process("engine", "--bind", self.addresses[number], *flags)

    def _stop(self, number):
        if self.processes[number] is not None:
            with self.processes[number]:
                self.kill(number)

    def kill(self, number):
        self.processes[number].kill()

    @contextlib.contextmanager
    def frozen(self, number):
        self.processes[number].signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.processes[number].signal(signal.SIGCONT)

    def nodes(self, retries=0, **limits):
        """Returns once every engine is live."""
        self.clients = [fdcomm.Client(address, **limits) for address in self.addresses]
        nodes = self._stack.enter_context(Nodes(self.clients, retries))
        self.wait_live()
        return nodes

    def wait_live(self):
        for client in self.clients:
            wait_until(lambda client=client: is_live(client), f"{client.address} to be live")


def is_live(client):
    """Its Runner has reported too, which comes a moment after its Server answers."""
    with contextlib.suppress(fdcomm.Error):
        client.check(0)
    return client.load() < math.inf and client.vitals()["capabilities"]
