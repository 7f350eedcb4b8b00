"""The store's file, which several engines may share. Only the store's thread uses a `Database`.

    requests   those that are unfinished, each with the engine that owns it
    outputs    theirs, in order of arrival, since that is the cheapest to append
    results    the finished ones, each as one row

Python gives up the GIL at each statement, and a busy engine is slow to give it back. So a step's
outputs are written by one statement, and a request's are read as one row.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import shutil
import sqlite3
import time
import zlib
from collections import deque
from itertools import chain
from pathlib import Path
from typing import Any, Callable, Iterator, TypeVar, cast

from ..errors import Error, InvalidRequest, Overloaded, Unavailable
from ..limits import MIB, REMEMBERED_IDS, Limits
from ..messages import short_id
from ..metrics import Metrics
from ..transport.engine_side.cache import EVICTED, EXPIRED, SHARE_TO_RUN, SHARE_TO_SUBMIT
from ..transport.engine_side.log import Log
from ..transport.socket_files import FileLock
from .entry import Entry
from .formats import connect, head_of, log_of, pack, rows_in, to_bytes, to_text, unpack
from .progress import ELSEWHERE, new_seed

logger = logging.getLogger(__name__)

TURN_WAIT = 10.0  # seconds to wait for another engine's transaction
RESERVE_BYTES = MIB  # a file that is given up when the disk is full, as deleting takes room too
AT_ONCE = 256  # requests that one statement appends to, adopts or expires

_EXPIRE = f"""
    DELETE FROM results WHERE rowid IN (
        SELECT rowid FROM results AS old WHERE expires_at <= :now
        AND NOT EXISTS (SELECT 1 FROM results WHERE call = old.call AND expires_at > :now)
        AND NOT EXISTS (SELECT 1 FROM requests WHERE call = old.call)
        LIMIT {AT_ONCE})
"""
_EVICT = """
    DELETE FROM results WHERE rowid IN (
        SELECT rowid FROM results WHERE was_read = 1 ORDER BY expires_at LIMIT 4)
"""

F = TypeVar("F", bound=Callable[..., Any])


def transaction(method: F) -> F:
    """All of it is written or none, and a fault becomes an `Error` that a caller may be told."""

    @functools.wraps(method)
    def run(self: Database, *arguments: Any) -> Any:
        try:
            with self._turn():
                with contextlib.suppress(sqlite3.OperationalError), self._sql:
                    return method(self, *arguments)
                self._reserve.unlink(missing_ok=True)  # a full disk is the likeliest cause
                self._measure_room()
                with self._sql:
                    return method(self, *arguments)
        except (sqlite3.Error, OSError) as error:
            reason = str(getattr(error, "strerror", None) or error)  # without the path
            kind = Overloaded if "full" in reason else Unavailable
            raise kind(f"the engine's store can't be used: {reason}") from None

    return cast(F, run)


class Database:
    def __init__(self, path: Path, owner: str, limits: Limits, metrics: Metrics) -> None:
        self._path = path
        self._owner = owner
        self._limits = limits
        self._metrics = metrics
        self._reserve = Path(f"{path}.reserve")
        self._room = 0
        self._read: deque[tuple[bytes]] = deque(maxlen=REMEMBERED_IDS)
        with self._turn():
            try:
                self._sql = connect(path)
            except sqlite3.OperationalError:
                self._reserve.unlink(missing_ok=True)
                self._sql = connect(path)
            self._page_size = self._value("PRAGMA page_size")
            self._measure_room()
            for file in path.parent.glob(f"{path.name}.owner-*"):
                self._is_dead(file.name.rpartition("-")[2])  # which removes its file
            self._alive = FileLock(f"{path}.owner-{owner}")

    def close(self) -> None:
        """Whatever is unfinished is now for another engine to adopt."""
        with contextlib.suppress(OSError), self._turn():
            self._sql.close()
        self._alive.release()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Before 3.51.3, SQLite can corrupt a file that two processes write and checkpoint."""
        deadline = time.monotonic() + TURN_WAIT
        while True:
            with contextlib.suppress(BlockingIOError):
                lock = FileLock(f"{self._path}.turn")
                break
            if time.monotonic() > deadline:
                raise TimeoutError("another engine has locked it")
            time.sleep(0.001)
        try:
            yield
        finally:
            lock.release(remove=False)

    def _value(self, query: str, *parameters: Any) -> Any:
        rows = self._sql.execute(query, parameters).fetchall()
        return rows[0][0] if rows else None

    # A request's life. Its number, unlike its id, is never used again.

    @transaction
    def add(self, requests: list[tuple[Log, bytes]]) -> list[int | Error]:
        """Each one's number, or why it is refused."""
        refusals = {}
        size = 0
        for log, message in requests:  # first, as making room commits
            try:
                self._check_unused(log.id)
                self._make_room(SHARE_TO_SUBMIT, size + len(message))
                size += len(message)
            except Error as error:
                refusals[log] = error
        return [refusals.get(log) or self._insert(log, message) for log, message in requests]

    def _insert(self, log: Log, message: bytes) -> int:
        row = (to_bytes(log.id), _call_of(log), self._owner, new_seed(), head_of(log), message)
        added = self._sql.execute("INSERT INTO requests VALUES (NULL, ?, ?, ?, 0, ?, ?, ?)", row)
        return added.lastrowid or 0

    @transaction
    def begin(self, number: int, runs: int, share: float) -> tuple[bytes, int] | None:
        """Count a run before it starts. Returns the message and the seed, unless it is gone."""
        self._make_room(share)
        query = "SELECT message, seed FROM requests WHERE number = ? AND owner = ?"
        rows = self._sql.execute(query, (number, self._owner)).fetchall()
        if rows:
            self._set_runs(number, runs)
        return rows[0] if rows else None

    def _set_runs(self, number: int, runs: int) -> None:
        self._sql.execute("UPDATE requests SET runs = ? WHERE number = ?", (runs, number))

    set_runs = transaction(_set_runs)

    @transaction
    def save(self, news: dict[int, str], ended: dict[int, Log]) -> tuple[set[int], Error | None]:
        """Returns the requests that have been deleted, and why the others must stop, if so."""
        gone = set()
        pairs = list(news.items())
        for start in range(0, len(pairs), AT_ONCE):
            some = pairs[start : start + AT_ONCE]
            if self._append(some) < len(some):
                gone |= {number for number, _ in some if not self._has(number)}
        earlier = self._outputs_of([number for number, log in ended.items() if log.first])
        for number, log in ended.items():
            if self._sql.execute("DELETE FROM requests WHERE number = ?", (number,)).rowcount:
                rows = rows_in(earlier.get(number))[: log.first] + log.rows
                self._insert_result(log, rows, was_read=False)
            else:
                gone.add(number)
        self._sql.commit()  # a fault from here on must not make all that happen again
        try:
            with contextlib.suppress(sqlite3.OperationalError):
                self._make_room(SHARE_TO_RUN)
        except Overloaded as no_room:
            return gone, no_room
        return gone, None

    def _append(self, pairs: list[tuple[int, str]]) -> int:
        places = ",".join(["(?,?)"] * len(pairs))
        statement = f"""INSERT INTO outputs SELECT * FROM (VALUES {places})
                        WHERE column1 IN (SELECT number FROM requests)"""
        return self._sql.execute(statement, list(chain.from_iterable(pairs))).rowcount

    @transaction
    def add_read_result(self, log: Log) -> None:
        self._check_unused(log.id)
        self._make_room(SHARE_TO_SUBMIT, sum(map(len, log.rows)))
        self._insert_result(log, log.rows, was_read=True)

    def _insert_result(self, log: Log, rows: list[str], was_read: bool) -> None:
        body = pack(log, rows)
        expires_at = time.time() + self._limits.result_ttl
        row = (to_bytes(log.id), expires_at, zlib.crc32(body), body, _call_of(log), was_read)
        self._sql.execute("INSERT INTO results VALUES (?, ?, ?, ?, ?, ?)", row)

    def mark_read(self, request_id: str) -> None:
        """It is written when room is needed, or at the next sweep."""
        self._read.append((to_bytes(request_id),))

    def _write_marks(self) -> None:
        self._sql.executemany("UPDATE results SET was_read = 1 WHERE id = ?", self._read)
        self._read.clear()

    @transaction
    def delete(self, request_id: str) -> bool:
        self._write_marks()  # or one could fall on the next result with this id
        key = (to_bytes(request_id),)
        unfinished = self._sql.execute("DELETE FROM requests WHERE id = ?", key).rowcount
        finished = self._sql.execute("DELETE FROM results WHERE id = ?", key).rowcount
        return bool(unfinished or finished)

    # Looking things up

    def _has(self, number: int) -> bool:
        return bool(self._value("SELECT 1 FROM requests WHERE number = ?", number))

    has = transaction(_has)

    def _outputs_of(self, numbers: list[int]) -> dict[int, str]:
        """It reads the whole table, so it is only for what memory has dropped or never had."""
        query = f"""SELECT request, group_concat(rows, char(9)) FROM outputs
                    WHERE request IN ({_listed(numbers)}) GROUP BY request"""
        return dict(self._sql.execute(query)) if numbers else {}

    @transaction
    def rows_of(self, number: int) -> list[str]:
        return rows_in(self._outputs_of([number]).get(number))

    def _owner_of(self, request_id: str) -> Any:
        return self._value("SELECT owner FROM requests WHERE id = ?", to_bytes(request_id))

    def _check_unused(self, request_id: str) -> None:
        has_result = self._value("SELECT 1 FROM results WHERE id = ?", to_bytes(request_id))
        if has_result or self._owner_of(request_id):
            message = f"request id {request_id!r} is already in use: its result is still kept"
            raise InvalidRequest(message, "id")

    @transaction
    def result(self, request_id: str) -> Log | None:
        """Raises if the request is unfinished."""
        query = "SELECT checksum, body FROM results WHERE id = ?"
        for checksum, body in self._sql.execute(query, (to_bytes(request_id),)).fetchall():
            if zlib.crc32(body) == checksum:
                return unpack(request_id, body)
            logger.error("the stored result of %s is damaged", short_id(request_id))
        if self._owner_of(request_id):
            raise Unavailable("the request is unfinished, and with another engine", code=ELSEWHERE)
        return None

    # The requests of engines that are gone

    def _is_dead(self, owner: str) -> bool:
        """An engine holds its lock for as long as it lives, however slow it is."""
        try:
            FileLock(f"{self._path}.owner-{owner}").release()
        except BlockingIOError:
            return False
        return True

    @transaction
    def adopt(self, request_id: str | None = None) -> list[Entry]:
        """Take over this request if its engine is gone, or else the oldest of all such."""
        if request_id is None:
            condition = "owner = ?"
            owners = self._sql.execute("SELECT DISTINCT owner FROM requests").fetchall()
            values = [owner for (owner,) in owners if self._is_dead(owner)]
        else:
            condition = "id = ?"
            values = [to_bytes(request_id)] if self._is_dead(self._owner_of(request_id)) else []
        query = f"SELECT number, id, runs, head FROM requests WHERE {condition} ORDER BY number"
        found = []
        for value in values:
            found += self._sql.execute(f"{query} LIMIT {AT_ONCE}", (value,)).fetchall()
        found = sorted(found)[:AT_ONCE]
        numbers = [number for number, *_ in found]
        self._give(numbers, self._owner)
        outputs = self._outputs_of(numbers)
        return [
            Entry(log_of(to_text(key), head, outputs.get(number)), number, runs, is_adopted=True)
            for number, key, runs, head in found
        ]

    def _give(self, numbers: list[int], owner: str) -> None:
        statement = f"UPDATE requests SET owner = ? WHERE number IN ({_listed(numbers)})"
        self._sql.execute(statement, (owner,))

    @transaction
    def hand_over(self, numbers: list[int]) -> None:
        self._give(numbers, "nobody")  # who holds no lock, and so counts as gone

    # Room

    def _size(self) -> int:
        return int(self._value("PRAGMA page_count") * self._page_size)

    def _make_room(self, share: float, more: int = 0) -> None:
        """Only results that have been read make way. Raises if that is not enough."""
        while self._size() + more > share * self._room:
            self._write_marks()
            evicted = self._sql.execute(_EVICT).rowcount
            self._sql.commit()  # which is when the file shrinks
            self._metrics.add(EVICTED, evicted)
            if not evicted:
                budget = self._limits.store_bytes
                why = "its disk is full" if self._room < budget else f"store_bytes is {budget}"
                raise Overloaded(f"the store has no room, as {why}: read or abort some results")

    def _measure_room(self) -> None:
        # This also syncs the file, and wipes deleted text from the write-ahead log.
        with contextlib.suppress(sqlite3.OperationalError):  # the disk may be too full for it
            self._value("PRAGMA wal_checkpoint(TRUNCATE)")
        free = shutil.disk_usage(self._path.parent).free
        self._room = min(self._limits.store_bytes, self._size() + free - 2 * RESERVE_BYTES)

    @transaction
    def sweep(self) -> bool:
        """Returns whether more has expired. That waits, so that other engines get their turns."""
        self._write_marks()
        self._sql.execute("DELETE FROM outputs WHERE request NOT IN (SELECT number FROM requests)")
        expired = self._sql.execute(_EXPIRE, {"now": time.time()}).rowcount
        self._sql.commit()
        self._metrics.add(EXPIRED, expired)
        self._measure_room()
        if self._room > self._size() and not self._reserve.exists():
            self._reserve.write_bytes(bytes(RESERVE_BYTES))
        return expired == AT_ONCE


def _call_of(log: Log) -> bytes | None:
    """What the choices of one call have in common, so that they expire together."""
    choices = log.choices()
    return to_bytes(choices[0]) if choices else None


def _listed(numbers: list[int]) -> str:
    return ",".join(map(str, numbers))
