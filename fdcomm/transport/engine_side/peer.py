"""What the engine knows of one client: its cursors, and what to send it next.

No socket, thread or clock. It is called with the time, and with the Server's lock held.
"""

from __future__ import annotations

from typing import Iterable

from ... import errors
from ...limits import BATCH_BYTES, PIECE_BYTES, REMEMBERED_IDS
from .. import wire
from .cache import ResultCache
from .log import Cursor, Log

# Seconds between tries of a send that fails. The wait doubles each time.
FIRST_RETRY = 0.001
LAST_RETRY = 0.05


class Peer:
    def __init__(self, name: str) -> None:
        self.name = name
        self.n = -1  # the number of its latest message
        self.heard_at = 0.0
        self.joins_pieces = False
        self.cursors: dict[str, Cursor] = {}  # by key
        self.ready: dict[Cursor, None] = {}  # an ordered set: cursors that may have rows to send

        self.is_blocked = False  # a send has failed, so none is tried before `retry_at`
        self.retry_at = 0.0
        self._retry_after = FIRST_RETRY

        # A status tells only of the streams that were asked about, so others don't add to its cost.
        self.status_due = False
        self.asked: dict[str, None] = {}
        self.attaching: set[str] = set()  # these also get their request's meta
        self.errors: dict[str, errors.Error] = {}  # why each of these streams is refused
        self.unanswered_syncs = 0
        self.unanswered_since = 0.0

    def open_cursor(self, key: str, log: Log, start: int, limit: int) -> None:
        cursor = Cursor(self.name, self.ready, key, log, start, limit)
        self.cursors[key] = cursor
        log.cursors += (cursor,)
        if start < log.end:
            self.ready[cursor] = None

    def close_cursor(self, key: str) -> Cursor | None:
        self.asked.pop(key, None)
        self.attaching.discard(key)
        cursor = self.cursors.pop(key, None)
        if cursor is not None:
            self.ready.pop(cursor, None)
            cursor.log.cursors = tuple(each for each in cursor.log.cursors if each is not cursor)
        return cursor

    # Outputs

    def take_runs(self, aggregate: bool) -> dict[Cursor, str]:
        """A run from each cursor in turn, up to BATCH_BYTES in all."""
        runs = {}
        room = BATCH_BYTES
        for cursor in list(self.ready):
            del self.ready[cursor]
            run = cursor.take(aggregate)
            if run is not None:
                runs[cursor] = run
                room -= len(run)
                if room <= 0:
                    break
        return runs

    def put_back(self, cursors: Iterable[Cursor]) -> None:
        """The socket didn't take their runs, so they go back to where they were."""
        self.is_blocked = True
        for cursor in cursors:
            cursor.sent = cursor.start
            self.ready[cursor] = None

    def encode_out(self, runs: Iterable[str]) -> list[bytes]:
        return self.frames_of(wire.out(self.name, runs))

    def frames_of(self, message: bytes) -> list[bytes]:
        if len(message) > PIECE_BYTES and self.joins_pieces:
            return wire.pieces_of(message)
        return [message]

    def plan_retry(self, now: float) -> None:
        """Call it after a try at sending."""
        if self.is_blocked:
            self.retry_at = now + self._retry_after
            self._retry_after = min(self._retry_after * 2, LAST_RETRY)
        else:
            self._retry_after = FIRST_RETRY

    # Statuses

    def ask_about(self, key: str) -> None:
        self.asked[key] = None
        self.status_due = True

    def refuse(self, key: str, error: errors.Error) -> None:
        if len(self.errors) < REMEMBERED_IDS:  # the rest are asked for again
            self.errors[key] = errors.copy_of(error)
        self.status_due = True

    def describe_streams(self, cache: ResultCache) -> wire.Fields:
        """The fields of a status that are this client's own."""
        ended = {key: {"error": errors.to_dict(error)} for key, error in self.errors.items()}
        sent = {}
        meta = {}
        states = {}
        for key in self.asked:
            cursor = self.cursors.get(key)
            if cursor is None:
                continue
            log = cursor.log
            sent[key] = cursor.sent
            if log.ending is not None and cursor.is_at_end:
                ended[key] = log.ending
            if key in self.attaching:
                meta[key] = log.meta
                states[key] = {"state": cache.state_of(log), "outputs": min(log.end, log.saved)}
        unknown = [key for key in self.asked if key not in sent and key not in ended]
        return {"sent": sent, "ended": ended, "unknown": unknown, "meta": meta, "states": states}

    def on_status_sent(self) -> None:
        self.status_due = False
        self.unanswered_syncs = 0
        self.asked = {}
        self.errors = {}
