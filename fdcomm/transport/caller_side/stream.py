"""One request's outputs, as an iterator or through a callback.

The connection's I/O thread calls `Reader.deliver`; the user's thread has the `Stream`. They share a
queue and a few plain values, with no lock: a stale `consumed` only delays a sync until the next tick.
"""

from __future__ import annotations

import logging
import os
import queue
import threading
from collections import deque
from typing import Any, Callable, List, Protocol

from ...errors import Aborted, Closed, Error, Timeout
from ...messages import Output
from .receiver import Subscription

logger = logging.getLogger(__name__)

Callback = Callable[[List[Output]], object]


class Source(Protocol):
    """What a stream needs from the connection that feeds it."""

    pid: int

    def make_room(self, reader: Reader) -> None: ...
    def leave(self, reader: Reader) -> None: ...


class Reader(Subscription):
    """A subscription, and where its outputs go."""

    def __init__(
        self,
        request_id: str,
        window: int,
        start: int,
        submission: str | None,
        timeout: float,
        callback: Callback | None,
    ) -> None:
        super().__init__(request_id, window, start, submission)
        self.callback = callback
        # An iterator times its own waits, and a callback has none to time.
        self.timeout = timeout if callback else None
        self.patience = None if callback else timeout
        self.batches: queue.SimpleQueue[list[Output]] = (
            queue.SimpleQueue()
        )  # at most a window of outputs
        self.paused = False
        self.client: object = None  # kept alive while it is being read

    def deliver(self, outputs: list[Output], source: Source) -> None:
        if self.callback is None:
            self.batches.put(outputs)
            return
        last = outputs[-1]
        try:
            if not self.closed:
                self.callback(outputs)
        except (
            BaseException
        ) as error:  # even sys.exit() must not end the thread that all readers share
            logger.exception("a callback failed, so its request is given up")
            source.leave(self)
            last = Output(self.request_id, error=Aborted(f"the callback raised {error!r}"))
            self.callback = None
        if last.finish_reason is not None or last.error is not None:
            self.batches.put(
                [
                    Output(
                        self.request_id, finish_reason=last.finish_reason, error=last.error, count=0
                    )
                ]
            )
            self.callback = (
                None  # it often holds the stream, and a cycle would wait for the collector
            )
        elif not self.paused:
            self.consumed = last.seq + last.count
            if self.needs_room:
                source.make_room(self)


class Stream:
    """Yields outputs in order, up to one with a finish reason, or else raises an `Error`."""

    def __init__(self, reader: Reader, source: Source) -> None:
        self._reader = reader
        self._source = source
        self._unread: deque[Output] = deque()
        self._finished = False  # its ending has been handed over
        self._closing_thread: int | None = None

    @property
    def id(self) -> str:
        return self._reader.request_id

    @property
    def meta(self) -> Any:
        """What the submitter of an attached request stored with it."""
        return self._reader.meta

    @property
    def ended(self) -> bool:
        """Nothing more will come from the engine, though outputs may be waiting to be read."""
        return self._reader.ended

    @property
    def failure(self) -> Error | None:
        """The error that it ended with, if it did."""
        return self._reader.failure

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Output:
        if self._finished:
            raise StopIteration
        while not self._unread and self._closing_thread is None:
            self._unread.extend(self._wait_for_outputs())
        if self._closing_thread is not None:
            self._finished = True
            if self._closing_thread == threading.get_ident():
                raise StopIteration
            raise Aborted("another thread closed the stream")  # or it would look complete
        output, reader = self._unread.popleft(), self._reader
        if output.error is not None:
            self._finished = True
            raise output.error
        if output.finish_reason is not None:
            self._finished = True
            if output.count == 0:
                raise StopIteration
        reader.consumed += output.count
        if reader.needs_room:
            self._source.make_room(reader)
        return output

    def _wait_for_outputs(self) -> list[Output]:
        try:
            return self._reader.batches.get_nowait()
        except queue.Empty:
            if self._source.pid != os.getpid():
                raise Closed("a stream can't be read in a forked child") from None
        try:
            return self._reader.batches.get(timeout=self._reader.patience)
        except queue.Empty:
            self.close()
            raise Timeout(f"the engine sent no output for {self._reader.patience} s") from None

    def wait(self) -> None:
        """Block until the end, and raise if it was an error."""
        for _ in self:
            pass

    def pause(self) -> None:
        """For a callback that can't keep up: at most a window more arrives, and the engine keeps the rest."""
        self._reader.paused = True

    def resume(self) -> None:
        reader = self._reader
        if reader.paused:
            reader.paused, reader.consumed = False, reader.next
            if reader.needs_room:
                self._source.make_room(reader)

    def close(self) -> None:
        """Stop reading. That aborts an ordinary request; a kept one runs on."""
        self._closing_thread, self._reader.closed = threading.get_ident(), True
        self._reader.batches.put([])  # wakes a thread that waits
        if not self._reader.ended:
            self._source.leave(self._reader)

    def __enter__(self) -> Stream:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        # This can run on any thread, even one that holds the lock, so it only leaves a mark.
        if self._reader.callback is None:
            self._reader.closed = True
