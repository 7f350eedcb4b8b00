"""One request's outputs, as an iterator or through a callback.

The session's I/O thread calls `Reader.deliver`, and the user's thread has the `Stream`. They share
a deque and a few plain values, which no lock guards: a stale `consumed` only delays a sync by two
ticks. `bell` is only for sleeping on.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from typing import Any, Callable, List, NoReturn, Protocol

from ...errors import Aborted, Closed, Error
from ...messages import Output
from ...rows import Row, ending_alone, is_last, output_of, row_of
from ..closing import Closing
from .rounds import Round
from .timer import Timer

logger = logging.getLogger(__name__)

Callback = Callable[[List[Output]], object]


class TakesRows:
    """A callback of the package's own. A Reader gives it rows, and so makes no `Output`."""

    def __init__(self, on_rows: Callable[[list[Row], Round], None]) -> None:
        self.on_rows = on_rows  # a subclass may have it as a method instead

    def __call__(self, outputs: list[Output]) -> None:
        with Round() as round_:
            self.on_rows([row_of(output) for output in outputs], round_)


class Source(Protocol):
    """What a stream needs from whatever feeds it."""

    @property
    def is_forked(self) -> bool: ...
    def move_window(self, reader: Reader) -> None: ...
    def leave(self, reader: Reader) -> None: ...


class Group:
    """The streams of one `Request.group`. Some may queue behind others, so they time out as one."""

    deliveries = 0


class Reader:
    """The client's place in one request's outputs. The engine keeps a `Cursor` to match it.

    The session holds this and not the `Stream`, so a `Stream` that its user drops can be noticed.
    """

    # What each token touches. Side by side in the object, they miss the processor's cache less.
    __slots__ = ("__dict__", "attaching", "closed", "ended", "group", "next", "sink", "sync_at")

    def __init__(
        self,
        request_id: str,
        window: int,
        start: int,
        submission: bytes | None,
        timer: Timer,
        callback: Callback | None,
    ) -> None:
        self.request_id = request_id
        self.key = ""
        self.submission = submission  # held until the engine is known to have it
        self.attaching = submission is None
        self.answered: threading.Event | None = None  # if its opener waits for the engine
        self.meta: Any = None
        self.state: dict[str, Any] = {}  # how far the request was when this attached

        self.window = window
        self.next = start  # the only output that will be accepted
        self.next_at_tick = start  # what `next` was at the latest tick
        self.delivered = start  # the number of the next `Output` to be made
        self.consumed = start  # how far the user has read
        self.keeps_up = callback is not None  # unless it is paused, it consumes all that comes
        self.move_limit()
        self.redo = False
        self.asked_in = 0  # the `n` of the message that had its latest submit, attach or redo

        self.timer = timer
        self.group: Group | None = None
        self.callback = callback
        self.sink = callback if isinstance(callback, TakesRows) else None
        self.unread: deque[Output] = deque()  # a window at most
        # Not a SimpleQueue, whose wait never ends if a signal's handler runs past the timeout.
        self.bell = threading.Lock()
        self.bell.acquire()
        self.closed = False  # its user has gone
        self.ended = False
        self.failure: Error | None = None
        self.client: object = None  # kept alive while it is being read

    @property
    def accepted(self) -> bool:
        """Whether the engine is known to have the request."""
        return self.submission is None and not self.attaching

    @property
    def needs_room(self) -> bool:
        consumed = self.next if self.keeps_up else self.consumed
        return consumed >= self.sync_at and not self.ended

    def move_limit(self) -> None:
        if self.keeps_up:
            self.consumed = self.next
        self.limit = self.consumed + self.window  # the engine may send the outputs before this one
        # With half the window used, the engine should hear of it before it has to wait.
        self.sync_at = self.limit - self.window // 2

    def add_wait(self, seconds: float) -> None:
        self.timer.add_wait(seconds, self.group.deliveries if self.group else self.next)

    def check_timer(self, seconds: float) -> Error | None:
        """The I/O thread calls it at each tick, with the seconds since the last."""
        is_held_back = self.next >= self.limit
        if self.callback is None or is_held_back:
            return self.timer.total_expiry()
        self.add_wait(seconds)
        return self.timer.expiry()

    def hand_over(self, outputs: list[Output]) -> None:
        """Give them to the iterator, and wake it."""
        self.unread.extend(outputs)
        try:  # noqa: SIM105  (suppress() costs a microsecond)
            self.bell.release()
        except RuntimeError:
            pass  # it has rung already

    def deliver(self, rows: list[Row], source: Source, round_: Round) -> None:
        """`rows` are all that have been accepted since the last call."""
        if self.group is not None:
            self.group.deliveries += 1
        try:
            if self.sink is None or self.closed:
                self._give_outputs(rows)
            else:
                self.sink.on_rows(rows, round_)  # for HTTP, `Reply.on_rows` in web/reply.py
        except BaseException as error:  # even sys.exit() must not end the thread that all share
            logger.exception("a callback failed, so its request is given up")
            source.leave(self)
            self.failure = Aborted(f"the callback raised {error!r}")
            self._end_callback(ending_alone(error=self.failure))
            return
        if self.ended:
            self._end_callback(rows[-1])
        elif self.next >= self.sync_at and self.keeps_up:
            source.move_window(self)

    def _give_outputs(self, rows: list[Row]) -> None:
        """To the user's code."""
        outputs = []
        for row in rows:
            output = output_of(row, self.request_id, self.delivered)
            self.delivered += output.count
            outputs.append(output)
        if self.callback is None:
            self.hand_over(outputs)
        elif not self.closed:
            self.callback(outputs)

    def _end_callback(self, last: Row) -> None:
        if self.callback is None or not is_last(last):
            return
        parts = last[2]
        finish_reason = parts.get("finish_reason")
        ending = Output(self.request_id, "", [], finish_reason, error=parts.get("error"), count=0)
        self.hand_over([ending])  # for `wait`
        # They often hold the stream, and a cycle waits for the collector.
        self.callback = None
        self.sink = None


class Stream(Closing):
    """Yields outputs in order, up to one with a finish reason, or else raises an `Error`."""

    def __init__(self, reader: Reader, source: Source) -> None:
        self._reader = reader
        self._source = source
        self._finished = False  # its ending has been handed over
        self._raised: Error | None = None
        self._closed_by: threading.Thread | None = None  # not its id, which another may get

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
        return self._raised or self._reader.failure

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Output:
        if self._finished:
            raise StopIteration
        reader = self._reader
        while not reader.unread and self._closed_by is None:
            self._wait_for_outputs()
        if self._closed_by is not None:
            if self._closed_by is threading.current_thread():
                raise StopIteration
            self._raise(Aborted("another thread closed the stream"))  # or it would look complete
        output = reader.unread[0]
        if output.error is not None:
            self._raise(output.error)
        reader.consumed = output.seq + output.count
        if reader.needs_room:
            self._source.move_window(reader)
        if output.finish_reason is not None:
            self._finished = True
            if output.count == 0:
                raise StopIteration
        return reader.unread.popleft()  # last, so that a Ctrl-C above loses nothing

    def _raise(self, error: Error) -> NoReturn:
        self._finished = True
        self._raised = error
        raise error

    def _wait_for_outputs(self) -> None:
        reader = self._reader
        if self._source.is_forked:
            raise Closed("a stream can't be read in a forked child")
        if reader.callback is not None:
            reader.bell.acquire()  # only its ending comes, and the I/O thread times it
            return
        reader.add_wait(0)
        began = time.monotonic()
        if reader.bell.acquire(timeout=reader.timer.seconds_left()):
            return
        reader.add_wait(time.monotonic() - began)
        expiry = reader.timer.expiry()
        if expiry is not None:
            self.close()
            self._raise(expiry)

    def wait(self) -> None:
        """Block until the end, and raise if it was an error."""
        for _ in self:
            pass
        if self._raised is not None:
            raise self._raised

    def pause(self) -> None:
        """For a callback that can't keep up: at most a window more arrives."""
        self._reader.keeps_up = False

    def resume(self) -> None:
        reader = self._reader
        if reader.callback is not None and not reader.keeps_up:
            reader.keeps_up = True
            if reader.needs_room:
                self._source.move_window(reader)

    def close(self) -> None:
        """Stop reading. That aborts an ordinary request; a kept one runs on."""
        self._closed_by = threading.current_thread()
        self._reader.closed = True
        self._reader.hand_over([])  # wakes a thread that waits
        if not self._reader.ended:
            self._source.leave(self._reader)

    def __del__(self) -> None:
        # This can run on any thread, even one that holds the lock, so it only leaves a mark.
        reader = getattr(self, "_reader", None)  # a Ctrl-C may have cut `__init__` short
        if reader is not None and reader.callback is None:
            reader.closed = True
