"""The engine's loop: take requests in, step, send, and again.

One thread runs it, and that thread alone calls the engine. The watchdog's thread only reads
`_activity`. `stop` may be called from any thread or a signal handler: it only sets a deadline.
"""

from __future__ import annotations

import contextlib
import logging
import math
import threading
import time
from typing import Any, Callable, Iterable, Literal, Protocol

from ..errors import Closed, ConfigError, EngineError, Error, Unavailable
from ..messages import Output, Request, is_integer, is_last, is_number
from .base import Engine, blame_engine, is_scoring, prepare
from .functions import as_engine
from .generator import Function, GeneratorEngine
from .job import Job
from .threads import ThreadedEngine
from .watchdog import Activity, Watchdog

logger = logging.getLogger(__name__)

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
        self._engine = as_engine(engine, threads)
        self._pool = self._engine if isinstance(self._engine, ThreadedEngine) else None
        if self._pool is not None:  # or it would never count as full, even with all of them stuck
            self._pool.most_threads = min(self._pool.most_threads, max_batch)
        self._max_batch = max_batch
        self._step_time = _seconds("step_ms", step_ms)
        self._batch_wait = _seconds("batch_wait_ms", batch_wait_ms)
        # Told a request's id and True before the engine gets it, and False once it has let go.
        self.on_running: Callable[[str, bool], None] = lambda request_id, is_running: None
        self._jobs: dict[str, Job] = {}
        self._held: Request | None = None  # received, but the engine has no room yet
        self._warned_options: set[str] = set()
        self._activity: Activity | None = None  # None while the runner waits
        self._stalled_for = 0.0
        self._admission_time = ADMISSION_TIME
        self._step_began = 0.0
        self._was_idle = False
        self._stop_by = math.inf
        server.report(max_batch=max_batch, capabilities=sorted(self._engine.capabilities))

    def run(self) -> None:
        """Serve until `stop` is called or the server is closed."""
        try:
            with self._watchdog():
                while not self._should_stop():
                    self._drop_cancelled()
                    self._admit()
                    if self._jobs:
                        self._step()
                    elif self._held is not None or self._is_full():
                        time.sleep(EMPTY_STEP_TIME)  # until the engine has room again
                    if self._pool is not None:
                        self._tend_pool(self._pool)
        except Closed:
            pass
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
                self._note_activity()
                self._remove(request_id)
            elif self._held is not None and self._held.id == request_id:
                self._held = None

    def _admit(self) -> None:
        """Add the waiting requests, for a limited time, so that the running ones aren't starved."""
        if self._is_full():
            return
        is_idle = not self._jobs
        request = self._receive(IDLE_WAIT if is_idle else 0)
        if request is None:
            return
        now = time.monotonic()
        if is_idle:
            self._step_began = now
            self._was_idle = True
        wait_until = now + self._batch_wait if is_idle else now
        admit_until = wait_until + self._admission_time
        while request is not None and self._offer(request):
            if self._is_full() or time.monotonic() >= admit_until:
                break
            request = self._receive_by(wait_until)
        if is_idle and self._batch_wait:
            self._drop_cancelled()  # some may have been given up during the wait

    def _is_full(self) -> bool:
        if self._pool is not None and self._pool.is_full():
            return True
        return len(self._jobs) >= self._max_batch

    def _receive(self, timeout: float) -> Request | None:
        self._activity = None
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

    def _offer(self, request: Request) -> bool:
        """Start the request or refuse it. Returns False if it has to wait for room."""
        self._note_activity()
        try:
            self._warn_of(prepare(request, self._engine.capabilities))
            if not self._engine.has_room(request):
                self._held = request
                return False
            ending = self._add(request)
        except (SystemExit, KeyboardInterrupt):
            with contextlib.suppress(Closed):
                self._server.send([Output(request.id, error=_farewell("lost"))])
            raise
        except BaseException as error:
            ending = Output(request.id, error=blame_engine(error, request.id))
        if ending is not None:
            self._server.send([ending])
        return True

    def _add(self, request: Request) -> Output | None:
        """Returns the request's ending, if it needs no step."""
        self.on_running(request.id, True)
        try:
            prompt = self._engine.add(request)
        except BaseException:
            self.on_running(request.id, False)
            raise
        try:
            job = Job(request, prompt)
            if request.max_tokens != 0 or is_scoring(prompt):
                self._jobs[request.id] = job
                return None
            return job.advance(Output(request.id, finish_reason="length"))
        finally:
            if request.id not in self._jobs:
                self._remove(request.id)

    def _warn_of(self, undeclared: list[str]) -> None:
        for name in undeclared:
            if name not in self._warned_options:
                self._warned_options.add(name)
                logger.warning(
                    "the engine may be ignoring the option %s: add it to the engine's capabilities "
                    'if it is honoured, or add "strict" to refuse such options',
                    name,
                )

    # A step

    def _step(self) -> None:
        began = self._note_activity()
        outputs: list[Output] = []
        try:
            self._compute(outputs)
            self._activity = None
            self._rest(began, is_empty=not outputs)
        except BaseException:  # a Ctrl-C or an exit must leave no hole in a stream
            with contextlib.suppress(Closed):
                self._server.send(outputs)
            raise
        self._server.send(outputs)
        if self._was_idle and self._jobs:
            time.sleep(FIRST_TOKEN_PAUSE)
        self._was_idle = False

    def _rest(self, began: float, is_empty: bool) -> None:
        now = time.monotonic()
        self._admission_time = max(ADMISSION_TIME, now - began)
        rest_until = self._step_began + self._step_time
        if is_empty:
            rest_until = max(rest_until, began + EMPTY_STEP_TIME)
        if rest_until > now:
            time.sleep(rest_until - now)
        self._step_began = time.monotonic()

    def _compute(self, outputs: list[Output]) -> None:
        try:
            for token in list(self._engine.step()):
                job = self._jobs.get(token.request_id)
                if job is None:
                    continue  # it ended at an earlier token of this step
                try:
                    output = job.advance(token)
                except Exception as error:
                    output = _bad_output(token.request_id, error)
                outputs.append(output)
                if is_last(output):
                    self._remove(output.request_id)
        except BaseException as error:  # there is no telling which request caused it
            failure = blame_engine(error, *self._jobs)
            outputs += [self._fail(request_id, failure) for request_id in list(self._jobs)]

    # Endings

    def _fail(self, request_id: str, error: Error) -> Output:
        """End a request with an error, after any text that was being held back."""
        ending = Output(request_id, error=error)
        if request_id in self._jobs:
            with contextlib.suppress(Exception):  # a bad prompt must not hide the error
                ending = self._jobs[request_id].advance(ending)
            self._remove(request_id)
        return ending

    def _remove(self, request_id: str) -> None:
        self._jobs.pop(request_id, None)
        try:
            self._engine.remove(request_id)
        except BaseException as error:
            blame_engine(error, request_id)
        self.on_running(request_id, False)

    def _shut_down(self) -> None:
        lost = _farewell("lost")
        endings = [self._fail(request_id, lost) for request_id in list(self._jobs)]
        with contextlib.suppress(Closed):
            while (request := self._receive(0)) is not None:
                endings.append(Output(request.id, error=_farewell("unstarted")))
            self._server.send(endings)
        if self._pool is not None:
            self._pool.close()

    # Blocked code

    def _note_activity(self) -> float:
        now = time.monotonic()
        self._activity = Activity(threading.get_ident(), now)
        return now

    def _watchdog(self) -> Watchdog:
        if self._pool is not None:
            return Watchdog(self._pool.saturation, "every thread is busy, so raise --threads")
        if isinstance(self._engine, GeneratorEngine):
            return Watchdog(lambda: self._activity, "run a function that blocks with --threads N")
        hint = "do less in one step, or serve a function of one request with --threads N"
        return Watchdog(lambda: self._activity, hint)

    def _tend_pool(self, pool: ThreadedEngine) -> None:
        """This loop goes on while every thread is stuck, so the server can't see that stall."""
        pool.check_exit()
        saturation = pool.saturation()
        stalled_for = 0.0 if saturation is None else time.monotonic() - saturation.since
        if stalled_for < STALL_PRECISION:
            stalled_for = 0.0
        if abs(stalled_for - self._stalled_for) >= STALL_PRECISION:
            self._stalled_for = stalled_for
            self._server.report(stalled_for=stalled_for)


def _seconds(name: str, milliseconds: float) -> float:
    if not is_number(milliseconds, 0, 3_600_000):
        raise ConfigError(f"{name} must be 0 or more, and an hour at most, not {milliseconds!r}")
    return milliseconds / 1000


def _bad_output(request_id: str, cause: Exception) -> Output:
    error = EngineError(f"the engine gave a bad output: {cause}")
    error.__cause__ = cause
    return Output(request_id, error=blame_engine(error, request_id))


def _farewell(fate: Literal["lost", "unstarted"]) -> Error:
    error = Unavailable("the engine shut down before the request's end")
    error.fate = fate
    return error
