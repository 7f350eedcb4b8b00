"""An engine for a function that blocks: each request runs from start to end on one thread.

The runner's thread calls the `Engine` methods, and the pool's threads call the function. `emit` may
come from any thread. `_lock` guards the tasks and the counts, and the function never runs under it.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import queue
import threading
import time
from dataclasses import dataclass
from typing import Any, Iterator

from ..errors import Aborted, EngineError
from ..messages import Output, Request, is_last
from .base import blame_engine
from .generator import Function, FunctionEngine, as_output, close, tokens_of
from .watchdog import Activity

OUTPUTS_AHEAD = 64  # of one request between two steps; then its thread waits
STEP_WAIT = 0.005  # seconds that a step waits for an output, before the runner looks for requests
CLOSE_WAIT = 0.5  # seconds for the threads to clean up when the runner stops


@dataclass
class _Task:
    request: Request
    progress_at: float  # its start, or its latest output
    thread_id: int = 0
    outputs_ahead: int = 0
    has_emitted: bool = False
    is_over: bool = False  # it has given its last output, or the runner has removed it


class ThreadedEngine(FunctionEngine):
    def __init__(self, function: Function, threads: int) -> None:
        super().__init__(function)
        self._takes_emit = takes_emit(function)
        self.most_threads = threads
        self._threads: list[threading.Thread] = []
        self._unstarted: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._has_outputs = threading.Condition(self._lock)
        self._may_go_on = threading.Condition(self._lock)
        self._tasks: dict[str, _Task] = {}  # from `add` to `remove`
        self._busy: dict[int, _Task] = {}  # by `id`, from `add` until its thread is free again
        self._outputs: list[Output] = []
        self._exit: BaseException | None = None  # a thread's `sys.exit()`, for the runner to raise

    # The runner's thread

    def is_full(self) -> bool:
        """Whether every thread is taken. The runner then leaves requests in the server's queue."""
        with self._lock:
            return len(self._busy) >= self.most_threads

    def add(self, request: Request) -> None:
        with self._lock:
            all_are_busy = len(self._busy) >= len(self._threads)
        if all_are_busy:
            thread = threading.Thread(
                target=self._work, args=[self._unstarted], name="fdcomm-model", daemon=True
            )
            thread.start()
            self._threads.append(thread)
        task = _Task(request, time.monotonic())
        with self._lock:
            self._tasks[request.id] = task
            self._busy[id(task)] = task
        self._unstarted.put(task)

    def step(self) -> list[Output]:
        with self._lock:
            if not self._outputs:
                self._has_outputs.wait(STEP_WAIT)
            outputs = self._outputs
            self._outputs = []
            for output in outputs:
                self._tasks[output.request_id].outputs_ahead = 0
            if outputs:
                self._may_go_on.notify_all()
            return outputs

    def remove(self, request_id: str) -> None:
        with self._lock:
            task = self._tasks.pop(request_id)
            task.is_over = True
            if task.outputs_ahead:
                self._outputs = [each for each in self._outputs if each.request_id != request_id]
                self._may_go_on.notify_all()

    def check_exit(self) -> None:
        """Raise the `sys.exit()` that the function has called on a thread, if it has."""
        if self._exit is not None:
            raise self._exit

    def close(self) -> None:
        """End the threads. One that is stuck in the function is left behind."""
        for _ in self._threads:
            self._unstarted.put(None)
        deadline = time.monotonic() + CLOSE_WAIT
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        # The engine may be run again, with new threads.
        self._threads = []
        self._unstarted = queue.SimpleQueue()
        self._exit = None

    # Any thread

    def saturation(self) -> Activity | None:
        """If no thread is free: the one that made progress last, and when."""
        with self._lock:
            if len(self._busy) < self.most_threads:
                return None
            latest = max(self._busy.values(), key=lambda task: task.progress_at)
            return Activity(latest.thread_id, latest.progress_at)

    def _emit(self, task: _Task, token: Any) -> None:
        """Hand one token to the runner. Raises `Aborted` once the request is over."""
        try:
            output = as_output(task.request.id, token)
        except EngineError as error:
            self._fail(task, error)  # here, since the caller's thread may swallow what we raise
            raise Aborted("the request is over") from error
        with self._lock:
            while task.outputs_ahead >= OUTPUTS_AHEAD and not task.is_over:
                self._may_go_on.wait()
            if task.is_over:
                raise Aborted("the request is over")
            task.is_over = is_last(output)
            task.has_emitted = True
            task.outputs_ahead += 1
            task.progress_at = time.monotonic()
            self._outputs.append(output)
            self._has_outputs.notify()

    def _fail(self, task: _Task, error: BaseException) -> None:
        request_id = task.request.id
        ending = Output(request_id, error=blame_engine(error, request_id))
        with contextlib.suppress(Aborted):
            self._emit(task, ending)

    # The pool's threads

    def _work(self, unstarted: queue.SimpleQueue[_Task | None]) -> None:
        while (task := unstarted.get()) is not None:
            task.thread_id = threading.get_ident()
            try:
                if not task.is_over:
                    self._run(task)
            except (SystemExit, KeyboardInterrupt) as error:
                self._exit = error
            except BaseException as error:
                self._fail(task, error)
            with self._lock:
                del self._busy[id(task)]

    def _run(self, task: _Task) -> None:
        tokens = self._call(task)
        try:
            for token in tokens:
                self._emit(task, token)
                if task.is_over:
                    return
            self._emit(task, Output(task.request.id, finish_reason="stop"))
        finally:
            close(tokens)

    def _call(self, task: _Task) -> Iterator[Any]:
        request = task.request
        if not self._takes_emit:
            return tokens_of(request.id, self.function(request))
        result = self.function(request, emit=functools.partial(self._emit, task))
        # Code with a callback often returns the whole text too, which must not be sent twice.
        if result is None or task.has_emitted:
            return iter(())
        return tokens_of(request.id, result)


def takes_emit(function: Function) -> bool:
    """Whether it has the form `model(request, emit)`. With a default, `emit` is its own affair."""
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):  # some built-in functions have no signature
        return False
    return any(each.name == "emit" and each.default is each.empty for each in parameters[1:])
