"""A log of outputs for each request, a cursor in it for each reader, and one budget for them all.

Delivery has one mechanism: a reader is sent `log[sent:limit]`. A live reader, a slow one and a late
one are all just cursors. Replay is a cursor that `Dispatcher.attach` opens at an earlier row.

No socket, thread or clock. It is called with the time, and with `_lock` of the Server held.
"""

from __future__ import annotations

import math
import sys
from collections import OrderedDict
from itertools import takewhile
from typing import Any, Callable

from ... import errors
from ...errors import EngineError, Error, Expired, InvalidRequest, Overloaded, UnknownRequest
from ...limits import BATCH_BYTES, REMEMBERED_IDS, Limits
from ...messages import is_integer, short_id
from ...metrics import Metrics
from ...rows import Row, count_tokens, error_row, is_last
from .. import wire
from .request_queue import RequestQueue

# What Python spends beyond the text itself, in bytes.
ROW_OVERHEAD = 64
LOG_OVERHEAD = 1024

# Unread kept work is never evicted, so it stops growing instead. Each stage of it stops at its own
# share of the room, which leaves the later stages enough to finish.
SHARE_TO_SUBMIT = 3 / 4
SHARE_TO_START = 7 / 8
SHARE_TO_RUN = 1.0

EXPIRED = "fdcomm_results_expired_total"
EVICTED = "fdcomm_results_evicted_total"


class Log:
    """The outputs of one request, each encoded as a row. `rows[0]` is output number `first`."""

    # What each token touches. Side by side in the object, they miss the processor's cache less.
    __slots__ = ("__dict__", "cursors", "ending", "first", "is_owed", "rows", "saved", "size")

    def __init__(
        self, request_id: str, owner: object = None, keep: bool = False, meta: Any = None
    ) -> None:
        self.id = request_id
        self.group = request_id
        self.owner = owner  # who submitted it
        self.keep = keep  # it stays whole for late readers. Otherwise it is trimmed as it is read
        self.meta = meta  # the submitter's note to whoever attaches
        self.is_owed = False  # it is kept, unread and nowhere else, so it is never evicted
        self.is_command = False
        self.request = b""  # until it starts. As objects, token ids would take seven times the room
        self.began = 0.0
        self.rows: list[str] = []
        self.first = 0
        self.saved = sys.maxsize  # with a store, the rows from this one on wait for the disk
        self.size = LOG_OVERHEAD
        self.ending: wire.Fields | None = None  # a finish reason and usage, or an error
        self.cursors: list[Cursor] = []

    @property
    def end(self) -> int:
        return self.first + len(self.rows)

    @property
    def is_over(self) -> bool:
        """Whether readers may be told that it has ended."""
        return self.ending is not None and self.saved >= self.end

    def note(self, name: str) -> Any:
        """One of the two keys of `meta` that the protocol gives a meaning."""
        return self.meta.get(name) if isinstance(self.meta, dict) else None

    def choices(self) -> list[str]:
        """The ids CALL-0, CALL-1 and so on, if the submitter has said how many there are."""
        count = self.note("fdcomm_choices")
        if not is_integer(count, 2, REMEMBERED_IDS):
            return []
        call = self.id.rpartition("-")[0]
        return [f"{call}-{number}" for number in range(count)]


class Cursor:
    """One reader's place in a log."""

    # Every token touches it, and slots spare a miss of the processor's cache.
    __slots__ = ("key", "limit", "log", "peer_name", "quoted_key", "ready", "sent", "start")

    def __init__(
        self, peer_name: str, ready: dict[Cursor, None], key: str, log: Log, sent: int, limit: int
    ) -> None:
        self.peer_name = peer_name
        self.ready = ready  # that peer's, to which the cursor is added when it may have rows
        self.key = key
        self.quoted_key = wire.quote(key)
        self.log = log
        self.sent = sent  # the number of the next row to send
        self.start = sent  # and of the first row of the latest run
        self.limit = limit  # the number of the first row that the reader has no room for

    @property
    def is_at_end(self) -> bool:
        return self.log.is_over and self.sent >= self.log.end

    def take(self, aggregate: bool) -> str | None:
        """Move past the unsent rows that the window has room for, and return them as a run."""
        log = self.log
        start = self.sent
        stop = self.limit if self.limit < log.saved else log.saved
        if start >= stop:
            return None
        rows = log.rows[start - log.first : stop - log.first]
        self.start = start
        if len(rows) == 1:  # as a live stream has, step after step
            self.sent = start + 1
            return f"[{self.quoted_key},{start},{rows[0]}]"
        if not rows:
            return None
        while len(rows) > 1 and sum(map(len, rows)) > BATCH_BYTES:
            del rows[len(rows) // 2 :]
            self.ready[self] = None  # for the rest
        self.sent = start + len(rows)
        if aggregate and not log.note("fdcomm_unmerged"):
            rows = wire.merge_rows(rows)
        return f"[{self.quoted_key},{start},{','.join(rows)}]"


class ResultCache:
    def __init__(
        self, limits: Limits, metrics: Metrics, on_remove: Callable[[Log, Error], None]
    ) -> None:
        self._limits = limits
        self._largest_row = limits.message_bytes
        self._metrics = metrics
        self._on_remove = on_remove
        self.queue = RequestQueue()
        self.logs: dict[str, Log] = {}
        self.size = 0
        self._owed_size = 0
        self._expiries: OrderedDict[str, float] = OrderedDict()  # of kept results, soonest first
        self._spare: OrderedDict[str, Log] = OrderedDict()  # those that may go first, oldest first
        self._tombstones: OrderedDict[str, Error] = OrderedDict()  # why a request is gone

    def state_of(self, log: Log) -> str:
        if log.ending is None:
            return "running" if log.id in self.queue.running else "queued"
        if not log.is_over:
            return "running"
        return "failed" if "error" in log.ending else "finished"

    def list_requests(self, now: float) -> list[dict[str, Any]]:
        return [
            {
                "id": short_id(log.id),
                "state": self.state_of(log),
                "age": round(now - log.began, 3),
                "outputs": log.end,
            }
            for log in self.logs.values()
            if not log.is_command
        ]

    def why_missing(self, request_id: str) -> Error:
        if request_id in self._tombstones:
            return errors.copy_of(self._tombstones[request_id])
        why = "it was never submitted or resumable, or expired"
        return UnknownRequest(f"no result is kept for {request_id!r}: {why}")

    # A log's life

    def add(self, log: Log, now: float, message: bytes | None) -> None:
        """Open a log and queue its request's message. A command has none, so it always has room."""
        if log.id in self._tombstones:
            raise self.why_missing(log.id)
        if log.id in self.logs:
            raise InvalidRequest(
                f"request id {log.id!r} is already in use: an id serves once", "id"
            )
        if message is not None:
            log.request = message
            log.size += len(message)
            self._enqueue(log)
        self.insert(log, now)

    def _enqueue(self, log: Log) -> None:
        cache_bytes = self._limits.cache_bytes
        if log.keep:
            if not self.has_room_for_kept(SHARE_TO_SUBMIT, log.size):
                raise self.no_room_for_kept()
            log.is_owed = True
            self.queue.put(log.id, log.group, is_kept=True)
            return
        # Half is left for outputs, so that a flood of requests can't fail the running ones.
        if self.queue.size + log.size > (cache_bytes - self._owed_size) // 2:
            raise Overloaded(f"no room to queue the request: cache_bytes is {cache_bytes}")
        self.queue.put(log.id, log.group, is_kept=False, size=log.size)

    def insert(self, log: Log, now: float) -> None:
        size = log.size + _size_of(log.rows)
        log.size = 0
        log.began = now
        self.logs[log.id] = log
        self._grow(log, size)

    def set_request(self, log: Log, message: bytes) -> None:
        self._grow(log, len(message) - len(log.request))
        log.request = message

    def take(self) -> tuple[str, bytes] | None:
        """Start the next request. A kept one waits until there is room for it."""
        for is_kept, request_id in self.queue.heads().items():
            if not is_kept or self.has_room_for_kept(SHARE_TO_START):
                return self.start(self.logs[request_id])
        return None

    def start(self, log: Log) -> tuple[str, bytes]:
        """Its id and its message. From now on it counts as running."""
        message = log.request
        self.set_request(log, b"")
        self.queue.start(log.id)
        return log.id, message

    def append(self, log: Log, row: Row) -> None:
        """To a log that has no ending. It is stored as JSON, so the engine may reuse its lists."""
        try:
            encoded = wire.encode_row(row)
            if len(encoded) > self._largest_row:
                sizes = f"{len(encoded)} bytes: message_bytes is {self._largest_row}"
                raise errors.bad_output(f"an output has {sizes}")
        except Exception as error:
            self.queue.end(log.id, tell_engine=True)
            cause = errors.as_error(error)
            row = error_row(EngineError(f"an output can't be sent: {cause}", code=cause.code))
            encoded = wire.encode_row(row)
        if row[2] and is_last(row):
            if "error" in row[2] and count_tokens(wire.decode_row(encoded)):
                self._append_with_error(log, wire.decode_row(encoded))
                return
            self._finish(log, wire.from_json(encoded)[2])
        log.rows.append(encoded)
        cost = len(encoded) + ROW_OVERHEAD
        log.size += cost  # `_grow`, without the call that every token would pay for
        self.size += cost
        if log.is_owed:
            self._owed_size += cost

    def _append_with_error(self, log: Log, row: Row) -> None:
        """The reader gets the row's tokens first, and then the error alone."""
        text, token_ids, parts = row
        others = {name: parts[name] for name in parts.keys() - {"error", "finish_reason"}}
        self.append(log, (text, token_ids, others))
        self.append(log, error_row(parts["error"]))

    def _finish(self, log: Log, parts: wire.Fields) -> None:
        if "error" in parts:
            log.ending = {"error": parts["error"]}
        else:
            log.ending = {"finish_reason": parts["finish_reason"], "usage": parts.get("usage")}
        self.queue.end(log.id, tell_engine=False)
        if log.request:  # it never started
            self.set_request(log, b"")

    def keep(self, log: Log, now: float) -> None:
        """Hold a finished result for late readers, until it expires."""
        log.keep = True
        self._expiries[log.id] = now + self._limits.result_ttl

    def release(self, log: Log) -> None:
        """A finished result has been read, or is on disk. So it no longer has to stay."""
        if log.is_owed:
            self._owed_size -= log.size
            log.is_owed = False

    def spare(self, log: Log) -> None:
        """It is the first to go when room is needed."""
        self.release(log)
        self._spare[log.id] = log

    def trim(self, log: Log, first: int) -> None:
        """Forget the rows before this one."""
        if first > log.first:
            rows = log.rows[: first - log.first]
            del log.rows[: len(rows)]
            log.first += len(rows)
            self._grow(log, -_size_of(rows))

    def untrim(self, log: Log, rows: list[str]) -> None:
        """`rows` are all of its rows, from the store."""
        log.rows[:0] = rows[: log.first]
        self._grow(log, _size_of(rows[: log.first]))
        log.first = 0

    def remove(self, log: Log, reason: Error | None) -> None:
        """Forget a request. Without a reason it was read to its end, and nobody will ask again."""
        self.queue.end(log.id, tell_engine=True)
        log.request = b""
        del self.logs[log.id]
        self._grow(log, -log.size)
        self._expiries.pop(log.id, None)
        self._spare.pop(log.id, None)
        if reason is not None:
            self._tombstones[log.id] = reason
            if len(self._tombstones) > REMEMBERED_IDS:
                self._tombstones.popitem(last=False)
            self._on_remove(log, reason)

    # The bounds

    def _grow(self, log: Log, size: int) -> None:
        log.size += size
        self.size += size
        if log.is_owed:
            self._owed_size += size

    def has_room_for_kept(self, share: float, more: int = 0) -> bool:
        """Unread kept work has half of the budget, so that it can't starve the plain streams."""
        return self._owed_size + more <= share * self._limits.cache_bytes / 2

    def no_room_for_kept(self) -> Overloaded:
        budget = f"half of cache_bytes, {self._limits.cache_bytes}"
        return Overloaded(f"kept work fills {budget}: read or abort some, or raise the limit")

    def expire(self, now: float) -> None:
        """A result stays while it is being read, and until its call's last choice is due."""
        overdue = takewhile(lambda request_id: self._expiries[request_id] <= now, self._expiries)
        for log in [self.logs[request_id] for request_id in overdue]:
            choices = [each for each in log.choices() if each in self.logs]
            are_due = all(self._expiries.get(each, math.inf) <= now for each in choices)
            if are_due and not log.cursors:
                self._metrics.add(EXPIRED)
                self.remove(log, Expired(f"the result expired after {self._limits.result_ttl} s"))

    def make_room(self) -> None:
        """Come back under the budget: read results go first, then the stream with most unread."""
        while self.size > self._limits.cache_bytes:
            budget = f"cache_bytes is {self._limits.cache_bytes}"
            if self._spare:
                oldest = next(iter(self._spare.values()))
                self.remove(oldest, Expired(f"the result was evicted: {budget}"))
            elif self.size > self._owed_size:
                worst = max((log for log in self.logs.values() if not log.is_owed), key=self._blame)
                self.remove(worst, Overloaded(f"too much output was left unread: {budget}"))
            else:
                return  # the step that filled the room for kept work has gone beyond it
            self._metrics.add(EVICTED)

    def _blame(self, log: Log) -> tuple[bool, int, int]:
        """A log is large for a moment even if it is read at once, so size alone won't do."""
        wanted = max((cursor.limit for cursor in log.cursors), default=0)
        unwanted_rows = log.rows[max(wanted - log.first, 0) :]
        return log.id not in self.queue, _size_of(unwanted_rows), log.size


def _size_of(rows: list[str]) -> int:
    return sum(map(len, rows)) + ROW_OVERHEAD * len(rows)
