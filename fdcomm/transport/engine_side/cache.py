"""A log of outputs for each request, a cursor in it for each reader, and one budget for them all.

Delivery has one mechanism: a reader is sent `log[sent:limit]`. A live reader, a slow one and a late
one are all just cursors. Replay is a cursor that `Dispatcher.attach` opens at an earlier row.

No socket, thread or clock. It is called with the time, and with `_lock` of the Server held.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import replace
from itertools import takewhile
from typing import Any, Callable, Protocol, Tuple

from ... import errors
from ...errors import EngineError, Error, Expired, InvalidRequest, Overloaded, UnknownRequest
from ...limits import BATCH_BYTES, REMEMBERED_IDS, Limits
from ...messages import Output, count_tokens, short_id
from ...metrics import Metrics
from .. import wire
from .request_queue import RequestQueue

# What Python spends beyond the text itself, in bytes.
ROW_OVERHEAD = 64
LOG_OVERHEAD = 1024

EXPIRED = "fdcomm_results_expired_total"
EVICTED = "fdcomm_results_evicted_total"


class Log:
    """The outputs of one request, each encoded as a row. `rows[0]` is output number `first`."""

    # Every token touches it, and slots spare a miss of the processor's cache.
    __slots__ = (
        "began",
        "cursors",
        "ending",
        "first",
        "group",
        "id",
        "is_command",
        "keep",
        "meta",
        "owner",
        "rows",
        "size",
        "was_read",
    )

    def __init__(
        self, request_id: str, owner: object = None, keep: bool = False, meta: Any = None
    ) -> None:
        self.id = request_id
        self.group = request_id
        self.owner = owner  # who submitted it
        self.keep = keep  # it stays whole for late readers. Otherwise it is trimmed as it is read
        self.meta = meta  # the submitter's note to whoever attaches
        self.is_command = False
        self.began = 0.0
        self.rows: list[str] = []
        self.first = 0
        self.size = LOG_OVERHEAD
        self.ending: wire.Fields | None = None  # a finish reason and usage, or an error
        self.cursors: list[Cursor] = []
        self.was_read = False  # some reader has been sent all of it

    @property
    def end(self) -> int:
        return self.first + len(self.rows)

    def note(self, name: str) -> Any:
        """One of the two keys of `meta` that the protocol gives a meaning."""
        return self.meta.get(name) if isinstance(self.meta, dict) else None


# Consecutive outputs as JSON, the cursor that took them, and the number of the first.
Run = Tuple[str, "Cursor", int]


class Cursor:
    """One reader's place in a log."""

    # Every token touches it, and slots spare a miss of the processor's cache.
    __slots__ = ("key", "limit", "log", "peer_name", "quoted_key", "sent")

    def __init__(self, peer_name: str, key: str, log: Log, sent: int, limit: int) -> None:
        self.peer_name = peer_name
        self.key = key
        self.quoted_key = wire.quote(key)
        self.log = log
        self.sent = sent  # the number of the next row to send
        self.limit = limit  # the number of the first row that the reader has no room for

    @property
    def is_at_end(self) -> bool:
        return self.log.ending is not None and self.sent >= self.log.end

    def take(self, aggregate: bool) -> Run | None:
        """Move past the unsent rows that the window has room for, and return them."""
        log = self.log
        start = self.sent
        if start >= self.limit:
            return None
        rows = log.rows[start - log.first : self.limit - log.first]
        if not rows:
            return None
        while len(rows) > 1 and sum(map(len, rows)) > BATCH_BYTES:
            del rows[len(rows) // 2 :]
        self.sent += len(rows)
        if aggregate and len(rows) > 1 and not log.note("fdcomm_unmerged"):
            rows = wire.merge_rows(rows)
        return f"[{self.quoted_key},{start},{','.join(rows)}]", self, start


class Store(Protocol):
    """Where finished kept results outlive the process. Only `load` may block."""

    def save(self, log: Log) -> None: ...
    def delete(self, request_id: str) -> None: ...
    def load(self, request_id: str) -> tuple[Log, float] | None: ...
    def close(self) -> None: ...


class ResultCache:
    def __init__(
        self, limits: Limits, metrics: Metrics, on_remove: Callable[[Log, Error], None]
    ) -> None:
        self._limits = limits
        self._metrics = metrics
        self._on_remove = on_remove
        self.queue = RequestQueue(limits.cache_bytes)  # it shares the budget
        self.store: Store | None = None
        self.logs: dict[str, Log] = {}
        self._logs_size = 0
        self._expiries: OrderedDict[str, float] = OrderedDict()  # of kept results, soonest first
        self._tombstones: OrderedDict[str, Error] = OrderedDict()  # why a request is gone

    @property
    def size(self) -> int:
        return self._logs_size + self.queue.size

    def knows(self, request_id: str) -> bool:
        return request_id in self.logs or request_id in self._tombstones

    def state_of(self, log: Log) -> str:
        if log.ending is not None:
            return "failed" if "error" in log.ending else "finished"
        return "queued" if log.id in self.queue else "running"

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
            self.queue.put(log.id, log.group, message, log.size)
        log.began = now
        self.logs[log.id] = log
        self._logs_size += log.size

    def append(self, log: Log, output: Output, now: float) -> None:
        """Only the output's row is stored, so the engine may go on changing its own objects."""
        if log.ending is not None:
            return
        try:
            if output.error is not None and count_tokens(output):  # the reader gets those first
                self.append(log, replace(output, error=None, finish_reason=None), now)
                self.append(log, Output(log.id, error=output.error), now)
                return
            row = wire.encode_row(output)
            largest = self._limits.message_bytes
            if len(row) > largest:
                raise errors.bad_output(
                    f"an output has {len(row)} bytes: message_bytes is {largest}"
                )
        except Exception as error:
            self.queue.end(log.id, tell_engine=True)
            cause = errors.as_error(error)
            failure = EngineError(f"an output can't be sent: {cause}", code=cause.code)
            output = Output(log.id, error=failure)
            row = wire.encode_row(output)
        log.rows.append(row)
        cost = len(row) + ROW_OVERHEAD
        log.size += cost
        self._logs_size += cost
        if output.finish_reason is not None or output.error is not None:
            self._finish(log, wire.from_json(row)[2], now)

    def _finish(self, log: Log, parts: wire.Fields, now: float) -> None:
        if "error" in parts:
            log.ending = {"error": parts["error"]}
        else:
            log.ending = {"finish_reason": parts["finish_reason"], "usage": parts.get("usage")}
        self.queue.end(log.id, tell_engine=False)
        if log.is_command:
            return
        if log.keep:
            self.keep(log, now)

    def keep(self, log: Log, now: float) -> None:
        """Hold a finished result for late readers, until it expires."""
        log.keep = True
        self._expiries[log.id] = now + self._limits.result_ttl
        if self.store is not None:
            self.store.save(log)

    def restore(self, log: Log, seconds_left: float, now: float) -> None:
        """Take back a result from the store."""
        log.began = now
        log.size += len(wire.to_json(log.meta)) + _size_of(log.rows)
        self.logs[log.id] = log
        self._logs_size += log.size
        self._expiries[log.id] = now + seconds_left
        self._expiries = OrderedDict(sorted(self._expiries.items(), key=lambda item: item[1]))

    def trim(self, log: Log, received: int) -> None:
        """Forget what the only reader of an ordinary request says that it has."""
        if not log.keep and received > log.first:
            rows = log.rows[: received - log.first]
            del log.rows[: len(rows)]
            log.first += len(rows)
            freed = _size_of(rows)
            log.size -= freed
            self._logs_size -= freed

    def remove(self, log: Log, reason: Error | None) -> None:
        """Forget a request. Without a reason it was read to its end, and nobody will ask again."""
        self.queue.end(log.id, tell_engine=True)
        del self.logs[log.id]
        self._logs_size -= log.size
        was_saved = self._expiries.pop(log.id, None) is not None
        if was_saved and self.store is not None:
            self.store.delete(log.id)
        if reason is not None:
            self._tombstones[log.id] = reason
            if len(self._tombstones) > REMEMBERED_IDS:
                self._tombstones.popitem(last=False)
            self._on_remove(log, reason)

    # The bounds

    def expire(self, now: float) -> None:
        """A result that is being read stays until its readers have gone."""
        overdue = takewhile(lambda request_id: self._expiries[request_id] <= now, self._expiries)
        for log in [self.logs[request_id] for request_id in overdue]:
            if not log.cursors:
                self._metrics.add(EXPIRED)
                self.remove(log, Expired(f"the result expired after {self._limits.result_ttl} s"))

    def make_room(self) -> None:
        """Come back under the budget: old results go first, then the request with most unread."""
        while self.size > self._limits.cache_bytes:
            self._metrics.add(EVICTED)
            budget = f"cache_bytes is {self._limits.cache_bytes}"
            if self._expiries:
                oldest = self.logs[next(iter(self._expiries))]
                self.remove(oldest, Expired(f"the result was evicted: {budget}"))
            else:
                worst = max(self.logs.values(), key=self._blame)
                self.remove(worst, Overloaded(f"too much output was left unread: {budget}"))

    def _blame(self, log: Log) -> tuple[bool, int, int]:
        """A kept log is large even if it is read at once, so size alone is not the measure."""
        wanted = max((cursor.limit for cursor in log.cursors), default=0)
        unwanted_rows = log.rows[max(wanted - log.first, 0) :]
        return log.id not in self.queue, _size_of(unwanted_rows), log.size


def _size_of(rows: list[str]) -> int:
    return sum(map(len, rows)) + ROW_OVERHEAD * len(rows)
