"""What the lessons share: a private address, narration, and a short form of the protocol's trace.

Several threads trace at once. `_lock` guards this module's state, and keeps their lines whole.
"""

import contextlib
import re
import tempfile
import textwrap
import threading
import time

_lock = threading.Lock()
_clients = {}  # a client's random name -> client1, client2, ...
_latest = {}  # sender, receiver and type -> the latest such message
_hushed = False


@contextlib.contextmanager
def address():
    with tempfile.TemporaryDirectory(
        prefix="lesson-", dir="/tmp"
    ) as directory:  # a socket's path must be short
        yield f"ipc://{directory}/engine"


def _show(line):
    print(f"{line}\n", end="", flush=True)  # one write, as the lock can't keep another process out


def say(text):
    with _lock:
        _show(f"* {text}")


def trace(line):
    """For `trace=`. Shows each message once, as it arrives, unless it only repeats the last of its type."""
    found = re.fullmatch(r"\S+ +got +(\S+) -> (\S+) +(\S+) *(.*)", line)
    if found:
        with _lock:
            sender, receiver, kind, details = _short(found[1]), _short(found[2]), found[3], found[4]
            is_repeat = (
                kind in ("sync", "status") and _latest.get((sender, receiver, kind)) == details
            )
            _latest[sender, receiver, kind] = details
            if not (is_repeat or _hushed):
                _show(f"    {sender:>7} -> {receiver:7}  {kind:7} {details}".rstrip())


def _short(name):
    return (
        _clients.setdefault(name, f"client{len(_clients) + 1}")
        if name.startswith("client-")
        else name
    )


@contextlib.contextmanager
def hushed():
    """Leave out messages that an earlier lesson has shown."""
    global _hushed
    _hushed = True
    try:
        yield
    finally:
        _hushed = False


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def finish(read, exercise):
    print("\nRead, in fdcomm/:")
    for place, what in read.items():
        print(f"  {place}\n      {what}")
    print(f"\n{textwrap.fill('Exercise: ' + exercise, 100)}\n")
