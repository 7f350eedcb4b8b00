"""The engine's loop: take requests in, step, send, and again.

One thread runs it, and that thread alone calls the engine. `stop` may be called from any thread or
a signal handler: it only sets a deadline.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from typing import Any, Literal, Protocol

from ..errors import Closed, ConfigError, Error, InvalidRequest, Unavailable
from ..messages import Request, is_integer, is_number
from ..rows import NO_PARTS, Step, error_row, is_last
from .base import RUNNER_OPTIONS, Engine, as_engine_fault, blame_engine, is_scoring, prepare
from .functions import Function, as_engine
from .job import Job
from .watchdog import Watchdog

RUNNER_SETTINGS = ("max_batch", "step_ms", "threads", "batch_wait_ms", "model")

# All in seconds
IDLE_WAIT = 0.5  # between looks at the stop deadline while there is no work
ADMISSION_TIME = 0.05  # for adding requests between two steps, unless a step takes longer
EMPTY_STEP_TIME = 0.001  # the least that a step takes if it gives nothing
FIRST_TOKEN_PAUSE = 0.0002  # frees the core for the threads that carry a first token


class Frontend(Protocol):
    """What the runner needs of a Server, so that it can be handed something else in its place."""

    def receive(self, timeout: float | None = ...) -> Request | None: ...
    def send_rows(self, step: Step) -> None: ...
    def cancelled(self) -> list[str]: ...
    def report(self, **figures: Any) -> None: ...
    def drain(self) -> bool: ...


class Runner:
    """Continuous batching: a request joins the batch at the next step, and leaves when it ends."""

    def __init__(
        self,
        server: Frontend,
        engine: Engine | Function,
        *,
        max_batch: int = 1024,
        step_ms: float = 0,
        threads: int | None = None,
        batch_wait_ms: float = 0,
        model: str | None = None,
    ) -> None:
        if not is_integer(max_batch, 1):
            raise ConfigError(f"max_batch must be 1 or more, not {max_batch!r}")
        self._model = model
        self._server = server
        self._engine = as_engine(engine, threads, max_batch)
        self._max_batch = max_batch
        self._step_time = _seconds("step_ms", step_ms)
        self._batch_wait = _seconds("batch_wait_ms", batch_wait_ms)
        self._jobs: dict[str, Job] = {}
        self._next: Request | None = None  # received, but not yet in the engine
        self._admission_time = ADMISSION_TIME
        self._step_began = 0.0
        self._stop_by = math.inf
        capabilities = self._engine.capabilities
        if isinstance(capabilities, str):
            raise ConfigError(f"capabilities must be a list of names, such as [{capabilities!r}]")
        capabilities = sorted({*capabilities, *RUNNER_OPTIONS})
        server.report(max_batch=max_batch, capabilities=capabilities, model=model)

    def run(self) -> None:
        """Serve until `stop` is called or the server is closed."""
        watchdog = Watchdog(self._engine, self._server.report)
        try:
            with contextlib.suppress(Closed), watchdog:
                while not self._should_stop():
                    watchdog.expect_progress(after=self._batch_wait + self._step_time)
                    self._drop_cancelled()
                    if self._jobs:
                        self._admit()
                        self._step()
                    else:
                        self._start_batch()
        finally:  # also if the engine's code calls sys.exit()
            self._shut_down()

    def stop(self, drain_timeout: float = 0) -> None:
        """Take no new requests, and give the open ones this many seconds to finish."""
        # A finite deadline is also the sign that a stop was asked for.
        drain_timeout = min(drain_timeout, threading.TIMEOUT_MAX)
        self._stop_by = min(time.monotonic() + drain_timeout, self._stop_by)

    # Between steps

    def _should_stop(self) -> bool:
        if self._stop_by == math.inf:
            return False
        return self._server.drain() or time.monotonic() >= self._stop_by

    def _drop_cancelled(self) -> None:
        for request_id in self._server.cancelled():
            if request_id in self._jobs:
                self._remove(request_id)
            elif self._next is not None and self._next.id == request_id:
                self._next = None

    def _start_batch(self) -> None:
        """Nothing is running, so wait for a request, and take its first step."""
        self._next = self._next or self._server.receive(IDLE_WAIT)
        if self._next is None:
            return
        self._step_began = time.monotonic()
        self._admit(self._batch_wait)
        if self._batch_wait:
            self._drop_cancelled()  # some may have been given up meanwhile
        if self._jobs:
            self._step()
            if self._jobs:
                time.sleep(FIRST_TOKEN_PAUSE)
        elif self._next is not None:
            time.sleep(EMPTY_STEP_TIME)  # until the engine has room again

    def _admit(self, wait: float = 0) -> None:
        """Add the waiting requests, for a limited time, so that the running ones aren't starved."""
        wait_until = time.monotonic() + wait
        admit_until = wait_until + self._admission_time
        while len(self._jobs) < self._max_batch:
            is_stopping = self._stop_by != math.inf
            wait = 0 if is_stopping else max(wait_until - time.monotonic(), 0)
            request = self._next or self._server.receive(min(wait, IDLE_WAIT))
            if request is not None:
                self._offer(request)
            elif wait == 0:
                return
            if self._next is not None or time.monotonic() >= admit_until:
                return

    def _offer(self, request: Request) -> None:
        """Start the request, refuse it, or keep it as the next until the engine has room."""
        self._next = None
        try:
            if self._model and request.model not in (None, "default", self._model):
                raise InvalidRequest(f"this engine serves only {self._model!r}", "model")
            prepare(request, self._engine.capabilities)
            if self._engine.has_room(request):
                self._add(request)
            else:
                self._next = request
        except (SystemExit, KeyboardInterrupt):
            self._send([(request.id, error_row(_farewell("lost")))])
            raise
        except BaseException as error:
            self._send([(request.id, error_row(blame_engine(error, request.id)))])

    def _add(self, request: Request) -> None:
        prompt = self._engine.add(request)
        try:
            job = Job(request, prompt)
            if request.max_tokens != 0 or is_scoring(prompt):
                self._jobs[request.id] = job
                return
            ending = job.advance(("", [], NO_PARTS))  # it needs no step
        finally:
            if request.id not in self._jobs:
                self._remove(request.id)
        self._send([(request.id, ending)])

    # A step

    def _step(self) -> None:
        began = time.monotonic()
        step: Step = []
        try:
            self._compute(step)
            self._rest(began, is_empty=not step)
        finally:  # a Ctrl-C or an exit must leave no hole in a stream
            self._send(step)

    def _compute(self, step: Step) -> None:
        try:
            for request_id, token in self._engine.step_rows():
                job = self._jobs.get(request_id)
                if job is None:
                    continue  # it ended at an earlier token of this step
                try:
                    row = job.advance(token)
                except Exception as error:
                    row = error_row(blame_engine(error, request_id), job.held_text())
                step.append((request_id, row))
                if row is not token and is_last(row):  # `advance` copies every ending
                    self._remove(request_id)
        except BaseException as error:
            # There is no telling which request caused it, and its text may quote any of them.
            step += self._fail_all(blame_engine(as_engine_fault(error), *self._jobs))

    def _rest(self, began: float, is_empty: bool) -> None:
        now = time.monotonic()
        self._admission_time = max(ADMISSION_TIME, now - began)
        rest_until = self._step_began + self._step_time
        if is_empty:
            rest_until = max(rest_until, began + EMPTY_STEP_TIME)
        if rest_until > now:
            time.sleep(rest_until - now)
        self._step_began = time.monotonic()

    def _send(self, step: Step) -> None:
        with contextlib.suppress(Closed):  # the loop's next call sees that too
            self._server.send_rows(step)

    # Endings

    def _remove(self, request_id: str) -> None:
        self._jobs.pop(request_id, None)
        try:
            self._engine.remove(request_id)
        except BaseException as error:
            blame_engine(error, request_id)

    def _fail_all(self, error: Error, with_held_text: bool = True) -> Step:
        endings = []
        for request_id, job in list(self._jobs.items()):
            text = job.held_text() if with_held_text else ""
            endings.append((request_id, error_row(error, text)))
            self._remove(request_id)
        return endings

    def _shut_down(self) -> None:
        # A next run may hold that text back too, or complete its character.
        with_held_text = "retries" not in self._engine.capabilities
        endings = self._fail_all(_farewell("lost"), with_held_text)
        self._server.report(stopping=True)  # so that a store's queue stays where it is
        with contextlib.suppress(Closed):
            while (request := self._next or self._server.receive(0)) is not None:
                self._next = None
                endings.append((request.id, error_row(_farewell("unstarted"))))
        self._send(endings)
        self._server.report(stopping=False)  # as it may be run again
        self._engine.close()


def _seconds(name: str, milliseconds: float) -> float:
    if not is_number(milliseconds, 0, 3_600_000):
        raise ConfigError(f"{name} must be 0 or more, and an hour at most, not {milliseconds!r}")
    return milliseconds / 1000


def _farewell(request_state: Literal["lost", "unstarted"]) -> Error:
    error = Unavailable("the engine shut down before the request's end")
    error.request_state = request_state
    return error
