"""The longest wait between two events of any stream, when one of two engines is killed."""

import contextlib
import os
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from fdcomm import Engine, Output

from ..support import Http, events, free_port, streamed_text
from .http_trials import DYNAMO, JSON, Command, serving
from .processes import Contender, wait_until
from .work import WORDS, Failed, check_texts

ENGINE = "tests.bench.failover_trials:Words"
STEP_MS = 20


class Words(Engine):
    """Says what `work.words` says, and reads `said`."""

    capabilities = ("retries", "ignore_eos")

    def __init__(self):
        self._said = {}  # by id: how many tokens its next step repeats
        self._next = {}  # by id: the place of its next token

    def add(self, request):
        self._next[request.id] = 0
        if request.said:
            self._said[request.id] = len(request.said)

    def step(self):
        outputs = []
        for request_id, first in self._next.items():
            end = first + self._said.pop(request_id, 0) + 1
            for place in range(first, end):
                token = place % len(WORDS)
                outputs.append(Output(request_id, WORDS[token], [token]))
            self._next[request_id] = end
        return outputs

    def remove(self, request_id):
        del self._next[request_id]
        self._said.pop(request_id, None)


def fdcomm_gap(streams, tokens):
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp"))
        http = Http(free_port())
        endpoint_flags = ["--port", http.port, "--retries", 1, "--log-level", "warning"]
        for name in ("one", "other"):
            address = f"ipc://{directory}/{name}"
            flags = ("--bind", address, "--step-ms", STEP_MS, "--engine", ENGINE)
            engine = stack.enter_context(Contender("fdcomm", "engine", *flags))
            endpoint_flags += ["--connect", address]
        stack.enter_context(Contender("fdcomm", "http", *endpoint_flags))
        wait_until(lambda: _engines_up(http) == 2, "both engines")
        figures = _kill_in_mid_stream(http, engine.pid, streams, tokens)
        if not http.metrics()["fdcomm_retries_total"]:
            raise Failed("the fault hit no stream")
        return figures


def _engines_up(http):
    with contextlib.suppress(OSError):
        return http.metrics().get("fdcomm_engines_up")
    return 0


def dynamo_gap(streams, tokens):
    """It sends requests to its workers in turn, so the fault hits half of them."""
    with serving(Command((*DYNAMO.arguments, "--workers", 2)), STEP_MS) as endpoint:
        http = Http(endpoint.port)
        wait_until(lambda: len(http.call("GET", "/health")[1]["instances"]) == 2, "both workers")
        return _kill_in_mid_stream(http, endpoint.tree.pids[1], streams, tokens)


def _kill_in_mid_stream(http, pid, streams, tokens):
    times = [[] for _ in range(streams)]
    with ThreadPoolExecutor(streams) as threads:
        texts = [threads.submit(_read, http, tokens, each) for each in times]
        wait_until(lambda: min(map(len, times)) >= tokens // 3, "a third of the tokens")
        os.kill(pid, signal.SIGKILL)
        check_texts([text.result() for text in texts], streams, tokens)
    gaps = [later - earlier for each in times for earlier, later in zip(each, each[1:])]
    return {"longest_gap_ms": max(gaps) * 1e3}


def _read(http, tokens, times):
    chunks = []
    body = {"model": "default", "prompt": "a", "max_tokens": tokens, "stream": True}
    with http.open("POST", "/v1/completions", body, JSON) as response:
        for _, chunk in events(response):
            times.append(time.perf_counter())
            chunks.append(chunk)
    return streamed_text(chunks)
