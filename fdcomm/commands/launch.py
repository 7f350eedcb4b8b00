"""Processes: hear a request to stop, start children, replace those that die, and leave none behind.

A child's standard input is a socket to its parent, the line. Its settings come down it, and it answers
that it is ready or why it can't be. SIGTERM asks a child to drain. The line's closing tells it to stop
at once, and the kernel closes the line however the parent dies.

The main thread supervises. One thread waits for signals and, in a child, one for the line to close;
they share only the events of `Stop`.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any, Callable, Sequence, TextIO

from ..errors import Error

logger = logging.getLogger(__name__)

FIRST_BACK_OFF = 0.1  # seconds before a restart; it doubles with each death
MOST_DEATHS = 5  # in a row; then the parent gives up
STEADY_AFTER = 30.0  # seconds of service that end a row of deaths
EXIT_WAIT = 3.0  # seconds beyond the drain, before a child is killed

_READY = b"\0"


def print_line(line: str, file: TextIO | None = None) -> None:
    """In one write, so that processes which share a terminal don't split each other's lines."""
    print(f"{line}\n", end="", file=file, flush=True)


class Stop:
    """SIGTERM or Ctrl-C asks for a drain; a second Ctrl-C doesn't wait for it."""

    def __init__(self) -> None:
        self.asked = threading.Event()
        self.at_once = threading.Event()

    def catch_signals(self) -> None:
        # Python runs a handler on the main thread, which may be deep in a model's C code.
        # But it writes the signal's number to this pipe at once.
        numbers, pipe = os.pipe()
        os.set_blocking(pipe, False)
        signal.set_wakeup_fd(pipe)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: None)
        os.register_at_fork(after_in_child=_release_signals)
        threading.Thread(
            target=self._listen, args=[numbers], name="fdcomm-signals", daemon=True
        ).start()

    def _listen(self, numbers: int) -> None:
        while True:
            (number,) = os.read(numbers, 1)
            if number == signal.SIGINT and self.asked.is_set():
                self.at_once.set()
            if number in (signal.SIGTERM, signal.SIGINT):
                self.asked.set()


def _release_signals() -> None:
    """An engine may fork helpers, and a signal to one of them is not meant for the engine."""
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


class Child:
    """One place in the parent's care, and the process that fills it now."""

    def __init__(
        self, name: str, command: str, settings: dict[str, Any], keep_fds: Sequence[int] = ()
    ) -> None:
        self._name = name
        self._command = command
        self._settings = settings
        self._keep_fds = keep_fds
        self.has_served = False
        self._deaths = 0
        self._start()

    def _start(self) -> None:
        # The package may be vendored under any name, in a directory that only the parent knows.
        root = Path(__file__).absolute().parents[__name__.count(".")]
        search_path = os.pathsep.join(dict.fromkeys([*filter(None, sys.path), str(root)]))
        self._line, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__.rsplit(".", 2)[0], self._command, "--supervised"],
                stdin=theirs.fileno(),
                pass_fds=self._keep_fds,
                env={**os.environ, "PYTHONPATH": search_path},
                start_new_session=True,  # Ctrl-C reaches the parent alone, which stops them in order
            )
        self._said = b""
        self._ready_at: float | None = None
        self._restart_at: float | None = None
        with contextlib.suppress(OSError):  # if it is dead already, `tend` will see
            self._line.sendall(json.dumps(self._settings).encode() + b"\n")

    @property
    def is_ready(self) -> bool:
        return self._ready_at is not None and self._restart_at is None

    def tend(self) -> None:
        """Call this often. It raises when restarting is of no use."""
        now = time.monotonic()
        if self._restart_at is not None:
            if now >= self._restart_at:
                self._start()
            return
        status = self._poll()  # first, so that a dead child's last words are read
        with contextlib.suppress(OSError):
            self._said += self._line.recv(65536, socket.MSG_DONTWAIT)
        if self._ready_at is None and self._said.startswith(_READY):
            self._ready_at, self.has_served = now, True
        if status is not None:
            self._line.close()
            self._plan_restart(status, now)

    def _plan_restart(self, status: int, now: float) -> None:
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        reason = self._said.lstrip(_READY).decode(errors="replace")
        if status > 0 and not self.has_served:
            raise Error(reason or f"the {self._name} {how} before it was ready")
        was_steady = self._ready_at is not None and now - self._ready_at > STEADY_AFTER
        self._deaths = 1 if was_steady else self._deaths + 1
        if self._deaths >= MOST_DEATHS:
            raise Error(
                f"the {self._name} died {self._deaths} times in a row: {reason or 'it ' + how}"
            )
        delay = FIRST_BACK_OFF * 2 ** (self._deaths - 1)
        logger.warning(
            "the %s %s, and restarts in %g s%s", self._name, how, delay, reason and f": {reason}"
        )
        self._restart_at = now + delay

    def _poll(self) -> int | None:
        """The exit status. What it forked dies with it, or that would hold on to its memory and its addresses."""
        if self._process.returncode is None and self._process.poll() is not None:
            self._signal_group(
                signal.SIGKILL
            )  # now or never, as its number may go to another process
        return self._process.returncode

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, number)

    @staticmethod
    def stop_all(children: Sequence[Child], drain_timeout: float, at_once: threading.Event) -> None:
        """Ask, then insist, then kill."""

        def living() -> list[Child]:
            return [child for child in children if child._poll() is None]

        for child in living():
            os.kill(child._process.pid, signal.SIGTERM)
            child._signal_group(signal.SIGCONT)
        _wait_until(lambda: not living() or at_once.is_set(), drain_timeout)
        for child in children:
            child._line.close()
        _wait_until(lambda: not living(), EXIT_WAIT)
        for child in living():
            child._signal_group(signal.SIGKILL)
            child._process.wait()


def _wait_until(done: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not done() and time.monotonic() < deadline:
        time.sleep(0.01)


class Parent:
    """A child's end of the line."""

    def __init__(self, stop: Stop) -> None:
        self._line = socket.socket(fileno=os.dup(0))
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        with self._line.makefile() as lines:
            settings = lines.readline()
        if not settings.endswith("\n"):
            raise Error("the parent is gone")
        self.settings: dict[str, Any] = json.loads(settings)
        threading.Thread(
            target=self._follow, args=[stop], name="fdcomm-parent", daemon=True
        ).start()

    def say_ready(self) -> None:
        self._say(_READY)

    def say_why_not(self, reason: str) -> None:
        """The parent prints it, so that a mistake which fails every child is still one line."""
        self._say(reason.encode(errors="replace")[:4096])

    def _say(self, words: bytes) -> None:
        with contextlib.suppress(OSError):
            self._line.sendall(words)

    def _follow(self, stop: Stop) -> None:
        with contextlib.suppress(OSError):
            self._line.recv(1)
        # A parent that was killed can't clear up. Again at exit, as a sibling may still be writing there.
        shutil.rmtree(self.settings["directory"], ignore_errors=True)
        atexit.register(shutil.rmtree, self.settings["directory"], ignore_errors=True)
        stop.at_once.set()
        os.kill(os.getpid(), signal.SIGTERM)  # a signal, because it also ends a model's loading
        time.sleep(EXIT_WAIT)
        os.killpg(0, signal.SIGKILL)
