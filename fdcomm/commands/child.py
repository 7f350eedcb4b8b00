"""One child process, as its parent sees it. `parent.py` is the other end.

A child's standard input is a socket to its parent: the pipe. Each message is a line of JSON, and a
later value replaces an earlier one of the same name.

    down   name, args, crash_file   once, to start it
           engines                  to a worker: the addresses to use from now on
           stopping                 to an engine: a drain comes soon
           drain_timeout            drain for up to this long, and exit
    up     ready, failure           that it serves, or why it can't
           health                   from a worker, again and again: how each engine is

The kernel closes the pipe however the parent dies, and the child then stops at once.
`multiprocessing` would add a tracker process and memory, and change how an engine starts its own
helpers. Only the parent's main thread uses this module.
"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from argparse import Namespace
from pathlib import Path
from typing import Any, Callable, Sequence

from . import PACKAGE, signals
from .parent import EXIT_WAIT

logger = logging.getLogger(__name__)

STACK_BYTES = 32 * 1024  # the end of a crash's stacks, which has the main thread's

# As `python -m PACKAGE`, but it finds the package under -E and -I too, which ignore PYTHONPATH.
_RUN_PACKAGE = (
    "import os, runpy, sys; "
    "sys.path[:0] = os.environ['PYTHONPATH'].split(os.pathsep); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


class Child:
    def __init__(self, name: str, command: str, args: Namespace) -> None:
        """`command` is "engine", or "endpoint" for a worker.

        One that can't be started counts as dead, since memory or disk may be short only for now.
        """
        self.name = name
        self.args = args
        self.said: dict[str, Any] = {}
        self.status: int | None = None  # negative for a signal
        self.heard_at = -math.inf
        self._unparsed = b""
        self._kill_at = math.inf
        self._files = contextlib.ExitStack()
        try:
            self._start(command)
        except OSError as error:
            self._files.close()
            self.said["failure"] = f"can't start the {name}: {error.strerror}"
            self.status = 1

    def _start(self, command: str) -> None:
        args = self.args
        environment = {**os.environ, "PYTHONPATH": _search_path()}
        if "replica" in args:
            environment["FDCOMM_REPLICA"] = str(args.replica)
        # A crash writes its stacks here, since standard error may be a pipe that is full.
        self._crash_file = tempfile.TemporaryFile(dir=args.directory)  # noqa: SIM115
        crash_file = self._files.enter_context(self._crash_file)
        shared = [args.listener, args.ledger] if command == "endpoint" else []
        self._pipe, its_end = socket.socketpair()
        self._files.enter_context(self._pipe)
        with its_end:
            self._process = subprocess.Popen(
                [*_python(), "-c", _RUN_PACKAGE, PACKAGE, command, "--supervised"],
                stdin=its_end.fileno(),
                pass_fds=[crash_file.fileno(), *shared],
                env=environment,
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops them in order
            )
        self.tell(name=self.name, args=vars(args), crash_file=crash_file.fileno())
        self._pipe.setblocking(False)  # a frozen child must not hold its parent up

    @property
    def is_ready(self) -> bool:
        return self.status is None and "ready" in self.said

    def tell(self, **message: Any) -> None:
        if self.status is None:
            with contextlib.suppress(OSError):  # if it has just died, `poll` will see that
                self._pipe.sendall(json.dumps(message).encode() + b"\n")

    def poll(self) -> int | None:
        """Bring `said` and `status` up to date, and return the status."""
        if self.status is not None:
            return self.status
        if time.monotonic() > self._kill_at:
            self.kill()
        status = self._process.poll()  # first, so that a dead child's last words are read
        self._read_messages()
        if status is not None:
            self.kill()  # its helpers would hold on to memory and addresses
            self.status = status
            self._log_crash()
            self._files.close()
        return status

    def _read_messages(self) -> None:
        with contextlib.suppress(OSError):  # until there is no more
            while data := self._pipe.recv(65536):
                self._unparsed += data
        *messages, self._unparsed = self._unparsed.split(b"\n")
        for message in messages:
            self.said.update(json.loads(message))
            self.heard_at = time.monotonic()

    def _log_crash(self) -> None:
        self._crash_file.seek(0)
        stacks = self._crash_file.read()[-STACK_BYTES:].decode(errors="replace").strip()
        if stacks:
            logger.error("the %s crashed: %s", self.name, stacks)

    def how_it_ended(self) -> str:
        assert self.status is not None
        if "failure" in self.said:
            return f"failed ({self.said['failure']})"
        if self.status < 0:
            return f"was killed by signal {-self.status}"
        return f"exited with status {self.status}"

    def stop(self, drain_timeout: float) -> None:
        """Ask it to drain and exit. `poll` kills it if it takes too long."""
        self.tell(drain_timeout=drain_timeout)
        if not self.is_ready:
            self._signal(os.kill, signal.SIGTERM)  # which ends the loading of a model
        self._signal(os.killpg, signal.SIGCONT)
        self._kill_at = min(self._kill_at, time.monotonic() + drain_timeout + EXIT_WAIT)

    def kill(self) -> None:
        self._signal(os.killpg, signal.SIGKILL)

    def _signal(self, send: Callable[[int, int], None], number: int) -> None:
        if self.status is None:  # later, its id may be another's
            with contextlib.suppress(OSError):
                send(self._process.pid, number)


def stop_all(children: Sequence[Child], drain_timeout: float) -> None:
    """Let them drain, unless a second Ctrl-C comes meanwhile."""
    for child in children:
        child.stop(drain_timeout)
    deadline = time.monotonic() + drain_timeout + 2 * EXIT_WAIT  # even SIGKILL may not end one
    while None in [child.poll() for child in children] and time.monotonic() < deadline:
        if drain_timeout and signals.stop_at_once.is_set():
            return stop_all(children, 0)
        time.sleep(0.01)


def _search_path() -> str:
    """The package may be vendored in a directory that only this process knows."""
    root = Path(__file__).absolute().parents[__name__.count(".")]
    directories = [directory for directory in sys.path if directory]
    return os.pathsep.join(dict.fromkeys([*directories, str(root)]))


def _python() -> list[str]:
    """With the options that `multiprocessing` passes on, and the rest of -X and -u."""
    options: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    for name, value in sys._xoptions.items():
        options += ["-X", name if value is True else f"{name}={value}"]
    if getattr(sys.__stdout__, "write_through", False):
        options.append("-u")
    return [sys.executable, *options]
