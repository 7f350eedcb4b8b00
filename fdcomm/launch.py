"""Child processes: start them, replace those that die, and leave none behind.

A child's standard input is a socket to its parent. Its settings come down it, it answers when it is
ready, and the socket's closing tells it that the parent is gone, however the parent died.

The main thread supervises. In a child, one more thread waits for that closing.
"""

from __future__ import annotations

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
from typing import Any, Callable, Sequence

from .errors import Error

logger = logging.getLogger(__name__)

FIRST_BACK_OFF = 0.1  # seconds before a restart; it doubles with each death
MOST_DEATHS = 5  # in a row; then the parent gives up
STEADY_AFTER = 30.0  # seconds of life that end a row of deaths
EXIT_WAIT = 3.0  # seconds beyond the drain, before a process is killed


class ChildFailed(Error):
    """A child could not start, and has said why itself."""


class Child:
    def __init__(self, name: str, command: str, settings: dict[str, Any], keep_fds: Sequence[int] = ()) -> None:
        self._name = name
        self._command = command
        self._settings = settings
        self._keep_fds = keep_fds
        self.ready = False  # it has been, at least once
        self._deaths = 0
        self._restart_at: float | None = None
        self._start()

    def _start(self) -> None:
        # The package may be vendored under any name, in a directory that only the parent knows.
        root = Path(__file__).absolute().parents[__name__.count(".")]
        search_path = os.pathsep.join(dict.fromkeys([*filter(None, sys.path), str(root)]))
        self._line, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", __name__.rpartition(".")[0], self._command, "--supervised"],
                stdin=theirs.fileno(),
                pass_fds=self._keep_fds,
                env={**os.environ, "PYTHONPATH": search_path},
                start_new_session=True,  # Ctrl-C reaches the parent alone, which stops them in order
            )
        self._started_at = time.monotonic()
        with contextlib.suppress(OSError):  # if it is dead already, `tend` will see
            self._line.sendall(json.dumps(self._settings).encode() + b"\n")

    def tend(self) -> None:
        """Call this often. It raises when restarting is of no use."""
        now = time.monotonic()
        if not self.ready:
            with contextlib.suppress(OSError):
                self.ready = bool(self._line.recv(1, socket.MSG_DONTWAIT))
        if self._restart_at is not None:
            if now >= self._restart_at:
                self._restart_at = None
                self._start()
        elif (status := self._process.poll()) is not None:
            self._line.close()
            if not self.ready and status > 0:
                raise ChildFailed(f"the {self._name} could not start")
            self._deaths = 1 if now - self._started_at > STEADY_AFTER else self._deaths + 1
            if self._deaths >= MOST_DEATHS:
                raise Error(f"the {self._name} died {self._deaths} times in a row")
            self._restart_at = now + FIRST_BACK_OFF * 2 ** (self._deaths - 1)
            logger.warning("the %s exited with status %d, and will be restarted", self._name, status)

    def terminate(self) -> None:
        self._process.send_signal(signal.SIGTERM)
        self._process.send_signal(signal.SIGCONT)

    def reap(self, deadline: float) -> None:
        try:
            self._process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        self._line.close()


def stop_all(children: Sequence[Child], drain_timeout: float) -> None:
    deadline = time.monotonic() + drain_timeout + EXIT_WAIT
    for child in children:
        child.terminate()
    for child in children:
        child.reap(deadline)


class Parent:
    """A child's end of the socket."""

    def __init__(self) -> None:
        self._line = socket.socket(fileno=os.dup(0))
        with open(os.devnull) as nothing:
            os.dup2(nothing.fileno(), 0)
        with self._line.makefile() as lines:
            self.settings: dict[str, Any] = json.loads(lines.readline())
        self.gone = False
        threading.Thread(target=self._outlive_nobody, name="fdcomm-parent", daemon=True).start()

    def say_ready(self) -> None:
        with contextlib.suppress(OSError):
            self._line.send(b"!")

    def _outlive_nobody(self) -> None:
        with contextlib.suppress(OSError):
            self._line.recv(1)
        self.gone = True
        shutil.rmtree(self.settings["directory"], ignore_errors=True)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(EXIT_WAIT)
        os._exit(1)


def on_stop_signal(stop: Callable[[bool], None]) -> None:
    """Call `stop(at_once)` on SIGTERM or Ctrl-C. The first asks for a drain; a second Ctrl-C doesn't wait."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        stop(received.count(signal.SIGINT) > 1)

    signal.signal(signal.SIGTERM, handle)
    signal.signal(signal.SIGINT, handle)
