"""One call's reply: the lock, the wait and the write. Its formatter decides what is written.

A call is one HTTP request, and each of its choices is one request to the engine.

The Client's thread calls `on_rows`, and the call's own thread does the rest. `_lock` guards all
that both touch, the formatter too.

The call's thread sleeps while tokens arrive, because waking it for each one would cost more than
everything else together. Meanwhile it lends the socket to the Client's thread, which writes a
stream's events at the end of its round, without blocking. Only one round at a time may have some to
write. The call's thread wakes to write the first events, the last, and any that a round can't.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from functools import partial
from typing import Any, Callable, Iterator

from ..errors import Closed, Error, InvalidRequest, Timeout, Unavailable, bad_output
from ..messages import Usage, short_id
from ..rows import Parts, Row, count_outputs, is_last, output_of
from ..transport.caller_side.rounds import Round
from ..transport.caller_side.stream import Callback, Stream, TakesRows
from .body import Json
from .call import Call
from .connection import SocketWriter, framed
from .errors import Disconnected
from .formatter import Formatter

logger = logging.getLogger(__name__)

LOOK_INTERVAL = 2.0  # seconds between looks at whether the caller is still there
KEEPALIVE_COMMENT = ": keepalive\n\n"
_NO_ROUND = Round()


class Reply(TakesRows):
    """A streamed reply is an iterable of bytes, which its consumer must close."""

    # What each token touches. Side by side in the object, they miss the processor's cache less.
    __slots__ = ("_asleep", "_chunked", "_events", "_flowing", "_lock", "_round", "fd", "formatter")

    def __init__(self, call: Call, formatter: Formatter, connected: Callable[[], bool]) -> None:
        self.call = call
        self.formatter = formatter
        self.streams: list[Stream] = []  # one for each choice
        self.on_close: list[Callable[[Reply], object]] = []
        self.is_replay = False
        self.error: Error | None = None
        self.error_is_final = False  # a replay would meet the same error
        self.delivered = False  # the caller may have seen the call's id
        self.unfinished = call.choices
        self.first_output_at: float | None = None
        # By choice, for a loop of the user's own that sends no usage, or ignores `echo`.
        self.prompt_lengths: dict[int, int] = {}
        self.echoes: dict[int, str] = {}
        self.keepalive: float | None = None  # seconds of silence before a stream gets a comment
        self.writer: SocketWriter | None = None  # if the Client's thread may write to it
        self.is_last_write = False  # of the bytes just yielded
        self._connected = connected
        self._events = formatter.events  # of at most two windows of outputs for each choice
        self._prompt_tokens = [0] * call.choices
        self._silent = set(range(call.choices))  # those that have had no output yet
        self._flowing = False  # every choice has begun, and the reply has not ended
        self._asleep = False
        self._round = _NO_ROUND  # the latest round that had events of this reply
        self.fd = -1  # this and `_chunked` are the writer's, so that a token need not touch it
        self._chunked = False
        self._wrote_at = formatter.began
        self._lock = threading.RLock()
        # The call's thread sleeps on it. With only one sleeper, a Condition would just cost more.
        self._bell = threading.Lock()
        self._bell.acquire()

    def callback(self, index: int) -> Callback:
        """For the stream of one choice. Most calls have only one, which is spared the wrapper."""
        return TakesRows(partial(self.on_rows, index=index)) if index else self

    # The Client's thread

    def on_rows(self, rows: list[Row], round_: Round, index: int = 0) -> None:
        self._lock.acquire()  # `with` costs twice as much, and every token comes here
        try:
            try:
                if self._flowing and not rows[-1][2]:
                    self.formatter.add(index, rows)  # for a stream, it is in chunks.py
                elif self._has_ended():
                    return
                else:
                    self._add_first_or_last(index, rows)
            except Exception as error:
                self._fail(self._blame_output(error), is_final=True)

            is_lent = self._asleep and self.fd >= 0
            if not self._events:
                if self.formatter.answer_by < math.inf and not self._asleep:
                    self._wake()
            elif is_lent and (not self._round.unwritten or self._round is round_):
                data = framed("".join(self._events).encode(), self._chunked)
                self._events.clear()
                round_.unwritten[self] = round_.unwritten.get(self, b"") + data  # choices share it
                self._round = round_
            else:
                # The call's thread has to write. Until it has, the engine keeps the backlog.
                if index < len(self.streams):
                    self.streams[index].pause()
                self._wake()
        finally:
            self._lock.release()

    def on_full(self, rest: bytes) -> None:
        with self._lock:
            assert self.writer is not None
            self.writer.unsent = rest
            self._wake()

    def _add_first_or_last(self, index: int, rows: list[Row]) -> None:
        last = rows[-1]
        if "error" in last[2] or count_outputs(last) == 0:  # an ending, not a token
            rows = rows[:-1]
        if rows and index in self._silent:
            self._begin_choice(index, rows)
        elif rows:
            self.formatter.add(index, rows)
        if is_last(last):
            self._end_choice(index, last[2])

    def _begin_choice(self, index: int, rows: list[Row]) -> None:
        text, token_ids, parts = rows[0]
        if index in self.echoes:
            rows[0] = text, token_ids, {"prompt": {"text": self.echoes.pop(index)}, **parts}
        first = output_of(rows[0])
        if self.formatter.starts[index] == 0:
            self.call.check_first_output(first)
        self.formatter.begin(index, first)
        self.formatter.add(index, rows)
        # Only now, so that a bad first output gets an HTTP status.
        self.first_output_at = self.first_output_at or time.monotonic()
        self._silent.remove(index)
        self._flowing = not self._silent

    def _end_choice(self, index: int, parts: Parts) -> None:
        if "error" in parts:
            # An ending that is no output of the request may only mean that the link failed.
            is_of_link = isinstance(parts["error"], (Unavailable, Timeout, Closed))
            may_pass = is_of_link and parts.get("count") == 0
            self._fail(parts["error"], is_final=not may_pass)
        elif "usage" in parts:
            self._prompt_tokens[index] = int(parts["usage"]["prompt_tokens"])
            self.formatter.tokens[index] = int(parts["usage"]["completion_tokens"])
        else:
            self._prompt_tokens[index] = self.prompt_lengths.get(index, 0)
        self.unfinished -= 1
        if not self.unfinished:
            self._wake()

    # The call's thread

    def wait_for_body(self) -> Json:
        with self._lock:
            self._wait(lambda: self.formatter.answer_by)
            self.unfinished = 0  # it takes no more outputs, even if a kept request runs on
            self._flowing = False
        try:
            body: Json = self._conclude()
        except Exception as error:
            raise self._blame_output(error) from None
        self.error = None  # this call has succeeded, even if a kept request that it told of failed
        self.delivered = True
        return body

    def wait_for_first_output(self) -> None:
        """Raise if the engine refuses, while that can still be an HTTP status."""
        with self._lock:
            self._wait(lambda: min(self.formatter.answer_by, self._comment_due()))
            if self.error is None:
                self._break_silence()
            elif isinstance(self.error, InvalidRequest) or self.first_output_at is None:
                raise self.error

    def __iter__(self) -> Iterator[bytes]:
        self.delivered = True
        if self.writer:
            self.fd = self.writer.fd
            self._chunked = self.writer.chunked
        while True:
            with self._lock:
                if self._has_ended():
                    break
                data = "".join(self._events).encode()
                self._events.clear()
            yield data  # even if empty, so that the writer can finish what a round left
            del data  # it may hold an echoed prompt, and the sleep may be long
            try:
                with self._lock:
                    self._wrote_at = time.monotonic()
                    if not self._events:
                        self._sleep()
            finally:
                self._round.wait()  # only then may this thread write to the socket, or close it
        self._conclude()
        self.is_last_write = True
        self.close()  # first, so that its slot is free when the caller sees the end
        yield "".join(self._events).encode()

    def _sleep(self) -> None:
        """Under the lock: leave the writing to the Client's thread, until this one is needed."""
        for stream in self.streams:
            stream.resume()
        self._asleep = True
        try:
            self._wait(lambda: self._comment_due() if self._asleep else 0)
        finally:
            self._asleep = False
        self._break_silence()

    def _wait(self, deadline: Callable[[], float]) -> None:
        """Under the lock: wait for the call's end, or for a deadline that may move meanwhile.

        Every stream ends or times out, so the wait is always bounded.
        """
        while not self._has_ended():
            left = deadline() - time.monotonic()
            if left <= 0:
                return
            self._lock.release()
            try:
                was_woken = self._bell.acquire(timeout=min(left, LOOK_INTERVAL))
            finally:
                self._lock.acquire()
            if not was_woken and not self._connected():
                raise Disconnected("the caller left")

    def _comment_due(self) -> float:
        return max(self._wrote_at, self._round.began) + (self.keepalive or math.inf)

    def _break_silence(self) -> None:
        if not self._events and time.monotonic() >= self._comment_due():
            self._events.append(KEEPALIVE_COMMENT)

    def _conclude(self) -> Any:
        """Needs no lock, as the Client's thread leaves an ended reply alone."""
        if self.error is not None:
            return self.formatter.fail(self.error, self.error_is_final)
        return self.formatter.finish(self.usage())

    # Any thread

    def close(self) -> None:
        """Give up whatever still runs. It may be called more than once."""
        with self._lock:
            if not self._has_ended():
                self._fail(Disconnected("the reply was closed"), is_final=False)
            streams, self.streams = self.streams, []
            callbacks, self.on_close = self.on_close, []
        for stream in streams:
            stream.close()
        for callback in callbacks:
            callback(self)

    @property
    def usages(self) -> list[Usage]:
        """Each choice's. One that was cut short has only the tokens that were counted here."""
        counts = zip(self._prompt_tokens, self.formatter.tokens)
        return [{"prompt_tokens": prompt, "completion_tokens": made} for prompt, made in counts]

    def usage(self) -> Json:
        prompt = sum(self._prompt_tokens[:: self.call.n])  # once, however many choices it has
        made = sum(self.formatter.tokens)
        return {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}

    # Under the lock

    def _has_ended(self) -> bool:
        return self.error is not None or not self.unfinished

    def _fail(self, error: Error, is_final: bool) -> None:
        self.error = error
        self.error_is_final = is_final
        self._flowing = False
        self._wake()

    def _blame_output(self, error: Exception) -> Error:
        """Whatever a formatter trips over came from the engine."""
        if isinstance(error, Error):
            return error
        logger.error("an output of %s can't be formatted", short_id(self.call.id), exc_info=error)
        return bad_output(f"the engine gave a bad output ({type(error).__name__}): see the log")

    def _wake(self) -> None:
        """Wake the call's thread, or keep it from falling asleep."""
        self._asleep = False
        if self._bell.locked():
            self._bell.release()
