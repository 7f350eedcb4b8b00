"""Who is owed which results. This wire has no acknowledgements, so what is sent is forgotten.

A log's `owner` is its `Recipient`, and its `meta` is the writer of its results. The caller passes
the time in, and holds the Server's lock.
"""

from __future__ import annotations

import logging
from itertools import islice
from typing import Any

from ..errors import Error, InvalidRequest, Unavailable, bad_output
from ..limits import BATCH_BYTES, REMEMBERED_IDS, Limits
from ..messages import short_id
from ..metrics import Metrics
from ..rows import Row, error_row, output_of
from ..transport import wire
from ..transport.engine_side.cache import EVICTED, EXPIRED, ResultCache
from ..transport.engine_side.log import Log
from .recipient import MOST_RESULTS, Recipient
from .results import ResultWriter

logger = logging.getLogger(__name__)


class Ledger:
    def __init__(self, limits: Limits, aggregate: bool) -> None:
        self.limits = limits
        self.aggregate = aggregate
        self.metrics = Metrics(EXPIRED, EVICTED)
        self.cache = ResultCache(limits, self.metrics, self._owe_error)
        self.due: dict[Recipient, None] = {}  # those that `flush` should look at
        self._ended: list[Log] = []  # since the last `expire`, which must not walk a day's results

    def publish(self, request_id: str, row: Row) -> None:
        queue = self.cache.queue
        if request_id not in queue.running:
            return  # the engine hasn't heard yet that it was given up
        log = self.cache.logs[request_id]
        text, token_ids, parts = row
        if parts.get("tool_calls") and not log.meta.for_fdcomm:
            queue.end(log.id, tell_engine=True)
            cause = "the engine made tool calls, which this client can't be sent"
            row = error_row(InvalidRequest(cause, "tools"))
        elif "embedding" in parts and "finish_reason" not in parts:
            queue.end(log.id, tell_engine=True)  # a pooling result stands alone
            row = text, token_ids, {**parts, "finish_reason": "stop"}
        self.append(log, row)

    def append(self, log: Any, row: Row) -> None:
        if self._is_cached(log) and log.ending is None:
            self.cache.append(log, row)
            if log.ending is not None:
                self._ended.append(log)
            if log.meta.written < log.end:
                log.owner.owed.setdefault(log, None)
                self.due[log.owner] = None

    def give(self, recipient: Recipient, identity: bytes) -> None:
        """Somebody has subscribed, and gets what has waited."""
        recipient.identity = identity
        self.due[recipient] = None

    def expire(self, now: float) -> None:
        """A result that didn't leave at once is kept, and so may expire or be evicted."""
        for log in self._ended:
            if self._is_cached(log) and not log.keep:
                self.cache.keep(log, now)
                self.cache.spare(log)
        self._ended.clear()
        self.cache.expire(now)

    def _is_cached(self, log: Log) -> bool:
        return self.cache.logs.get(log.id) is log

    # Failures

    def fail(self, log: Log, error: Error) -> None:
        """Drop what is unsent, stop the engine's work, and tell the recipient."""
        self.cache.remove(log, None)  # with no tombstone: FastDeploy's callers may use an id again
        self._owe_error(log, error)

    def _owe_error(self, log: Any, error: Error) -> None:
        log.owner.owed.pop(log, None)
        self.refuse(log.owner, log.meta, error)

    def refuse(self, recipient: Recipient, writer: ResultWriter, error: Error) -> None:
        """The error waits outside the cache, since the cache may be what is full."""
        if len(self.due) + len(recipient.owed) < 2 * REMEMBERED_IDS:
            recipient.owed[Log(writer.id)] = recipient.encode_error(writer, error)
            self.due[recipient] = None

    def interrupt(self, recipient: Recipient, for_good: bool = False) -> list[Log]:
        """Its link dropped, perhaps with results in it. Fail the requests that have had any."""
        logs = [log for log in self.cache.logs.values() if log.owner is recipient]
        failed = [log for log in logs if for_good or log.meta.has_begun]
        cause = "the link for results dropped or was taken over, so outputs may be lost"
        for log in failed:
            self.fail(log, Unavailable(cause))
        return failed

    # To the recipients

    def owes_anyone_present(self) -> bool:
        return any(recipient.owed and recipient.is_present for recipient in self.due)

    def flush(self) -> bool:
        """Send each recipient one message. Returns whether any left."""
        has_sent = False
        full = set()  # one client's requests share a connection, so one try does for them all
        for recipient in list(self.due):
            connection = (recipient.channel, recipient.identity)
            if not recipient.owed or recipient.identity is None:
                del self.due[recipient]
            elif connection not in full and self._send(recipient):
                has_sent = True
            else:
                full.add(connection)
        return has_sent

    def _send(self, recipient: Recipient) -> bool:
        """Send one message, in which each log has one turn. Returns whether it left."""
        owed = recipient.owed
        message: dict[Any, bytes] = {}
        size = 0
        for log in list(islice(owed, recipient.form.requests)):
            message[log] = owed[log] or self._encode_next(log)
            owed[log] = message[log]  # for the next try, should the socket be full
            size += len(message[log])
            if size >= BATCH_BYTES:
                break
        try:
            if not recipient.send(list(message.values())):
                return False
        except ConnectionError:
            self.interrupt(recipient, for_good=recipient.form.requests == 1)
            return False

        del self.due[recipient]
        for log in message:
            del owed[log]
            if self._is_cached(log):
                log.meta.has_begun = True
                if log.meta.written < log.end:
                    owed[log] = None  # at the back, so that a long replay takes turns
                elif log.ending is not None:
                    self.cache.remove(log, None)
        if owed:
            self.due[recipient] = None  # likewise
        return True

    def _encode_next(self, log: Any) -> bytes:
        recipient: Recipient = log.owner
        start = log.meta.written - log.first
        rows = log.rows[start : start + MOST_RESULTS]
        while len(rows) > 1 and sum(map(len, rows)) > BATCH_BYTES:
            del rows[len(rows) // 2 :]
        try:
            if self.aggregate and len(rows) > 1:
                rows = wire.merge_rows(rows)
            results = []
            for row in rows[: recipient.form.results]:
                output = output_of(wire.decode_row(row), log.id, log.meta.written)
                log.meta.written += output.count
                results.append(log.meta.write(output))
            self.cache.trim(log, log.meta.written)
            return recipient.form.encode(results)
        except Exception as error:  # such as an integer of 70 bits, or the tokenizer's
            logger.error("an output of %s can't be sent", short_id(log.id), exc_info=error)
            self.cache.remove(log, None)
            log.rows.clear()  # it stays owed, but outside the budget
            failure = bad_output(f"an output can't be sent: {type(error).__name__}")
            return recipient.encode_error(log.meta, failure)
