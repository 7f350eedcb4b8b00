"""One request that may move from engine to engine, behind one `Stream`.

Each run is a stream of some Client, whose thread passes its outputs on. When a run fails in a way
that another engine might mend, that thread only makes a note, and the mover's thread calls `tend`.

`_delivering` guards the progress and the failure, and is held while the caller's callback runs.
`_lock` guards which run is the present one, and is never held while waiting. The time is passed in.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
from dataclasses import replace
from typing import Protocol

from ..errors import Closed, Error, Unavailable, as_error, engine_lost
from ..limits import ID_CHARS
from ..messages import Output, Request, new_id, short_id
from ..metrics import Metrics
from ..transport.caller_side.client import Client
from ..transport.caller_side.stream import Callback, Reader, Stream
from ..transport.caller_side.timer import Timer
from .pool import Pool
from .progress import Progress

logger = logging.getLogger(__name__)

CAPABILITY = "retries"
RETRIES = "fdcomm_retries_total"
MISMATCHES = "fdcomm_retry_mismatches_total"

# Every delivery touches its reader's timer. One that is shared stays in the processor's cache.
_UNREAD_TIMER = Timer(math.inf)


class Owner(Protocol):
    """What a request needs from the mover."""

    metrics: Metrics

    def wake(self) -> None: ...
    def forget(self, moving: MovingRequest) -> None: ...


class MovingRequest:
    # Slots are for what every token touches: see docs/performance.md.
    __slots__ = ("__dict__", "__weakref__", "_delivering", "_progress", "_reader", "id")

    def __init__(
        self,
        request: Request,
        pool: Pool,
        retries: int,
        timeout: float | None,
        on_outputs: Callback | None,
        owner: Owner,
    ) -> None:
        self.id = request.id
        self._pid = os.getpid()
        if retries and request.seed is None:  # so that every run samples alike
            request = replace(request, seed=int.from_bytes(os.urandom(4), "big") // 2)
        self._request = request
        self._pool = pool
        self._timeout = timeout
        self._owner = owner
        # As with a Client, an iterator times its own waits. A callback's are timed by each run.
        if on_outputs is None:
            self._run_timeout: float | None = math.inf
            timer = Timer(pool.seconds(timeout), pool.limits.total_timeout)
        else:
            self._run_timeout = timeout
            timer = _UNREAD_TIMER
        self._reader = Reader(request.id, pool.limits.window, 0, None, timer, on_outputs)
        self._progress = Progress() if retries else None
        self._retries_left = retries
        self._refusals_left = len(pool.clients)
        self._was_lost = False  # so it may have run, and any further run is a retry
        self._runs = 0
        self._began_at = 0.0
        self._wait_until: float | None = None  # while it waits for an engine
        self._is_repeatable = False  # the present run's engine has the capability
        self._failure: Error | None = None  # of the present run, for `tend` to deal with
        self._given_up: Error | None = None
        self._delivering = threading.Lock()
        self._lock = threading.Lock()
        self._run: Stream | None = None
        self._client: Client | None = None  # of the present run

    # For the caller's thread

    @property
    def is_forked(self) -> bool:
        return self._pid != os.getpid()

    def begin(self, now: float) -> Stream:
        self._began_at = now
        _, run = self._pool.start(lambda client: self._start(client, now), self._timeout)
        self._adopt(run)
        return Stream(self._reader, self)

    def give_up(self, error: Error) -> None:
        self._given_up = error
        self._owner.wake()

    def leave(self, reader: Reader) -> None:
        """The caller has closed the stream, or it has ended."""
        if self.is_forked:
            return
        with self._lock:
            reader.ended = True
            run = self._run
            self._run = None
        if run is not None:
            run.close()
        self._owner.forget(self)

    def make_room(self, reader: Reader) -> None:
        """The run pauses while the caller is a window behind, so at most two windows are held."""
        if self.is_forked:
            return
        with self._lock:
            reader.limit = reader.consumed + reader.window
            if self._run is not None and reader.next >= reader.limit:
                self._run.pause()
            elif self._run is not None:
                self._run.resume()

    # For the thread of the present run's Client

    def _on_outputs(self, outputs: list[Output]) -> None:
        with self._delivering:
            if self._reader.ended:
                return
            error = outputs[-1].error
            if error is None:
                if outputs[0].seq == 0 and not self._is_repeatable:
                    self._note_capability()  # an engine that had just started may not have said
                self._pass_on(outputs)
                return
            self._pass_on(outputs[:-1])
            if self._pool.was_removed(self._client, error):
                error = engine_lost("the engine was removed")
            if isinstance(error, Unavailable) and error.fate is not None:
                self._failure = error
                self._owner.wake()
            else:
                self._fail(error)

    def _pass_on(self, outputs: list[Output]) -> None:
        if self._progress is not None:
            try:
                outputs = self._progress.take(outputs)
            except Error as mismatch:
                self._owner.metrics.add(MISMATCHES)
                logger.warning("request %r fails: %s", short_id(self.id), mismatch)
                self._fail(mismatch)
                return
        if not outputs:
            return
        if outputs[0].request_id != self.id:
            for output in outputs:
                output.request_id = self.id
        reader = self._reader
        last = outputs[-1]
        reader.next = last.seq + last.count
        if last.finish_reason is not None:
            self.leave(reader)
        reader.deliver(outputs, self)
        if reader.next >= reader.limit:
            self.make_room(reader)

    def _fail(self, error: Error) -> None:
        reader = self._reader
        if not reader.ended:
            reader.failure = error
            self.leave(reader)
            reader.deliver([Output(self.id, error=error, seq=reader.next, count=0)], self)

    def _should_hurry(self) -> bool:
        """Asked while the link is down. Waiting out the grace is best only if nothing else is."""
        try:
            return self._may_retry() and self._pool.best(CAPABILITY) is not None
        except Closed:
            return False

    # For the mover's thread

    def tend(self, now: float) -> bool:
        """Move it or end it, if it needs that. Returns whether it still waits for an engine."""
        if self._run is None:
            return False  # it has ended, or has not begun
        try:
            if self._reader.closed:
                self.leave(self._reader)
            elif self._given_up is not None:
                raise self._given_up
            elif self._failure is not None:
                return not self._move(self._failure, now)
        except Exception as error:
            with self._delivering:
                self._fail(as_error(error))
        return False

    def _move(self, failure: Error, now: float) -> bool:
        """Returns whether a new run has started. Raises if none ever will."""
        if self._wait_until is None:
            self._wait_until = now + self._patience_after(failure, now)
        client = self._pool.best(CAPABILITY if self._was_lost else None)
        if client is not None:
            self._failure = None
            try:
                run = self._start(client, now)
            except Error as error:
                if not self._pool.has_gone(client, error):
                    raise
                self._failure = failure  # nothing was sent, so it waits on
            else:
                self._wait_until = None
                self._adopt(run)
                if self._was_lost:
                    self._owner.metrics.add(RETRIES)
                    name = short_id(self.id)
                    logger.warning("request %r runs again at %s: %s", name, client.address, failure)
                return True
        if now >= self._wait_until:
            raise failure
        return False

    def _patience_after(self, failure: Error, now: float) -> float:
        """How long it may wait for another engine. Raises the failure if it may not move at all."""
        if failure.fate == "lost" and self._may_retry():
            self._was_lost = True
            self._retries_left -= 1
            self._refusals_left = len(self._pool.clients)
        elif failure.fate == "unstarted" and self._refusals_left:
            self._refusals_left -= 1
        else:
            raise failure
        if not self._was_lost:
            return 0  # like any new request, it needs an engine that is live now
        time_left = (self._pool.limits.total_timeout or math.inf) - (now - self._began_at)
        return min(self._pool.seconds(self._timeout), time_left)

    def _may_retry(self) -> bool:
        return self._is_repeatable and self._retries_left > 0

    # For whichever thread starts a run

    def _start(self, client: Client, now: float) -> Stream:
        request = self._request
        self._client = client
        if self._progress is None:
            return client.generate(request, timeout=self._run_timeout, on_outputs=self._on_outputs)
        seam = self._progress.start_again()
        if self._was_lost:
            said = list(self._progress.token_ids)
            request = replace(request, id=_id_of_run(self.id, self._runs), said=said)
        self._runs += 1
        return client.rerun(
            request,
            seam,
            self._run_timeout,
            self._on_outputs,
            hurry=self._should_hurry,
            spent=now - self._began_at,
        )

    def _adopt(self, run: Stream) -> None:
        """The run's outputs, and even its end, may have come already."""
        self._note_capability()
        with self._lock:
            self._run = run
        if self._reader.ended:
            self.leave(self._reader)
        elif self._failure is not None or self._given_up is not None:
            self._owner.wake()
        else:
            self.make_room(self._reader)

    def _note_capability(self) -> None:
        if self._progress is not None and self._client is not None:
            with contextlib.suppress(Closed):  # then the run is about to end with that error
                self._is_repeatable = CAPABILITY in self._client.vitals()["capabilities"]


def _id_of_run(request_id: str, number: int) -> str:
    """An id serves once, and an engine that thaws still remembers the last one.

    The mark goes in front, so that the choices of one call still look like one call's.
    """
    run_id = f"retry{number}-{request_id}"
    return run_id if len(run_id) <= ID_CHARS else new_id()
