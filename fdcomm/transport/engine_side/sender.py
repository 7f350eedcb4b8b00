"""One client, as the engine sees it: its cursors, and what to send it next.

There is one mechanism. A reader has a cursor in a log, and is sent `log[position:limit]`. If the
send fails, the cursor stays. A late reader, a slow one and a reconnected one are all just cursors:
replay is a cursor that starts behind the log's end, which `dispatcher._attach` opens.

Rules only. The caller passes the time in, and holds the Server's lock.
"""

from __future__ import annotations

from typing import Callable, Iterator, Tuple

from ... import errors
from ...limits import BATCH_BYTES, PIECE_BYTES, REMEMBERED_IDS
from .. import wire
from ..modes import Mode
from .result_cache import Log

# Seconds between tries of a send that fails. The wait doubles each time.
FIRST_RETRY = 0.001
LAST_RETRY = 0.05


class Cursor:
    __slots__ = ("key", "limit", "log", "position", "quoted_key", "sender")

    def __init__(self, sender: Sender, key: str, log: Log, position: int, limit: int) -> None:
        self.sender = sender
        self.key = key
        self.quoted_key = wire.quote(key)
        self.log = log
        self.position = position  # the next output to send
        self.limit = limit  # the first output that the reader has no room for

    @property
    def is_at_end(self) -> bool:
        return self.log.ending is not None and self.position >= self.log.end


# Consecutive outputs as JSON, the cursor that they are for, and its position once they are sent.
Run = Tuple[str, Cursor, int]


class Sender:
    def __init__(self, name: str, send: Callable[..., bool], mode: Mode, aggregate: bool) -> None:
        self.name = name
        self._send_frames = send
        self._mode = mode
        self._aggregate = aggregate
        self._retry_at = 0.0
        self._retry_after = FIRST_RETRY

        self.n = -1  # the number of the client's latest message
        self.heard_at = 0.0
        self.knows_additions = False
        self.attaching: set[str] = set()  # as its latest sync said
        self.cursors: dict[str, Cursor] = {}
        self.ready: dict[Cursor, None] = {}  # an ordered set: cursors that may have rows to send

        # What its next status has to say
        self.status_due = False
        self.unknown: set[str] = set()
        self.attached: set[str] = set()
        self.refused: dict[str, errors.Error] = {}
        self.unanswered_syncs = 0
        self.unanswered_since = 0.0

    def open_cursor(self, key: str, log: Log, start: int, limit: int) -> None:
        cursor = Cursor(self, key, log, start, limit)
        self.cursors[key] = cursor
        log.cursors.append(cursor)
        self.ready[cursor] = None

    def close_cursor(self, key: str) -> Log | None:
        cursor = self.cursors.pop(key, None)
        if cursor is None:
            return None
        self.ready.pop(cursor, None)
        cursor.log.cursors.remove(cursor)
        cursor.log.was_read |= cursor.is_at_end
        return cursor.log

    def refuse(self, key: str, error: errors.Error) -> None:
        if len(self.refused) < REMEMBERED_IDS:  # the rest are asked for again
            self.refused[key] = errors.copy_of(error)
        self.status_due = True

    def flush(self, now: float, describe_engine: Callable[[Sender], wire.Fields]) -> float | None:
        """Send all that can be sent. Returns when to try again, if anything had to stay."""
        if now < self._retry_at:
            return self._retry_at
        if self.status_due:
            self._send_status(describe_engine(self))
        if not self.status_due and self._send_outputs():
            self._retry_after = FIRST_RETRY
            return None
        self._retry_at = now + self._retry_after
        self._retry_after = min(self._retry_after * 2, LAST_RETRY)
        return self._retry_at

    def _send_status(self, engine: wire.Fields) -> None:
        """It travels behind the outputs that it counts, so a client with fewer has lost some."""
        ended = {key: {"error": errors.to_dict(error)} for key, error in self.refused.items()}
        for key, cursor in self.cursors.items():
            if cursor.log.ending is not None and cursor.is_at_end:
                ended[key] = cursor.log.ending
        streams = {
            "n": self.n,
            "sent": {key: cursor.position for key, cursor in self.cursors.items()},
            "ended": ended,
            "unknown": list(self.unknown),
            "meta": {key: log.meta for key, log in self.attached_logs().items()},
        }
        if self._send(wire.status(self.name, {**streams, **engine})):
            self.status_due = False
            self.unanswered_syncs = 0
            self.unknown = set()
            self.attached = set()
            self.refused = {}

    def attached_logs(self) -> dict[str, Log]:
        return {key: self.cursors[key].log for key in self.attached if key in self.cursors}

    def _send_outputs(self) -> bool:
        while self.ready:
            for runs in self._mode.group(self._cut_runs()):
                if not self._send(wire.out(self.name, [text for text, _, _ in runs])):
                    return False
                for _, cursor, position in runs:
                    cursor.position = position
                    if position == cursor.log.end:
                        del self.ready[cursor]
        return True

    def _cut_runs(self) -> Iterator[Run]:
        """One run for each cursor that has something to send, so that they take turns."""
        for cursor in list(self.ready):
            log = cursor.log
            start = cursor.position - log.first
            room = cursor.limit - cursor.position
            rows = log.rows[start : start + room] if room > 0 else []
            if not rows:
                del self.ready[cursor]
                continue
            while len(rows) > 1 and sum(map(len, rows)) > BATCH_BYTES:
                del rows[len(rows) // 2 :]
            position = cursor.position + len(rows)
            if self._aggregate and len(rows) > 1 and log.may_aggregate:
                rows = wire.merge_rows(rows)
            yield wire.run(cursor.quoted_key, cursor.position, rows), cursor, position

    def _send(self, frame: bytes) -> bool:
        if len(frame) > PIECE_BYTES and self.knows_additions:
            return self._send_frames(*wire.pieces_of(frame))
        return self._send_frames(frame)
