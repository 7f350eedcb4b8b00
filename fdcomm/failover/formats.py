"""The stored formats. A new file goes through all of them, so every migration is always in use."""

from __future__ import annotations

import contextlib
import json
import sqlite3
from pathlib import Path

from ..transport.engine_side.log import Log

# What leads to each format from the one before. SQLite keeps a file's format as its user_version.
MIGRATIONS = [
    # `body` is lines of JSON: the meta and the ending, and then one for each output.
    """
    CREATE TABLE results (id BLOB PRIMARY KEY, expires_at REAL, checksum INTEGER, body BLOB);
    CREATE INDEX by_expiry ON results (expires_at);
    """,
    # `head` is JSON of the meta and the group. `rows` is lines: the first one's number, then each.
    """
    ALTER TABLE results ADD COLUMN call BLOB;
    ALTER TABLE results ADD COLUMN was_read INTEGER DEFAULT 0;
    CREATE INDEX results_by_call ON results (call) WHERE call IS NOT NULL;
    CREATE INDEX by_reading ON results (was_read, expires_at);
    CREATE TABLE requests (
        number INTEGER PRIMARY KEY AUTOINCREMENT, id BLOB UNIQUE, call BLOB, owner TEXT,
        runs INTEGER, seed INTEGER, head TEXT, message BLOB);
    CREATE INDEX requests_by_call ON requests (call) WHERE call IS NOT NULL;
    CREATE INDEX by_owner ON requests (owner);
    CREATE TABLE outputs (request INTEGER, rows TEXT);
    """,
]
FORMAT = len(MIGRATIONS)


def connect(path: Path) -> sqlite3.Connection:
    """Writes nothing to a file unless it is new, or a store that this release knows."""
    found = _format_of(path) if path.exists() else 0
    # Only a program other than fdcomm can make it wait. Few statements are used more than once.
    sql = sqlite3.connect(path, timeout=1, check_same_thread=False, cached_statements=32)
    sql.execute("PRAGMA secure_delete = ON")
    if found < FORMAT:
        sql.execute("PRAGMA auto_vacuum = FULL")  # so that deleting gives room back to the disk
        sql.execute("VACUUM")
        sql.execute("PRAGMA journal_mode = WAL")
        steps = "".join(MIGRATIONS[found:])
        sql.executescript(f"BEGIN; {steps} PRAGMA user_version = {FORMAT}; COMMIT;")
    sql.execute("PRAGMA synchronous = NORMAL")  # a commit outlives a kill, and waits for no disk
    return sql


def _format_of(path: Path) -> int:
    """0 for a blank file. Raises if it is neither that nor a store."""
    read_only = path.as_uri() + "?mode=ro"  # or closing would fold its write-ahead log into it
    with contextlib.closing(sqlite3.connect(read_only, uri=True)) as sql:
        found: int = sql.execute("PRAGMA user_version").fetchone()[0]
        names = {name for (name,) in sql.execute("SELECT name FROM sqlite_master")}
        if found == 0 and not names:
            return 0
        if found > FORMAT:
            raise ValueError(f"a newer fdcomm, or another program, wrote it in format {found}")
        if found < 1 or not names >= {"results", "by_expiry"}:
            raise ValueError("it is another program's database")
        # The check reads the whole file, so only a migration pays for it.
        if found < FORMAT and sql.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise ValueError("it is damaged")
    return found


def pack(log: Log, rows: list[str]) -> bytes:
    head = json.dumps({"meta": log.meta, "ending": log.ending})
    return to_bytes("\n".join([head, *rows]))


def unpack(request_id: str, body: bytes) -> Log:
    first_line, *rows = to_text(body).split("\n")
    head = json.loads(first_line)
    log = Log(request_id, keep=True, meta=head["meta"])
    log.rows = rows
    log.ending = head["ending"]
    return log


def head_of(log: Log) -> str:
    return json.dumps({"meta": log.meta, "group": log.group})


def log_of(request_id: str, head: str, outputs: str | None) -> Log:
    fields = json.loads(head)
    log = Log(request_id, keep=True, meta=fields["meta"])
    log.group = fields["group"]
    log.size += len(head)
    log.rows = rows_in(outputs)
    log.saved = log.end
    return log


def rows_in(outputs: str | None) -> list[str]:
    rows: list[str] = []
    runs = [run.split("\n") for run in outputs.split("\t")] if outputs else []
    for first, *run in sorted(runs, key=lambda run: int(run[0])):
        rows[int(first) :] = run
    return rows


def to_bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")  # JSON can carry half a surrogate pair


def to_text(data: bytes) -> str:
    return data.decode("utf-8", "surrogatepass")
