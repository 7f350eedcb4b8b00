"""A host program that imports and uses fdcomm, and fails if anything of its own was changed.

test_guest.py runs it.
"""

import gc
import http.client
import importlib
import logging
import os
import pkgutil
import random
import resource
import signal
import socket
import sys
import threading
import time
import warnings
from pathlib import Path

import zmq

context = zmq.Context.instance()
own = context.socket(zmq.PAIR)
own.bind("inproc://own")


def state():
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    configured = [each for each in loggers if is_configured(each)]
    umask = os.umask(0o22)
    os.umask(umask)
    return {
        "signals": [signal.getsignal(number) for number in sorted(signal.valid_signals())],
        "wakeup": signal.set_wakeup_fd(-1),
        "logging": [(each.name, each.level, each.handlers[:]) for each in configured],
        "switch interval": sys.getswitchinterval(),
        "recursion limit": sys.getrecursionlimit(),
        "stack size": threading.stack_size(),
        "garbage collection": (gc.isenabled(), gc.get_threshold()),
        "hooks": (sys.excepthook, threading.excepthook),
        "standard streams": (sys.stdout, sys.stderr),
        "warnings": warnings.filters[:],
        "import paths": (sys.path[:], sys.meta_path[:]),
        "event loops": {"asyncio", "gevent", "eventlet"} & sys.modules.keys(),
        "directory": os.getcwd(),
        "environment": dict(os.environ),
        "umask": umask,
        "limit on descriptors": resource.getrlimit(resource.RLIMIT_NOFILE),
        "random": random.getstate(),
        "sockets": socket.getdefaulttimeout(),
        "context": (zmq.Context.instance(), context.closed, own.closed, dict(context.sockopts)),
        "threads": threading.enumerate(),
        "descriptors": descriptors(),
        "files": os.listdir(),
    }


def descriptors():
    """Not devices: an old libzmq closes its /dev/urandom whenever any context ends."""
    paths = Path("/dev/fd").iterdir()
    return {path for path in paths if path.exists() and not path.is_char_device()}


def is_configured(logger):
    return getattr(logger, "handlers", None) or getattr(logger, "level", None)


def changes():
    return [name for name, value in state().items() if value != before[name]]


def shout(request):
    yield request.prompt.upper()


def use(fdcomm, mode):
    with fdcomm.Server("ipc://engine", mode) as server, fdcomm.Client("ipc://engine") as client:
        web = fdcomm.WebServer(fdcomm.Pipeline(client), port=0)
        threading.Thread(target=fdcomm.Runner(server, shout).run, daemon=True).start()
        threading.Thread(target=web.serve_forever, args=[0.01], daemon=True).start()
        connection = http.client.HTTPConnection(*web.server_address)
        connection.request("POST", "/v1/completions", b'{"prompt": "hello", "stream": true}')
        assert b"HELLO" in connection.getresponse().read()
        connection.close()
        assert set(changes()) == {"threads", "descriptors", "files"}, changes()
        web.drain(30)


def forbidden(*arguments, **keywords):
    raise AssertionError("fdcomm used the host's context")


vars(context)["socket"] = forbidden
before = state()
package = importlib.import_module("fdcomm")
for module in pkgutil.walk_packages(package.__path__, "fdcomm."):
    importlib.import_module(module.name)
assert not changes(), f"importing changed {changes()}"

for mode in ("per-query", "per-step", "per-worker"):
    use(package, mode)
deadline = time.monotonic() + 30
while changes():
    assert time.monotonic() < deadline, f"using it changed {changes()}"
    time.sleep(0.01)
print("unchanged")
