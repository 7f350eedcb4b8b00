"""A log of outputs for each request, and a cursor in it for each reader.

Delivery has one mechanism: a reader is sent `log[sent:limit]`. A live reader, a slow one and a late
one are all just cursors. Replay is a cursor that `Dispatcher.attach` opens at an earlier row.
"""

from __future__ import annotations

import sys
from typing import Any

from ...limits import BATCH_BYTES, REMEMBERED_IDS
from ...messages import is_integer
from .. import wire

LOG_OVERHEAD = 1024  # bytes that Python spends on an empty log


class Log:
    """The rows of one request, each as JSON. `rows[0]` is output number `first`."""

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
        self.cursors: tuple[Cursor, ...] = ()  # a list would cost each token one more cache miss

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
    __slots__ = ("key", "limit", "log", "opening", "peer_name", "ready", "sent", "start")

    def __init__(
        self, peer_name: str, ready: dict[Cursor, None], key: str, log: Log, sent: int, limit: int
    ) -> None:
        self.peer_name = peer_name
        self.ready = ready  # that peer's, to which the cursor is added when it may have rows
        self.key = key
        self.opening = f"[{wire.quote(key)},"  # of each of its runs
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
        start = self.start = self.sent
        stop = self.limit if self.limit < log.saved else log.saved
        if start >= stop:
            return None
        rows = log.rows[start - log.first : stop - log.first]
        if len(rows) == 1:  # as a live stream has, step after step
            self.sent = start + 1
            return f"{self.opening}{start},{rows[0]}]"
        if not rows:
            return None
        while len(rows) > 1 and sum(map(len, rows)) > BATCH_BYTES:
            del rows[len(rows) // 2 :]
            self.ready[self] = None  # for the rest
        self.sent = start + len(rows)
        if aggregate and not log.note("fdcomm_unmerged"):
            rows = wire.merge_rows(rows)
        return f"{self.opening}{start},{','.join(rows)}]"
