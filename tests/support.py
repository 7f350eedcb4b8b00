"""What many tests share: waiting, addresses, an engine on a thread, real processes and an HTTP client."""

import contextlib
import http.client
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import fdcomm

ROOT = Path(__file__).resolve().parent.parent
MODES = ["per-query", "per-step", "per-worker"]
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()
PATIENCE = 30  # seconds: far more than anything takes, so that only a hang reaches it


def wait_until(condition, what="the condition", timeout=PATIENCE):
    """Poll until the condition gives something true, and return that."""
    deadline = time.monotonic() + timeout
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, f"waited {timeout} s in vain for {what}"
        time.sleep(0.01)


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


def tcp_address():
    return f"tcp://127.0.0.1:{free_port()}"


def text_of(outputs):
    return "".join(output.text for output in outputs)


@contextlib.contextmanager
def running(engine, address, mode="per-worker", *, max_batch=1024, step_ms=0, **server_arguments):
    """An engine on a thread of this process. Yields its Server."""
    server = fdcomm.Server(address, mode, **server_arguments)
    runner = fdcomm.Runner(server, engine, max_batch=max_batch, step_ms=step_ms)
    thread = threading.Thread(target=runner.run, daemon=True)
    thread.start()
    try:
        yield server
    finally:
        server.close()
        thread.join(PATIENCE)
        assert not thread.is_alive(), "the runner didn't stop"


@contextlib.contextmanager
def serving(pipeline, **server_arguments):
    """An endpoint on a thread of this process. Yields an `Http` for it."""
    server = fdcomm.WebServer(pipeline, port=0, **server_arguments)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield Http(server.server_address[1])
    finally:
        server.drain(0)


class Process:
    """A real process, by default `python -m fdcomm ARGUMENTS`, with its output kept in a file."""

    def __init__(self, *arguments, program=(sys.executable, "-m", "fdcomm"), env=None, cwd=ROOT):
        self._log = tempfile.NamedTemporaryFile("ab", prefix="fdcomm-test-")  # noqa: SIM115
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("FDCOMM_", "FD_"))
        }
        self.popen = subprocess.Popen(
            [*program, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**inherited, **(env or {})},
            cwd=cwd,
        )
        self.pid = self.popen.pid

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_for(self, pattern, timeout=PATIENCE):
        """Wait until the output matches, and return the match."""

        def look():
            exited, found = self.popen.poll() is not None, re.search(pattern, self.output)
            assert found or not exited, f"it exited without saying {pattern!r}:\n{self.output}"
            return found

        return wait_until(look, f"the process to say {pattern!r}", timeout)

    def ready(self, timeout=PATIENCE):
        """Wait for an `engine` command to be ready."""
        self.wait_for("is ready at", timeout)
        return self

    def http(self, timeout=PATIENCE):
        """Wait for a `serve` or `http` command to announce itself."""
        return Http(int(self.wait_for(r"serving on http://\S+:(\d+) ", timeout)[1]))

    def signal(self, number):
        self.popen.send_signal(number)

    def wait(self, timeout=PATIENCE):
        return self.popen.wait(timeout)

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
            self.popen.kill()
            self.popen.wait()
        self._log.close()


class Http:
    """A plain HTTP client for one endpoint, with a new connection for each call."""

    def __init__(self, port, host="127.0.0.1"):
        self.host, self.port = host, port
        self.url = f"http://{host}:{port}"

    def open(self, method, path, body=None, headers=None):
        """Returns the response, unread. Closing it closes the connection."""
        connection = http.client.HTTPConnection(self.host, self.port, timeout=PATIENCE)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path, data, {"Connection": "close", **(headers or {})})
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
        with self.open("GET", "/metrics") as response:
            lines = [
                line for line in response.read().decode().splitlines() if not line.startswith("#")
            ]
        return {name: float(value) for name, _, value in (line.rpartition(" ") for line in lines)}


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


def streamed_text(chunks, index=0):
    """The text of one choice of a completion or chat stream."""
    choices = [
        choice for chunk in chunks if isinstance(chunk, dict) for choice in chunk.get("choices", ())
    ]
    mine = [choice for choice in choices if choice["index"] == index]
    return "".join(
        choice["text"] if "text" in choice else choice["delta"].get("content", "")
        for choice in mine
    )
