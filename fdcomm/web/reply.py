"""Gathers the outputs of a call's choices.

The Client's thread calls `on_outputs`, and the call's own thread does the rest. `_lock` guards all
that both touch. The call's thread sleeps while tokens arrive, because waking it for each one would
cost more than everything else together.
"""

from __future__ import annotations

import logging
import math
import threading
import time
from typing import Callable

from ..errors import (
    Closed,
    EngineError,
    Error,
    InvalidRequest,
    Timeout,
    Unavailable,
    log_failure,
)
from ..messages import Output, Request, Usage, count_tokens, merge, size_of
from ..transport.caller_side.stream import Stream
from .admission import LOOK_INTERVAL
from .body import Json
from .call import Call, Visit
from .errors import Disconnected

logger = logging.getLogger(__name__)


class Choice:
    """One choice of a call. Its `on_outputs` is the callback of that choice's stream."""

    __slots__ = ("before_text", "index", "is_silent", "reply", "start", "tokens")

    def __init__(self, reply: Reply, index: int) -> None:
        self.reply: Reply | None = reply  # until it is closed, as a cycle waits for the collector
        self.index = index
        self.start = 0  # the first output that a replay reads
        self.tokens = 0  # as counted here, for an engine that gives no usage
        self.is_silent = True  # no event has been made of it yet
        self.before_text = ""  # how an event of its text begins

    def on_outputs(self, outputs: list[Output]) -> None:
        reply = self.reply
        if reply is not None:
            reply.add(self, outputs)


class Reply:
    # Slots, here and in subclasses, are for what every token touches: see docs/performance.md.
    __slots__ = ("__dict__", "__weakref__", "_lock", "began", "error", "unfinished")

    def __init__(
        self, call: Call, requests: list[Request], connected: Callable[[], bool], visit: Visit
    ) -> None:
        """With no requests, it replays a resumable call."""
        self.call = call
        self.visit = visit
        self.streams: list[Stream] = []
        self.choices = [Choice(self, index) for index in range(call.choices)]
        self.error: Error | None = None
        self.failed_for_good = False  # so a replay would meet the same error
        self.delivered = False  # the caller may have seen the call's id
        self.unfinished = call.choices
        self.began = time.monotonic()
        self.first_output_at: float | None = None
        self.on_close: Callable[[Reply], None] | None = None  # the pipeline's
        self.after_close: Callable[[], None] | None = None  # the server's
        self.usages: list[Usage] = [{"prompt_tokens": 0, "completion_tokens": 0}] * call.choices
        self.is_replay = not requests
        self._requests = requests
        self._connected = connected
        self._lock = threading.RLock()
        # The call's thread sleeps on it. With only one sleeper, a Condition would just cost more.
        self._bell = threading.Lock()
        self._bell.acquire()

    # The Client's thread

    def on_outputs(self, index: int, outputs: list[Output]) -> None:
        """For a pipeline that has a `submit` of its own."""
        self.add(self.choices[index], outputs)

    def add(self, choice: Choice, outputs: list[Output]) -> None:
        with self._lock:
            if self.error is not None or not self.unfinished:
                return
            if choice.is_silent and self.first_output_at is None and outputs[0].error is None:
                self.first_output_at = time.monotonic()
            last = outputs[-1]
            try:
                if last.finish_reason is None and last.error is None:
                    self._take(choice, outputs)
                else:
                    self._take_last(choice, outputs)
            except Error as error:
                self._fail(error, for_good=True)
            except Exception as error:
                self._fail(_blame_output(error), for_good=True)

    def _take(self, choice: Choice, outputs: list[Output]) -> None:
        """Under the lock: one or more outputs of a choice, none of them an error."""
        raise NotImplementedError

    def _take_last(self, choice: Choice, outputs: list[Output]) -> None:
        last = outputs[-1]
        if last.error is not None or last.count == 0:  # an ending, not a token
            outputs = outputs[:-1]
        if outputs:
            self._take(choice, outputs)
        if last.error is not None:
            # An ending that is no output of the request may only mean that the link failed.
            may_pass = last.count == 0 and isinstance(last.error, (Unavailable, Timeout, Closed))
            self._fail(last.error, for_good=not may_pass)
        else:
            self.usages[choice.index] = self._usage(choice, last)
        self.unfinished -= 1
        if not self.unfinished:
            self._ring()

    def _fail(self, error: Error, for_good: bool) -> None:
        self.error = error
        self.failed_for_good = for_good
        self._ring()

    def _ring(self) -> None:
        """Under the lock: wake the call's thread, or keep it from falling asleep."""
        if self._bell.locked():
            self._bell.release()

    def _usage(self, choice: Choice, last: Output) -> Usage:
        if last.usage is not None:
            return {
                "prompt_tokens": int(last.usage["prompt_tokens"]),
                "completion_tokens": int(last.usage["completion_tokens"]),
            }
        prompt_tokens = 0 if self.is_replay else self._requests[choice.index].count_prompt()
        return {"prompt_tokens": prompt_tokens, "completion_tokens": choice.tokens}

    def _ensure_echo(self, index: int, first: Output) -> None:
        """A loop of the user's own, unlike the runner, may not send the prompt back."""
        if first.prompt is None and not self.is_replay and self._requests[index].echo:
            first.prompt = {"text": self._requests[index].prompt}

    # The call's thread

    def _has_ended(self) -> bool:
        return self.error is not None or not self.unfinished

    def _wait(self, done: Callable[[], object], longest: float = math.inf, looks: int = 1) -> None:
        """Under the lock: wait for `done`, the reply's end or `longest` seconds.

        Every stream ends or times out, so the wait is always bounded. It looks for a disconnect
        once in `looks` intervals.
        """
        deadline = time.monotonic() + longest
        while not (self._has_ended() or done()):
            left = deadline - time.monotonic()
            if left <= 0:
                return
            self._lock.release()
            try:
                was_woken = self._bell.acquire(timeout=min(left, looks * LOOK_INTERVAL))
            finally:
                self._lock.acquire()
            if not was_woken and not self._connected():
                raise Disconnected("the client left")

    def close(self) -> None:
        """Give up whatever still runs. Any thread may call it, and more than once."""
        with self._lock:
            if not self._has_ended():
                self._fail(Disconnected("the reply was closed"), for_good=False)
            streams = self.streams
            on_close = self.on_close
            after_close = self.after_close
            self.streams = []
            self.on_close = None
            self.after_close = None
            for choice in self.choices:
                choice.reply = None
            self.visit.error = self.error
            self.visit.usage = self.tokens_so_far()
        for stream in streams:
            stream.close()
        try:
            if on_close is not None:
                on_close(self)
        finally:
            if after_close is not None:
                after_close()

    @property
    def tokens(self) -> list[int]:
        return [choice.tokens for choice in self.choices]

    def tokens_so_far(self) -> Usage:
        """A choice that was cut short has no usage, but its tokens were counted here."""
        usage = self.call.total_usage(self.usages)
        return {
            "prompt_tokens": usage["prompt_tokens"],
            "completion_tokens": max(usage["completion_tokens"], sum(self.tokens)),
        }


class WholeReply(Reply):
    def __init__(
        self,
        call: Call,
        requests: list[Request],
        connected: Callable[[], bool],
        visit: Visit,
        largest: int,
    ) -> None:
        super().__init__(call, requests, connected, visit)
        self._outputs: list[list[Output]] = [[] for _ in range(call.choices)]
        self._largest = largest
        self._size = 0

    def _take(self, choice: Choice, outputs: list[Output]) -> None:
        for output in outputs:
            choice.tokens += count_tokens(output)
            self._size += size_of(output)
        self._outputs[choice.index] += outputs
        if self._size > self._largest:
            raise too_large(self._largest, "stream it, or ask for less")

    def wait_for_body(self) -> Json:
        with self._lock:
            self._wait(lambda: False)
        if self.error is not None:
            raise self.error
        usage = self.call.total_usage(self.usages)
        try:
            outputs = [self._whole_output(index) for index in range(self.call.choices)]
            return self.call.whole(outputs, usage, time.monotonic() - self.began)
        except (LookupError, TypeError, ValueError) as error:
            raise _blame_output(error) from None

    def _whole_output(self, index: int) -> Output:
        outputs = self._outputs[index]
        whole = outputs[0] if len(outputs) == 1 else merge(outputs)
        self._ensure_echo(index, whole)
        return whole


def too_large(largest: int, advice: str) -> Error:
    """A 400 and not a 429, which clients would retry."""
    message = f"the reply outgrew reply_bytes, {largest}: {advice}"
    return InvalidRequest(message, code="reply_too_large")


def _blame_output(error: Exception) -> Error:
    log_failure(logger, "an output could not be formatted", error)
    return EngineError(f"the engine gave a bad output: {error!r}")
