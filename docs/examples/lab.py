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
_latest = {}  # (sender, receiver, type) -> the details of the latest such message
_hushed = False


@contextlib.contextmanager
def address():
    # A directory that only this account can enter, in /tmp because a socket's path must be short.
    with tempfile.TemporaryDirectory(prefix="lesson-", dir="/tmp") as directory:
        yield f"ipc://{directory}/engine"


def _show(line):
    print(f"{line}\n", end="", flush=True)  # one write, as the lock can't keep another process out


def say(text):
    with _lock:
        _show(f"* {text}")


def trace(line):
    """For `trace=`. Shows a message as it arrives, unless it is a repeated sync or status."""
    found = re.fullmatch(r"\S+ +(got|sent) +(\S+) -> (\S+) +(\S+) *(.*)", line)
    if not found:
        return
    verb, sender, receiver, kind, details = found.groups()
    with _lock:
        if verb == "sent":
            if kind == "refuse":  # the next sync will look the same, but it is a new start
                _latest.pop((receiver, sender, "sync"), None)
            return
        is_repeat = kind in ("sync", "status") and _latest.get((sender, receiver, kind)) == details
        _latest[sender, receiver, kind] = details
        parties = f"{_short(sender):>7} -> {_short(receiver):7}"
        if not (is_repeat or _hushed):
            _show(f"    {parties}  {kind:7} {details}".rstrip())


def _short(name):
    if not name.startswith("client-"):
        return name
    return _clients.setdefault(name, f"client{len(_clients) + 1}")


@contextlib.contextmanager
def hushed():
    """Leave out messages that an earlier lesson has shown."""
    global _hushed
    _hushed = True
    try:
        yield
    finally:
        _hushed = False


def connect(client):
    """Have the exchange of lesson 1, without showing it again."""
    with hushed():
        client.check()


def text_of(outputs):
    return "".join(output.text for output in outputs)


def wait_until(condition):
    """Return the first true value that the condition gives."""
    deadline = time.monotonic() + 30
    while True:
        result = condition()
        if result:
            return result
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def finish(read, exercise):
    print("\nRead, in fdcomm/:")
    for place, what in read.items():
        print(f"  {place}\n      {what}")
    text = f"Exercise: {exercise} The answer is in docs/tutorial.md."
    print(f"\n{textwrap.fill(text, 100)}\n")
