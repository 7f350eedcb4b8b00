"""The last checks: the student's file in a process of its own, against the real fdcomm."""

import contextlib
import http.client
import importlib
import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from .checking import Failure, expect, require

MODES = ["per-query", "per-step", "per-worker"]
PATIENCE = 20  # seconds: only a hang takes this long
WORDS = [f"w{number} " for number in range(300)]  # more than one window


def real_fdcomm():
    checkout = str(Path(__file__).resolve().parents[3])
    if checkout not in sys.path:
        sys.path.append(checkout)
    return importlib.import_module("fdcomm")


def wait_for(what, condition):
    deadline = time.monotonic() + PATIENCE
    while True:
        result = condition()
        if result:
            return result
        require(time.monotonic() < deadline, what, f"not within {PATIENCE} s")
        time.sleep(0.01)


@contextlib.contextmanager
def student(path, role, mode):
    """Run one half. Yield the engine's address, and the address that the half announces."""
    with tempfile.TemporaryDirectory(prefix="course-", dir="/tmp") as directory:  # a short path
        address = f"ipc://{directory}/engine"
        printed = Path(directory, "printed")
        with printed.open("w") as output:
            command = [sys.executable, path, role, address, mode, "0"]
            process = subprocess.Popen(command, stdout=output, stderr=output)

        def announcement():
            require(process.poll() is None, f"your {role} keeps running", "it exited")
            return re.search(r"(?:ready at|serving on) (\S+)\n", printed.read_text())

        try:
            yield address, wait_for(f"your {role} starts", announcement)[1]
        except (Failure, Exception) as error:
            expected = getattr(error, "expected", "no exception")
            happened = getattr(error, "happened", repr(error))
            tail = printed.read_text()[-1500:]
            raise Failure(
                f"in {mode} mode, {expected}", f"{happened}\n\nYour {role} printed:\n{tail}"
            ) from None
        finally:
            process.kill()
            process.wait()


def text_of(stream):
    return "".join(output.text for output in stream)


def try_engine(path, mode):
    fdcomm = real_fdcomm()
    with student(path, "engine", mode) as (address, _):
        with fdcomm.Client(address, window=8, stall_timeout=PATIENCE) as early:
            prompt = "".join(WORDS[:30])
            expect("the reply", text_of(early.generate(prompt)), prompt.upper())
            request_id = early.submit("kept for later")
        with fdcomm.Client(address, stall_timeout=PATIENCE) as late:
            wait_for("a second client is served", lambda: is_served(late))
            expect("the replay", text_of(late.attach(request_id)), "KEPT FOR LATER ")


def is_served(client):
    """A per-step engine is Busy until it has the first client's goodbye."""
    try:
        client.check()
    except real_fdcomm().Busy:
        return False
    return True


def try_endpoint(path, mode):
    """This thread is both the HTTP caller and the model, so everything happens in turn."""
    fdcomm = real_fdcomm()
    with student(path, "http", mode) as (address, url), fdcomm.Server(address, mode) as server:

        @contextlib.contextmanager
        def call(is_streamed, words, finish_reason):
            connection = http.client.HTTPConnection(url[len("http://") :], timeout=PATIENCE)
            with contextlib.closing(connection):
                body = json.dumps({"prompt": "hi", "stream": is_streamed})
                connection.request("POST", "/v1/completions", body)
                request = server.receive(PATIENCE)
                require(request, "the request reaches the engine", "it never did")
                outputs = [fdcomm.Output(request.id, word) for word in words]
                outputs[-1].finish_reason = finish_reason
                server.send(outputs)
                with connection.getresponse() as response:
                    yield request, response

        with call(False, WORDS, "stop") as (_, response):
            expect("the whole reply", text_in(response.read()), "".join(WORDS))
        with call(True, ["first "], None) as (request, response):
            expect("the first event", text_in(response.readline()[len("data: ") :]), "first ")

        def is_cancelled():
            server.send([fdcomm.Output(request.id, "more ")])
            return request.id in server.cancelled()

        wait_for("a hang-up aborts the request in the engine", is_cancelled)


def text_in(data):
    body = json.loads(data)
    return body["choices"][0]["text"] if "choices" in body else body
