"""The table: what is measured, against what, and the target. Rows that name the same trial share its runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, NamedTuple

from ..support import MODES
from . import fastdeploy_ends, fdcomm_ends, http_trials, link_trials, zmq_ends
from .http_trials import ASYNCIO, LITSERVE, SOCKETS, STOPS, completions, fdcomm, replays
from .link_trials import between

SECRET = "not a secret: it only turns CURVE on"


class Trial(NamedTuple):
    """One run of one contender, which gives figures by name."""

    who: str
    function: Callable
    arguments: dict
    skipped: str | None = None  # why it can't run

    @property
    def key(self):
        return f"{self.function.__qualname__} {sorted(self.arguments.items())}"


@dataclass
class Row:
    """The ratio is ours over theirs, or theirs over ours if it is said to be `less` or `sooner`."""

    name: str
    title: str
    figure: str
    ours: Trial
    theirs: Trial
    word: str = ""
    at_least: float | None = None  # of the ratio
    at_most: float | None = None  # of the ratio
    under: float | None = None  # of our figure, which then needs no peer


def sections(quick, no_peer, peer, no_free_threaded, free_threaded):
    """Rows by heading. `no_peer` and `no_free_threaded` say why those are missing, if they are."""

    def size(full, tiny):
        return tiny if quick else full

    streams = size(256, 8)
    tokens = size(128, 8)

    def http(who, command, connections, waves, skipped=None, function=completions, **settings):
        load = {"connections": connections, "requests": connections * waves, "tokens": tokens}
        return Trial(who, function, {"command": command, **load, **settings}, skipped)

    def paced(who, command, skipped=None):
        return http(who, command, streams, 1, skipped, step_ms=20, memory=True)

    def unpaced(who, command, waves=6, skipped=None):
        return http(who, command, streams, waves, skipped)

    def crowd(who, command, connections=1000):
        return http(who, command, size(connections, connections // 50), 2, step_ms=20)

    def first(who, command):
        return http(who, command, 1, size(100, 5))

    def replies(who, command):
        return http(who, command, size(32, 4), size(200, 4), tokens=1, stream=False)

    def long(length, **settings):
        """The same number of tokens in all, whatever the length."""
        waves = size(20_000, 10_000) // length
        return http(
            f"{length:,} tokens",
            fdcomm(),
            8,
            waves,
            tokens=size(length, length // 100),
            stop=STOPS,
            **settings,
        )

    def cached(count):
        settings = {"function": http_trials.beside_cached, "cached": size(count, count // 100)}
        return http(f"{count:,} cached", fdcomm(), size(64, 4), size(16, 1), **settings)

    def link(who, source, reader, **settings):
        if source.__module__ == fastdeploy_ends.__name__:
            return Trial(
                who,
                between,
                {"source": source, "reader": reader, "peer": peer, **settings},
                no_peer,
            )
        return Trial(who, between, {"source": source, "reader": reader, **settings})

    def outputs(who, ends, mode="per-worker", **settings):
        return link(
            who,
            ends.engine,
            ends.read_outputs,
            mode=mode,
            streams=streams,
            tokens=size(512, 8),
            **settings,
        )

    def attach(who, ends, **settings):
        return link(
            who,
            ends.engine,
            ends.attach,
            mode="per-query",
            streams=size(150, 5),
            tokens=tokens,
            **settings,
        )

    def messages(who, ends, count):
        return link(who, ends.prefill, ends.decode, count=size(count, 20), size=0)

    def kv(who, ends, **settings):
        return link(
            who, ends.prefill, ends.decode, count=size(64, 2), size=size(16, 2) * 2**20, **settings
        )

    def idle():
        seconds = size(2, 0.3)
        theirs = {
            "source": fastdeploy_ends.engine,
            "peer": peer,
            "mode": "per-query",
            "streams": 1,
            "tokens": 1,
        }
        return (
            Trial("fdcomm", http_trials.idle, {"command": fdcomm(), "seconds": seconds}),
            Trial("FastDeploy", link_trials.idle, {**theirs, "seconds": seconds}, no_peer),
        )

    cpu = "CPU per token, 256 streams, 20 ms steps"
    rate = "Tokens/s, 256 streams, unpaced"
    curve = fdcomm(secret=SECRET)
    free = fdcomm(python=free_threaded)
    unpinned = fdcomm("per-worker", "--no-pin")
    readings = {"streamed": {}, "whole": {"stream": False}, "replayed": {"function": replays}}
    # fmt: off
    return {
        "Over HTTP": [
            *(Row(f"cpu-{mode}", f"{cpu}, {mode}", "cpu_us",
                  paced("fdcomm", fdcomm(mode)), paced("asyncio", ASYNCIO), "less", at_least=target)
              for mode, target in [("per-worker", 2.5), ("per-step", 2.5), ("per-query", 1.5)]),
            Row("tokens-asyncio", rate, "tokens_per_s",
                unpaced("fdcomm", fdcomm()), unpaced("asyncio", ASYNCIO), at_least=2.5),
            Row("tokens-litserve", rate, "tokens_per_s",
                unpaced("fdcomm", fdcomm()), unpaced("LitServe", LITSERVE, waves=1), at_least=20),
            Row("gap", "p99 gap, 1,000 streams, 20 ms steps", "gap_p99_ms",
                crowd("fdcomm", fdcomm()), crowd("asyncio", ASYNCIO), "less", at_least=4),
            Row("first-token", "First token, one stream, unpaced", "first_ms",
                first("fdcomm", fdcomm()), first("asyncio", ASYNCIO), "sooner", at_least=1.5),
            Row("replies", "Whole one-token replies/s, 32 connections", "tokens_per_s",
                replies("fdcomm", fdcomm()), replies("asyncio", ASYNCIO), at_least=1.1),
            Row("memory", "Resident memory (RSS), 256 streams", "rss_mib",
                paced("fdcomm", fdcomm()), paced("asyncio", ASYNCIO), "less", at_least=1.7),
            Row("memory-pss", "Proportional memory (PSS), 256 streams", "pss_mib",
                paced("fdcomm", fdcomm()), paced("asyncio", ASYNCIO), "less"),
            Row("idle", "Idle CPU of `serve`", "idle_percent", *idle(), "less", under=0.5),
        ],
        "Between processes": [
            *(Row(f"outputs-{mode}", f"`Server` to `Client` outputs/s, {mode}", "outputs_per_s",
                  outputs("fdcomm", fdcomm_ends, mode), outputs("FastDeploy", fastdeploy_ends, mode), at_least=2)
              for mode in reversed(MODES)),
            Row("attach", "Attach to first replayed output", "attach_us",
                attach("fdcomm", fdcomm_ends), attach("FastDeploy", fastdeploy_ends, cached=True),
                "sooner", at_least=2),
            Row("pd-messages", "Prefill/decode messages/s", "messages_per_s",
                messages("fdcomm", fdcomm_ends, 20_000), messages("FastDeploy", fastdeploy_ends, 1000), at_least=10),
            Row("pd-kv", "KV MiB/s, without CURVE", "kv_mib_per_s",
                kv("fdcomm", fdcomm_ends), kv("raw pyzmq", zmq_ends), at_least=0.7),
        ],
        "Floors": [
            Row("floor-sockets", cpu, "cpu_us", paced("fdcomm", fdcomm()), paced("plain sockets", SOCKETS)),
            Row("floor-pyzmq", "`Server` to `Client` outputs/s", "outputs_per_s",
                outputs("fdcomm", fdcomm_ends), outputs("raw pyzmq", zmq_ends)),
        ],
        "Growth": [
            Row("growth-streams", "CPU per token, 20 ms steps", "cpu_us",
                crowd("1,000 streams", fdcomm()), crowd("100 streams", fdcomm(), 100), at_most=1.3),
            *(Row(f"growth-{how}", f"CPU per token, {how}, with stop strings", "cpu_us",
                  long(10_000, **settings), long(1000, **settings), at_most=1.3)
              for how, settings in readings.items()),
            Row("growth-cached", "CPU per token, beside kept results", "cpu_us",
                cached(10_000), cached(1000), at_most=1.3),
        ],
        "The worth of one core": [
            Row("pin-replies", "Whole one-token replies/s, 32 connections", "tokens_per_s",
                replies("fdcomm", fdcomm()), replies("--no-pin", unpinned)),
            Row("pin-cpu", cpu, "cpu_us", paced("fdcomm", fdcomm()), paced("--no-pin", unpinned), "less"),
        ],
        "The cost of CURVE": [
            Row("curve-cpu", cpu, "cpu_us", paced("CURVE", curve), paced("plain", fdcomm())),
            Row("curve-outputs", "`Server` to `Client` outputs/s", "outputs_per_s",
                outputs("CURVE", fdcomm_ends, secret=SECRET), outputs("plain", fdcomm_ends)),
            Row("curve-kv", "KV MiB/s", "kv_mib_per_s",
                kv("CURVE", fdcomm_ends, secret=SECRET), kv("plain", fdcomm_ends)),
        ],
        "Free-threaded Python": [
            Row("nogil-cpu", cpu, "cpu_us", paced("free-threaded", free, no_free_threaded), paced("GIL", fdcomm())),
            Row("nogil-tokens", rate, "tokens_per_s",
                unpaced("free-threaded", free, skipped=no_free_threaded), unpaced("GIL", fdcomm())),
        ],
    }
    # fmt: on
