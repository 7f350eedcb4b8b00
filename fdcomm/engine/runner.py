"""The engine's loop: take requests in, step, send, and again.

One thread runs it, and that thread alone calls the engine. The watchdog's thread only calls
`_busy_thread`. `stop` may be called from any thread or a signal handler: it only sets a deadline.
"""

from __future__ import annotations

import contextlib
import math
import threading
import time
from typing import Any, Iterable, Literal, Protocol

from ..errors import Closed, ConfigError, EngineError, Error, Unavailable, bad_output
from ..messages import Output, Request, is_integer, is_last, is_number
from .base import RUNNER_OPTIONS, BusyThread, Engine, blame_engine, is_scoring, prepare
from .functions import Function, as_engine
from .job import Job
from .watchdog import watching

# All in seconds
IDLE_WAIT = 0.5  # between looks at the stop deadline while there is no work
ADMISSION_TIME = 0.05  # for adding requests between two steps, unless a step takes longer
EMPTY_STEP_TIME = 0.001  # the least that a step takes if it gives nothing
FIRST_TOKEN_PAUSE = 0.0002  # frees the core for the threads that carry a first token
STALL_PRECISION = 0.05  # of the stall that clients are told of


class Frontend(Protocol):
    """What the runner needs of a Server, so that it can be handed something else in its place."""

    def receive(self, timeout: float | None = ...) -> Request | None: ...
    def send(self, outputs: Iterable[Output]) -> None: ...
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
    ) -> None:
        if not is_integer(max_batch, 1):
            raise ConfigError(f"max_batch must be 1 or more, not {max_batch!r}")
        self._server = server
        self._engine = as_engine(engine, threads, max_batch)
        self._max_batch = max_batch
        self._step_time = _seconds("step_ms", step_ms)
        self._batch_wait = _seconds("batch_wait_ms", batch_wait_ms)
        self._jobs: dict[str, Job] = {}
        self._held: Request | None = None  # received, but the engine has no room yet
        self._in_engine: BusyThread | None = None  # None while the runner waits
        self._stalled_for = 0.0
        self._admission_time = ADMISSION_TIME
        self._step_began = 0.0
        self._stop_by = math.inf
        capabilities = self._engine.capabilities
        if isinstance(capabilities, str):
            raise ConfigError(f"capabilities must be a list of names, such as [{capabilities!r}]")
        server.report(max_batch=max_batch, capabilities=sorted({*capabilities, *RUNNER_OPTIONS}))

    def run(self) -> None:
        """Serve until `stop` is called or the server is closed."""
        try:
            with contextlib.suppress(Closed), watching(self._busy_thread):
                while not self._should_stop():
                    self._drop_cancelled()
                    was_idle = not self._jobs
                    self._admit()
                    if self._jobs:
                        self._step()
                    elif self._held is not None:
                        time.sleep(EMPTY_STEP_TIME)  # until the engine has room again
                    if was_idle and self._jobs:
                        time.sleep(FIRST_TOKEN_PAUSE)
                    self._report_stall()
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
                self._enter_engine()
                self._remove(request_id)
            elif self._held is not None and self._held.id == request_id:
                self._held = None

    def _admit(self) -> None:
        """Add the waiting requests, for a limited time, so that the running ones aren't starved."""
        if len(self._jobs) >= self._max_batch:
            return
        is_idle = not self._jobs
        request = self._receive(IDLE_WAIT if is_idle else 0)
        if request is None:
            return
        now = time.monotonic()
        if is_idle:
            self._step_began = now
        wait_until = now + self._batch_wait if is_idle else now
        admit_until = wait_until + self._admission_time
        while request is not None:
            self._offer(request)
            is_full = self._held is not None or len(self._jobs) >= self._max_batch
            if is_full or time.monotonic() >= admit_until:
                break
            request = self._receive_by(wait_until)
        if is_idle and self._batch_wait:
            self._drop_cancelled()  # some may have been given up during the wait

    def _receive(self, timeout: float) -> Request | None:
        self._in_engine = None
        request = self._held or self._server.receive(timeout)
        self._held = None
        return request

    def _receive_by(self, deadline: float) -> Request | None:
        while True:
            is_stopping = self._stop_by != math.inf
            wait = 0 if is_stopping else max(deadline - time.monotonic(), 0)
            request = self._receive(min(wait, IDLE_WAIT))
            if request is not None or wait == 0:
                return request

    def _offer(self, request: Request) -> None:
        """Start the request, refuse it, or hold it until the engine has room."""
        self._enter_engine()
        try:
            prepare(request, self._engine.capabilities)
            if self._engine.has_room(request):
                self._add(request)
            else:
                self._held = request
        except (SystemExit, KeyboardInterrupt):
            with contextlib.suppress(Closed):
                self._server.send([Output(request.id, error=_farewell("lost"))])
            raise
        except BaseException as error:
            self._server.send([Output(request.id, error=blame_engine(error, request.id))])

    def _add(self, request: Request) -> None:
        prompt = self._engine.add(request)
        try:
            job = Job(request, prompt)
            if request.max_tokens != 0 or is_scoring(prompt):
                self._jobs[request.id] = job
                return
            ending = job.advance(Output(request.id))  # it needs no step
        finally:
            if request.id not in self._jobs:
                self._remove(request.id)
        with contextlib.suppress(Closed):  # the loop's next call sees that too
            self._server.send([ending])

    # A step

    def _step(self) -> None:
        began = self._enter_engine()
        outputs: list[Output] = []
        try:
            self._compute(outputs)
            self._in_engine = None
            self._rest(began, is_empty=not outputs)
        except BaseException:  # a Ctrl-C or an exit must leave no hole in a stream
            with contextlib.suppress(Closed):
                self._server.send(outputs)
            raise
        self._server.send(outputs)

    def _compute(self, outputs: list[Output]) -> None:
        try:
            for token in list(self._engine.step()):
                job = self._jobs.get(token.request_id)
                if job is None:
                    continue  # it ended at an earlier token of this step
                try:
                    output = job.advance(token)
                except Exception as error:
                    output = job.fail(blame_engine(_as_bad_output(error), token.request_id))
                outputs.append(output)
                if output is not token and is_last(output):  # `advance` copies every ending
                    self._remove(output.request_id)
        except (SystemExit, KeyboardInterrupt):
            raise
        except BaseException as error:  # there is no telling which request caused it
            outputs += self._fail_all(blame_engine(_as_batch_failure(error), *self._jobs))

    def _rest(self, began: float, is_empty: bool) -> None:
        now = time.monotonic()
        self._admission_time = max(ADMISSION_TIME, now - began)
        rest_until = self._step_began + self._step_time
        if is_empty:
            rest_until = max(rest_until, began + EMPTY_STEP_TIME)
        if rest_until > now:
            time.sleep(rest_until - now)
        self._step_began = time.monotonic()

    # Endings

    def _remove(self, request_id: str) -> None:
        self._jobs.pop(request_id, None)
        try:
            self._engine.remove(request_id)
        except BaseException as error:
            blame_engine(error, request_id)

    def _fail_all(self, error: Error) -> list[Output]:
        endings = [job.fail(error) for job in self._jobs.values()]
        for ending in endings:
            self._remove(ending.request_id)
        return endings

    def _shut_down(self) -> None:
        endings = self._fail_all(_farewell("lost"))
        with contextlib.suppress(Closed):
            while (request := self._receive(0)) is not None:
                endings.append(Output(request.id, error=_farewell("unstarted")))
            self._server.send(endings)
        self._engine.close()

    # Blocked code

    def _enter_engine(self) -> float:
        now = time.monotonic()
        self._in_engine = BusyThread(threading.get_ident(), now)
        return now

    def _busy_thread(self) -> BusyThread | None:
        return self._engine.busy_thread() or self._in_engine

    def _report_stall(self) -> None:
        """The server sees for itself when this loop is stuck, but not the engine's own threads."""
        busy = self._engine.busy_thread()
        stalled_for = 0.0 if busy is None else time.monotonic() - busy.since
        if stalled_for < STALL_PRECISION:
            stalled_for = 0.0
        if abs(stalled_for - self._stalled_for) >= STALL_PRECISION:
            self._stalled_for = stalled_for
            self._server.report(stalled_for=stalled_for)


def _seconds(name: str, milliseconds: float) -> float:
    if not is_number(milliseconds, 0, 3_600_000):
        raise ConfigError(f"{name} must be 0 or more, and an hour at most, not {milliseconds!r}")
    return milliseconds / 1000


def _as_bad_output(cause: Exception) -> Error:
    if isinstance(cause, EngineError):
        return cause
    error = bad_output("the engine gave an Output with a field of the wrong type: see its log")
    error.__cause__ = cause
    return error


def _as_batch_failure(cause: BaseException) -> BaseException:
    """HTTP callers see the text of fdcomm's own errors, and this one may quote any of the batch."""
    if not isinstance(cause, Error):
        return cause
    name = type(cause).__name__
    error = EngineError(f"{name}: {cause}", code=name)
    error.__cause__ = cause
    return error


def _farewell(request_state: Literal["lost", "unstarted"]) -> Error:
    error = Unavailable("the engine shut down before the request's end")
    error.request_state = request_state
    return error
