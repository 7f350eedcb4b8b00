"""An engine for code that blocks: each request runs from start to end on one thread of a pool.

The runner's thread calls the `Engine` methods, and the pool's threads call `run`. `emit` may come
from any thread. `_lock` guards the tasks and their outputs, and `run` is never called under it.
"""

from __future__ import annotations

import functools
import queue
import threading
import time
from dataclasses import dataclass, field
from typing import Callable

from ..errors import Aborted
from ..messages import Request
from ..rows import Row, Step, error_row, is_last
from ..transport.io_thread import start_thread
from .base import Engine, blame_engine

OUTPUTS_AHEAD = 64  # of one request between two steps; then its thread waits
STEP_WAIT = 0.005  # seconds that a step waits for an output, before the runner looks for requests
CLOSE_WAIT = 0.5  # seconds for the threads to clean up when the runner stops

Emit = Callable[[Row], None]


@dataclass(eq=False)
class _Task:
    request: Request
    progress_at: float  # its start, or its latest output
    thread_id: int = 0
    rows: Step = field(default_factory=list)  # for the next step
    is_over: bool = False  # it has given its last output, or the runner has removed it


class ThreadedEngine(Engine):
    def __init__(self, run: Callable[[Request, Emit], None], threads: int) -> None:
        """`run` passes each output of a request to `emit`, the ending too."""
        self._run = run
        self._most_threads = threads
        self._threads: list[threading.Thread] = []
        self._unstarted: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._has_outputs = threading.Condition(self._lock)
        self._may_go_on = threading.Condition(self._lock)
        self._tasks: dict[str, _Task] = {}  # from `add` to `remove`
        self._busy: set[_Task] = set()  # from `add` until its thread is free again
        self._exit: BaseException | None = None  # a thread's `sys.exit()`, for the runner's thread

    # The runner's thread

    def has_room(self, request: Request) -> bool:
        with self._lock:
            if self._exit is not None:
                raise self._exit
            return len(self._busy) < self._most_threads

    def add(self, request: Request) -> None:
        with self._lock:
            all_are_busy = len(self._busy) >= len(self._threads)
        if all_are_busy:
            work = functools.partial(self._work, self._unstarted)
            self._threads.append(start_thread("fdcomm-model", work))
        task = _Task(request, time.monotonic())
        with self._lock:
            self._tasks[request.id] = task
            self._busy.add(task)
        self._unstarted.put(task)

    def step_rows(self) -> Step:
        step: Step = []
        with self._lock:
            if not any(task.rows for task in self._tasks.values()):
                if self._exit is not None:
                    raise self._exit
                self._has_outputs.wait(STEP_WAIT)
            for task in self._tasks.values():
                step += task.rows
                task.rows.clear()
            self._may_go_on.notify_all()
        return step

    def remove(self, request_id: str) -> None:
        with self._lock:
            self._tasks.pop(request_id).is_over = True
            self._may_go_on.notify_all()

    def close(self) -> None:
        """End the threads. One that is stuck in `run` is left behind."""
        for _ in self._threads:
            self._unstarted.put(None)
        deadline = time.monotonic() + CLOSE_WAIT
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        # The runner may be run again, as after a Ctrl-C, with new threads.
        self._threads = []
        self._unstarted = queue.SimpleQueue()
        self._exit = None

    # Any thread

    def last_progress(self) -> tuple[int, float] | None:
        """If no thread is free, the one that made progress last, and when."""
        with self._lock:
            if len(self._busy) < self._most_threads:
                return None
            latest = max(self._busy, key=lambda task: task.progress_at)
            return latest.thread_id, latest.progress_at

    def _emit(self, task: _Task, row: Row) -> None:
        """Hand one output to the runner. Raises `Aborted` once the request is over."""
        with self._lock:
            while len(task.rows) >= OUTPUTS_AHEAD and not task.is_over:
                self._may_go_on.wait()
            if task.is_over:
                raise Aborted("the request is over")
            task.is_over = is_last(row)
            task.progress_at = time.monotonic()
            task.rows.append((task.request.id, row))
            self._has_outputs.notify()

    # The pool's threads

    def _work(self, unstarted: queue.SimpleQueue[_Task | None]) -> None:
        while (task := unstarted.get()) is not None:
            task.thread_id = threading.get_ident()
            try:
                if not task.is_over:
                    self._run(task.request, functools.partial(self._emit, task))
            except (SystemExit, KeyboardInterrupt) as error:
                self._exit = error
            except BaseException as error:
                self._fail(task, error)
            with self._lock:
                self._busy.remove(task)

    def _fail(self, task: _Task, error: BaseException) -> None:
        try:
            self._emit(task, error_row(error))
        except Aborted:  # the runner won't see it, so log it here
            blame_engine(error, task.request.id)
