"""Which reader is owed which results. This wire has no acknowledgements, so what is sent is forgotten.

Rules only. The caller passes the time in, and holds whatever lock is needed.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import islice
from typing import Callable, Hashable, Iterable, List

from ..errors import EngineError, Error, Unavailable
from ..limits import BATCH_BYTES, REMEMBERED_IDS, Limits
from ..messages import Output
from ..metrics import Metrics
from ..transport import wire
from ..transport.engine_side.result_cache import EVICTED, EXPIRED, Log, ResultCache
from ..transport.wire import Message
from .results import ResultWriter

BATCH_ROWS = 64  # of one request in one message; a result is some twenty times the size of its row

Batch = List[List[Message]]  # for each request, its results


@dataclass
class Ticket:
    """A log's `meta`. Its `owner` is its reader, or None until one subscribes."""

    writer: ResultWriter
    sent: int = 0  # rows


class Outbox:
    def __init__(self, limits: Limits, aggregate: bool) -> None:
        self._limits = limits
        self._aggregate = aggregate
        self.metrics = Metrics(EXPIRED, EVICTED)
        self.cache = ResultCache(limits, self.metrics, self._owe_error)
        self.owed: dict[Hashable, dict[Log, None]] = {}  # for each reader, an ordered set
        self._just_ended: list[Log] = []

    def publish(self, outputs: Iterable[Output], now: float) -> None:
        for output in outputs:
            if output.request_id not in self.cache.running:
                continue  # the engine hasn't heard yet that it was given up
            log = self.cache.logs[output.request_id]
            if output.error is not None and output.text:  # the reader gets the text, then the error
                self.append(log, replace(output, error=None, finish_reason=None), now)
                output = Output(log.id, error=output.error)
            if (
                output.embedding is not None and output.finish_reason is None
            ):  # a pooling result stands alone
                self.cache.cancel(log)
                output = replace(output, finish_reason="stop")
            self.append(log, output, now)
        self.cache.make_room()

    def append(self, log: Log, output: Output, now: float) -> None:
        if log.ending is not None or self.cache.logs.get(log.id) is not log:
            return
        try:
            row = wire.encode_row(output)
            if len(row) > self._limits.message_bytes:
                raise ValueError(
                    f"it has {len(row)} bytes: message_bytes is {self._limits.message_bytes}"
                )
        except Exception as error:
            self.cache.cancel(log)
            output = Output(log.id, error=EngineError(f"an output can't be sent: {error}"))
            row = wire.encode_row(output)
        self.cache.append(log, row)
        if output.finish_reason is not None or output.error is not None:
            self._just_ended.append(log)
            self.cache.finish(log, {}, now)
        self.owe(log)

    def expire(self, now: float) -> None:
        """A result that didn't leave at once becomes a kept one, which the cache may expire or evict."""
        for log in self._just_ended:
            if self.cache.logs.get(log.id) is log:
                log.kept = True
                self.cache.finish(log, {}, now)
        self._just_ended.clear()
        self.cache.expire(now)

    def owe(self, log: Log) -> None:
        if log.owner is not None and log.meta.sent < log.end:
            self.owed.setdefault(log.owner, {})[log] = None

    def fail(self, log: Log, error: Error) -> None:
        """Drop what is unsent, stop the engine's work, and tell the reader."""
        self.cache.remove(log, None)  # with no tombstone: FastDeploy's callers may use an id again
        self._owe_error(log, error)

    def _owe_error(self, log: Log, error: Error) -> None:
        self.owed.get(log.owner, {}).pop(log, None)
        self.refuse(log.owner, log.meta.writer, error)

    def refuse(self, reader: Hashable, writer: ResultWriter, error: Error) -> None:
        """The error goes in a log outside the cache, since the cache may be what is full."""
        if len(self.owed.get(reader, ())) < REMEMBERED_IDS:
            notice = Log(writer.id, reader, meta=Ticket(writer))
            notice.rows.append(wire.encode_row(Output(writer.id, error=error)))
            self.owe(notice)

    def interrupt(self, reader: Hashable) -> list[Log]:
        """Its link dropped, perhaps with results in it. Requests that have had none can go on."""
        begun = [log for log in self.cache.logs.values() if log.owner == reader and log.meta.sent]
        for log in begun:
            self.fail(
                log,
                Unavailable(
                    "the link for results dropped or was taken over, so outputs may be lost"
                ),
            )
        return begun

    def forget(self, reader: Hashable) -> None:
        """It is gone for good."""
        self.owed.pop(reader, None)
        for log in [log for log in self.cache.logs.values() if log.owner == reader]:
            self.cache.remove(log, None)

    def flush(
        self, reader: Hashable, send: Callable[[Batch], bool], most_logs: int, most_rows: int
    ) -> bool:
        """Send a message's worth of what the reader is owed. If `send` says no, it all stays."""
        owed = self.owed[reader]
        taken = _take(owed, most_logs, most_rows)
        writers = {
            log: replace(log.meta.writer) for log in taken
        }  # copies, as writing counts tokens
        try:
            if taken and not send(
                [self._results(log, rows, writers[log]) for log, rows in taken.items()]
            ):
                return False
        except (
            ValueError,
            TypeError,
            LookupError,
        ) as error:  # such as an integer too large for MessagePack
            if len(taken) > 1:  # halve the batch until the one at fault stands alone
                return self.flush(reader, send, len(taken) // 2, most_rows)
            self.fail(next(iter(taken)), EngineError(f"an output can't be sent: {error!r}"))
            return True
        for log, rows in taken.items():
            del owed[log]
            log.meta.writer, log.meta.sent = writers[log], log.meta.sent + len(rows)
            self.owe(log)  # at the back, so that a long replay takes turns with the others
            if self.cache.logs.get(log.id) is log:
                self.cache.trim(log, log.meta.sent)
                if log.ending is not None and log.meta.sent == log.end:
                    self.cache.remove(log, None)
        if not owed:
            del self.owed[reader]
        return True

    def _results(self, log: Log, rows: list[str], writer: ResultWriter) -> list[Message]:
        rows = wire.merge_rows(rows) if self._aggregate and len(rows) > 1 else rows
        outputs = (
            wire.decode_row(log.id, seq, wire.from_json(row))
            for seq, row in enumerate(rows, log.meta.sent)
        )
        return [writer.write(output) for output in outputs]


def _take(logs: Iterable[Log], most_logs: int, most_rows: int) -> dict[Log, list[str]]:
    taken: dict[Log, list[str]] = {}
    size = 0
    for log in islice(logs, most_logs):
        start, writer = log.meta.sent - log.first, log.meta.writer
        for row in log.rows[start : start + most_rows]:
            if size >= BATCH_BYTES:
                return taken
            taken.setdefault(log, []).append(row)
            size += len(row)
        if not log.meta.sent or log.ending is not None:  # a first or last result carries the prompt
            size += len(writer.prompt) + 4 * len(writer.prompt_ids)
    return taken
