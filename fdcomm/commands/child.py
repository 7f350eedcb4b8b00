"""One child process, as its parent sees it. `parent.py` is the other end.

A child's standard input is a socket to its parent: the line. Each message on it is a line of JSON,
and a later value replaces an earlier one of the same name.

    down   name, args, black_box   once, to start it
           engines                 to a worker: the addresses to use from now on
           drain_timeout           to an engine: drain for up to this long, and exit
           stop_at_once            don't wait for the drain
    up     ready, failure          that it serves, or why it can't
           exiting                 from an engine that has failed: its exit status
           health                  from a worker: whether each engine is fit for work

SIGTERM asks a child to drain. The kernel closes the line however the parent dies, and the child
then stops at once. Only the parent's main thread uses this module.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, Callable, Sequence

from . import black_box
from .layers import PACKAGE
from .parent import EXIT_WAIT

SEND_WAIT = 5.0  # seconds for a child to take a message, if its line is full

# As `python -m PACKAGE`, but it finds the package under -E and -I too, which ignore PYTHONPATH.
_RUN_PACKAGE = (
    "import os, runpy, sys; "
    "sys.path[:0] = os.environ['PYTHONPATH'].split(os.pathsep); "
    "runpy.run_module(sys.argv.pop(1), run_name='__main__', alter_sys=True)"
)


class Child:
    def __init__(self, name: str, command: str, args: dict[str, Any]) -> None:
        """`command` is "engine", or "http" for a worker. `args` are its flags, parsed.

        One that can't be started counts as dead, since memory or disk may be short only for now.
        """
        self.args = args
        self.said: dict[str, Any] = {}
        self.status: int | None = None  # negative for a signal
        self.findings = black_box.Findings(False, [], "")
        self._has_started = False
        self._unparsed = b""
        self._exit_by = math.inf
        try:
            self._start(command)
        except OSError as error:
            self.said["failure"] = f"can't start the {name}: {error.strerror}"
            self.status = 1
            return
        self.tell(name=name, args=args, black_box=self._black_box.fileno())

    def _start(self, command: str) -> None:
        environment = {**os.environ, "PYTHONPATH": _search_path()}
        if "replica" in self.args:
            environment["FDCOMM_REPLICA"] = str(self.args["replica"])
        python = [sys.executable, *_interpreter_options()]
        with contextlib.ExitStack() as on_failure:
            self._black_box = on_failure.enter_context(black_box.make_file(self.args["directory"]))
            descriptors = [self._black_box.fileno()]
            if command == "http":
                descriptors += [self.args["listener"], self.args["ledger"]]
            self._line, its_end = socket.socketpair()
            on_failure.enter_context(self._line)
            on_failure.enter_context(its_end)
            self._process = subprocess.Popen(
                [*python, "-c", _RUN_PACKAGE, PACKAGE, command, "--supervised"],
                stdin=its_end.fileno(),
                pass_fds=descriptors,
                env=environment,
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops them in order
            )
            on_failure.pop_all()
        its_end.close()
        self.pid = self._process.pid
        self._has_started = True

    @property
    def is_ready(self) -> bool:
        return self.status is None and "ready" in self.said

    def tell(self, **message: Any) -> None:
        if self.status is not None:
            return
        with contextlib.suppress(OSError):  # if it has just died, `poll` will see that
            self._line.settimeout(SEND_WAIT)
            self._line.sendall(json.dumps(message).encode() + b"\n")

    def poll(self) -> int | None:
        """Bring `said` and `status` up to date, and return the status."""
        if self.status is not None:
            return self.status
        self.status = self._process.poll()  # first, so that a dead child's last words are read
        self._read_line()
        if "exiting" in self.said:  # it may never manage to, if it prints to a full pipe
            self._exit_by = min(self._exit_by, time.monotonic() + EXIT_WAIT)
            if time.monotonic() > self._exit_by:
                self.kill()
        if self.status is not None:
            self.status = self.said.get("exiting", self.status)
            # Its helpers would hold on to memory and addresses. Later, the number may be another's.
            self._signal_group(signal.SIGKILL)
            self.findings = black_box.read(self._black_box)
            self._black_box.close()
            self._line.close()
        return self.status

    def _read_line(self) -> None:
        with contextlib.suppress(OSError):
            self._line.setblocking(False)
            while data := self._line.recv(65536):
                self._unparsed += data
        *messages, self._unparsed = self._unparsed.split(b"\n")
        for message in messages:
            self.said.update(json.loads(message))

    def how_it_ended(self) -> str:
        assert self.status is not None
        if not self._has_started:
            return "never ran"
        if self.status < 0:
            return f"was killed by signal {-self.status}"
        return f"exited with status {self.status}"

    def kill(self) -> None:
        if self.status is None:
            self._signal_group(signal.SIGKILL)

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.pid, number)

    @staticmethod
    def stop_all(children: Sequence[Child], drain_timeout: float, at_once: threading.Event) -> None:
        """Ask, then insist, then kill."""

        def living() -> list[Child]:
            return [child for child in children if child.poll() is None]

        for child in living():
            os.kill(child.pid, signal.SIGTERM)
            child._signal_group(signal.SIGCONT)
        _wait_until(lambda: not living() or at_once.is_set(), drain_timeout)
        for child in living():
            child.tell(stop_at_once=True)
        _wait_until(lambda: not living(), EXIT_WAIT)
        for child in living():
            child.kill()
        _wait_until(lambda: not living(), EXIT_WAIT)


def _wait_until(is_done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not is_done() and time.monotonic() < deadline:
        time.sleep(0.01)


def _search_path() -> str:
    """The package may be vendored in a directory that only this process knows."""
    root = Path(__file__).absolute().parents[__name__.count(".")]
    directories = [directory for directory in sys.path if directory]
    return os.pathsep.join(dict.fromkeys([*directories, str(root)]))


def _interpreter_options() -> list[str]:
    """Those that `multiprocessing` passes on to its children, and the rest of -X and -u."""
    options: list[str] = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    for name, value in sys._xoptions.items():
        options += ["-X", name if value is True else f"{name}={value}"]
    if getattr(sys.__stdout__, "write_through", False):
        options.append("-u")
    return options
