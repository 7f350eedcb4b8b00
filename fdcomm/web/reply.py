"""Gathers the outputs of a call's choices.

The Client's thread calls `on_outputs` and the call's own thread does the rest. `_lock` guards all
that both touch. The call's thread sleeps while tokens arrive, because waking it for each one would
cost more than everything else together.
"""

from __future__ import annotations

import logging
import threading
import time
from typing import Callable

from ..errors import EngineError, Error, InvalidRequest
from ..messages import Output, Request, Usage, merge
from ..transport.caller_side.stream import Stream
from .admission import LOOK_INTERVAL
from .call import Call, Json
from .errors import Disconnected

logger = logging.getLogger(__name__)

OUTPUT_OVERHEAD = 400  # bytes that Python spends on an Output, or on a logprob
NUMBER_BYTES = 32


class Reply:
    def __init__(self, call: Call, requests: list[Request], connected: Callable[[], bool]) -> None:
        self.call = call
        self.streams: list[Stream] = []
        self.error: Error | None = None
        self.unfinished = call.choices
        self.first_output_at: float | None = None
        self.began = time.monotonic()
        self.on_close: Callable[[Reply], None] | None = None
        self.tokens = [0] * call.choices  # as counted here, for an engine that gives no usage
        self.usages: list[Usage] = [{"prompt_tokens": 0, "completion_tokens": 0}] * call.choices
        self.is_replay = not requests
        self._requests = requests
        self._connected = connected
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)

    def on_outputs(self, index: int, outputs: list[Output]) -> None:
        with self._lock:
            if self.error is not None:
                return
            if self.first_output_at is None and outputs[0].error is None:
                self.first_output_at = time.monotonic()
            last = outputs[-1]
            try:
                if last.finish_reason is None and last.error is None:
                    self._take(index, outputs)
                    return
                self._take(index, outputs if last.error is None and last.count else outputs[:-1])
                if last.error is None:
                    self.usages[index] = self._usage(index, last)
                    self.unfinished -= 1
                self.error = self.error or last.error
            except Exception as error:
                logger.exception("an output could not be formatted")
                self.error = EngineError(f"the engine gave a bad output: {error!r}")
            if self.error is not None or not self.unfinished:
                self._changed.notify()

    def _take(self, index: int, outputs: list[Output]) -> None:
        raise NotImplementedError

    def _usage(self, index: int, last: Output) -> Usage:
        if last.usage is not None:
            prompt_tokens, completion_tokens = (
                last.usage["prompt_tokens"],
                last.usage["completion_tokens"],
            )
            return {
                "prompt_tokens": int(prompt_tokens),
                "completion_tokens": int(completion_tokens),
            }
        prompt_tokens = self._requests[index].count_prompt() if self._requests else 0
        return {"prompt_tokens": prompt_tokens, "completion_tokens": self.tokens[index]}

    def _ensure_echo(self, index: int, first: Output) -> None:
        """A loop of the user's own, unlike the runner, may not send the prompt back."""
        if first.prompt is None and self._requests and self._requests[index].echo:
            first.prompt = {"text": self._requests[index].prompt}

    def _wait(self, done: Callable[[], object], look_every: float = LOOK_INTERVAL) -> None:
        """Under the lock. Every stream ends or times out, so this wait is bounded too."""
        while not self._changed.wait_for(
            lambda: self.error or not self.unfinished or done(), look_every
        ):
            if not self._connected():
                raise Disconnected("the client left")

    def close(self) -> None:
        """Give up whatever still runs. Any thread may call it, and only the first call does anything."""
        with self._lock:
            on_close, self.on_close = self.on_close, None
            streams, self.streams = self.streams, []
            if self.unfinished and self.error is None:
                self.error = Disconnected("the reply was closed")
                self._changed.notify()
        for stream in streams:
            stream.close()
        if on_close is not None:
            on_close(self)


class WholeReply(Reply):
    def __init__(
        self, call: Call, requests: list[Request], connected: Callable[[], bool], largest: int
    ) -> None:
        super().__init__(call, requests, connected)
        self._outputs: list[list[Output]] = [[] for _ in range(call.choices)]
        self._largest = largest
        self._size = 0

    def _take(self, index: int, outputs: list[Output]) -> None:
        for output in outputs:
            self.tokens[index] += len(output.token_ids) or (output.count if output.text else 0)
            self._size += OUTPUT_OVERHEAD + len(output.text) + NUMBER_BYTES * len(output.token_ids)
            if (
                output.logprobs
                or output.prompt
                or output.reasoning
                or output.embedding
                or output.extra
            ):
                self._size += _size_of_parts(output)
        self._outputs[index] += outputs
        if self._size > self._largest:
            message = f"the reply outgrew reply_bytes, {self._largest}: stream it, or ask for less"
            self.error = InvalidRequest(
                message, code="reply_too_large"
            )  # not a 429, which clients retry
            self._changed.notify()

    def wait_for_body(self) -> Json:
        with self._lock:
            self._wait(lambda: False)
        if self.error is not None:
            raise self.error
        outputs = [each[0] if len(each) == 1 else merge(each) for each in self._outputs]
        for index, output in enumerate(outputs):
            self._ensure_echo(index, output)
        return self.call.whole(
            outputs, self.call.total_usage(self.usages), time.monotonic() - self.began
        )


def _size_of_parts(output: Output) -> int:
    logprobs = (output.logprobs or []) + (output.prompt or {}).get("logprobs", [])
    objects = sum(1 + len(entry["top"]) for entry in logprobs)
    texts = len(output.reasoning or "") + len(str(output.extra or ""))
    return objects * OUTPUT_OVERHEAD + NUMBER_BYTES * len(output.embedding or ()) + texts
