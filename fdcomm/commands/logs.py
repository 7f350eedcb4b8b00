"""What the commands print. It never blocks, whoever has stopped reading it.

Any thread may write. A `Printer` has one thread, which alone waits for a pipe or a terminal, and
its `_changed` guards its waiting lines and its counts.
"""

from __future__ import annotations

import contextlib
import logging
import os
import select
import stat
import sys
import threading
import time
from argparse import Namespace
from collections import deque

from .layers import PACKAGE

WAITING_BYTES = 1024 * 1024  # of lines that nobody has read yet; further lines are dropped
FLUSH_WAIT = 0.5  # seconds that a process which is about to exit waits for its reader


class Printer:
    """Each line is one write, so processes that share a terminal don't split each other's lines."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._start_afresh()
        os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self.dropped = 0
        self._dropped_and_told = 0
        self._changed = threading.Condition()
        self._waiting: deque[bytes] = deque()
        self._waiting_bytes = 0
        self._has_thread = False
        self._is_file = False
        with contextlib.suppress(OSError):  # it may be closed
            self._is_file = stat.S_ISREG(os.fstat(self._descriptor).st_mode)

    def write(self, text: str) -> None:
        line = f"{text}\n".encode(errors="backslashreplace")
        if self._is_file:  # a file has no reader to wait for
            self._write_now(line)
            return
        with self._changed:
            if self._waiting_bytes + len(line) > WAITING_BYTES:
                self.dropped += 1
                return
            self._waiting.append(line)
            self._waiting_bytes += len(line)
            self._changed.notify_all()
            if not self._has_thread:
                with contextlib.suppress(RuntimeError):  # out of threads: the next line tries again
                    threading.Thread(target=self._run, name="fdcomm-log", daemon=True).start()
                    self._has_thread = True

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._waiting, FLUSH_WAIT)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting)
                line = self._waiting[0]
            was_written = self._write_now(line)
            with self._changed:
                self._waiting.popleft()
                self._waiting_bytes -= len(line)
                if not self._waiting:
                    if was_written:
                        self._tell_of_drops()
                    self._changed.notify_all()

    def _tell_of_drops(self) -> None:
        untold = self.dropped - self._dropped_and_told
        self._dropped_and_told = self.dropped
        if untold:
            self.write(f"fdcomm: {untold} lines were dropped, as nothing was reading them")

    def _write_now(self, line: bytes) -> bool:
        while line:
            try:
                written = os.write(self._descriptor, line)
                line = line[written:]
            except BlockingIOError:  # another process has made the pipe non-blocking
                select.select([], [self._descriptor], [])
            except OSError:  # the reader is gone, or the disk is full
                with self._changed:
                    self.dropped += 1
                return False
        return True


stdout = Printer(1)
stderr = Printer(2)


def flush() -> None:
    stdout.flush()
    stderr.flush()


def flush_before_sudden_exit() -> None:
    """Also what the engine's code has printed or logged. That may block, so a thread does it."""

    def flush_the_rest() -> None:
        with contextlib.suppress(Exception):
            logging.shutdown()
            sys.stdout.flush()

    thread = threading.Thread(target=flush_the_rest, name="fdcomm-flush", daemon=True)
    with contextlib.suppress(RuntimeError):  # some Pythons start no thread once they are exiting
        thread.start()
        thread.join(FLUSH_WAIT)
    flush()


class _Handler(logging.Handler):
    def __init__(self, process_name: str, with_error_text: bool) -> None:
        super().__init__()
        self._source = f"[{process_name}] " if process_name else ""
        self._with_error_text = with_error_text

    def handle(self, record: logging.LogRecord) -> bool:
        """Without the base class's lock, which every call's thread would queue for."""
        try:
            stderr.write(self._line_of(record))
        except Exception:
            self.handleError(record)
        return True

    def _line_of(self, record: logging.LogRecord) -> str:
        second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        when = f"{second}.{int(record.msecs):03d}Z"
        line = f"fdcomm: {when} {record.levelname} {self._source}{self.format(record)}"
        error_text = getattr(record, "error_text", None)
        if error_text and self._with_error_text:
            line += f"\n{error_text}"
        return line


def fill_closed_streams() -> None:
    """Or the next socket would get the number of standard error, and the log would go into it."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def set_up(args: Namespace, process_name: str = "") -> None:
    """Only fdcomm's own loggers are set up. The root logger is left to the engine's code."""
    logger = logging.getLogger(PACKAGE)
    logger.handlers = [_Handler(process_name, args.log_error_text)]
    logger.setLevel(args.log_level.upper())
    logger.propagate = False


class _AlwaysOn(logging.Logger):
    disabled = property(lambda self: False, lambda self, value: None)


def keep_loggers_on() -> None:
    """`logging.config` disables every logger that it finds, whenever an engine's code calls it."""
    for name, logger in list(logging.Logger.manager.loggerDict.items()):
        if f"{name}.".startswith(f"{PACKAGE}.") and isinstance(logger, logging.Logger):
            logger.__class__ = _AlwaysOn
