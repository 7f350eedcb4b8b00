"""Gets a reply's server-sent events to the caller. A subclass says what the events are.

The threads and the lock are those of `reply`. While the call's thread is asleep, the Client's
thread writes events straight to the socket, without blocking, once it has formatted those of every
call. Only when the socket is full does the call's thread wake, to do the blocking write.
"""

from __future__ import annotations

import math
import time
from typing import Callable, Iterator

from ..errors import InvalidRequest
from ..messages import Output, Request
from ..transport.caller_side.rounds import after_round
from .call import Call, Visit
from .reply import Choice, Reply

OTHER_CHOICES_WAIT = 0.25  # seconds that the status line waits for a later prompt to be refused
KEEPALIVE_COMMENT = ": keepalive\n\n"


class EventStream(Reply):
    """An iterable of bytes, which its consumer must close."""

    __slots__ = ("_asleep", "_events", "_keepalive", "direct_write")

    def __init__(
        self, call: Call, requests: list[Request], connected: Callable[[], bool], visit: Visit
    ) -> None:
        super().__init__(call, requests, connected, visit)
        # Takes all the bytes without blocking, and says whether they have all left.
        self.direct_write: Callable[[bytes], bool] | None = None
        self.over = False  # the bytes just yielded are the last
        self._events: list[str] = []  # of at most two windows of outputs for each choice
        self._silent = call.choices  # how many have had no output yet
        self._asleep = False
        self._keepalive = visit.keepalive or math.inf
        self._wrote_at = self.began

    def _format(self, choice: Choice, outputs: list[Output]) -> None:
        """Add the events of these outputs to `_events`, and count their tokens."""
        raise NotImplementedError

    def _format_ending(self) -> None:
        """Add the last events, which tell of `error` if there is one."""
        raise NotImplementedError

    # The Client's thread

    def _take(self, choice: Choice, outputs: list[Output]) -> None:
        self._format(choice, outputs)
        if choice.is_silent:  # only now, so that a bad first output still gets an HTTP status
            choice.is_silent = False
            self._silent -= 1
            self._ring()
        if self._asleep and self.direct_write is not None:
            after_round(self._write_directly)
        elif self._events:
            # The call's thread has to write. Until it has, the engine keeps this choice's backlog.
            if choice.index < len(self.streams):
                self.streams[choice.index].pause()
            self._wake()

    def _write_directly(self) -> None:
        with self._lock:
            # The last events are left to the call's thread, which sends them with the ending.
            if not (self._asleep and self._events and self.unfinished and self.direct_write):
                return
            data = "".join(self._events).encode()
            self._events.clear()
            if self._keepalive < math.inf:
                self._wrote_at = time.monotonic()
            if not self.direct_write(data):
                self._wake()

    def _wake(self) -> None:
        self._asleep = False
        self._ring()

    # The call's thread

    def wait_for_first_output(self) -> None:
        """Raise if the engine refuses, while that can still be an HTTP status."""
        with self._lock:
            self._wait(self._has_begun, self._keepalive)
            has_several_prompts = self.call.choices > self.call.n
            if has_several_prompts and self._has_begun():
                self._wait(lambda: not self._silent, OTHER_CHOICES_WAIT)
            if self.error is None:
                self._break_silence()
            elif isinstance(self.error, InvalidRequest) or not self._has_begun():
                raise self.error

    def _has_begun(self) -> bool:
        return self._silent < self.call.choices

    def __iter__(self) -> Iterator[bytes]:
        self.delivered = True
        while True:
            with self._lock:
                self.over = self._has_ended()
                if self.over:
                    self._format_ending()
                data = "".join(self._events).encode()
                self._events.clear()
            if self.over:
                self.close()  # first, so that its slot is free when the client sees the end
                yield data
                return
            yield data  # even if empty, so that the writer can finish what a direct write left
            with self._lock:
                self._wrote_at = time.monotonic()
                if not self._events:
                    self._sleep()

    def _sleep(self) -> None:
        """Under the lock: leave the writing to the Client's thread, until this one is needed."""
        for stream in self.streams:
            stream.resume()
        self._asleep = True
        try:
            while self._asleep and not self._has_ended() and not self._break_silence():
                until_comment = self._wrote_at + self._keepalive - time.monotonic()
                # It looks less often, since the next write that fails shows a disconnect too.
                self._wait(lambda: not self._asleep, until_comment, looks=2)
        finally:
            self._asleep = False

    def _break_silence(self) -> bool:
        """Returns whether it is time to write, and adds a comment if there is nothing else."""
        is_due = time.monotonic() - self._wrote_at >= self._keepalive
        if is_due and not self._events:
            self._events.append(KEEPALIVE_COMMENT)
        return is_due
