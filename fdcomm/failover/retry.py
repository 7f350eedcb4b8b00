"""One request that may go from engine to engine, behind one `Stream`.

Each run is a stream of some Client, whose thread passes its outputs on. When a run fails in a way
that another engine might mend, that thread only makes a note, and the watcher's thread calls
`tend`. `_lock` is held for every delivery, so the two never deliver at once. The caller's thread
never takes it, as its callback may be waiting for that thread. The time is passed in.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import threading
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import Aborted, Closed, Error, Timeout, Unavailable, as_error, engine_lost
from ..limits import ID_CHARS
from ..messages import Output, Request, new_id, short_id
from ..transport.caller_side.client import Client
from ..transport.caller_side.stream import Callback, Reader, Stream
from ..transport.caller_side.timer import Timer
from .pool import Pool
from .progress import Progress
from .watcher import MISMATCHES, RETRIES, Watcher

logger = logging.getLogger(__name__)

CAPABILITY = "retries"


class Retry:
    def __init__(
        self,
        request: Request,
        meta: Any,
        timeout: float | None,
        on_outputs: Callback | None,
        retries: int,
        pool: Pool,
        watcher: Watcher,
    ) -> None:
        if retries and request.seed in (None, -1):  # a random seed, but the same for every run
            request = replace(request, seed=int.from_bytes(os.urandom(4), "big") // 2)
        self.id = request.id
        self._request: Request | None = request  # until it is sure not to be sent again
        self._meta = meta
        self._timeout = timeout
        # As with a Client, an iterator times its own waits. A callback's are timed by each run.
        self._run_timeout = math.inf if on_outputs is None else timeout
        timer = Timer(pool.seconds(timeout), pool.limits.total_timeout)
        self._reader = Reader(request.id, pool.limits.window, 0, None, timer, on_outputs)
        self._pool = pool
        self._watcher = watcher
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._progress = Progress() if retries else None
        self._retries_left = retries
        self._refusals_left = len(pool.clients)
        self._was_lost = False  # so it may have run, and any further run is a retry
        self._is_aborted = False
        self._ends_at = math.inf
        self._wait_until: float | None = None  # while it waits for an engine

        # The present run
        self._number = 0
        self._client: Client | None = None
        self._run: Stream | None = None
        self._is_repeatable = False  # its engine has the capability
        self._failure: Error | None = None  # for `tend` to deal with

    # For the caller's thread

    @property
    def is_forked(self) -> bool:
        return self._pid != os.getpid()

    def begin(self, now: float) -> Stream:
        self._ends_at = now + (self._pool.limits.total_timeout or math.inf)
        try:
            self._pool.start(self._start, self._timeout)
            self._watcher.add(self)
        except BaseException:
            self.leave(self._reader)
            raise
        if self._failure is not None or self._reader.ended:  # before the watcher knew of it
            self._watcher.wake()
        return Stream(self._reader, self)

    def abort(self) -> bool:
        """Returns whether it was still open."""
        was_open = not self._reader.ended
        self._is_aborted = True
        self._watcher.wake()
        return was_open

    def leave(self, reader: Reader) -> None:
        """The caller has closed the stream, or it has ended."""
        if self.is_forked:
            return
        reader.ended = True  # first: `_start` looks at it after it has set the run
        run = self._run
        self._run = None
        if run is not None:
            run.close()
        self._watcher.forget(self)

    def make_room(self, reader: Reader) -> None:
        """The run goes on once the caller is less than a window behind."""
        limit = reader.consumed + reader.window
        reader.limit = limit
        run = self._run
        if run is not None and reader.next < limit:
            run.resume()

    # For the thread of the present run's Client

    def _on_outputs(self, number: int, outputs: list[Output]) -> None:
        with self._lock:
            if number != self._number or self._reader.ended:
                return
            error = outputs[-1].error
            if error is None:
                if outputs[0].seq == 0:
                    self._on_first_output()
                self._pass_on(outputs)
                return
            self._pass_on(outputs[:-1])
            if self._pool.was_removed(self._client, error):
                error = engine_lost("the engine was removed")
            if isinstance(error, Unavailable) and error.request_state is not None:
                self._give_up_run(error)
                self._watcher.wake()
            else:
                self._fail(error)

    def _on_first_output(self) -> None:
        self._note_capability()  # an engine that had just started may not have said
        if not self._may_retry():
            self._request = None  # a prompt can be large

    def _pass_on(self, outputs: list[Output]) -> None:
        if self._progress is not None:
            try:
                outputs = self._progress.take(outputs)
            except Error as mismatch:
                self._watcher.metrics.add(MISMATCHES)
                logger.warning("request %r fails: %s", short_id(self.id), mismatch)
                self._fail(mismatch)
                return
        if not outputs:
            return
        if self._was_lost:  # so this run has an id of its own
            for output in outputs:
                output.request_id = self.id
        reader = self._reader
        last = outputs[-1]
        reader.next = last.seq + last.count
        if last.finish_reason is not None:
            self.leave(reader)
        reader.deliver(outputs, self)
        if reader.next >= reader.limit:
            self._pause()

    def _pause(self) -> None:
        """So a slow caller holds two windows at most: the stream's own, and the run's."""
        run = self._run
        if run is not None:
            run.pause()
            self.make_room(self._reader)  # the caller may have caught up just now

    def _give_up_run(self, failure: Error) -> None:
        self._number += 1  # whatever the run still delivers is dropped
        self._failure = failure

    def _fail(self, error: Error) -> None:
        reader = self._reader
        if not reader.ended:
            reader.failure = error
            self.leave(reader)
            reader.deliver([Output(self.id, error=error, seq=reader.next, count=0)], self)

    # For the watcher's thread

    def tend(self, now: float) -> bool:
        """Move it or end it, if it needs that. Returns whether it still waits for an engine."""
        if self._reader.closed or self._reader.ended:  # a dropped stream only leaves a mark
            self.leave(self._reader)
            return False
        try:
            if self._is_aborted:
                raise Aborted("the request was aborted")
            if now >= self._ends_at:  # each run counts only its own time
                seconds = self._pool.limits.total_timeout
                raise Timeout(f"the request took too long: total_timeout is {seconds} s")
            if self._client in self._pool.unlinked:
                self._leave_the_engine(self._client)
            return self._failure is not None and not self._move(self._failure, now)
        except Exception as error:
            with self._lock:
                self._fail(as_error(error))
            return False

    def _leave_the_engine(self, client: Client) -> None:
        """While its link is down, it waits out the grace only if no other engine can take over."""
        with self._lock:
            if self._failure is not None or not self._may_retry():
                return
            if self._pool.look_at(client)["linked"] or self._pool.best(CAPABILITY) is None:
                return
            self._give_up_run(engine_lost("the link to its engine is down"))
        run = self._run
        if run is not None:
            run.close()

    def _move(self, failure: Error, now: float) -> bool:
        """Returns whether a new run has started. Raises if none ever will."""
        if self._wait_until is None:
            self._wait_until = now + self._patience_after(failure)
        client = self._pool.best(CAPABILITY if self._was_lost else None)
        if client is not None:
            self._failure = None
            try:
                self._start(client)
            except Error as error:
                if not self._pool.has_gone(client, error):
                    raise
                self._failure = failure  # nothing was sent, so it waits on
            else:
                self._wait_until = None
                if self._was_lost:
                    self._watcher.metrics.add(RETRIES)
                    name = short_id(self.id)
                    logger.warning("request %r runs again at %s: %s", name, client.address, failure)
                return True
        if now >= self._wait_until:
            raise failure
        return False

    def _patience_after(self, failure: Error) -> float:
        """How long it may wait for another engine. Raises the failure if it may not move at all."""
        if self._request is None:
            raise failure
        if failure.request_state == "lost" and self._may_retry():
            self._was_lost = True
            self._retries_left -= 1
            self._refusals_left = len(self._pool.clients)
        elif failure.request_state == "unstarted" and self._refusals_left:
            self._refusals_left -= 1
        else:
            raise failure
        # One that never ran is like any new request, which needs an engine that is live now.
        return self._pool.seconds(self._timeout) if self._was_lost else 0

    # For whichever thread starts a run

    def _start(self, client: Client) -> None:
        request = self._request
        assert request is not None
        meta = self._meta
        if self._was_lost and self._progress is not None:
            said = self._progress.start_again()
            request = replace(request, id=_id_of_run(self.id, self._number), said=said)
            meta = {"fdcomm_unmerged": True}  # so that it can skip exactly what the caller has
        self._client = client
        self._is_repeatable = False
        on_outputs = partial(self._on_outputs, self._number)
        run = client.generate(request, timeout=self._run_timeout, meta=meta, on_outputs=on_outputs)
        self._run = run
        # The run's outputs, and even its end, may have come already.
        self._note_capability()
        if self._reader.ended:
            self.leave(self._reader)
        elif self._reader.next >= self._reader.limit:
            self._pause()

    def _note_capability(self) -> None:
        if self._retries_left and self._client is not None:
            with contextlib.suppress(Closed):  # then the run is about to end with that error
                if CAPABILITY in self._client.vitals()["capabilities"]:
                    self._is_repeatable = True

    def _may_retry(self) -> bool:
        return self._is_repeatable and self._retries_left > 0


def _id_of_run(request_id: str, number: int) -> str:
    """An id serves once, and an engine that thaws still remembers the last one."""
    run_id = f"retry{number}-{request_id}"
    return run_id if len(run_id) <= ID_CHARS else new_id()
