"""A Dispatcher that saves its own engine's kept work.

Each thing is on disk before anybody hears of it: a request before it is acknowledged, a run before
it starts, and an output before it is sent.

The Server calls the first half of the class with its lock held, and that half only posts jobs. The
store's thread does them, in the second half, and takes the lock whenever it looks at memory.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from functools import partial
from typing import Any, Callable, NamedTuple

from ..errors import Error, Overloaded, as_error, engine_lost
from ..rows import Row, Step
from ..transport.engine_side.cache import SHARE_TO_RUN, SHARE_TO_START, SHARE_TO_SUBMIT
from ..transport.engine_side.dispatcher import REFUSED, Dispatcher
from ..transport.engine_side.log import Log
from ..transport.engine_side.peer import Peer
from .entry import Entry
from .folder import Folder
from .progress import CAPABILITY

START_WAIT = 0.05  # seconds that the engine waits for the store to count a run


class Submit(NamedTuple):
    entry: Entry
    message: bytes
    peer: Peer
    key: str
    limit: int


class Owner(Dispatcher):
    def __init__(
        self,
        directory: str | os.PathLike[str],
        lock: threading.Condition,
        now: Callable[[], float],
        *arguments: Any,
    ) -> None:
        super().__init__(*arguments)
        self.has_store = True
        self._lock = lock
        self._now = now
        self.folder = Folder(directory, self.epoch, self._limits, self.metrics)
        self.has_work = threading.Event()
        self._jobs: deque[Callable[[], object]] = deque()  # each is for a log or an asked stream
        self._asked: set[tuple[Peer, str]] = set()  # the streams that wait for a job
        self._unwritten: list[Submit] = []
        self._entries: dict[str, Entry] = {}
        self._active: dict[str, Entry] = {}  # those that may have something to save
        self._copies: set[Log] = set()  # of finished results, for as long as they have readers
        self._is_counting = False  # a job is counting the run that is to start next
        self._counted: Entry | None = None
        # After a fault, the next try waits for the next sweep.
        self._can_save = True
        self._refused_share = 0.0  # of the store's room, for a start

    # Under the lock

    def _post(self, job: Callable[[], object]) -> None:
        self._jobs.append(job)
        self.has_work.set()

    def acknowledge(self, peer: Peer, key: str, log: Log, limit: int) -> None:
        if log.is_owed and log.id not in self._entries:
            log.saved = 0
            self._entries[log.id] = Entry(log)
            self._asked.add((peer, key))
            self._unwritten.append(Submit(self._entries[log.id], log.request, peer, key, limit))
            self._post(self._write)
        elif log.keep and key not in peer.cursors:
            self.attach(peer, key, 0, limit)  # which waits for the store, and reloads from it
        else:
            super().acknowledge(peer, key, log, limit)

    def drop(self, peer: Peer, key: str, reason: Error | None) -> None:
        self._asked.discard((peer, key))
        super().drop(peer, key, reason)

    def _is_waiting(self, peer: Peer, key: str) -> bool:
        """Whether the stream still wants its answer, which it gets only once."""
        is_asked = (peer, key) in self._asked
        self._asked.discard((peer, key))
        return is_asked and self.peers.get(peer.name) is peer

    def take(self) -> tuple[str, bytes] | None:
        if not self._entries:
            return super().take()
        is_kept_turn = next(iter(self.queue.heads()), False)
        may_count = not (self._is_counting or self._counted)
        if is_kept_turn and may_count and (entry := self._next_to_start()):
            self._is_counting = True
            self._jobs.appendleft(partial(self._count_run, entry))
            self.has_work.set()
            self._lock.wait_for(lambda: not self._is_counting, START_WAIT)
        entry, self._counted = self._counted, None
        if entry is not None and entry.log.request:  # or else it has ended meanwhile
            return self.cache.start(entry.log)
        plain = self.queue.heads().get(False)
        return None if plain is None else self.cache.start(self.cache.logs[plain])

    def _next_to_start(self) -> Entry | None:
        """When the engine is stopping or short of room, only one that somebody waits for."""
        head = self._entries[self.queue.heads()[True]]
        if not (self.is_stopping or self.draining) and self._has_room(SHARE_TO_START):
            return head if head.number else None
        if self._has_room(SHARE_TO_RUN):
            for peer in self.peers.values():
                for cursor in peer.cursors.values():
                    if cursor.limit and cursor.log.keep and cursor.log.id in self.queue:
                        return self._entries[cursor.log.id]
        return None

    def _has_room(self, share: float) -> bool:
        return share > self._refused_share and self.cache.has_room_for_kept(share)

    def may_go_on(self) -> bool:
        """Memory can drop what is saved, so only a store that falls far behind stops them."""
        if super().may_go_on():
            return True
        logs = [entry.log for entry in self._active.values()]
        unsaved = sum(len(row) for log in logs for row in log.rows[log.saved - log.first :])
        return unsaved < self._limits.cache_bytes // 64  # as strings, up to eight times that

    def is_drained(self) -> bool:
        return not (self.queue.running or self._asked or self.has_readers())

    def publish(self, step: Step, now: float) -> None:
        if self._active:
            step = [each for each in step if self._is_news(*each, now)]
            self.has_work.set()
        super().publish(step, now)

    def _is_news(self, request_id: str, row: Row, now: float) -> bool:
        """False for one that is saved already, and for the end of a run that will be repeated."""
        entry = self._active.get(request_id)
        if entry is None or (entry.progress is None and "error" not in row[2]):
            return True
        if request_id not in self.queue.running:
            return True
        state = getattr(row[2].get("error"), "request_state", None)
        if state == "unstarted" or (state == "lost" and CAPABILITY in self.capabilities):
            self._put_back(entry, is_free=state == "unstarted" or self.draining)
            return False
        if entry.progress is None:
            return True
        try:
            entry.skip(row)
        except Exception as error:
            self.stop([entry.log.id], as_error(error), now)
        return False

    def _put_back(self, entry: Entry, is_free: bool) -> None:
        log = entry.log
        self.queue.end(log.id, tell_engine=False)
        self.queue.put(log.id, log.group, is_kept=True)
        if is_free:
            self._post(lambda: self.folder.open().set_runs(entry.number, entry.runs))
        else:
            entry.runs += 1
        self.turn_readers_away(log, engine_lost("the engine stopped: resume once it is back"))

    def keep(self, log: Log, now: float) -> None:
        self._active[log.id] = self._entries[log.id]  # it may have ended in the queue
        self.has_work.set()

    def _trim(self, entry: Entry) -> None:
        """Drop the rows that are saved and sent. A result must still fit, as it is read whole."""
        log = entry.log
        size = log.size + entry.trimmed_size
        has_room = self.cache.has_room_for_kept(SHARE_TO_START)  # if not, slow readers must reload
        readers = [cursor for cursor in log.cursors if has_room or cursor.sent < cursor.limit]
        self.cache.trim(log, min([log.saved, *[cursor.sent for cursor in readers]]))
        entry.trimmed_size = size - log.size
        if size > self._limits.cache_bytes / 2:
            error = Overloaded(
                f"the result outgrew half of cache_bytes, {self._limits.cache_bytes}"
            )
            self.stop([log.id], error, self._now())

    def _hold_as_copy(self, log: Log) -> None:
        self._copies.add(log)
        self.cache.release(log)

    def _disown(self, request_id: str) -> None:
        self._entries.pop(request_id, None)
        self._active.pop(request_id, None)

    def _forget(self, request_id: str) -> None:
        """It is no longer in the store."""
        self._disown(request_id)
        self.abort(request_id)

    # The store's thread

    def work(self) -> None:
        for _ in range(len(self._jobs)):
            with contextlib.suppress(Error):  # its client has been told, or nobody needs to be
                self._jobs.popleft()()
        if self._can_save:
            self._save()
        with self._lock:
            for log in [log for log in self._copies if not log.cursors]:
                self._copies.remove(log)
                if self.cache.logs.get(log.id) is log:
                    self.cache.remove(log, None)
            if not self.cache.has_room_for_kept(SHARE_TO_SUBMIT / 2):
                for entry in self._entries.values():
                    self._trim(entry)

    def _write(self) -> None:
        """All the submits that are waiting, in one transaction."""
        with self._lock:
            submits, self._unwritten = self._unwritten, []
        if not submits:
            return
        try:
            answers = self.folder.open().add([(each.entry.log, each.message) for each in submits])
        except Error as error:
            answers = [error for _ in submits]
        with self._lock:
            for (entry, _, peer, key, limit), answer in zip(submits, answers):
                log = entry.log
                is_waiting = self._is_waiting(peer, key)
                if isinstance(answer, int):
                    entry.number = answer
                    self.cache.set_request(log, b"")
                    if is_waiting:
                        super().acknowledge(peer, key, log, limit)
                    continue
                self.metrics.add(REFUSED)
                if self._entries.get(log.id) is entry:
                    self._disown(log.id)
                    self.cache.remove(log, None)
                if is_waiting:
                    peer.refuse(key, answer)

    def _count_run(self, entry: Entry) -> None:
        try:
            self._make_ready(entry)
        except Error as error:
            with self._lock:
                self.stop([entry.log.id], error, self._now())
        finally:
            with self._lock:
                self._is_counting = False
                self._lock.notify_all()

    def _make_ready(self, entry: Entry) -> None:
        """Raises if the request is to end instead."""
        log = entry.log
        runs = entry.runs_with_the_next(is_repeatable=CAPABILITY in self.capabilities)
        share = SHARE_TO_RUN if log.cursors else SHARE_TO_START
        try:
            found = self.folder.open().begin(entry.number, runs, share)
            self._reload(entry)
        except Error:  # it waits in the queue until there is room
            self._refused_share = share
            return
        message = None if found is None else entry.prepare_run(*found)
        with self._lock:
            if message is None:
                self._forget(log.id)
            elif log.id in self.queue:
                self.cache.set_request(log, message)
                self._active[log.id] = entry
                self._counted = entry

    def _reload(self, entry: Entry) -> None:
        if entry.log.first:
            rows = self.folder.open().rows_of(entry.number)
            with self._lock:
                self.cache.untrim(entry.log, rows)
                entry.trimmed_size = 0

    def _save(self) -> None:
        due = []
        news = {}
        ended = {}
        with self._lock:
            for entry in self._active.values():
                log = entry.log
                rows = log.rows[log.saved - log.first :]
                if not (rows and entry.number):
                    continue
                due.append((entry, log.end))
                if log.ending is None:
                    news[entry.number] = "\n".join([str(log.saved), *rows])
                else:
                    ended[entry.number] = log
        if not due:
            return
        try:
            gone, no_room = self.folder.open().save(news, ended)
        except Error as error:  # they go on in memory, but nobody may wait for them
            self._can_save = False
            with self._lock:
                for entry, _ in due:
                    self.turn_readers_away(entry.log, error)
            raise
        with self._lock:
            for entry, saved in due:
                log = entry.log
                if entry.number in gone:
                    self._forget(log.id)
                    continue
                log.saved = saved
                for cursor in log.cursors:
                    cursor.ready[cursor] = None
                if entry.number in ended:
                    self._disown(log.id)
                    self._hold_as_copy(log)
            if no_room is not None:
                self.stop_kept(no_room, self._now())
