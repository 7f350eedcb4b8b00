"""Who is owed which results. This wire has no acknowledgements, so what is sent is forgotten.

Rules only. The caller passes the time in, and holds the Server's lock.
"""

from __future__ import annotations

import logging
import pickle
from copy import copy
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Iterable, List, NamedTuple, Protocol

from ..errors import Error, InvalidRequest, Unavailable, bad_output
from ..limits import BATCH_BYTES, REMEMBERED_IDS, Limits
from ..messages import Output, Request, short_id
from ..metrics import Metrics
from ..transport import wire
from ..transport.engine_side.cache import EVICTED, EXPIRED, Log, ResultCache
from .results import ReplyWriter, ResultWriter

logger = logging.getLogger(__name__)

MESSAGES_AT_ONCE = 1024  # to one recipient, before the others get their turn
RESULT_BYTES = 400  # about what a result has beyond its row: its keys and its times

Batch = List[List[wire.Fields]]  # for each request, its results


class Way(Protocol):
    """What the ledger needs of an outlet."""

    most_requests: int
    most_results: int

    def send(self, name: Any, batch: Batch) -> bool: ...
    def is_present(self, name: Any) -> bool: ...
    def lose(self, recipient: Recipient) -> None: ...


class Recipient(NamedTuple):
    """A log's `owner`. In per-query mode a log has none until somebody subscribes."""

    outlet: Way
    name: Any  # what the outlet knows it by


@dataclass
class Account:
    """A log's `meta`."""

    writer: ResultWriter | ReplyWriter
    sent: int = 0  # rows


class Ledger:
    def __init__(self, limits: Limits, aggregate: bool) -> None:
        self._aggregate = aggregate
        self.metrics = Metrics(EXPIRED, EVICTED)
        self.cache = ResultCache(limits, self.metrics, self._owe_error)
        self.owed: dict[Any, dict[Log, None]] = {}  # for each recipient, an ordered set
        self._just_ended: list[Log] = []
        self._full: set[Recipient] = set()  # those whose sockets refused the latest message

    # To the engine

    def queue(self, log: Log, request: Request, now: float) -> None:
        """A request may hold arrays, so it waits as our own pickle."""
        log.group = request.group or log.id
        log.size += log.meta.writer.prompt_bytes
        self.cache.add(log, now, pickle.dumps(request))

    def take(self) -> Request | None:
        taken = self.cache.queue.take()
        return None if taken is None else pickle.loads(taken[1])

    # From the engine

    def publish(self, outputs: Iterable[Output], now: float) -> None:
        queue = self.cache.queue
        for output in outputs:
            if output.request_id not in queue.running:
                continue  # the engine hasn't heard yet that it was given up
            log = self.cache.logs[output.request_id]
            if output.tool_calls and not log.meta.writer.for_fdcomm:
                queue.end(log.id, tell_engine=True)
                cause = "the engine made tool calls, which this client can't be sent"
                output = Output(log.id, error=InvalidRequest(cause, "tools"))
            elif output.embedding is not None and output.finish_reason is None:
                queue.end(log.id, tell_engine=True)  # a pooling result stands alone
                output = replace(output, finish_reason="stop")
            self.append(log, output, now)
        self.cache.make_room()

    def append(self, log: Log, output: Output, now: float) -> None:
        if log.ending is None and self._is_cached(log):
            self.cache.append(log, output, now)
            if log.ending is not None:
                self._just_ended.append(log)
            self.owe(log)

    def owe(self, log: Log) -> None:
        if log.owner is not None and log.meta.sent < log.end:
            self.owed.setdefault(log.owner, {})[log] = None

    def expire(self, now: float) -> None:
        """A result that didn't leave at once is kept, and so may expire or be evicted."""
        for log in filter(self._is_cached, self._just_ended):
            self.cache.keep(log, now)
        self._just_ended.clear()
        self.cache.expire(now)

    def _is_cached(self, log: Log) -> bool:
        return self.cache.logs.get(log.id) is log

    # Failures

    def fail(self, log: Log, error: Error) -> None:
        """Drop what is unsent, stop the engine's work, and tell the recipient."""
        self.cache.remove(log, None)  # with no tombstone: FastDeploy's callers may use an id again
        self._owe_error(log, error)

    def _owe_error(self, log: Log, error: Error) -> None:
        self.owed.get(log.owner, {}).pop(log, None)
        log.rows.clear()  # `_just_ended` may hold the log a moment longer
        self.refuse(log.owner, log.meta.writer, error)

    def refuse(self, recipient: Any, writer: ResultWriter | ReplyWriter, error: Error) -> None:
        """The error goes in a log outside the cache, since the cache may be what is full."""
        if len(self.owed.get(recipient, ())) < REMEMBERED_IDS:
            notice = Log(writer.id, recipient, meta=Account(writer.without_prompt()))
            notice.rows.append(wire.encode_row(Output(writer.id, error=error)))
            self.owe(notice)

    def interrupt(self, recipient: Recipient) -> list[Log]:
        """Its link dropped, perhaps with results in it. Requests that have had none can go on."""
        begun = [log for log in self._logs_of(recipient) if log.meta.sent]
        cause = "the link for results dropped or was taken over, so outputs may be lost"
        for log in begun:
            self.fail(log, Unavailable(cause))
        return begun

    def forget(self, recipient: Recipient) -> None:
        """It is gone for good."""
        self.owed.pop(recipient, None)
        for log in self._logs_of(recipient):
            self.cache.remove(log, None)

    def _logs_of(self, recipient: Recipient) -> list[Log]:
        return [log for log in self.cache.logs.values() if log.owner == recipient]

    # To the recipients

    def owes_anyone_present(self) -> bool:
        return any(outlet.is_present(name) for outlet, name in list(self.owed))

    def flush(self) -> bool:
        """Give each recipient a turn. Returns whether anything was sent."""
        self._full.intersection_update(self.owed)
        sent = False
        for recipient in list(self.owed):
            outlet = recipient.outlet
            if not outlet.is_present(recipient.name):
                continue
            for _ in range(MESSAGES_AT_ONCE if outlet.most_requests == 1 else 1):
                if not (recipient in self.owed and self._send(recipient, outlet.most_requests)):
                    break
                sent = True
        return sent

    def _send(self, recipient: Recipient, most_logs: int) -> bool:
        """Send a message's worth. If the socket won't take it, it all stays."""
        owed = self.owed[recipient]
        if recipient in self._full:  # writing is slow and holds the lock, so risk only one result
            taken = _take(islice(owed, 1), 1)
        else:
            taken = _take(islice(owed, most_logs), recipient.outlet.most_results)
        writers = {log: copy(log.meta.writer) for log in taken}  # as writing counts tokens
        try:
            batch = [self._results(log, rows, writers[log]) for log, rows in taken.items()]
            if batch and not recipient.outlet.send(recipient.name, batch):
                self._full.add(recipient)
                return False
        except ConnectionError:
            recipient.outlet.lose(recipient)
            return False
        except Exception as error:  # such as an integer of 70 bits, or the tokenizer's
            if len(taken) > 1:  # halve the batch until the one at fault stands alone
                return self._send(recipient, len(taken) // 2)
            [log] = taken
            logger.error("an output of %s can't be sent", short_id(log.id), exc_info=error)
            self.fail(log, bad_output(f"an output can't be sent: {type(error).__name__}"))
            return True

        self._full.discard(recipient)
        for log, rows in taken.items():
            log.meta.writer = writers[log]
            log.meta.sent += len(rows)
            del owed[log]
            self.owe(log)  # at the back, so that a long replay takes turns with the others
            if self._is_cached(log):
                self.cache.trim(log, log.meta.sent)
                if log.ending is not None and log.meta.sent == log.end:
                    self.cache.remove(log, None)
        if not owed:
            del self.owed[recipient]
        return True

    def _results(self, log: Log, rows: list[str], writer: ResultWriter) -> list[wire.Fields]:
        if self._aggregate and len(rows) > 1:
            rows = wire.merge_rows(rows)
        return [
            writer.write(wire.decode_row(log.id, seq, wire.from_json(row)))
            for seq, row in enumerate(rows, log.meta.sent)
        ]


def _take(logs: Iterable[Log], most_rows: int) -> dict[Log, list[str]]:
    """The next rows of each log, until they would fill a message."""
    taken: dict[Log, list[str]] = {}
    size = 0
    for log in logs:
        start = log.meta.sent - log.first
        for row in log.rows[start : start + most_rows]:
            if size >= BATCH_BYTES:
                return taken
            taken.setdefault(log, []).append(row)
            size += len(row) + RESULT_BYTES
        if not log.meta.sent or log.ending is not None:  # a first or last result has the prompt
            size += log.meta.writer.prompt_bytes
    return taken
