"""Trials over HTTP. Each starts a fresh server, warms it up, loads it and checks every reply."""

import contextlib
import http.client
import re
import sys
import time
from typing import NamedTuple

from ..support import Http, free_port
from .load import get, post, run_load
from .processes import Process, Tree
from .work import Failed, check_texts

# Every token is searched for these, and some are held back as a possible start. None ever matches.
STOPS = [" w1 w1 w1", " w2 w2 w2", " wx", "\n\n"]


class Command(NamedTuple):
    """How to start a server, but for its port and its pace."""

    arguments: tuple
    python: str = sys.executable
    secret: str = ""


ASYNCIO = Command(("tests.bench.async_peer",))
LITSERVE = Command(("tests.bench.litserve_peer",))
SOCKETS = Command(("tests.bench.socket_floor",))


def fdcomm(mode="per-worker", *flags, **how):
    return Command(
        ("fdcomm", "serve", "--engine", "tests.bench.work:words", "--mode", mode, *flags), **how
    )


class Endpoint:
    def __init__(self, port, pid):
        self.port = port
        self.tree = Tree(pid)

    def measure(self, requests, connections, tokens, stream=True, memory=False):
        figures = {}
        weigh = (lambda: figures.update(self.tree.memory_mib())) if memory else None
        before = self.tree.cpu_seconds()
        load = run_load(self.port, requests, connections, stream, weigh)
        time.sleep(0.05)  # closing the connections is part of the cost
        cpu = [now - then for now, then in zip(self.tree.cpu_seconds(), before)]
        texts = [b"".join(re.findall(rb'"text":"([^"]*)"', body)).decode() for body in load.bodies]
        check_texts(texts, len(requests), tokens)
        if stream and any(body.count(b"data: {") < tokens for body in load.bodies):
            raise Failed("a stream had fewer events than tokens")
        total = len(requests) * tokens
        figures.update(
            cpu_us=sum(cpu) * 1e6 / total,
            root_cpu_us=cpu[0] * 1e6 / total,
            load_cpu_us=load.cpu_seconds * 1e6 / total,
            tokens_per_s=total / load.seconds,
            first_ms=_percentile(load.firsts, 50) * 1e3,
        )
        if load.gaps:
            figures["gap_p99_ms"] = _percentile(load.gaps, 99) * 1e3
        return figures

    def keep(self, count, tokens, **fields):
        """Leave finished results in fdcomm's cache, and return their ids."""
        requests = [post(max_tokens=tokens, stream=True, resumable=True, **fields)] * count
        return [
            re.search(rb'"id":"([^"]+)"', body)[1].decode()
            for body in run_load(self.port, requests, 32, True)[0]
        ]


def _percentile(values, percent):
    return sorted(values)[len(values) * percent // 100]


@contextlib.contextmanager
def _serving(command, step_ms=0):
    port = free_port()
    pace = ("--step-ms", step_ms) if step_ms else ()
    with Process(
        *command.arguments, "--port", port, *pace, python=command.python, secret=command.secret
    ) as process:
        process.wait_until(lambda: _is_healthy(port), "it was healthy")
        run_load(port, [post(max_tokens=4, stream=True)] * 32, 32, True)
        yield Endpoint(port, process.pid)


def _is_healthy(port):
    with contextlib.suppress(OSError, http.client.HTTPException), Http(port).open(
        "GET", "/health"
    ) as response:
        response.read()
        return response.status == 200
    return False


def completions(
    command, connections, requests, tokens, step_ms=0, stream=True, memory=False, **fields
):
    with _serving(command, step_ms) as endpoint:
        request = post(max_tokens=tokens, stream=stream, **fields)
        return endpoint.measure([request] * requests, connections, tokens, stream, memory)


def replays(command, connections, requests, tokens, **fields):
    """Only the replays are measured, not the making of the results."""
    with _serving(command) as endpoint:
        kept = [get(f"/v1/streams/{each}") for each in endpoint.keep(connections, tokens, **fields)]
        return endpoint.measure(kept * (requests // connections), connections, tokens)


def beside_cached(command, cached, connections, requests, tokens):
    with _serving(command) as endpoint:
        endpoint.keep(cached, 4)
        figures = endpoint.measure(
            [post(max_tokens=tokens, stream=True)] * requests, connections, tokens
        )
        if (found := Http(endpoint.port).metrics()["fdcomm_cached_requests"]) < cached:
            raise Failed(f"the cache held {found:.0f} results, not {cached}")
        return figures


def idle(command, seconds):
    with _serving(command) as endpoint:
        return endpoint.tree.idle(seconds)
