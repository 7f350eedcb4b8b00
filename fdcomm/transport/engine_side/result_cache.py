"""What the engine's side remembers: a log of outputs per request, under one budget.

Rules only. The caller passes the time in, and holds whatever lock is needed.
"""

from __future__ import annotations

from collections import OrderedDict, deque
from itertools import takewhile
from typing import Any, Callable, NamedTuple

from ...errors import Error, Expired, InvalidRequest, Overloaded, UnknownRequest, copy_of
from ...limits import REMEMBERED_IDS, Limits
from ...messages import Request
from ...metrics import Metrics

# What Python spends beyond the text itself, in bytes.
ROW_OVERHEAD = 64
LOG_OVERHEAD = 1024

EXPIRED = "fdcomm_results_expired_total"
EVICTED = "fdcomm_results_evicted_total"


class Log:
    """The outputs of one request. `rows[0]` is output number `first`."""

    __slots__ = (
        "cursors",
        "ending",
        "first",
        "id",
        "is_command",
        "kept",
        "meta",
        "owner",
        "rows",
        "size",
    )

    def __init__(
        self, request_id: str, owner: object, kept: bool = False, meta: Any = None
    ) -> None:
        self.id = request_id
        self.owner = owner  # who submitted it
        self.kept = kept  # stays whole for late readers; otherwise it is trimmed as it is read
        self.meta = meta
        self.is_command = False
        self.rows: list[str] = []
        self.first = 0
        self.size = 0
        self.ending: dict[str, Any] | None = None  # a finish reason and usage, or an error
        self.cursors: list[Any] = []  # its readers' places

    @property
    def end(self) -> int:
        return self.first + len(self.rows)


class Queued(NamedTuple):
    request: Request
    request_size: int
    log_size: int  # the request's included


class ResultCache:
    def __init__(
        self, limits: Limits, metrics: Metrics, on_remove: Callable[[Log, Error], None]
    ) -> None:
        self._limits = limits
        self._metrics = metrics
        self._on_remove = on_remove
        self.logs: dict[str, Log] = {}
        self.size = 0
        self.queue: OrderedDict[str, Queued] = OrderedDict()  # not yet with the engine
        self._queue_size = 0
        self.running: set[str] = set()
        self.cancelled: deque[str] = deque(maxlen=REMEMBERED_IDS)
        self._finished: OrderedDict[str, float] = (
            OrderedDict()
        )  # kept results, and when each expires
        self._tombstones: OrderedDict[str, Error] = OrderedDict()  # why a request is gone

    def add(
        self, log: Log, request: Request | None, request_size: int = 0, meta_size: int = 0
    ) -> None:
        """Open a log and queue its request. A command has no request, and is never refused room."""
        if log.id in self._tombstones:
            raise self.why_missing(log.id)
        if log.id in self.logs:
            raise InvalidRequest(
                f"request id {log.id!r} is already in use: an id serves once", "id"
            )
        log.size = LOG_OVERHEAD + meta_size + request_size
        if request is not None:
            # Half is left for outputs, so that a flood of requests can't fail the running ones.
            if self._queue_size + log.size > self._limits.cache_bytes // 2:
                raise Overloaded(
                    f"no room to queue the request: cache_bytes is {self._limits.cache_bytes}"
                )
            self.queue[log.id] = Queued(request, request_size, log.size)
            self._queue_size += log.size
        self.logs[log.id] = log
        self.size += log.size

    def next_request(self) -> Request | None:
        if not self.queue:
            return None
        request_id = next(iter(self.queue))
        self.running.add(request_id)
        return self._unqueue(request_id)

    def _unqueue(self, request_id: str) -> Request:
        request, request_size, queued_size = self.queue.pop(request_id)
        self._queue_size -= queued_size
        self.logs[request_id].size -= request_size
        self.size -= request_size
        return request

    def append(self, log: Log, row: str) -> None:
        log.rows.append(row)
        cost = len(row) + ROW_OVERHEAD
        log.size += cost
        self.size += cost

    def finish(self, log: Log, ending: dict[str, Any], now: float) -> None:
        log.ending = ending
        self.running.discard(log.id)
        if log.id in self.queue:
            self._unqueue(log.id)
        if log.kept:
            self._finished[log.id] = now + self._limits.result_ttl

    def trim(self, log: Log, received: int) -> None:
        """Forget what the only reader of an ordinary request says that it has."""
        if not log.kept and received > log.first:
            rows = log.rows[: received - log.first]
            del log.rows[: len(rows)]
            log.first += len(rows)
            freed = sum(map(len, rows)) + ROW_OVERHEAD * len(rows)
            log.size -= freed
            self.size -= freed

    def remove(self, log: Log, reason: Error | None) -> None:
        """Forget a request. Without a reason it was read to its end, and nobody will ask again."""
        if log.id in self.queue:
            self._unqueue(log.id)
        del self.logs[log.id]
        self.size -= log.size
        self._finished.pop(log.id, None)
        self.cancel(log)
        if reason is not None:
            self._tombstones[log.id] = reason
            if len(self._tombstones) > REMEMBERED_IDS:
                self._tombstones.popitem(last=False)
            self._on_remove(log, reason)

    def cancel(self, log: Log) -> None:
        """Tell the engine to stop, if it is working on this request."""
        if log.id in self.running:
            self.running.remove(log.id)
            self.cancelled.append(log.id)

    def why_missing(self, request_id: str) -> Error:
        if request_id in self._tombstones:
            return copy_of(self._tombstones[request_id])
        return UnknownRequest(
            f"no result is kept for {request_id!r}: it was never submitted or resumable, or expired"
        )

    def expire(self, now: float) -> None:
        """A result that is being read stays until its readers have gone."""
        overdue = takewhile(lambda request_id: self._finished[request_id] <= now, self._finished)
        for log in [self.logs[request_id] for request_id in overdue]:
            if not log.cursors:
                self._metrics.add(EXPIRED)
                self.remove(log, Expired(f"the result expired after {self._limits.result_ttl} s"))

    def make_room(self) -> None:
        """Come back under the budget: old results go first, then the request with most unread."""
        budget = self._limits.cache_bytes
        while self.size > budget:
            self._metrics.add(EVICTED)
            if self._finished:
                oldest = self.logs[next(iter(self._finished))]
                self.remove(oldest, Expired(f"the result was evicted: cache_bytes is {budget}"))
            else:
                largest = max(
                    self.logs.values(), key=lambda log: (log.id not in self.queue, log.size)
                )
                self.remove(
                    largest, Overloaded(f"too much output was left unread: cache_bytes is {budget}")
                )
