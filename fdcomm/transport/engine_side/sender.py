"""One result connection, as the engine sees it: its cursors, and what to send it next.

There is one mechanism. A reader has a cursor in a log and is sent `log[position:limit]`; if the send
fails, the cursor stays. A late reader, a slow one and a reconnected one are all just cursors.

Rules only. The caller passes the time in, and holds whatever lock is needed.
"""

from __future__ import annotations

from collections import deque
from typing import Callable

from ... import errors
from ...limits import BATCH_BYTES, REMEMBERED_IDS
from .. import wire
from .result_cache import Log

FIRST_RETRY, LAST_RETRY = 0.001, 0.05  # seconds between tries of a send that fails


class Cursor:
    __slots__ = ("key", "limit", "log", "position", "quoted_key", "subscriber")

    def __init__(
        self, subscriber: Subscriber, key: str, log: Log, position: int, limit: int
    ) -> None:
        self.subscriber = subscriber
        self.key = key
        self.quoted_key = wire.to_json(key)
        self.log = log
        self.position = position  # the next output to send
        self.limit = limit  # the first output that the reader has no room for


class Subscriber:
    def __init__(
        self, name: str, send: Callable[[bytes], bool], batched: bool, aggregate: bool
    ) -> None:
        self.name = name
        self._quoted_name = wire.to_json(name)
        self._send = send
        self._batched = batched
        self._aggregate = aggregate
        self._retry_at = 0.0
        self._retry_after = FIRST_RETRY
        self.n = -1  # the number of its latest message
        self.heard_at = 0.0
        self.cursors: dict[str, Cursor] = {}
        self.ready: dict[Cursor, None] = {}  # an ordered set: cursors that may have rows to send
        # What its next status has to say:
        self.status_due = False
        self.unknown: set[str] = set()
        self.attached: set[str] = set()
        self.refused: dict[str, errors.Error] = {}
        self.unanswered_syncs = 0
        self.unanswered_since = 0.0

    def subscribe(self, key: str, log: Log, start: int, limit: int) -> None:
        cursor = self.cursors[key] = Cursor(self, key, log, start, limit)
        log.cursors.append(cursor)
        self.ready[cursor] = None

    def unsubscribe(self, key: str) -> Log | None:
        cursor = self.cursors.pop(key, None)
        if cursor is None:
            return None
        self.ready.pop(cursor, None)
        cursor.log.cursors.remove(cursor)
        return cursor.log

    def refuse(self, key: str, error: errors.Error) -> None:
        if len(self.refused) < REMEMBERED_IDS:  # the rest are asked for again
            self.refused[key] = errors.copy_of(error)
        self.status_due = True

    def flush(self, now: float, describe_engine: Callable[[], wire.Message]) -> float | None:
        """Send all that can be sent. Returns when to try again, if anything had to stay."""
        if now >= self._retry_at:
            if (
                not self.status_due or self._send_status(describe_engine())
            ) and self._send_outputs():
                self._retry_after = FIRST_RETRY
                return None
            self._retry_at = now + self._retry_after
            self._retry_after = min(self._retry_after * 2, LAST_RETRY)
        return self._retry_at

    def _send_status(self, engine: wire.Message) -> bool:
        """It travels behind the outputs that it counts, so a client that has fewer has lost some."""
        ended = {key: {"error": errors.to_dict(error)} for key, error in self.refused.items()}
        for key, cursor in self.cursors.items():
            if cursor.log.ending is not None and cursor.position >= cursor.log.end:
                ended[key] = cursor.log.ending
        status = {
            "to": self.name,
            "n": self.n,
            "sent": {key: cursor.position for key, cursor in self.cursors.items()},
            "ended": ended,
            "unknown": list(self.unknown),
            "meta": {
                key: self.cursors[key].log.meta for key in self.attached if key in self.cursors
            },
        }
        if not self._send(wire.encode("status", {**status, **engine})):
            return False
        self.status_due, self.unanswered_syncs = False, 0
        self.unknown, self.attached, self.refused = set(), set(), {}
        return True

    def _send_outputs(self) -> bool:
        waiting = deque(self.ready)
        self.ready.clear()
        while waiting:
            runs: list[str] = []
            moved, size = [], 0
            while waiting and size < BATCH_BYTES and (self._batched or not runs):
                cursor = waiting.popleft()
                log, position = cursor.log, cursor.position
                rows = log.rows[position - log.first : max(cursor.limit - log.first, 0)]
                if not rows:
                    continue
                while len(rows) > 1 and sum(map(len, rows)) > BATCH_BYTES:
                    del rows[len(rows) // 2 :]
                    waiting.append(cursor)
                moved.append((cursor, position))
                cursor.position += len(rows)
                if self._aggregate and len(rows) > 1:
                    rows = wire.merge_rows(rows)
                runs.append(f"[{cursor.quoted_key},{position},{','.join(rows)}]")
                size += len(runs[-1])
            if runs and not self._send(wire.encode_out(self._quoted_name, runs)):
                for cursor, position in reversed(moved):
                    cursor.position = position
                    waiting.appendleft(cursor)
                self.ready = dict.fromkeys(waiting)
                return False
        return True
