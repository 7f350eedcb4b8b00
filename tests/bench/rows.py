"""The table: what is measured, and against what. Rows may share a trial's runs."""

from functools import partial

from ..support import MODES
from . import (
    bulk_trials,
    failover_trials,
    fastdeploy_ends,
    fdcomm_ends,
    http_trials,
    link_trials,
    model_trials,
    zmq_ends,
)
from .http_trials import ASYNCIO, DYNAMO, LITSERVE, SOCKETS, STOPS, completions, fdcomm, replays
from .rounds import Row, Trial

SECRET = "not a secret: it only turns CURVE on"

CPU = "CPU per token, 256 streams, 20 ms steps"
RATE = "Tokens/s, 256 streams, unpaced"
REPLIES = "Whole one-token replies/s, 32 connections"
OUTPUTS = "`Server` to `Client` outputs/s"

# Unless rows are named, only these are compared with another commit, and get every round.
MAIN_ROWS = "cpu-*,memory*,tokens,short-replies,first-token,replies,idle"


class Table:
    def __init__(self, quick, peer, free_threaded, missing):
        """`missing` says, for each contender that can't run here, why not."""
        self._quick = quick
        self._peer = peer
        self._free_threaded = free_threaded
        self._missing = missing
        self._streams = self.size(256, 8)
        self._tokens = self.size(128, 8)

    def rows(self):
        """In the order of their trials, so those that share one stand together."""
        yield from self.paced_streams()
        yield from self.other_http()
        yield from self.between_processes()
        yield from self.in_bulk()
        yield from self.growth()

    # The rows

    def paced_streams(self):
        plain = self.paced("fdcomm", fdcomm())
        asyncio = self.paced("asyncio", ASYNCIO)
        dynamo = self.paced("Dynamo", DYNAMO)
        sockets = self.paced("plain sockets", SOCKETS)
        for mode in ("per-query", "per-step"):
            ours = self.paced("fdcomm", fdcomm("--mode", mode))
            yield Row(f"cpu-{mode}", f"{CPU}, {mode}", "cpu_us", ours, [asyncio])
        others = [asyncio, dynamo, sockets]
        yield Row("cpu-per-worker", f"{CPU}, per-worker", "cpu_us", plain, others)
        title = "Resident memory (RSS), 256 streams"
        yield Row("memory", title, "rss_mib", plain, [asyncio, dynamo])
        title = "Proportional memory (PSS), 256 streams"
        yield Row("memory-pss", title, "pss_mib", plain, [asyncio, dynamo])

        free_threaded = fdcomm(python=self._free_threaded)
        features = {
            "kept": self.paced("kept, in the store", fdcomm(), resumable=True),
            "chat": self.paced("chat", fdcomm(), route="chat/completions"),
            "responses": self.paced("Responses", fdcomm(), route="responses"),
            "curve-cpu": self.paced("CURVE", fdcomm(secret=SECRET)),
            "nogil-cpu": self.paced("free-threaded", free_threaded),
        }
        for name, ours in features.items():
            yield Row(name, CPU, "cpu_us", ours, [plain._replace(who="plain")])

        retrying = self.paced("--retries 1", fdcomm("--retries", 1, engine=failover_trials.ENGINE))
        not_retrying = self.paced("plain", fdcomm(engine=failover_trials.ENGINE))
        yield Row("retries", CPU, "cpu_us", retrying, [not_retrying])

    def other_http(self):
        def beside_asyncio(name, title, figure, load):
            return Row(name, title, figure, load("fdcomm", fdcomm()), [load("asyncio", ASYNCIO)])

        ours = self.unpaced("fdcomm", fdcomm())
        others = [self.unpaced("asyncio", ASYNCIO), self.unpaced("Dynamo", DYNAMO, waves=1)]
        yield Row("tokens", RATE, "tokens_per_s", ours, others)
        litserve = self.unpaced("LitServe", LITSERVE, waves=1)
        yield Row("tokens-litserve", RATE, "tokens_per_s", ours, [litserve])
        ours = self.unpaced("free-threaded", fdcomm(python=self._free_threaded))
        yield Row("nogil-tokens", RATE, "tokens_per_s", ours, [self.unpaced("plain", fdcomm())])

        title = "CPU per reply of 8 tokens on a new connection, 256 at once"
        yield beside_asyncio("short-replies", title, "reply_cpu_us", self.short)
        title = "First token, one stream, unpaced"
        yield beside_asyncio("first-token", title, "first_ms", self.alone)

        yield beside_asyncio("replies", REPLIES, "tokens_per_s", self.replies)
        plain = self.replies("plain", fdcomm())
        logged = self.replies("access log", fdcomm(log_level="info"))
        unpinned = self.replies("--no-pin", fdcomm("--no-pin"))
        yield Row("log", REPLIES, "tokens_per_s", logged, [plain])
        yield Row("no-pin", REPLIES, "tokens_per_s", unpinned, [plain])

        load = {"streams": self.size(32, 4), "tokens": self.size(90, 30)}
        ours = self.trial("fdcomm", failover_trials.fdcomm_gap, **load)
        dynamo = self.trial("Dynamo", failover_trials.dynamo_gap, **load)
        title = "Longest gap when one of two engines is killed"
        yield Row("failover", title, "longest_gap_ms", ours, [dynamo])

        load = {"streams": 8, "tokens": self.size(16, 4)}
        served = self.trial("served", model_trials.served, **load)
        direct = self.trial("called directly", model_trials.direct, **load)
        yield Row("model", "Tokens/s of SmolLM2-135M, 8 streams", "tokens_per_s", served, [direct])

        title = "p99 gap, 1,000 streams, 20 ms steps"
        yield beside_asyncio("gap", title, "gap_p99_ms", self.crowd)
        many = self.crowd("1,000 streams", fdcomm())
        few = self.crowd("100 streams", fdcomm(), 100)
        yield Row("growth-streams", "CPU per token, 20 ms steps", "cpu_us", many, [few])

    def between_processes(self):
        for mode in reversed(MODES):
            ours = self.outputs("fdcomm", fdcomm_ends, mode)
            others = [self.outputs("FastDeploy", fastdeploy_ends, mode)]
            if mode == "per-worker":
                others.append(self.outputs("raw pyzmq", zmq_ends))
            yield Row(f"outputs-{mode}", f"{OUTPUTS}, {mode}", "outputs_per_s", ours, others)

        ours = self.attach("fdcomm", fdcomm_ends)
        theirs = self.attach("FastDeploy", fastdeploy_ends, cached=True)
        yield Row("attach", "Attach to first replayed output", "attach_us", ours, [theirs])

        ours = self.messages("fdcomm", fdcomm_ends, 20_000)
        theirs = self.messages("FastDeploy", fastdeploy_ends, 1000)
        yield Row("pd-messages", "Prefill/decode messages/s", "messages_per_s", ours, [theirs])

        ours = self.kv("fdcomm", fdcomm_ends)
        yield Row("pd-kv", "KV MiB/s", "kv_mib_per_s", ours, [self.kv("raw pyzmq", zmq_ends)])
        ours = self.kv("CURVE", fdcomm_ends, secret=SECRET)
        yield Row("curve-kv", "KV MiB/s", "kv_mib_per_s", ours, [self.kv("plain", fdcomm_ends)])

        # fdcomm wakes a few times a second, so a shorter time would hold too few wakings.
        ours = self.trial("fdcomm", http_trials.idle, command=fdcomm(), seconds=self.size(4, 0.3))
        server = {"source": fastdeploy_ends.engine, "peer": self._peer, "mode": "per-query"}
        load = {"streams": 1, "tokens": 1, "seconds": self.size(1, 0.3)}
        theirs = self.trial("FastDeploy", link_trials.idle, **server, **load)
        yield Row("idle", "Idle CPU of `serve`", "idle_percent", ours, [theirs])

    def in_bulk(self):
        title = "CPU per request of `Client.map`"
        ours = self.bulk("fdcomm", bulk_trials.mapped, 2000)
        loop = self.bulk("a plain loop", bulk_trials.looped, 20_000)
        yield Row("map", title, "request_cpu_us", ours, [loop])
        many = self.bulk("20,000 prompts", bulk_trials.mapped, 20_000)
        few = ours._replace(who="2,000 prompts")
        yield Row("growth-map", title, "request_cpu_us", many, [few])

        many = self.bulk("100,000 lines", bulk_trials.batched, 100_000)
        few = self.bulk("10,000 lines", bulk_trials.batched, 10_000)
        pair = {"ours": many, "others": [few], "rounds": 2}  # a round takes over a minute
        yield Row("growth-batch", "CPU per request of `batch`", "request_cpu_us", **pair)
        yield Row("growth-batch-memory", "Peak memory of `batch`", "peak_mib", **pair)

    def growth(self):
        def row(name, title, load, small, figure="cpu_us"):
            return Row(f"growth-{name}", title, figure, load(10 * small), [load(small)])

        readings = {"streamed": {}, "whole": {"stream": False}, "replayed": {"function": replays}}
        for how, settings in readings.items():
            title = f"CPU per token, {how}, with stop strings"
            yield row(how, title, partial(self.long, **settings), 1000)
        yield row("cached", "CPU per token, beside kept results", self.beside_cached, 1000)
        yield row("prompt", "CPU per word of a prompt", self.long_prompts, 3000, "word_cpu_us")
        yield row("clients", "The engine's CPU per token, 20 ms steps", self.clients, 10)
        yield row("idle", "CPU per token, beside idle connections", self.beside_idle, 400)

    # The loads over HTTP

    def size(self, full, tiny):
        return tiny if self._quick else full

    def trial(self, who, function, **arguments):
        return Trial(who, function, arguments, self._missing.get(who))

    def http(self, who, command, connections, waves, function=completions, **settings):
        load = {"connections": connections, "requests": connections * waves, "tokens": self._tokens}
        return self.trial(who, function, command=command, **{**load, **settings})

    def paced(self, who, command, **settings):
        return self.http(who, command, self._streams, 1, step_ms=20, memory=True, **settings)

    def unpaced(self, who, command, waves=6):
        return self.http(who, command, self._streams, waves)

    def short(self, who, command):
        return self.http(who, command, self._streams, 8, step_ms=20, tokens=8, close=True)

    def crowd(self, who, command, connections=1000):
        return self.http(who, command, self.size(connections, connections // 50), 1, step_ms=20)

    def alone(self, who, command):
        return self.http(who, command, 1, self.size(100, 5))

    def replies(self, who, command):
        return self.http(who, command, self.size(32, 4), self.size(200, 4), tokens=1, stream=False)

    def long(self, length, **settings):
        """The same number of tokens in all, whatever the length."""
        waves = 10_000 // length
        settings.update(tokens=self.size(length, length // 100), stop=STOPS)
        return self.http(f"{length:,} tokens", fdcomm(), 4, waves, **settings)

    def beside_cached(self, count):
        settings = {"function": http_trials.beside_cached, "cached": self.size(count, count // 100)}
        return self.http(f"{count:,} cached", fdcomm("--no-store"), 64, self.size(8, 1), **settings)

    def beside_idle(self, count):
        settings = {"function": http_trials.beside_idle, "idle": self.size(count, count // 100)}
        return self.http(f"{count:,} idle", fdcomm(), 64, 1, **settings)

    def long_prompts(self, words):
        settings = {"function": http_trials.long_prompts, "words": words, "tokens": 1}
        return self.http(f"{words:,} words", fdcomm(), 8, self.size(64, 1), **settings)

    # The loads without HTTP

    def bulk(self, who, run, count):
        return self.trial(who, bulk_trials.alone, run=run, count=self.size(count, count // 100))

    def link(self, who, source, reader, **settings):
        if who == "FastDeploy":
            settings["peer"] = self._peer
        return self.trial(who, link_trials.between, source=source, reader=reader, **settings)

    def outputs(self, who, ends, mode="per-worker"):
        load = {"mode": mode, "streams": self._streams, "tokens": self.size(256, 8)}
        return self.link(who, ends.engine, ends.read_outputs, **load)

    def attach(self, who, ends, **settings):
        load = {"mode": "per-query", "streams": self.size(150, 5), "tokens": self._tokens}
        return self.link(who, ends.engine, ends.attach, **load, **settings)

    def messages(self, who, ends, count):
        return self.link(who, ends.prefill, ends.decode, count=self.size(count, 20), size=0)

    def kv(self, who, ends, **settings):
        load = {"count": self.size(64, 2), "size": self.size(16, 2) * 2**20}
        return self.link(who, ends.prefill, ends.decode, **load, **settings)

    def clients(self, count):
        load = {"clients": count, "streams_each": 4, "tokens": self.size(64, 4)}
        return self.trial(f"{count} clients", fdcomm_ends.many_clients, **load)
