"""What the commands' tests share."""

import contextlib
import re
import textwrap
import threading
import time

from fdcomm import layers
from fdcomm.commands.checks import check_flags
from fdcomm.commands.flags import make_parser

from ..support import PATIENCE, Process, in_background, wait_until

PARSER = make_parser(layers.find("command"))

# An engine that does what its prompt says. `VERSION` tells one deploy from the next.
OBEDIENT = """
    import ctypes, os, resource, sys, threading, time

    VERSION = "one"
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    def crash_here():
        ctypes.string_at(0)

    def model(request):
        if request.prompt == "crash":
            crash_here()
        if request.prompt == "exit":
            threading.Thread(target=threading.Event().wait).start()
            sys.exit(7)
        if request.prompt == "complain":
            sys.exit("last words")
        if request.prompt == "block":
            threading.Event().wait()
        if request.prompt.startswith("raise"):
            raise RuntimeError(request.prompt)
        if request.prompt.startswith("wait for "):  # silent until this file exists
            while not os.path.exists(request.prompt[9:]):
                time.sleep(0.01)
        if request.prompt.startswith("/"):  # a stream that lasts until this file exists
            while not os.path.exists(request.prompt):
                time.sleep(0.01)
                yield "."
        yield f"{VERSION} {os.environ.get('FDCOMM_REPLICA')} {os.getpid()}"
"""


def parse(*words):
    args = PARSER.parse_args([str(word) for word in words])
    check_flags(args)
    return args


def write_engine(directory, *parts):
    """Returns the value for --engine."""
    source = "".join(textwrap.dedent(part) for part in parts)
    (directory / "model.py").write_text(source)
    return f"{directory}/model.py:model"


def serve(engine, *flags, **options):
    return Process("serve", "--port", 0, "--grace", 0.3, "--engine", engine, *flags, **options)


def answer(web, prompt="hello"):
    """The text of a completion, or None if the call fails."""
    status, body = web.complete(prompt=prompt)
    return body["choices"][0]["text"] if status == 200 else None


def answer_when_back(web):
    def attempt():
        return answer(web) or time.sleep(0.1)  # a call costs too much to make a hundred a second

    return wait_until(attempt, "an engine to answer")


@contextlib.contextmanager
def callers(web, count=2, pause=0.05):
    """Keep calling meanwhile. No call may fail."""
    done = threading.Event()

    def call():
        while not done.wait(pause):
            status, body = web.complete(prompt="hello")
            assert status == 200, body

    futures = [in_background(call) for _ in range(count)]
    try:
        yield
    finally:
        done.set()
    for future in futures:
        future.result(PATIENCE)


def engine_pids(process):
    """Every engine that has been ready, in order."""
    return [int(pid) for pid in re.findall(r"process (\d+) is ready", process.output)]
