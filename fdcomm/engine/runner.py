"""The engine's loop: take requests in, step, send, and again.

One thread runs it, and that thread alone calls the engine. `stop` may be called from any thread or
a signal handler: it only sets a deadline.
"""

from __future__ import annotations

import contextlib
import math
import time
from typing import Any, Iterable, Protocol

from ..errors import Closed, ConfigError, EngineError, Error, InvalidRequest, Unavailable
from ..messages import Output, Prompt, Request, is_integer, is_number
from .base import Engine, check_capabilities
from .generator import GeneratorFunction, as_engine, blame_engine
from .text import TextFilter, plain_chat

IDLE_WAIT = 0.5  # seconds between looks at the stop deadline while there is no work
FIRST_TOKEN_PAUSE = (
    0.0002  # seconds; or the threads that carry it wait milliseconds for the engine's core
)
EMPTY_STEP_WAIT = 0.001  # seconds of rest after a step that gave nothing


class Frontend(Protocol):
    """What the runner needs of a Server, so that it can be handed something else in its place."""

    def receive(self, timeout: float | None = ...) -> Request | None: ...
    def send(self, outputs: Iterable[Output]) -> None: ...
    def cancelled(self) -> list[str]: ...
    def report(self, **figures: Any) -> None: ...
    def drain(self) -> bool: ...


class Job:
    """One running request: turns the engine's tokens into the outputs that its reader gets."""

    def __init__(self, request: Request, prompt: Prompt | None) -> None:
        ids = (prompt or {}).get("token_ids")
        self._prompt_tokens = request.count_prompt() if ids is None else len(ids)
        self._prompt: Prompt | None = None  # goes out with the first output, if it was asked for
        if request.echo and request.prompt_token_ids and "text" not in (prompt or {}):
            raise InvalidRequest("this engine has no tokenizer, so it can't echo token ids", "echo")
        if request.echo or request.options.get("return_token_ids"):
            self._prompt = {
                "text": request.prompt,
                "token_ids": request.prompt_token_ids or [],
                **(prompt or {}),
            }
        self._max_tokens = math.inf if request.max_tokens is None else request.max_tokens
        self._tokens = 0
        self._text = TextFilter(request.stop)

    def advance(self, token: Output) -> Output:
        reason, failed = token.finish_reason, token.error is not None
        if reason is None and not failed:
            self._tokens += len(token.token_ids) or 1
            if self._tokens >= self._max_tokens:
                reason = "length"
            elif self._text.transparent and self._prompt is None and type(token.text) is str:
                return token  # most tokens need no change, and this saves copying them
        else:
            self._tokens += len(token.token_ids) or (
                1 if token.text or token.reasoning else 0
            )  # an ending may be bare
        output = Output(**vars(token))
        output.text = self._text.feed(token.text, last=reason is not None or failed)
        output.prompt, self._prompt = self._prompt, None
        if self._text.stopped:
            reason, output.error = "stop", None
        if reason is not None:
            output.finish_reason = reason
            output.usage = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._tokens}
        return output


class Runner:
    """Continuous batching: a request joins the batch at the next step, and leaves it when it ends."""

    def __init__(
        self,
        server: Frontend,
        engine: Engine | GeneratorFunction,
        *,
        max_batch: int = 1024,
        step_ms: float = 0,
    ) -> None:
        if not is_integer(max_batch, 1) or not is_number(step_ms, 0, 3_600_000):
            raise ConfigError(
                f"max_batch must be 1 or more and step_ms 0 or more, not {max_batch} and {step_ms}"
            )
        self._server = server
        self._engine = as_engine(engine)
        self._max_batch = max_batch
        self._step_seconds = step_ms / 1000
        self._jobs: dict[str, Job] = {}
        self._held: Request | None = None  # received, but the engine has no room yet
        self._step_began = 0.0
        self._was_idle = False
        self._stop_by: float | None = None
        server.report(max_batch=max_batch, capabilities=sorted(self._engine.capabilities))

    def run(self) -> None:
        """Serve until `stop` is called or the server is closed."""
        try:
            while self._stop_by is None or (
                not self._server.drain() and time.monotonic() < self._stop_by
            ):
                self._drop_cancelled()
                self._admit()
                if self._jobs:
                    self._step()
        except Closed:
            pass
        finally:  # also if the engine's code calls sys.exit()
            farewell = Unavailable("the engine shut down before the request's end")
            with contextlib.suppress(Closed):
                self._server.send(
                    [self._fail(request_id, farewell) for request_id in self._unfinished()]
                )
            for request_id in list(self._jobs):
                self._remove(request_id)

    def stop(self, drain_timeout: float = 0) -> None:
        """Take no new requests, and give the open ones this many seconds to finish."""
        self._stop_by = min(time.monotonic() + drain_timeout, self._stop_by or math.inf)

    def _unfinished(self) -> list[str]:
        queued = [self._held, *iter(lambda: self._server.receive(0), None)]
        return [*self._jobs, *(request.id for request in queued if request)]

    def _drop_cancelled(self) -> None:
        for request_id in self._server.cancelled():
            if request_id in self._jobs:
                self._remove(request_id)
            elif self._held is not None and self._held.id == request_id:
                self._held = None

    def _admit(self) -> None:
        wait = 0 if self._jobs else IDLE_WAIT
        # Counted, so that a flood of requests which end at once can't starve the running ones.
        for _ in range(self._max_batch - len(self._jobs)):
            request = self._held or self._server.receive(wait)
            if request is None:
                return
            if not self._jobs:
                self._step_began, self._was_idle = time.monotonic(), True
            self._held, wait = None, 0
            try:
                if not self._add(request):
                    self._held = request
                    time.sleep(0 if self._jobs else EMPTY_STEP_WAIT)
                    return
            except Exception as error:
                self._server.send([self._fail(request.id, blame_engine(error))])

    def _add(self, request: Request) -> bool:
        check_capabilities(request, self._engine.capabilities)
        if request.messages and not request.prompt:
            request.prompt = plain_chat(request.messages)
        if not self._engine.has_room(request):
            return False
        prompt = self._engine.add(request)
        try:
            job = self._jobs[request.id] = Job(request, prompt)
        except Exception:
            self._engine.remove(request.id)
            raise
        if request.max_tokens == 0:
            ending = job.advance(Output(request.id, finish_reason="length"))
            self._remove(request.id)
            self._server.send([ending])
        return True

    def _step(self) -> None:
        outputs = []
        try:
            tokens = list(self._engine.step())
            for token in tokens:
                job = self._jobs.get(token.request_id)
                if job is None:
                    continue
                try:
                    output = job.advance(token)
                except Exception as error:
                    output = Output(
                        token.request_id,
                        error=EngineError(f"the engine gave a bad output: {error}"),
                    )
                outputs.append(output)
                if output.finish_reason is not None or output.error is not None:
                    self._remove(output.request_id)
        except Exception as error:  # there is no telling which request caused it
            failure = blame_engine(error)
            outputs += [self._fail(request_id, failure) for request_id in list(self._jobs)]
        rest = self._step_began + self._step_seconds - time.monotonic()
        if rest > 0 or not outputs:
            time.sleep(max(rest, 0 if outputs else EMPTY_STEP_WAIT))
        self._step_began = time.monotonic()
        self._server.send(outputs)
        if self._was_idle and self._jobs:
            time.sleep(FIRST_TOKEN_PAUSE)
        self._was_idle = False

    def _fail(self, request_id: str, error: Error) -> Output:
        """End a request with an error, after any text that was being held back."""
        ending = Output(request_id, error=error)
        if request_id in self._jobs:
            ending = self._jobs[request_id].advance(ending)
            self._remove(request_id)
        return ending

    def _remove(self, request_id: str) -> None:
        del self._jobs[request_id]
        try:
            self._engine.remove(request_id)
        except Exception as error:
            blame_engine(error)
