"""Finished kept results on disk, so that they outlive their engine. Engines may share a folder.

The store's own thread does all the writing, as a commit can take many milliseconds. `_changed`
guards the work that waits for it. Whoever calls `load` reads, under `_reading`. A store that can't
be opened is a start-up error. A later fault is only logged, and the engine goes on from memory.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import logging
import os
import sqlite3
import threading
import time
import zlib
from collections import deque
from pathlib import Path
from typing import Iterator

from ..errors import ConfigError
from ..limits import REMEMBERED_IDS, Limits
from ..messages import short_id
from ..transport.engine_side.cache import Log

logger = logging.getLogger(__name__)

FORMAT = 1  # SQLite keeps it as the file's user_version
FILE_NAME = "results.sqlite3"
WRITE_WAIT = 10.0  # seconds that a write waits for another engine's
READ_WAIT = 0.25  # likewise for a read, which waits only while a crash is being repaired
SWEEP_INTERVAL = 10.0  # seconds between removals of what has expired
CLOSE_WAIT = 1.0  # seconds that close() gives the last writes

# `body` is lines of JSON: the meta and the ending, and then one for each output.
_SCHEMA = f"""
    BEGIN;
    CREATE TABLE results (id BLOB PRIMARY KEY, expires_at REAL, checksum INTEGER, body BLOB);
    CREATE INDEX by_expiry ON results (expires_at);
    PRAGMA user_version = {FORMAT};
    COMMIT;
"""
_FAULTS = (sqlite3.Error, OSError, ValueError, TypeError, OverflowError, MemoryError)


class Store:
    def __init__(self, directory: str | os.PathLike[str], limits: Limits) -> None:
        self._path = _private_folder(directory) / FILE_NAME
        self._ttl = limits.result_ttl
        self._changed = threading.Condition()
        # These logs are the cache's own, so its budget bounds them. Each has its time of expiry.
        self._to_save: dict[str, tuple[Log, float]] = {}
        self._to_delete: deque[str] = deque(maxlen=REMEMBERED_IDS)
        self._reading = threading.Lock()
        self._is_open = True
        self._is_failing = False
        self._thread = threading.Thread(target=self._run, name="fdcomm-store", daemon=True)
        try:
            self._writer = _open_for_writing(self._path)
            self._reader = sqlite3.connect(self._path, timeout=READ_WAIT, check_same_thread=False)
        except _FAULTS as error:
            raise ConfigError(
                f"can't use the store {self._path}: {error}. It is left as it is. "
                "Move its folder away, or name another with --store"
            ) from None
        self._thread.start()

    def save(self, log: Log) -> None:
        """Takes a finished log, which no longer changes. Never blocks."""
        with self._changed:
            if self._is_open:
                self._to_save[log.id] = (log, time.time() + self._ttl)
                self._changed.notify()

    def delete(self, request_id: str) -> None:
        """Never blocks."""
        with self._changed:
            if self._is_open:
                self._to_save.pop(request_id, None)
                self._to_delete.append(request_id)
                self._changed.notify()

    def load(self, request_id: str) -> tuple[Log, float] | None:
        """A saved result, and the seconds that it has left."""
        query = "SELECT expires_at, checksum, body FROM results WHERE id = ? AND expires_at > ?"
        now = time.time()
        try:
            with self._reading:
                if not self._is_open:
                    return None
                found = self._reader.execute(query, (_to_bytes(request_id), now)).fetchall()
            if not found:
                return None
            expires_at, checksum, body = found[0]
            if zlib.crc32(body) != checksum:
                raise ValueError("it is damaged")
            return _unpack(request_id, body), expires_at - now
        except _FAULTS as error:
            self._complain(f"can't give the result of {short_id(request_id)}", error)
            return None

    def close(self) -> None:
        with self._changed:
            if not self._is_open:
                return
            self._is_open = False
            self._changed.notify()
        with self._reading:
            self._reader.close()
        self._thread.join(CLOSE_WAIT)
        if self._thread.is_alive():
            self._complain("may lack the last results", f"writing took over {CLOSE_WAIT} s")

    def _complain(self, what: str, why: object) -> None:
        logger.error("the store %s %s: %s", self._path, what, why)

    # The store's thread

    def _run(self) -> None:
        undeleted: list[str] = []  # tried again each time, or an aborted result could come back
        is_open = True
        while is_open:
            with self._changed:
                self._changed.wait_for(self._has_work, SWEEP_INTERVAL)
                is_open = self._is_open
                to_save = list(self._to_save.values())
                undeleted = [*undeleted, *self._to_delete][-REMEMBERED_IDS:]
                self._to_save.clear()
                self._to_delete.clear()
            # Deleting comes first and apart, since it makes room on a full disk.
            with self._logging_faults():
                self._delete(undeleted)
                undeleted = []
            if to_save:
                with self._logging_faults():
                    self._insert(to_save)
                    self._is_failing = False
            to_save.clear()  # or it would hold logs that the cache has let go
        self._writer.close()

    def _has_work(self) -> bool:
        return bool(self._to_save or self._to_delete or not self._is_open)

    def _delete(self, request_ids: list[str]) -> None:
        keys = [(_to_bytes(request_id),) for request_id in request_ids]
        with self._writer:
            self._writer.executemany("DELETE FROM results WHERE id = ?", keys)
            self._writer.execute("DELETE FROM results WHERE expires_at <= ?", (time.time(),))

    def _insert(self, logs: list[tuple[Log, float]]) -> None:
        with self._writer:
            for log, expires_at in logs:
                body = _pack(log)
                row = (_to_bytes(log.id), expires_at, zlib.crc32(body), body)
                self._writer.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?)", row)

    @contextlib.contextmanager
    def _logging_faults(self) -> Iterator[None]:
        """Logs only the first of a row of faults."""
        try:
            yield
        except _FAULTS as error:
            if not self._is_failing:
                self._complain("can't be written, so new results are kept in memory only", error)
            self._is_failing = True


def _private_folder(directory: str | os.PathLike[str]) -> Path:
    """Results hold users' text, and their ids are secrets."""
    if directory == "":  # as an unset variable gives: it would mean the working directory
        raise ConfigError("the store's folder has an empty name: name one, or leave --store out")
    try:
        folder = Path(os.path.expanduser(directory)).absolute()
        folder.mkdir(0o700, parents=True, exist_ok=True)
        is_shared = folder.stat().st_mode & 0o077
        has_other_files = any(not name.startswith(FILE_NAME) for name in os.listdir(folder))
        if is_shared and has_other_files:
            raise ValueError("others can open it, and it has other files")
        if is_shared:
            folder.chmod(0o700)
    except (OSError, ValueError, TypeError) as error:
        message = f"can't keep a store in {directory}: {error}. Name a folder of its own"
        raise ConfigError(message) from None
    return folder


def _open_for_writing(path: Path) -> sqlite3.Connection:
    """Writes nothing to a file unless it is new, or a store of this format."""
    with _alone_in(path.parent):
        is_new = not path.exists() or _is_blank(path)
        database = sqlite3.connect(path, timeout=WRITE_WAIT, check_same_thread=False)
        database.execute("PRAGMA journal_mode = WAL")  # so that a read never waits for a write
        if is_new:
            database.executescript(_SCHEMA)
    return database


def _is_blank(path: Path) -> bool:
    """False for a sound store of this format. Raises if the file is neither that nor blank."""
    read_only = path.as_uri() + "?mode=ro"  # or closing would fold its write-ahead log into it
    with contextlib.closing(sqlite3.connect(read_only, timeout=WRITE_WAIT, uri=True)) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        names = {name for (name,) in database.execute("SELECT name FROM sqlite_master")}
        if version == 0 and not names:
            return True
        if version > FORMAT:
            raise ValueError(f"a newer fdcomm, or another program, wrote it in format {version}")
        if version != FORMAT or not names >= {"results", "by_expiry"}:
            raise ValueError("it is another program's database")
        if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise ValueError("it is damaged")
    return False


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Replicas start together, and SQLite doesn't make them take turns to set a new file up."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + WRITE_WAIT
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise TimeoutError("another engine has locked its folder")
            time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)


def _pack(log: Log) -> bytes:
    head = json.dumps({"meta": log.meta, "ending": log.ending})
    return _to_bytes("\n".join([head, *log.rows]))


def _unpack(request_id: str, body: bytes) -> Log:
    first_line, *rows = body.decode("utf-8", "surrogatepass").split("\n")
    head = json.loads(first_line)
    log = Log(request_id, keep=True, meta=head["meta"])
    log.rows = rows
    log.ending = head["ending"]
    return log


def _to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")  # JSON can carry half a surrogate pair
