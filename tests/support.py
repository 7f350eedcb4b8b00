"""What many tests share: waiting, addresses, engines on threads, processes and an HTTP client.

What /proc says of a process is in `faults.proc`. The benchmark uses this module without pytest.
"""

import contextlib
import http.client
import json
import os
import random
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fdcomm

ROOT = Path(__file__).resolve().parent.parent
MODES = ["per-query", "per-step", "per-worker"]
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
PATIENCE = 30  # seconds: far more than anything takes, so that only a hang reaches it
PATIENT = {"grace": PATIENCE, "connect_timeout": PATIENCE, "stall_timeout": PATIENCE}
IMPORTABLE = {"PYTHONPATH": str(ROOT)}  # the matrix's environments don't install the package

# No test may touch the user's own state folder.
_state_home = tempfile.TemporaryDirectory(prefix="fdcomm-state-")
os.environ["XDG_STATE_HOME"] = _state_home.name
os.environ.pop("STATE_DIRECTORY", None)


# Waiting


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"waited {timeout} s in vain for {what}"
        time.sleep(0.01)


def in_background(function, *arguments, **keywords):
    """Call it on a thread. Returns a future."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *arguments, **keywords)
    pool.shutdown(wait=False)
    return future


# Addresses and descriptors

_reservations = []


def free_port():
    """The first of four free TCP ports, below the range that the kernel hands out.

    A UDP socket on the same number keeps other test processes off them.
    """
    while True:
        base = random.SystemRandom().randrange(10000, 32000, 4)
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind(("127.0.0.1", base))
            for port in range(base, base + 4):
                socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            reservation.close()
        else:
            _reservations.append(reservation)
            return base


def short_directory():
    """A temporary directory for ipc addresses. pytest's own are too deep for a socket's path."""
    return tempfile.TemporaryDirectory(prefix="fd-", dir="/tmp")


def tcp_address():
    return f"tcp://127.0.0.1:{free_port()}"


def allow_descriptors(count):
    """Let this process open that many, or skip the test."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 < hard < count:
        raise unittest.SkipTest("the hard limit on descriptors is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))


# Streams and metrics


def text_of(outputs):
    return "".join(output.text for output in outputs)


def until_error(stream, kind, match=None):
    """Read a stream that must end with this kind of error, and return the error."""
    try:
        stream.wait()
    except kind as error:
        assert match is None or re.search(match, str(error)), f"{error!r} doesn't match {match!r}"
        return error
    raise AssertionError(f"the stream ended without {kind}")


def total(samples, family):
    """The sum of a metric over all its labels."""
    return sum(value for name, value in samples.items() if name.partition("{")[0] == family)


# Parties in this process


@contextlib.contextmanager
def driving(server, engine, **runner_arguments):
    """A Runner on a thread, for a server of either dialect. Yields the server, and closes it."""
    with contextlib.closing(server):
        runner = fdcomm.Runner(server, engine, **runner_arguments)
        thread = threading.Thread(target=runner.run, daemon=True)
        thread.start()
        yield server
    thread.join(PATIENCE)
    assert not thread.is_alive(), "the runner didn't stop"


def running(engine, address, mode="per-worker", **arguments):
    """`driving`, with a new Server. Each argument goes to the Runner or the Server, as it fits."""
    names = {"max_batch", "step_ms", "threads", "batch_wait_ms"} & arguments.keys()
    runner_arguments = {name: arguments.pop(name) for name in names}
    return driving(fdcomm.Server(address, mode, **arguments), engine, **runner_arguments)


@contextlib.contextmanager
def serving(pipeline, **server_arguments):
    """An endpoint on a thread of this process. Yields an `Http` for it."""
    server = fdcomm.WebServer(pipeline, port=0, **server_arguments)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield Http(server.server_address[1])
    finally:
        server.drain(0)


# Other processes


def freeze(pid):
    """SIGSTOP is only on its way when `kill` returns. Until then, a thread could still answer."""

    def has_stopped():
        with contextlib.suppress(OSError):  # a thread ended meanwhile, so look again
            stats = [stat.read_text() for stat in Path(f"/proc/{pid}/task").glob("*/stat")]
            return all(") T " in stat or ") Z " in stat for stat in stats)

    os.kill(pid, signal.SIGSTOP)
    wait_until(has_stopped, f"every thread of process {pid} to stop")


def run(*command, cwd=ROOT, env=IMPORTABLE, status=0, timeout=2 * PATIENCE):
    """Run a program to its end, check its exit status, and return the result."""
    words = [str(word) for word in command]
    result = subprocess.run(
        words, cwd=cwd, env={**os.environ, **env}, capture_output=True, text=True, timeout=timeout
    )
    story = f"{words} exited with {result.returncode}:\n{result.stdout}\n{result.stderr}"
    assert result.returncode == status, story
    return result


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)


class Process:
    """A real process, by default `python -m fdcomm ARGUMENTS`, with its output kept in a file."""

    left_out = ("FDCOMM_", "FD_")  # the shell's variables that it doesn't inherit

    def __init__(
        self, *arguments, program=(sys.executable, "-m", "fdcomm"), env=None, cwd=ROOT, **popen
    ):
        self._log = tempfile.NamedTemporaryFile("ab", prefix="fdcomm-test-")  # noqa: SIM115
        inherited = {
            name: value for name, value in os.environ.items() if not name.startswith(self.left_out)
        }
        self.popen = subprocess.Popen(
            [*program, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**inherited, **(env or {})},
            cwd=cwd,
            **popen,
        )
        self.pid = self.popen.pid

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_for(self, pattern, timeout=PATIENCE):
        """Wait until the output matches, and return the match."""

        def look():
            exited = self.popen.poll() is not None  # first, or its last words could be missed
            found = re.search(pattern, self.output)
            assert found or not exited, f"it exited without saying {pattern!r}:\n{self.output}"
            return found

        return wait_until(look, f"the process to say {pattern!r}", timeout)

    def ready(self, timeout=PATIENCE):
        """Wait for an `engine` command to be ready."""
        self.wait_for("is ready at", timeout)
        return self

    def http(self, timeout=PATIENCE):
        """Wait for a `serve` or `http` command to announce itself."""
        port = self.wait_for(r"serving on http://\S+:(\d+) ", timeout)[1]
        return Http(int(port))

    def signal(self, number):
        if number == signal.SIGSTOP and self.popen.poll() is None:
            freeze(self.pid)
        else:
            self.popen.send_signal(number)

    def wait(self, timeout=PATIENCE):
        return self.popen.wait(timeout)

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        if kind is not None:
            print(self.output[-4000:])
        self.signal(signal.SIGCONT)
        self.signal(signal.SIGTERM)
        try:
            self.popen.wait(2)
        except subprocess.TimeoutExpired:
            self.kill()
        self._log.close()


# HTTP


class Http:
    """A plain HTTP client for one endpoint, with a new connection for each call."""

    def __init__(self, port, host="127.0.0.1"):
        self.host = host
        self.port = port
        self.url = f"http://{host}:{port}"

    def open(self, method, path, body=None, headers=None):
        """Returns the response, unread. Closing it closes the connection."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=PATIENCE)
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        connection.request(method, path, body, {"Connection": "close", **(headers or {})})
        return connection.getresponse()

    def call(self, method, path, body=None, headers=None):
        """Returns the status and the parsed body."""
        with self.open(method, path, body, headers) as response:
            return response.status, json.loads(response.read())

    def complete(self, **body):
        return self.call("POST", "/v1/completions", body)

    def stream(self, path="/v1/completions", **body):
        """The data of every event, parsed, with "[DONE]" as it is."""
        with self.open("POST", path, {**body, "stream": True}) as response:
            assert response.status == 200, response.read()
            return [data for _, data in events(response)]

    def health(self):
        return self.call("GET", "/health")[0]

    def wait_healthy(self):
        wait_until(lambda: self.health() == 200, "/health to be 200")
        return self

    def metrics(self):
        """Each sample. Those with an engine's label are also added up, under the bare name."""
        with self.open("GET", "/metrics") as response:
            lines = response.read().decode().splitlines()
        samples = {}
        for line in lines:
            if not line.startswith("#"):
                name, _, value = line.rpartition(" ")
                samples[name] = float(value)
                if "{engine=" in name:
                    family = name.partition("{")[0]
                    samples[family] = samples.get(family, 0) + float(value)
        return samples


def raw_post(body, path="/v1/completions", version="1.1", headers=""):
    """A call's bytes, for a bare socket. Each of `headers` ends with CRLF."""
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/{version}\r\nHost: localhost\r\n{headers}"
    head += f"Content-Length: {len(data)}\r\n\r\n"
    return head.encode() + data


def events(response):
    """Yield each server-sent event of a response as its id and its data."""
    event_id = None
    for line in response:
        if line.startswith(b"id: "):
            event_id = line[4:].strip().decode()
        elif line.startswith(b"data: "):
            data = line[6:].strip()
            yield event_id, "[DONE]" if data == b"[DONE]" else json.loads(data)
            event_id = None


def choices_of(chunks, index=0):
    """One choice's entries in the events of a stream."""
    found = []
    for chunk in chunks:
        if chunk != "[DONE]":
            found += [choice for choice in chunk.get("choices", ()) if choice["index"] == index]
    return found


def streamed_text(chunks, index=0):
    """The text of one choice of a completion or chat stream."""
    pieces = []
    for choice in choices_of(chunks, index):
        if "text" in choice:
            pieces.append(choice["text"])
        else:
            pieces.append(choice["delta"].get("content") or "")
    return "".join(pieces)
