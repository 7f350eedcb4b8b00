"""One request that may go from engine to engine, behind one `Stream`.

Each run is a stream of some Client, whose thread passes its outputs on. When a run is refused or
lost, that thread only makes a note, and the watcher's thread calls `tend`. `_lock` is held for
every delivery, so the two never deliver at once. The caller's thread never takes it, as its
callback may be waiting for that thread. The time is passed in.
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

from ..errors import Aborted, Closed, Error, Unavailable, as_error, engine_lost
from ..limits import ID_CHARS
from ..messages import Request, new_id, short_id
from ..rows import NUMBER_BYTES, Row, count_outputs, ending_alone, is_last
from ..transport.caller_side.client import Client, seconds_of
from ..transport.caller_side.rounds import Round
from ..transport.caller_side.stream import Callback, Reader, Stream, TakesRows
from ..transport.caller_side.timer import Timer
from .pool import name_for_retries
from .progress import Progress, new_seed
from .watcher import MISMATCHES, RETRIES, Watcher

logger = logging.getLogger(__name__)


class Retry:
    def __init__(
        self,
        request: Request,
        meta: Any,
        timeout: float | None,
        on_outputs: Callback | None,
        watcher: Watcher,
    ) -> None:
        self._watcher = watcher
        self._pool = watcher.pool
        self._progress = None
        if watcher.retries:
            self._progress = Progress()
            self._size = len(repr(request)) + NUMBER_BYTES * len(request.prompt_token_ids or ())
            if request.seed is None:
                request = replace(request, seed=new_seed())
        self.id = request.id
        self._request: Request | None = request  # until it is sure not to be sent again
        self._meta = meta
        limits = self._pool.limits
        self._timeout = seconds_of(timeout, limits)
        timer = Timer(self._timeout, limits.total_timeout)
        self._reader = Reader(request.id, limits.window, 0, None, timer, on_outputs)
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._losses = 0  # after one, it may have run, and any further run is a retry
        self._refusals = 0
        self._has_begun = False
        self._is_aborted = False

        # The present run
        self._number = 0
        self._client: Client | None = None
        self._run: Stream | None = None
        self._is_silent = True  # it has had no output yet
        self._model: str | None = None  # of its engine, if that allows retries
        self._failure: Error | None = None  # from then until the next run
        self._wait_until: float | None = None

    # For the caller's thread

    @property
    def is_forked(self) -> bool:
        return self._pid != os.getpid()

    def begin(self, timeout: float | None) -> Stream:
        assert self._request is not None
        try:
            # Any other needs no watching, unless it is refused. An iterator may just be dropped.
            if self._watcher.retries or self._reader.callback is None:
                self._watcher.add(self)
            self._pool.start(self._request, self._start, timeout)
        except BaseException:
            self.leave(self._reader)
            raise
        self._has_begun = True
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
        self._request = None
        run = self._run
        self._run = None
        if run is not None:
            run.close()
        self._watcher.forget(self)

    def move_window(self, reader: Reader) -> None:
        """The run goes on once the caller is less than a window behind."""
        reader.move_limit()
        run = self._run
        if run is not None and reader.next < reader.limit:
            run.resume()

    # For the thread of the present run's Client

    def _on_rows(self, number: int, rows: list[Row], round_: Round) -> None:
        with self._lock:
            if number != self._number or self._reader.ended:
                return
            error = rows[-1][2].get("error")
            if error is None:
                if self._is_silent:
                    self._is_silent = False
                    self._keep_or_drop_prompt()
                self._pass_on(rows, round_)
                return
            self._pass_on(rows[:-1], round_)
            if self._pool.was_removed(self._client, error):
                error = engine_lost("the engine was removed")
            self._give_up_run(error)

    def _keep_or_drop_prompt(self) -> None:
        self._note_capability()  # an engine that had just started may not have said
        if not self._may_retry():
            self._request = None
        elif not self._watcher.hold(self, self._size):
            logger.warning("request %r has no retries: bodies_bytes is full", short_id(self.id))
            self._request = None

    def _pass_on(self, rows: list[Row], round_: Round) -> None:
        if self._progress is not None:
            try:
                rows = self._progress.take(rows)
            except Error as mismatch:
                self._watcher.metrics.add(MISMATCHES)
                logger.warning("request %r fails: %s", short_id(self.id), mismatch)
                self._fail(mismatch)
                return
        if not rows:
            return
        reader = self._reader
        for row in rows:
            reader.next += count_outputs(row)
        if is_last(rows[-1]):
            self.leave(reader)
        reader.deliver(rows, self, round_)
        if reader.next >= reader.limit:
            self._pause()

    def _pause(self) -> None:
        """So a slow caller holds two windows at most: the stream's own, and the run's."""
        run = self._run
        if run is not None:
            run.pause()
            self.move_window(self._reader)  # the caller may have caught up just now

    def _give_up_run(self, failure: Error) -> None:
        """The request ends too, unless another engine may have it."""
        can_move = isinstance(failure, Unavailable) and self._request is not None
        state = failure.request_state if can_move else None
        if state == "lost" and self._may_retry():
            self._losses += 1
            self._refusals = 0
        elif state == "unstarted" and self._refusals < len(self._pool.clients):
            self._refusals += 1
        else:
            self._fail(failure)
            return
        self._number += 1  # whatever the run still delivers is dropped
        self._wait_until = None
        self._failure = failure
        try:
            self._watcher.add(self)
            self._watcher.wake()
        except Error:  # its thread can't start
            self._fail(failure)

    def _fail(self, error: Error) -> None:
        reader = self._reader
        if not reader.ended:
            reader.failure = error
            self.leave(reader)
            with Round() as round_:
                reader.deliver([ending_alone(error=error)], self, round_)

    # For the watcher's thread

    def tend(self, now: float) -> bool:
        """Move it or end it, if it needs that. Returns whether it still waits for an engine."""
        if self._reader.closed or self._reader.ended:  # a dropped stream only leaves a mark
            self.leave(self._reader)
            return False
        if not self._has_begun:
            return self._failure is not None
        try:
            if self._is_aborted:
                raise Aborted("the request was aborted")
            if expiry := self._reader.timer.total_expiry():  # each run counts only its own time
                raise expiry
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
            is_linked = self._pool.look_at(client)["linked"]
            if is_linked or self._pool.best(self._request, self._model) is None:
                return
            self._give_up_run(engine_lost("the link to its engine is down"))
        run = self._run
        if run is not None:
            run.close()

    def _move(self, failure: Error, now: float) -> bool:
        """Returns whether a new run has started. Raises if none ever will."""
        # One that never ran is like any new request, which needs an engine that is live now.
        wait_until = self._wait_until or now + (self._timeout if self._losses else 0)
        self._wait_until = wait_until
        is_a_retry = self._losses > 0
        client = self._pool.best(self._request, self._model if is_a_retry else None)
        if client is not None:
            self._failure = None
            try:
                self._start(client)
            except Error as error:
                if not self._pool.has_gone(client, error):
                    raise
                self._failure = failure  # nothing was sent, so it waits on
            else:
                if is_a_retry:
                    self._watcher.metrics.add(RETRIES)
                    name = short_id(self.id)
                    logger.warning("request %r runs again at %s: %s", name, client.address, failure)
                return True
        if now >= wait_until:
            raise failure
        return False

    # For whichever thread starts a run

    def _start(self, client: Client) -> None:
        request = self._request
        if request is None:
            raise Aborted("the stream was closed")
        meta = self._meta
        if self._losses and self._progress is not None:
            said = self._progress.start_again()
            # An id serves once, and an engine that thaws still remembers the last one.
            run_id = f"retry{self._number}-{self.id}"
            run_id = run_id if len(run_id) <= ID_CHARS else new_id()
            request = replace(request, id=run_id, said=said)
            meta = {"fdcomm_unmerged": True}  # so that it can skip exactly what the caller has
        else:
            self._model = None
        self._client = client
        self._is_silent = True
        # As with a Client, an iterator times its own waits. A callback's are timed by each run.
        timeout = math.inf if self._reader.callback is None else self._timeout
        on_outputs = TakesRows(partial(self._on_rows, self._number))
        self._run = client.generate(request, timeout=timeout, meta=meta, on_outputs=on_outputs)
        # The run's outputs, and even its end, may have come already.
        self._note_capability()
        if self._reader.ended:
            self.leave(self._reader)
        elif self._reader.next >= self._reader.limit:
            self._pause()

    def _note_capability(self) -> None:
        if self._watcher.retries and self._client is not None:
            with contextlib.suppress(Closed):  # then the run is about to end with that error
                self._model = name_for_retries(self._client.vitals()) or self._model

    def _may_retry(self) -> bool:
        has_retries = self._losses < self._watcher.retries
        return has_retries and self._model is not None and self._request is not None
