"""What the commands print. It never blocks, whoever has stopped reading it.

Any thread may write. A `Printer` has one thread, which alone waits for a pipe or a terminal.
Its queue's lock guards the waiting lines and the count of those dropped.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import re
import select
import threading
import time
from logging.handlers import QueueListener
from typing import Any

from . import PACKAGE

WAITING_BYTES = 1024 * 1024  # of lines that nobody has read yet; further lines are dropped
ENTRY_CHARS = 64 * 1024  # of one entry in the log, with its traceback
FLUSH_WAIT = 0.5  # seconds that a process which is about to exit waits for its reader

# What could move a terminal's cursor, or end a line for some reader of the log.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class _Lines(queue.Queue):  # type: ignore[type-arg]
    """A queue whose size is in bytes."""

    _bytes = 0

    def _qsize(self) -> int:
        return self._bytes

    def _put(self, line: bytes) -> None:
        self._bytes += len(line)
        self.queue.append(line)

    def _get(self) -> Any:
        self._bytes -= len(self.queue[0])
        return self.queue.popleft()


class Printer(QueueListener):
    """Each line is one write, so processes that share a terminal don't split each other's lines."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._lines = _Lines(WAITING_BYTES)
        self._is_direct = True  # until it has a thread
        self.dropped = 0
        self._dropped_and_told = 0
        super().__init__(self._lines)

    def start(self) -> None:
        if self._is_direct and not os.path.isfile(self._descriptor):  # a file keeps nobody waiting
            super().start()
            self._is_direct = False
            # A helper that an engine forks has no such thread.
            os.register_at_fork(after_in_child=lambda: setattr(self, "_is_direct", True))

    def write(self, text: str) -> None:
        line = f"{text}\n".encode(errors="backslashreplace")
        try:
            if self._is_direct:
                self._write_now(line)
            else:
                self._lines.put_nowait(line)
        except (queue.Full, OSError):  # nobody reads, or the disk is full
            self._count_drop()

    def flush(self) -> None:
        lines = self._lines
        with lines.all_tasks_done:  # as `lines.join()`, but with a time limit
            lines.all_tasks_done.wait_for(lambda: not lines.unfinished_tasks, FLUSH_WAIT)

    def handle(self, line: Any) -> None:
        """The listener's thread calls this for each line."""
        try:
            self._write_now(line)
        except OSError:  # the reader is gone
            self._count_drop()
            return
        untold = self.dropped - self._dropped_and_told
        if untold and self._lines.empty():
            self._dropped_and_told += untold
            self.write(f"fdcomm: {untold} lines were dropped, as nothing was reading them")

    def _count_drop(self) -> None:
        with self._lines.mutex:
            self.dropped += 1

    def _write_now(self, line: bytes) -> None:
        while line:
            try:
                written = os.write(self._descriptor, line)
                line = line[written:]
            except BlockingIOError:  # another process has made the pipe non-blocking
                select.select([], [self._descriptor], [])


stdout = Printer(1)
stderr = Printer(2)


def start() -> None:
    # Fill any closed stream, or the next socket would get its number, and the log with it.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    stdout.start()
    stderr.start()


def flush() -> None:
    stdout.flush()
    stderr.flush()


def flush_before_sudden_exit() -> None:
    """Also what the engine's code has printed or logged. That may block, so a thread does it."""

    def flush_the_rest() -> None:
        with contextlib.suppress(Exception):
            logging.shutdown()
            print(end="", flush=True)

    thread = threading.Thread(target=flush_the_rest, name="fdcomm-flush", daemon=True)
    with contextlib.suppress(RuntimeError):  # some Pythons start no thread once they are exiting
        thread.start()
        thread.join(FLUSH_WAIT)
    flush()


def as_one_entry(text: str) -> str:
    """An exception's message may quote a caller, and must not pass for another line of the log."""
    text = text[:ENTRY_CHARS]
    if text.isprintable():
        return text
    escaped = _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)
    return escaped.replace("\n", "\n  | ")


class _Handler(logging.Handler):
    def __init__(self, process_name: str) -> None:
        super().__init__()
        self._source = f"[{process_name}] " if process_name else ""

    def handle(self, record: logging.LogRecord) -> bool:
        """Without the base class's lock, which every call's thread would queue for."""
        try:
            second = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
            when = f"{second}.{int(record.msecs):03d}Z"
            entry = as_one_entry(self.format(record))
            stderr.write(f"fdcomm: {when} {record.levelname} {self._source}{entry}")
        except Exception:
            self.handleError(record)
        return True


def set_up(level: str, process_name: str = "") -> None:
    """Only fdcomm's own loggers are set up. The root logger is left to the engine's code."""
    logger = logging.getLogger(PACKAGE)
    logger.handlers = [_Handler(process_name)]
    logger.setLevel(level.upper())
    logger.propagate = False


class _AlwaysOn(logging.Logger):
    disabled = property(lambda self: False, lambda self, value: None)


def keep_loggers_on() -> None:
    """`logging.config` disables every logger that it finds, whenever an engine's code calls it."""
    for name, logger in list(logging.Logger.manager.loggerDict.items()):
        if f"{name}.".startswith(f"{PACKAGE}.") and isinstance(logger, logging.Logger):
            logger.__class__ = _AlwaysOn
