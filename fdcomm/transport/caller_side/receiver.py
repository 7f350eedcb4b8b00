"""The caller's side of delivery: accept outputs only in order, and ask again for what was lost.

No socket, thread or clock. `Session._receive_forever` reads the sockets, and calls this with the
session's lock held.
"""

from __future__ import annotations

from typing import Any, Callable

from ...errors import Error, Unavailable, copy_of, engine_lost
from ...limits import UNSYNCED_BYTES
from ...rows import NO_PARTS, Row, count_outputs, ending_alone, is_last
from .. import wire
from .stream import Reader


class Receiver:
    """All the streams that are read under one name. The engine has a `Peer` to match it."""

    def __init__(self, name: str, post: Callable[[bytes], object]) -> None:
        self.name = name
        self._post = post
        self.readers: dict[str, Reader] = {}  # of the open streams, by key
        self.arrived: dict[Reader, list[Row]] = {}  # for the session to deliver
        self.dropped: list[str] = []  # these keys ride on the next message
        self.unsynced_bytes = 0  # of outputs, which the engine holds until a sync frees them
        self.epoch = ""  # the engine's, once a status has come
        self.n = 0  # the number of the latest message sent
        self._status_n = 0  # a status with a lower `n` is out of date
        self._opened = 0
        self.set_route(None, None)

    def set_route(self, mode: str | None, reply_to: str | None) -> None:
        self._route = (mode, reply_to)
        self._header = wire.header(self.name, mode, reply_to, self.epoch)

    # Messages to the engine

    def send(self, body: bytes) -> None:
        """A send that fails is one more lost message, and a later status shows what is missing."""
        self.n += 1
        self._post(wire.upward(self._header, self.n, self.dropped, body))
        self.dropped = []

    def open(self, reader: Reader) -> None:
        self._opened += 1
        reader.key = f"{reader.request_id}#{self._opened}"
        self.readers[reader.key] = reader
        self.submit(reader)

    def submit(self, reader: Reader) -> None:
        """With nothing to submit, it attaches."""
        body = reader.submission or wire.attach(reader.next)
        self.send(wire.on_stream(body, reader.key, reader.limit))
        reader.asked_in = self.n

    def tick(self) -> bool:
        """Whether it is time to sync. That has a cost for each stream, so not while all flow."""
        is_due = bool(self.dropped) or self.unsynced_bytes >= UNSYNCED_BYTES
        for reader in self.readers.values():
            is_due |= reader.next == reader.next_at_tick  # a message may have been lost
            reader.next_at_tick = reader.next
        return is_due

    def sync(self) -> None:
        want = {}
        redo = []
        attach = []
        for key, reader in self.readers.items():
            reader.move_limit()
            want[key] = (reader.next, reader.limit)
            if reader.redo:
                redo.append(key)
                reader.redo = False
                reader.asked_in = self.n + 1
            if reader.attaching:
                attach.append(key)
        self.unsynced_bytes = 0
        self.dropped = []  # what a sync doesn't list is dropped
        self.send(wire.sync(want, redo, attach))

    def close(self, reader: Reader) -> None:
        """Stop reading. The engine aborts an ordinary request, and lets a kept one run on."""
        if not reader.ended:
            self._forget(reader)
            self.send(wire.DROP)

    # Messages from the engine

    def on_out(self, runs: list[Any]) -> None:
        """The course's `on_run` and `on_output`, in one loop. A run that raises gives nothing."""
        for run in runs:
            reader = self.readers.get(run.pop(0))
            seq = run.pop(0)  # which leaves the rows. Copying them would add 3% to a token's cost
            if reader is None or reader.attaching:
                continue
            wanted = reader.next
            if not wanted:  # its first run, so the engine has the request
                reader.submission = None
            if seq != wanted:
                run = _rows_from(wanted, seq, run)
            for row in run:
                if len(row) == 2:
                    row.append(NO_PARTS)
                    wanted += 1
                else:
                    row[2:] = [wire.decode_parts(row[2])]
                    wanted += count_outputs(row)
                    if is_last(row):
                        del run[run.index(row) + 1 :]  # nothing is taken after it
                        reader.failure = row[2].get("error")
                        self._forget(reader)
                        break
            reader.next = wanted
            if run and self.arrived.setdefault(reader, run) is not run:
                self.arrived[reader] += run  # an earlier run is still waiting

    def on_status(self, status: wire.Fields) -> None:
        if status["n"] < self._status_n:
            return
        self._status_n = status["n"]
        self.check_epoch(status["epoch"])
        unknown = set(status["unknown"])
        needs_sync = False
        for key in dict.fromkeys([*status["sent"], *status["ended"], *status["unknown"]]):
            reader = self.readers.get(key)
            if reader is None or status["n"] < reader.asked_in:
                continue  # the engine wrote this before it had our latest submit or redo
            if key in unknown:
                self.on_unknown(reader)
            else:
                self.repair(reader, status)
            needs_sync |= reader.redo
        if needs_sync:
            self.sync()

    def repair(self, reader: Reader, status: wire.Fields) -> None:
        """Do what a status calls for, for one stream that the engine knows."""
        key = reader.key
        if key in status["meta"]:
            reader.meta = status["meta"][key]
            reader.state = status.get("states", {}).get(key, {})
            reader.attaching = False
        if key in status["sent"]:
            reader.submission = None
            if reader.attaching:
                return  # the status with its meta was lost, and the next sync asks again
            if reader.answered:
                reader.answered.set()
        if status["sent"].get(key, 0) > reader.next:
            reader.redo = True
        elif key in status["ended"]:
            ending = wire.decode_parts(status["ended"][key])
            if reader.submission is not None and type(ending.get("error")) is Unavailable:
                ending["error"].request_state = "unstarted"  # the engine is draining
            self.end(reader, ending_alone(**ending))

    def on_unknown(self, reader: Reader) -> None:
        """The engine doesn't have this stream. Submit it again, unless it may have run already.

        In that case attach to it: a kept request goes on, and any other ends with the reason.
        """
        reader.attaching = reader.submission is None
        self.submit(reader)

    def check_epoch(self, epoch: str) -> None:
        """Remember the engine's epoch. If it is another engine now, fail every open stream."""
        if epoch != self.epoch:
            self.epoch = epoch
            self._status_n = self.n + 1  # an answer to an earlier message may be the old engine's
            self.set_route(*self._route)
            self.fail_all(engine_lost("the engine restarted, and its requests were lost"))

    # Endings

    def fail_all(self, error: Error) -> None:
        for reader in list(self.readers.values()):
            self.fail(reader, copy_of(error))

    def fail(self, reader: Reader, error: Error) -> None:
        self.end(reader, ending_alone(error=error))

    def end(self, reader: Reader, ending: Row) -> None:
        """Give the reader a last row, which has a finish reason or an error."""
        reader.failure = ending[2].get("error")
        if reader.answered and not (reader.answered.is_set() or reader.accepted):
            reader.closed = True  # its opener raises the error, so its callback is not told too
        self.arrived.setdefault(reader, []).append(ending)
        self._forget(reader)

    def _forget(self, reader: Reader) -> None:
        reader.ended = True
        del self.readers[reader.key]
        self.dropped.append(reader.key)
        if reader.answered:
            reader.answered.set()


def _rows_from(wanted: int, seq: int, rows: list[Any]) -> list[Any]:
    """Without those that have come before. Beyond a gap there are none: a status will show it."""
    for at, row in enumerate(rows):
        if seq == wanted:
            return rows[at:]
        seq += count_outputs(row) if len(row) > 2 else 1
    return []
