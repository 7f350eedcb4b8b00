"""Nodes on threads of this process, and an engine that keeps a record of what it is asked."""

import contextlib
import threading

import fdcomm
from fdcomm.splitwise import Decode, Prefill, SplitNodes

from ..support import PATIENCE, wait_until


class Counting(fdcomm.Engine):
    """Says what `tests.engines.count` says. Its state is the next number, and `ballast` bytes."""

    capabilities = ("ballast",)

    def __init__(self, held=None):
        self.running = {}
        self.computed = []
        self.adopted = []
        self.blocks = []
        self.closes = 0
        self.held = {held}  # prompts that get no token for now

    def add(self, request):
        if request.prompt == "invalid":
            raise fdcomm.InvalidRequest("this prompt won't do", "prompt", "no_good")
        if request.prompt == "unaddable":
            raise RuntimeError("no adding, hunter2")
        self.running[request.id] = [request, 0]

    def step(self):
        outputs = []
        for request_id, sequence in self.running.items():
            request, number = sequence
            if request.prompt == "uncomputable":
                outputs.append(fdcomm.Output(request_id, error=RuntimeError("no step, hunter2")))
            elif request.prompt not in self.held:
                if number == 0:
                    self.computed.append(request.prompt)
                outputs.append(fdcomm.Output(request_id, f"{request.prompt}{number} "))
                sequence[1] += 1
        return outputs

    def remove(self, request_id):
        del self.running[request_id]

    def export(self, request_id):
        request, number = self.running[request_id]
        if request.prompt == "unexportable":
            raise RuntimeError("no export, hunter2")
        state = object() if request.prompt == "not-json" else number
        return state, [b"\x07" * request.options.get("ballast", 0)]

    def adopt(self, request, state, buffers):
        if request.prompt == "unadoptable":
            raise RuntimeError("no adoption, hunter2")
        assert len(buffers[0]) == request.options.get("ballast", 0)
        assert set(buffers[0][::4096]) <= {7}
        self.adopted.append(request.prompt)
        self.running[request.id] = [request, state]

    def close(self):
        self.closes += 1

    def on_blocks(self, request_id, source, destination):
        self.blocks.append((request_id, source, destination))


class Node:
    def __init__(self, role, engine, address, mode, max_batch=1024, step_ms=0, **settings):
        self.engine = engine
        self.address = address
        self.server = fdcomm.Server(address, mode)
        self.role = role(engine, self.server, **settings)
        self.runner = fdcomm.Runner(self.role, self.role, max_batch=max_batch, step_ms=step_ms)
        self.thread = threading.Thread(target=self.runner.run, daemon=True)
        self.thread.start()

    def figure(self, name):
        return self.server.metrics()[f"fdcomm_{name}"]

    @property
    def blocks_used(self):
        return self.figure("kv_blocks_used")

    def is_idle(self):
        return not (
            self.blocks_used
            or self.figure("requests_running")
            or getattr(self.engine, "running", ())
        )

    def close(self):
        self.server.close()
        self.thread.join(PATIENCE)
        assert not self.thread.is_alive()
        self.role.close()


class Pair:
    def __init__(self, prefill, decode, client):
        self.prefill = prefill
        self.decode = decode
        self.client = client

    def wait_idle(self):
        wait_until(
            lambda: self.prefill.is_idle() and self.decode.is_idle(),
            "both nodes to free everything",
        )


@contextlib.contextmanager
def split(address, engine=Counting, mode="per-worker", prefill=None, decode=None, **both):
    """Yields a `Pair`. On leaving, both nodes must come to hold nothing."""
    with contextlib.ExitStack() as stack:
        nodes = []
        for role, own in ((Prefill, prefill), (Decode, decode)):
            node = Node(role, engine(), f"{address}-{role.name}", mode, **{**both, **(own or {})})
            nodes.append(stack.enter_context(contextlib.closing(node)))
        pair = Pair(*nodes, stack.enter_context(front_end(*nodes)))
        yield pair
        pair.wait_idle()


def front_end(prefill, decode):
    return SplitNodes([fdcomm.Client(prefill.address)], [fdcomm.Client(decode.address)])
