"""What replay reads from: a log of outputs for each request, all under one budget.

`dispatcher._attach` starts a replay, by opening a cursor in a log. `sender` sends from there.

Rules only. The caller passes the time in, and holds `_lock` of the Server, which guards the cache.
"""

from __future__ import annotations

from collections import OrderedDict
from dataclasses import replace
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Callable, Protocol

from ... import errors
from ...errors import Error, Expired, InvalidRequest, Overloaded, UnknownRequest
from ...limits import REMEMBERED_IDS, Limits
from ...messages import Output, Request, count_tokens, is_last
from ...metrics import Metrics
from .. import wire
from .request_queue import RequestQueue

if TYPE_CHECKING:
    from .sender import Cursor

# What Python spends beyond the text itself, in bytes.
ROW_OVERHEAD = 64
LOG_OVERHEAD = 1024

EXPIRED = "fdcomm_results_expired_total"
EVICTED = "fdcomm_results_evicted_total"


class Log:
    """The outputs of one request, each encoded as a row. `rows[0]` is output number `first`."""

    # Slots are for what every token touches: see docs/performance.md.
    __slots__ = ("__dict__", "cursors", "ending", "first", "rows", "size")

    def __init__(
        self, request_id: str, owner: object = None, kept: bool = False, meta: Any = None
    ) -> None:
        self.id = request_id
        self.owner = owner  # who submitted it
        self.kept = kept  # it stays whole for late readers. Otherwise it is trimmed as it is read
        self.meta = meta
        self.group = request_id
        self.is_command = False
        self.began = 0.0
        self.rows: list[str] = []
        self.first = 0
        self.size = 0
        self.ending: wire.Fields | None = None  # a finish reason and usage, or an error
        self.cursors: list[Cursor] = []  # its readers' places
        self.was_read = False  # some reader has been sent all of it

    @property
    def end(self) -> int:
        return self.first + len(self.rows)

    @property
    def may_aggregate(self) -> bool:
        """A submitter whose every replay must be cut at the same places says so in the meta."""
        return not (isinstance(self.meta, dict) and self.meta.get("fdcomm_unmerged"))


class Store(Protocol):
    """Where finished kept results outlive the process. Only `load` may block."""

    def save(self, log: Log) -> None: ...
    def delete(self, request_id: str) -> None: ...
    def load(self, request_id: str) -> tuple[Log, float] | None: ...
    def close(self) -> None: ...


class ResultCache:
    def __init__(
        self,
        limits: Limits,
        metrics: Metrics,
        queue: RequestQueue,
        on_remove: Callable[[Log, Error], None],
    ) -> None:
        self._limits = limits
        self._metrics = metrics
        self._on_remove = on_remove
        self.queue = queue  # it shares the budget, and hears when a request is over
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

    def why_missing(self, request_id: str) -> Error:
        if request_id in self._tombstones:
            return errors.copy_of(self._tombstones[request_id])
        why = "it was never submitted or resumable, or expired"
        return UnknownRequest(f"no result is kept for {request_id!r}: {why}")

    # A log's life

    def add(
        self,
        log: Log,
        request: Request | None,
        now: float,
        meta_size: int = 0,
        request_size: int | None = None,
    ) -> None:
        """Open a log and queue its request. A command has none, and is never refused room."""
        if log.id in self._tombstones:
            raise self.why_missing(log.id)
        if log.id in self.logs:
            message = f"request id {log.id!r} is already in use: an id serves once"
            raise InvalidRequest(message, "id")
        log.began = now
        log.size = LOG_OVERHEAD + meta_size
        if request is not None:
            self.queue.put(request, log.size, request_size)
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
                raise ValueError(f"it has {len(row)} bytes: message_bytes is {largest}")
        except Exception as error:
            self.queue.end(log.id, tell_engine=True)
            output = Output(log.id, error=errors.bad_output(f"an output can't be sent: {error}"))
            row = wire.encode_row(output)
        log.rows.append(row)
        cost = len(row) + ROW_OVERHEAD
        log.size += cost
        self._logs_size += cost
        if is_last(output):
            self._finish(log, wire.from_json(row)[2], now)

    def _finish(self, log: Log, parts: wire.Fields, now: float) -> None:
        if "error" in parts:
            log.ending = {"error": parts["error"]}
        else:
            log.ending = {"finish_reason": parts["finish_reason"], "usage": parts.get("usage")}
        self.queue.end(log.id, tell_engine=False)
        if log.is_command:
            return
        if log.kept:
            self.keep(log, now)

    def keep(self, log: Log, now: float) -> None:
        """Hold a finished result for late readers, until it expires."""
        log.kept = True
        self._expiries[log.id] = now + self._limits.result_ttl
        if self.store is not None:
            self.store.save(log)

    def restore(self, log: Log, seconds_left: float, now: float) -> None:
        """Take back a result from the store."""
        log.began = now
        log.size = LOG_OVERHEAD + len(wire.to_json(log.meta)) + _size_of(log.rows)
        self.logs[log.id] = log
        self._logs_size += log.size
        self._expiries[log.id] = now + seconds_left
        self._expiries = OrderedDict(sorted(self._expiries.items(), key=lambda item: item[1]))

    def trim(self, log: Log, received: int) -> None:
        """Forget what the only reader of an ordinary request says that it has."""
        if not log.kept and received > log.first:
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
