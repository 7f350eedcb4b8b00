"""The caller's end of FastDeploy's wire: an ordinary Client of an engine in its own process.

    fdcomm.Client -> fdcomm.Server -> Runner -> FastDeployEngine -> Link -> FastDeploy

A process starts these at its first call, since neither threads nor sockets survive a fork. Its lock
in `_starting` guards that. The runner has a thread of its own.
"""

from __future__ import annotations

import contextlib
import glob
import logging
import math
import os
import re
import shutil
import tempfile
import threading
import weakref
from typing import Any, Callable, Sequence

from ..engine.runner import Runner
from ..errors import Closed, ConfigError, InvalidRequest
from ..messages import Request, new_id, require
from ..metrics import Samples
from ..transport.addresses import channel_of
from ..transport.caller_side import client, session
from ..transport.caller_side.stream import Reader, Stream
from ..transport.engine_side.server import Server
from ..transport.io_thread import IoThread
from ..transport.socket_files import is_dead, short_temp_dir
from .engine import FastDeployEngine
from .frames import OURS
from .link import Link
from .results import error_in
from .settings import read_arguments

# FastDeploy takes these on the request socket, even where it has a control socket.
METHODS = ("pause", "resume", "is_paused", "update_weights", "sleep", "wakeup", "abort_requests")
# These are about kept results, which the Server in this process has.
LOCAL_COMMANDS = ("abort", "stop_request", "keep_value")
MAX_BATCH = 2**20  # no limit in effect: FastDeploy has a queue of its own
FOLDER = "fdcomm-bridge-"  # begins the name of the temporary folder for the Server's sockets

# That the bridge's own Server is up is no news. The link says when FastDeploy's engine is.
logging.getLogger(session.__name__).addFilter(
    lambda record: record.levelno > logging.INFO or FOLDER not in record.getMessage()
)

_SAMPLE = re.compile(r"^([A-Za-z_:][\w:]*(?:\{.*\})?) (\S+)", re.MULTILINE | re.ASCII)


class Client(client.Client):
    """Sends requests to a FastDeploy engine and reads them. Kept results live in this process."""

    def __init__(self, address: str | int, mode: str | None = None, **given: Any) -> None:
        """`given` are `Settings` and limits. The mode and `request_codec` must be the engine's."""
        self._layout, self._dialect, limits = read_arguments(address, mode, given)
        # Each process puts the address of its own Server in the place of this one.
        super().__init__("tcp://127.0.0.1:1", "per-step", secret="", **vars(limits))
        self.address = self._layout.address
        self.mode = self._layout.mode
        self.max_model_len = self._dialect.max_model_len
        self.eos_token_ids = self._dialect.eos_token_ids
        self.shares_port = False  # with other processes, to which a caller may come back
        # All by process id
        self._links: dict[int, Link] = {}
        self._stops: dict[int, Callable[[], None]] = {}
        self._starting: dict[int, threading.RLock] = {}

    def generate(self, prompt: str | Sequence[int] | Request = "", **given: Any) -> Stream:
        return super().generate(prompt, **{**self._defaults_for(prompt), **given})

    def submit(self, prompt: str | Sequence[int] | Request = "", **given: Any) -> str:
        return super().submit(prompt, **{**self._defaults_for(prompt), **given})

    def control(self, name: str, /, *, timeout: float | None = None, **args: Any) -> Any:
        require(isinstance(name, str), "name", "a string")
        if name in LOCAL_COMMANDS:
            return super().control(name, timeout=timeout, **args)
        link = self._link()
        command_id = f"control-{new_id()}"
        if self.mode == "per-step" and name not in METHODS:
            message = {**args, "task_id": command_id, "cmd": name}
        elif name == "get_metrics" and not link.engine_is_fdcomm:
            # Every scrape of /metrics asks, and an older FastDeploy would take it for a request.
            raise InvalidRequest("FastDeploy gives its metrics only in per-step mode", "name")
        else:
            message = {"request_id": command_id, "method": name, "args": args}
        message[OURS] = {}  # so that an engine of fdcomm's sends an error in full
        reply = link.ask(command_id, message, client.seconds_of(timeout, self.limits))
        error = error_in(reply)
        if error is not None:
            raise error
        return _samples_in(reply.get("result")) if name == "get_metrics" else reply.get("result")

    def check(self, timeout: float | None = None) -> None:
        """It goes by the links, so it can't show an engine that is stuck."""
        self._link().wait_until_up(client.seconds_of(timeout, self.limits))
        super().check(timeout)

    def load(self) -> float:
        load = super().load()
        return load if self._link().is_up() else math.inf

    def vitals(self) -> dict[str, Any]:
        vitals = super().vitals()
        return vitals if self._link().is_up() else {**vitals, "up": 0, "linked": False}

    def metrics(self) -> Samples:
        link = self._links.get(os.getpid())
        return link.metrics() if link else {}

    def close(self) -> None:
        with self._starting.setdefault(os.getpid(), threading.RLock()):
            self._closed = True
        super().close()
        if os.getpid() in self._stops:
            self._stops[os.getpid()]()

    def _defaults_for(self, prompt: object) -> dict[str, Any]:
        """To ids that no tokenizer can read, an answer with no text will do."""
        is_ids = isinstance(prompt, (list, tuple)) and self._dialect.tokenizer is None
        return {"return_token_ids": True} if is_ids else {}

    def _open(
        self, reader: Reader, is_work: bool, confirm: bool, group: str | None = None
    ) -> Stream:
        if is_work and confirm and self.shares_port:
            raise InvalidRequest("in FastDeploy's dialect, a kept result needs --workers 1")
        if is_work:
            self._link().wait_until_up(reader.timer.seconds_left())
        return super()._open(reader, is_work, confirm, group)

    def _session(self) -> session.Session:
        self._link()
        return super()._session()

    def _link(self) -> Link:
        pid = os.getpid()
        with self._starting.setdefault(pid, threading.RLock()):
            if self._closed:
                raise Closed("the client is closed")
            if pid not in self._links:
                self._links[pid] = self._start_bridge()
            return self._links[pid]

    def _start_bridge(self) -> Link:
        _remove_dead_folders()
        parts = contextlib.ExitStack()
        try:
            link = parts.enter_context(Link(self._layout, self._dialect, self.limits))
            folder = tempfile.mkdtemp(prefix=FOLDER, dir=short_temp_dir())  # with mode 0700
            parts.callback(shutil.rmtree, folder, ignore_errors=True)
            address = f"ipc://{folder}/s"
            server = Server(address, "per-step", secret="", **vars(self.limits))
            parts.enter_context(server)
            self._sessions[os.getpid()] = session.Session(self._settings._replace(address=address))
            runner = Runner(server, FastDeployEngine(link, self._dialect), max_batch=MAX_BATCH)

            def stop() -> None:
                server.close()  # which ends the runner's loop
                thread.join()

            thread = IoThread("fdcomm-bridge", runner.run, parts.close, stop)
            thread.start()
        except BaseException:
            parts.close()
            raise
        # Open streams keep this client alive. When the last has gone, so can the rest.
        weakref.finalize(self, runner.stop).atexit = False
        self._stops[os.getpid()] = stop
        return link


def _remove_dead_folders() -> None:
    """A client that was killed leaves its folder, with a socket file that refuses connections."""
    for folder in glob.glob(os.path.join(glob.escape(short_temp_dir()), FOLDER + "*")):
        with contextlib.suppress(OSError, ConfigError):
            if is_dead(channel_of(f"ipc://{folder}/s", "requests").file):
                shutil.rmtree(folder)


def _samples_in(text: Any) -> Samples:
    """Prometheus text, in the form that the native `get_metrics` has."""
    samples: Samples = {}
    for name, value in _SAMPLE.findall(str(text)):
        with contextlib.suppress(ValueError):
            samples[name] = float(value)
    return samples
