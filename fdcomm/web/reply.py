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

from ..errors import EngineError, Error, Overloaded
from ..messages import Output, Request, Usage, merge
from ..transport.stream import Stream
from .admission import LOOK_INTERVAL
from .call import Call, Json
from .errors import Disconnected

logger = logging.getLogger(__name__)

OUTPUT_OVERHEAD = 400  # bytes that Python spends on an Output, or on a logprob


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
            return {"prompt_tokens": last.usage["prompt_tokens"], "completion_tokens": last.usage["completion_tokens"]}
        prompt_tokens = self._requests[index].count_prompt() if self._requests else 0
        return {"prompt_tokens": prompt_tokens, "completion_tokens": self.tokens[index]}

    def _wait(self, done: Callable[[], object]) -> None:
        """Under the lock. Every stream ends or times out, so this wait is bounded too."""
        while not self._changed.wait_for(lambda: self.error or not self.unfinished or done(), LOOK_INTERVAL):
            if not self._connected():
                raise Disconnected("the client left")

    def close(self) -> None:
        """Give up whatever still runs. Only the first call does anything."""
        on_close, self.on_close = self.on_close, None
        while self.streams:
            self.streams.pop().close()
        if on_close is not None:
            on_close(self)


class WholeReply(Reply):
    def __init__(self, call: Call, requests: list[Request], connected: Callable[[], bool], largest: int) -> None:
        super().__init__(call, requests, connected)
        self._outputs: list[list[Output]] = [[] for _ in range(call.choices)]
        self._largest = largest
        self._size = 0

    def _take(self, index: int, outputs: list[Output]) -> None:
        for output in outputs:
            if output.prompt is None and output.seq == 0 and self._requests[index].echo:
                output.prompt = {"text": self._requests[index].prompt}
            self.tokens[index] += len(output.token_ids) or (output.count if output.text else 0)
            logprobs = (output.logprobs or []) + (output.prompt.get("logprobs", []) if output.prompt else [])
            objects = 1 + sum(1 + len(entry["top"]) for entry in logprobs)
            self._size += len(output.text) + len(output.reasoning or "") + 32 * len(output.embedding or ())
            self._size += objects * OUTPUT_OVERHEAD
        self._outputs[index] += outputs
        if self._size > self._largest:
            self.error = Overloaded(f"the reply outgrew reply_bytes, {self._largest}: stream it, or ask for less")
            self._changed.notify()

    def wait_for_body(self) -> Json:
        with self._lock:
            self._wait(lambda: False)
        if self.error is not None:
            raise self.error
        outputs = [each[0] if len(each) == 1 else merge(each) for each in self._outputs]
        return self.call.whole(outputs, self.call.total_usage(self.usages), time.monotonic() - self.began)
