"""All the logs, from a request's submit to its last reader, and one budget of memory for them.

No socket, thread or clock. It is called with the time, and with `_lock` of the Server held.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from itertools import takewhile
from typing import Any, Callable

from ... import errors
from ...errors import EngineError, Error, Expired, InvalidRequest, Overloaded, UnknownRequest
from ...limits import REMEMBERED_IDS, Limits
from ...messages import short_id
from ...metrics import Metrics
from ...rows import Row, count_tokens, error_row, is_last
from .. import wire
from .log import Log
from .request_queue import RequestQueue

ROW_OVERHEAD = 64  # bytes that Python spends on a row, beyond its text

# Unread kept work is never evicted, so it stops growing instead. Each stage of it stops at its own
# share of the room, which leaves the later stages enough to finish.
SHARE_TO_SUBMIT = 3 / 4
SHARE_TO_START = 7 / 8
SHARE_TO_RUN = 1.0

EXPIRED = "fdcomm_results_expired_total"
EVICTED = "fdcomm_results_evicted_total"


class ResultCache:
    def __init__(
        self, limits: Limits, metrics: Metrics, on_remove: Callable[[Log, Error], None]
    ) -> None:
        self._limits = limits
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
            if len(encoded) > self._limits.message_bytes:
                sizes = f"{len(encoded)} bytes: message_bytes is {self._limits.message_bytes}"
                raise errors.bad_output(f"an output has {sizes}")
        except Exception as error:
            self.queue.end(log.id, tell_engine=True)
            cause = errors.as_error(error)
            row = error_row(EngineError(f"an output can't be sent: {cause}", code=cause.code))
            encoded = wire.encode_row(row)
        if row[2] and is_last(row):
            if "error" in row[2] and count_tokens(checked := wire.decode_row(encoded)):
                self._append_with_error(log, checked)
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
