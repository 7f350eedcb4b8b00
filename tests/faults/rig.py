"""What lets one test run twice: quickly with short limits, and as a soak with the real ones."""

import contextlib
import itertools
import os
import resource
import socket
import sys
import threading
import time
from pathlib import Path

import pytest

import fdcomm
from fdcomm.limits import Limits

from ..engines import counted
from ..support import (
    HAS_GIL,
    MODES,
    PATIENCE,
    Process,
    events,
    free_port,
    in_background,
    streamed_text,
    text_of,
    wait_until,
)
from . import proc
from .relay import Relay

# `make soak` sets this to the share of the full sizes that it wants.
SOAK = float(os.environ.get("SOAK_SCALE", 0))
ENDLESS = 10**9  # tokens

# Which of an address's ports a channel has. The last is for a per-worker client to bind.
REQUESTS = 0
RESULTS = 1
REPLIES = 3


def one_mode(mode):
    """For a slow test of something that the modes share. A soak still runs it in all three."""
    return cases("mode", [mode], full=MODES)


def cases(names, quick, full):
    """Parametrise with the cases that take different paths, and in a soak with them all."""
    return pytest.mark.parametrize(names, full if SOAK else quick)


def spread(name, values, quick=None):
    """Each quick value in a mode of its own. A soak runs every value in every mode."""
    pairs = zip(reversed(MODES), quick or values)
    return cases(("mode", name), list(pairs), full=list(itertools.product(MODES, values)))


def loosened(seconds):
    """A bound that holds on a machine which is busy with other tests."""
    return 2 * seconds + 5


class Rig:
    def __init__(self, mode, directory, stack, record):
        self.mode = mode
        self.directory = Path(directory)
        self.address = f"ipc://{directory}/engine"
        self.record = record  # takes a figure for the soak's report
        self.background = in_background
        self._stack = stack
        self._limits = {}
        os.mkfifo(self.directory / "gate")
        (self.directory / "journal").touch()

    # Where the two runs differ

    def shrink(self, **limits):
        """For everything started from now on. A soak keeps the defaults."""
        if not SOAK:
            self._limits.update(limits)

    @property
    def limits(self):
        return Limits(**self._limits)

    def size(self, quick, full):
        return max(round(full * SOAK), quick)

    @contextlib.contextmanager
    def within(self, seconds, what):
        began = time.monotonic()
        yield
        self.took(time.monotonic() - began, seconds, what)

    def took(self, seconds, most, what):
        """A soak holds it to the stated time, and any other run to a looser one."""
        self.record(f"{what}, s (at most {most:g})", seconds)
        bound = most if SOAK else loosened(most)
        assert seconds <= bound, f"{what} took {seconds:.2f} s, not at most {bound:g}"

    # Parties. Each is stopped when the test ends.

    def start(self, command, *flags, mode=True, **options):
        """With `mode=False`, the command is not told the mode."""
        own = ["--mode", self.mode] if mode else []
        for name, value in self._limits.items():
            own += ["--" + name.replace("_", "-"), value]
        if command in ("engine", "serve"):
            own += ["--engine", "tests.faults.puppet:Puppet"]
            own += ["--engine-arg", f"directory={self.directory}"]
            own += ["--step-ms", 5]
        if command in ("http", "serve"):
            own += ["--port", 0]
        return self._own(Process(command, *own, *flags, **options))

    def engine(self, *flags, **options):
        return self.start("engine", "--bind", self.address, *flags, **options).ready()

    def endpoint(self, *flags, **options):
        """An `http` process, healthy, as an `Http` with the process as an attribute."""
        return _healthy(self.start("http", "--connect", self.address, *flags, **options))

    def serve(self, *flags):
        """The same for `serve`. Its private directory appears in `self.directory / "tmp"`."""
        temporary = self.directory / "tmp"
        temporary.mkdir(exist_ok=True)
        return _healthy(self.start("serve", *flags, env={"TMPDIR": str(temporary)}))

    def client(self, **arguments):
        client = fdcomm.Client(self.address, self.mode, **{**self._limits, **arguments})
        return self._stack.enter_context(client)

    def script(self, source):
        """A Python process, in which `client` is a Client like the one above."""
        opening = (
            "import fdcomm\n"
            f"client = fdcomm.Client({self.address!r}, {self.mode!r}, **{self._limits!r})\n"
        )
        return self._own(Process(opening + source, program=(sys.executable, "-c")))

    def engine_behind_proxy(self, *flags, link=None, **options):
        """Returns the relay, and what a client needs to have its replies pass through it too."""
        real = free_port()
        seen = free_port()
        self.address = f"tcp://127.0.0.1:{real}"
        self.engine(*flags, **options)
        self.address = f"tcp://127.0.0.1:{seen}"
        channels = [REQUESTS, RESULTS]
        if self.mode == "per-worker":
            channels.append(REPLIES)
        between = Relay({seen + channel: real + channel for channel in channels}, **(link or {}))
        self._stack.callback(between.close)
        replies = {
            "reply_bind": f"tcp://127.0.0.1:{real + REPLIES}",
            "reply_address": f"tcp://127.0.0.1:{seen + REPLIES}",
        }
        return between, replies

    def _own(self, process):
        def show_output():  # pytest shows it if the test fails
            print(f"--- process {process.pid}\n{process.output[-3000:]}")

        self._stack.enter_context(process)
        self._stack.callback(process.kill)  # with streams left open, a drain would only waste time
        self._stack.callback(show_output)
        return process

    # The puppet's side of the story

    def journal(self, event):
        """The event's subjects so far."""
        subjects = []
        for line in (self.directory / "journal").read_text().splitlines():
            noted, _, subject = line.partition(" ")
            if noted == event:
                subjects.append(subject)
        return subjects

    def wait_for(self, event, subject=None, timeout=PATIENCE):
        """Returns the event's subjects so far."""

        def look():
            subjects = self.journal(event)
            if subject is None or subject in subjects:
                return subjects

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


def cap_memory(pid, more_bytes):
    """Let a process allocate only this much more, so that a leak can't take the machine."""
    cap = proc.allocated(pid) + int(more_bytes)
    if HAS_GIL:  # without one, Python's allocator reserves a GiB at a time
        resource.prlimit(pid, resource.RLIMIT_DATA, (cap, cap))


@contextlib.contextmanager
def steady_stream(rig, texts, prompt, longest_gap, what):
    """Read the texts of an endless stream meanwhile. It must stay whole, and never wait long."""
    over = threading.Event()

    def read():
        longest = 0
        last = time.monotonic()
        for number, text in enumerate(texts):
            assert text == f"{prompt}{number} "
            now = time.monotonic()
            longest = max(longest, now - last)
            last = now
            if over.is_set():
                return longest
        raise AssertionError("the steady stream ended")

    reading = in_background(read)
    try:
        yield
    finally:
        over.set()
    rig.took(reading.result(PATIENCE), longest_gap, what)


class Sse:
    """A streamed completion that has begun."""

    def __init__(self, web, prompt, max_tokens=ENDLESS, **options):
        self.prompt = prompt
        body = {"prompt": prompt, "max_tokens": max_tokens, "stream": True, **options}
        self.response = web.open("POST", "/v1/completions", body)
        assert self.response.status == 200, self.response.read()

    def __iter__(self):
        return (data for _, data in events(self.response))

    def texts(self):
        """Each token's text, as it comes."""
        with self.response:
            for data in self:
                if data != "[DONE]":
                    assert "error" not in data, data
                    yield data["choices"][0]["text"]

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


def failure_of(stream, prompt):
    """Read a Python stream to a bad end, before which there must have been no gap."""
    outputs = []
    try:
        for output in stream:
            outputs.append(output)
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
    stranger = socket.create_connection(("127.0.0.1", port), PATIENCE)
    with stranger, contextlib.suppress(ConnectionError):
        stranger.sendall(data)
        while stranger.recv(65536):  # a timeout here fails the test
            pass


def is_ready(client):
    try:
        client.check()
    except fdcomm.Error:
        return False
    return True
