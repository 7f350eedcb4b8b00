"""What lets one test run twice: quickly with short limits, and as a soak with the real ones and a stopwatch."""

import contextlib
import itertools
import json
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import fdcomm
from fdcomm.limits import Limits

from ..engines import counted
from ..support import (
    MODES,
    PATIENCE,
    Process,
    events,
    free_port,
    streamed_text,
    text_of,
    wait_until,
)
from .proxy import Proxy

SOAK = float(
    os.environ.get("SOAK_SCALE", 0)
)  # set by `make soak`: the share of the long runs' full size


def one_mode(mode):
    """For a slow test of something that the modes share. A soak still runs it in all three."""
    return pytest.mark.parametrize("mode", MODES if SOAK else [mode])


def spread(name, values):
    """Deal the values out among the modes. A soak runs every value in every mode."""
    pairs = itertools.product(MODES, values) if SOAK else zip(MODES, itertools.cycle(values))
    return pytest.mark.parametrize(("mode", name), list(pairs))


class Rig:
    def __init__(self, mode, directory, stack, record):
        self.mode = mode
        self.directory = Path(directory)
        self.address = f"ipc://{directory}/engine"
        self.record = record  # a figure for the soak's report
        self._stack = stack
        self._limits = {}
        os.mkfifo(self.directory / "gate")
        (self.directory / "journal").touch()

    # Where the two runs differ

    def shrink(self, **limits):
        """For everything started from now on. A soak keeps the defaults."""
        self._limits.update({} if SOAK else limits)

    @property
    def limits(self):
        return Limits(**self._limits)

    def size(self, quick, full):
        return max(round(full * SOAK), quick)

    @contextlib.contextmanager
    def within(self, seconds, what):
        """Only a soak holds the block to its time."""
        began = time.monotonic()
        yield
        self.took(time.monotonic() - began, seconds, what)

    def took(self, seconds, most, what):
        self.record(f"{what}, s (at most {most:g})", seconds)
        assert not SOAK or seconds <= most, f"{what} took {seconds:.2f} s"

    # Parties. Each is stopped when the test ends.

    def start(self, command, *flags, mode=True, **options):
        limits = [
            part
            for name, value in self._limits.items()
            for part in ("--" + name.replace("_", "-"), value)
        ]
        if command in ("engine", "serve"):
            puppet = [
                "--engine",
                "tests.faults.puppet:Puppet",
                "--engine-arg",
                f"directory={self.directory}",
            ]
            flags = (*puppet, "--step-ms", 5, *flags)
        if command in ("http", "serve"):
            flags = ("--port", 0, *flags)
        return self._own(
            Process(command, *["--mode", self.mode] * mode, *limits, *flags, **options)
        )

    def engine(self, *flags, **options):
        return self.start("engine", "--bind", self.address, *flags, **options).ready()

    def endpoint(self, *flags, **options):
        """An `http` process, healthy, as an `Http` with the process as an attribute."""
        return _healthy(self.start("http", "--connect", self.address, *flags, **options))

    def serve(self, *flags):
        """The same for `serve`. Its private directory appears in `self.directory / "tmp"`."""
        (self.directory / "tmp").mkdir(exist_ok=True)
        return _healthy(self.start("serve", *flags, env={"TMPDIR": str(self.directory / "tmp")}))

    def client(self, **arguments):
        return self._stack.enter_context(
            fdcomm.Client(self.address, self.mode, **{**self._limits, **arguments})
        )

    def script(self, source):
        """A Python process, in which `client` is a Client like the one above."""
        opening = f"import fdcomm\nclient = fdcomm.Client({self.address!r}, {self.mode!r}, **{self._limits!r})\n"
        return self._own(Process(opening + source, program=(sys.executable, "-c")))

    def engine_behind_proxy(self, *flags, **options):
        """Returns the proxy, and what a client needs to have its replies pass through it too."""
        real, seen = free_port(), free_port()
        self.address = f"tcp://127.0.0.1:{real}"
        self.engine(*flags, **options)
        self.address = f"tcp://127.0.0.1:{seen}"
        channels = (0, 1, 3) if self.mode == "per-worker" else (0, 1)  # requests, results, replies
        proxy = Proxy({seen + channel: real + channel for channel in channels})
        self._stack.callback(proxy.close)
        return proxy, {
            "reply_bind": f"tcp://127.0.0.1:{real + 3}",
            "reply_address": f"tcp://127.0.0.1:{seen + 3}",
        }

    def background(self, function, *arguments, **keywords):
        """Call it on a thread. Returns a future."""
        pool = ThreadPoolExecutor(1)
        future = pool.submit(function, *arguments, **keywords)
        pool.shutdown(wait=False)
        return future

    def _own(self, process):
        self._stack.enter_context(process)
        self._stack.callback(kill, process)  # with streams left open, a drain would only waste time
        self._stack.callback(
            lambda: print(f"--- process {process.pid}\n{process.output[-3000:]}")
        )  # shown on failure
        return process

    # The puppet's side of the story

    def journal(self, event):
        lines = (self.directory / "journal").read_text().splitlines()
        return [
            subject for what, _, subject in (line.partition(" ") for line in lines) if what == event
        ]

    def wait_for(self, event, subject=None, timeout=PATIENCE):
        """Returns the event's subjects so far."""

        def look():
            subjects = self.journal(event)
            return subjects if subject is None or subject in subjects else None

        return wait_until(look, f"the engine to note {event} {subject or ''}", timeout)

    def unblock(self):
        os.close(os.open(self.directory / "gate", os.O_WRONLY))

    def files(self):
        """Whatever fdcomm has made in the directory."""
        ours = {"gate", "journal", "tmp", "broken", "slow"}
        return sorted(path.name for path in self.directory.rglob("*") if path.name not in ours)


def _healthy(process):
    web = process.http().wait_healthy()
    web.process = process
    return web


ENDLESS = 10**9  # tokens


class Sse:
    """A streamed completion that has begun."""

    def __init__(self, web, prompt, max_tokens=ENDLESS, **options):
        self.prompt = prompt
        body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, **options}
        self.response = web.open("POST", "/v1/completions", body)
        assert self.response.status == 200, self.response.read()

    def __iter__(self):
        return (data for _, data in events(self.response))

    def text(self):
        """Read to a good end."""
        with self.response:
            *chunks, last = self
        assert last == "[DONE]"
        return streamed_text(chunks)

    def error(self):
        """Read to a bad end, before which there must have been no gap."""
        with self.response:
            *chunks, last = self
        assert streamed_text(chunks).replace(".", "") == counted(self.prompt, len(chunks))
        return last["error"]


def raw_call(**body):
    """A completion call, for a bare socket."""
    data = json.dumps(body).encode()
    return b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n%s" % (
        len(data),
        data,
    )


def failure_of(stream, prompt):
    """Read a Python stream to a bad end, before which there must have been no gap."""
    outputs = []
    try:
        outputs.extend(stream)
    except fdcomm.Error as error:
        assert text_of(outputs).replace(".", "") == counted(prompt, len(outputs))
        return error
    raise AssertionError("the stream ended well")


def assert_serves(party, prompt="next"):
    if isinstance(party, fdcomm.Client):
        assert text_of(party.generate(prompt, max_tokens=5)) == counted(prompt, 5)
    else:
        status, body = party.complete(prompt=prompt, max_tokens=5)
        assert status == 200, body
        assert body["choices"][0]["text"] == counted(prompt, 5)


def assert_hung_up_on(port, data):
    with socket.create_connection(("127.0.0.1", port), PATIENCE) as stranger, contextlib.suppress(
        ConnectionError
    ):
        stranger.sendall(data)
        while stranger.recv(65536):  # a timeout here fails the test
            pass


def is_ready(client):
    try:
        client.check()
    except fdcomm.Error:
        return False
    return True


def total(samples, family):
    return sum(value for name, value in samples.items() if name.partition("{")[0] == family)


def kill(process):
    process.signal(signal.SIGKILL)
    process.wait()
