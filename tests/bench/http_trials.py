"""Trials over HTTP. Each starts a fresh server, warms it up, loads it and checks every reply."""

import contextlib
import http.client
import re
import socket
import sys
import time
from typing import NamedTuple

from ..support import Http, free_port
from .load import get, post, run_load
from .processes import Contender, Tree
from .work import Failed, check_texts

# Every token is searched for these, and some are held back as a possible start. None ever matches.
STOPS = [" w1 w1 w1", " w2 w2 w2", " wx", "\n\n"]
JSON = {"Content-Type": "application/json"}

_TOKEN_TEXT = {
    "completions": rb'"text":"([^"]*)"',
    "chat/completions": rb'"content":"([^"]*)"',
    "responses": rb'"delta":"([^"]*)"',
}


class Command(NamedTuple):
    """How to start a server, but for its port and its pace."""

    arguments: tuple
    python: str = sys.executable
    secret: str = ""


ASYNCIO = Command(("tests.bench.async_peer",))
DYNAMO = Command(("tests.bench.dynamo_peer",))
LITSERVE = Command(("tests.bench.litserve_peer",))
SOCKETS = Command(("tests.bench.socket_floor",))


def fdcomm(*flags, engine="tests.bench.work:words", log_level="warning", **how):
    """The peers have no access log, so by default neither has this."""
    return Command(("fdcomm", "serve", "--engine", engine, "--log-level", log_level, *flags), **how)


class Endpoint:
    def __init__(self, port, pid):
        self.port = port
        self.tree = Tree(pid)

    def measure(
        self, requests, connections, tokens, stream=True, memory=False, route="completions"
    ):
        figures = {}
        weigh = (lambda: figures.update(self.tree.memory_mib())) if memory else None
        before = self.tree.cpu_seconds()
        load = run_load(self.port, requests, connections, stream, weigh)
        time.sleep(0.05)  # closing the connections is part of the cost
        cpu = [now - then for now, then in zip(self.tree.cpu_seconds(), before)]

        texts = [b"".join(re.findall(_TOKEN_TEXT[route], body)).decode() for body in load.bodies]
        check_texts(texts, len(requests), tokens)
        if stream and any(body.count(b"data: {") < tokens for body in load.bodies):
            raise Failed("a stream had fewer events than tokens")
        total = len(requests) * tokens
        figures.update(
            cpu_us=sum(cpu) * 1e6 / total,
            reply_cpu_us=sum(cpu) * 1e6 / len(requests),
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
        request = post(max_tokens=tokens, stream=True, resumable=True, **fields)
        load = run_load(self.port, [request] * count, 32, True)
        return [re.search(rb'"id":"([^"]+)"', body)[1].decode() for body in load.bodies]


def _percentile(values, percent):
    return sorted(values)[len(values) * percent // 100]


@contextlib.contextmanager
def serving(command, step_ms=0):
    port = free_port()
    arguments = [*command.arguments, "--port", port]
    if step_ms:
        arguments += ["--step-ms", step_ms]
    with Contender(*arguments, python=command.python, secret=command.secret) as process:
        process.wait_until(lambda: _answers(port), "it answered")
        run_load(port, [post(max_tokens=4, stream=True)] * 32, 32, True)
        yield Endpoint(port, process.pid)


def _answers(port):
    body = {"model": "default", "prompt": "a", "max_tokens": 1, "stream": True}
    try:
        with Http(port).open("POST", "/v1/completions", body, JSON) as response:
            response.read()
            return response.status == 200
    except (OSError, http.client.HTTPException):
        return False


def completions(
    command,
    connections,
    requests,
    tokens,
    step_ms=0,
    stream=True,
    memory=False,
    route="completions",
    **fields,
):
    with serving(command, step_ms) as endpoint:
        request = post(route, max_tokens=tokens, stream=stream, **fields)
        return endpoint.measure([request] * requests, connections, tokens, stream, memory, route)


def long_prompts(command, words, connections, requests, tokens):
    figures = completions(command, connections, requests, tokens, prompt="word " * words)
    return {"word_cpu_us": figures["reply_cpu_us"] / words}


def replays(command, connections, requests, tokens, **fields):
    """Only the replays are measured, not the making of the results."""
    with serving(command) as endpoint:
        kept = [get(f"/v1/streams/{each}") for each in endpoint.keep(connections, tokens, **fields)]
        return endpoint.measure(kept * (requests // connections), connections, tokens)


def beside_cached(command, cached, connections, requests, tokens):
    with serving(command) as endpoint:
        endpoint.keep(cached, 4)
        request = post(max_tokens=tokens, stream=True)
        figures = endpoint.measure([request] * requests, connections, tokens)
        found = Http(endpoint.port).metrics()["fdcomm_cached_requests"]
        if found < cached:
            raise Failed(f"the cache held {found:.0f} results, not {cached}")
        return figures


def beside_idle(command, idle, connections, requests, tokens):
    """Each idle connection has had one reply, and is kept open."""
    with serving(command, step_ms=20) as endpoint, contextlib.ExitStack() as stack:
        for _ in range(idle):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", endpoint.port)))
            connection.sendall(get("/v1/models"))
            if not connection.recv(65536).startswith(b"HTTP/1.1 200"):
                raise Failed("an idle connection was refused")
        request = post(max_tokens=tokens, stream=True)
        return endpoint.measure([request] * requests, connections, tokens)


def idle(command, seconds):
    with serving(command) as endpoint:
        return endpoint.tree.idle(seconds)
