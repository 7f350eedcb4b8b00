"""What retries cost: the gap when an engine is killed, and the CPU per token while none is.

Run it alone, on a quiet machine: python -m tests.bench.failover_trials
"""

import argparse
import contextlib
import os
import signal
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

from fdcomm import Engine, Output

from ..support import MODES, Http, events, free_port, streamed_text
from . import http_trials
from .processes import Process, wait_until
from .work import WORDS, Failed, check_texts

ENGINE = ("--engine", "tests.bench.failover_trials:Words")
LONGEST_GAP_MS = 80
LARGEST_CPU_RATIO = 1.1


class Words(Engine):
    """Says what `work.words` says, and reads `said`."""

    capabilities = ("retries",)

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


def gap_after_fault(mode="per-worker", fault=signal.SIGKILL, streams=32, tokens=150, step_ms=20):
    """The longest wait between two events of any stream, when one of two engines gets a signal."""
    with contextlib.ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-", dir="/tmp"))
        engines = []
        connect = []
        for name in ("one", "other"):
            address = f"ipc://{directory}/{name}"
            flags = ("--bind", address, "--mode", mode, "--step-ms", step_ms, *ENGINE)
            engines.append(stack.enter_context(Process("fdcomm", "engine", *flags)))
            connect += ["--connect", address]
        http = Http(free_port())
        stack.enter_context(
            Process("fdcomm", "http", "--port", http.port, "--retries", 1, *connect)
        )
        wait_until(lambda: _engines_up(http) == 2, "both engines")
        times = [[] for _ in range(streams)]
        with ThreadPoolExecutor(streams) as threads:
            texts = [threads.submit(_read, http, tokens, each) for each in times]
            wait_until(lambda: min(map(len, times)) >= tokens // 3, "a third of the tokens")
            os.kill(engines[0].pid, fault)
            check_texts([text.result() for text in texts], streams, tokens)
        moved = http.metrics()["fdcomm_retries_total"]
        if not moved:
            raise Failed("the fault hit no stream")
    gaps = [later - earlier for each in times for earlier, later in zip(each, each[1:])]
    return {"longest_gap_ms": max(gaps) * 1e3, "moved": moved}


def _engines_up(http):
    with contextlib.suppress(OSError):
        return http.metrics().get("fdcomm_engines_up")
    return 0


def _read(http, tokens, times):
    chunks = []
    body = {"prompt": "a", "max_tokens": tokens, "stream": True}
    with http.open("POST", "/v1/completions", body) as response:
        for _, chunk in events(response):
            times.append(time.perf_counter())
            chunks.append(chunk)
    return streamed_text(chunks)


def cpu_with_retries(mode="per-worker", streams=256, tokens=200, step_ms=20):
    """CPU per token of `serve --retries 1` with no fault, and its ratio to that of `serve`."""
    cpu_us = []
    for retries in (0, 1):
        arguments = ("fdcomm", "serve", *ENGINE, "--mode", mode, "--retries", retries)
        command = http_trials.Command(arguments)
        cpu_us.append(http_trials.completions(command, streams, streams, tokens, step_ms)["cpu_us"])
    plain, retrying = cpu_us
    return {"plain_cpu_us": plain, "cpu_us": retrying, "cpu_ratio": retrying / plain}


def _report(what, values, most):
    median = statistics.median(values)
    verdict = "within" if median <= most else "OVER"
    print(f"{what}: {median:.2f} ({min(values):.2f} to {max(values):.2f}), {verdict} {most}")
    return median <= most


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = range(parser.parse_args().rounds)
    held = []
    for mode in MODES:
        gaps = [gap_after_fault(mode)["longest_gap_ms"] for _ in rounds]
        held.append(_report(f"longest gap after kill -9, {mode}, ms", gaps, LONGEST_GAP_MS))
    gaps = [gap_after_fault(fault=signal.SIGSTOP)["longest_gap_ms"] for _ in rounds]
    held.append(_report("longest gap after SIGSTOP, ms", gaps, 4000))
    ratios = [cpu_with_retries()["cpu_ratio"] for _ in rounds]
    held.append(_report("CPU per token with retries, times", ratios, LARGEST_CPU_RATIO))
    return 0 if all(held) else 1


if __name__ == "__main__":
    raise SystemExit(main())
