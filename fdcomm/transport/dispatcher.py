"""The engine's side of delivery: who reads which log, and how far each has got.

There is one mechanism. A reader has a cursor in a log and is sent `log[position:limit]`; if the send
fails, the cursor stays. A late reader, a slow one and a reconnected one are all just cursors.

Rules only. The caller passes the time in, and holds whatever lock is needed.
"""

from __future__ import annotations

from collections import deque
from dataclasses import replace
from typing import Callable, Iterable, Protocol

from .. import errors
from ..errors import Aborted, Busy, ConfigError, EngineError, Error, Expired, InvalidRequest, Overloaded, Unavailable
from ..limits import BATCH_BYTES, META_BYTES, REMEMBERED_IDS, Limits
from ..messages import Output, is_shallow, new_id
from ..metrics import Metrics
from . import wire
from .modes import Mode
from .result_cache import EVICTED, EXPIRED, Log, ResultCache
from .wire import Message

FIRST_RETRY, LAST_RETRY = 0.001, 0.05  # seconds between tries of a send that fails

SUBMITTED = "fdcomm_requests_submitted_total"
ABORTED = "fdcomm_requests_aborted_total"
REFUSED = "fdcomm_requests_refused_total"
REPLAYS = "fdcomm_replays_total"
REWINDS = "fdcomm_rewinds_total"
UNKNOWN = "fdcomm_unknown_subscriptions_total"
LAPSED = "fdcomm_leases_expired_total"


class Routes(Protocol):
    """The ways down to clients. Nothing here blocks; a send says whether the frame was taken."""

    def open(self, name: str, reply_to: object) -> None: ...
    def close(self, name: str) -> None: ...
    def send(self, name: str, frame: bytes) -> bool: ...
    def send_refusal(self, name: str, frame: bytes) -> bool: ...
    def is_connected(self, name: str, probe: bytes) -> bool: ...


class Subscriber:
    """One result connection of one client."""

    def __init__(self, name: str, reply_to: object) -> None:
        self.name = name
        self.quoted_name = wire.to_json(name)
        self.reply_to = reply_to
        self.n = -1  # the number of its latest message
        self.heard_at = 0.0
        self.cursors: dict[str, Cursor] = {}
        self.ready: dict[Cursor, None] = {}  # an ordered set: cursors that may have rows to send
        self.retry_at = 0.0
        self.retry_after = FIRST_RETRY
        # What its next status has to say:
        self.status_due = False
        self.unknown: set[str] = set()
        self.attached: set[str] = set()
        self.refused: dict[str, Error] = {}
        self.unanswered_syncs = 0
        self.unanswered_since = 0.0


class Cursor:
    __slots__ = ("key", "limit", "log", "position", "quoted_key", "subscriber")

    def __init__(self, subscriber: Subscriber, key: str, log: Log, position: int, limit: int) -> None:
        self.subscriber = subscriber
        self.key = key
        self.quoted_key = wire.to_json(key)
        self.log = log
        self.position = position  # the next output to send
        self.limit = limit  # the first output that the reader has no room for


class Dispatcher:
    def __init__(
        self, mode: Mode, limits: Limits, routes: Routes, vitals: Callable[[], Message] = dict, aggregate: bool = False
    ) -> None:
        self._mode = mode
        self._limits = limits
        self._routes = routes
        self._vitals = vitals  # the engine's own part of a status
        self._aggregate = aggregate
        self.epoch = new_id()[:16]  # tells this run of the engine from any other
        self.metrics = Metrics(SUBMITTED, ABORTED, REFUSED, REPLAYS, REWINDS, UNKNOWN, LAPSED, EXPIRED, EVICTED)
        self.cache = ResultCache(limits, self.metrics, self._turn_readers_away)
        self.subscribers: dict[str, Subscriber] = {}
        self.commands: list[tuple[str, str, Message]] = []  # id, name and arguments, for the caller to run
        self.draining = False

    # From clients

    def handle(self, message: Message, size: int, now: float) -> None:
        name = message.get("from")
        if not isinstance(name, str):
            return
        try:
            subscriber = self._admit(name, message)
            # Ignoring what is late or repeated turns every mishap into loss, which syncs repair.
            if subscriber is None or message["n"] <= subscriber.n:
                return
            subscriber.n, subscriber.heard_at = message["n"], now
            for key in message.get("drop", ()):
                self._unsubscribe(subscriber, key)
            if message["type"] == "bye":
                self._forget(subscriber, None)
            elif message["type"] == "sync":
                self._expect_answers_to_arrive(subscriber, now)
                self._sync(subscriber, message)
            elif message["type"] != "drop":
                self._submit(subscriber, message, size)
        except Error as error:
            refusal = {"to": name[:300], "mode": self._mode.name, "error": errors.to_json(error)}
            self._routes.send_refusal(name, wire.encode("refuse", refusal))

    def _admit(self, name: str, message: Message) -> Subscriber | None:
        if message["v"] != wire.VERSION:
            raise ConfigError(f"the engine speaks only version {wire.VERSION} of the protocol")
        if name in self.subscribers or message["type"] == "bye":
            return self.subscribers.get(name)
        if message.get("mode") != self._mode.name:
            raise ConfigError(f"the engine's mode is {self._mode.name}", code="wrong_mode")
        if self._mode.exclusive:
            for holder in list(self.subscribers.values()):
                if self._routes.is_connected(holder.name, wire.encode("ping", {"to": holder.name})):
                    raise Busy("another client holds this per-step engine")
                self._forget(holder, Busy("another client took the engine over while this one's link was down"))
        if len(self.subscribers) >= self._limits.max_clients:
            raise Overloaded(f"the engine has too many clients: max_clients is {self._limits.max_clients}")
        self._routes.open(name, message.get("reply_to"))
        subscriber = self.subscribers[name] = Subscriber(name, message.get("reply_to"))
        return subscriber

    def _expect_answers_to_arrive(self, subscriber: Subscriber, now: float) -> None:
        """Syncs come up but no status goes down: the client can't know why unless it is told."""
        if not subscriber.unanswered_syncs:
            subscriber.unanswered_since = now
        subscriber.unanswered_syncs += 1
        # Time alone would blame a client that was paused; a count alone, an engine that was.
        long_enough = now - subscriber.unanswered_since > self._limits.grace
        if self._mode.pushed and long_enough and subscriber.unanswered_syncs > 4:
            error = Unavailable(f"the engine can't connect back to {subscriber.reply_to}: see reply_address")
            self._forget(subscriber, error)
            raise errors.copy_of(error)

    def _submit(self, subscriber: Subscriber, message: Message, size: int) -> None:
        key = message["stream"]
        if message.get("epoch") != self.epoch:
            subscriber.status_due = True  # which shows the client that the engine restarted
            return
        subscriber.unknown.discard(key)
        owner = (subscriber.name, key)
        log = self.cache.logs.get(wire.request_id_of(key))
        try:
            if log is None or log.owner != owner:
                log = Log(wire.request_id_of(key), owner, message.get("keep") is True, message.get("meta"))
                self._open(log, message, size)
        except Error as error:
            self.metrics.add(REFUSED)
            self._refuse(subscriber, key, errors.copy_of(error))
            return
        if key not in subscriber.cursors:
            self._subscribe(subscriber, key, log, 0, max(message["limit"], 0))
        subscriber.status_due |= log.kept  # its submitter waits to hear that it arrived
        self.cache.make_room()

    def _open(self, log: Log, message: Message, size: int) -> None:
        if message["type"] == "control":
            log.is_command, log.kept, log.meta = True, False, None
            self.cache.add(log, None)
            self.commands.append((log.id, message["name"], message["args"]))
            return
        if self.draining:
            raise Unavailable("the engine is shutting down")
        if size > self._limits.message_bytes:
            raise InvalidRequest(f"the request has {size} bytes: message_bytes is {self._limits.message_bytes}")
        request = wire.decode_request(log.id, message["request"])
        self.cache.add(log, request, size, 0 if log.meta is None else _size_of_meta(log.meta))
        self.metrics.add(SUBMITTED)

    def _sync(self, subscriber: Subscriber, message: Message) -> None:
        """A sync lists all that the client reads, so it makes up for any message that was lost."""
        subscriber.status_due = True
        if message.get("epoch") != self.epoch:
            return
        want, redo = message["want"], set(message.get("redo", ()))
        subscriber.attached = set(message.get("attach", ()))
        subscriber.unknown = set()
        for key in subscriber.cursors.keys() - want.keys():
            self._unsubscribe(subscriber, key)
        for key, (received, limit) in want.items():
            cursor = subscriber.cursors.get(key)
            if cursor is not None:
                self.cache.trim(cursor.log, received)
                if key in redo:
                    self.metrics.add(REWINDS)
                    cursor.position = cursor.log.first
                cursor.position, cursor.limit = max(cursor.position, received), limit
                subscriber.ready[cursor] = None
            elif key in subscriber.attached:
                self._attach(subscriber, key, received, limit)
            else:
                subscriber.unknown.add(key)

    def _attach(self, subscriber: Subscriber, key: str, start: int, limit: int) -> None:
        log = self.cache.logs.get(wire.request_id_of(key))
        if log is not None and log.kept:
            self.metrics.add(REPLAYS)
            self._subscribe(subscriber, key, log, start, limit)
        else:
            self.metrics.add(UNKNOWN)
            self._refuse(subscriber, key, self.cache.why_missing(wire.request_id_of(key)))

    def _subscribe(self, subscriber: Subscriber, key: str, log: Log, start: int, limit: int) -> None:
        cursor = subscriber.cursors[key] = Cursor(subscriber, key, log, start, limit)
        log.cursors.append(cursor)
        subscriber.ready[cursor] = None

    def _unsubscribe(self, subscriber: Subscriber, key: str, reason: Error | None = None) -> None:
        """An ordinary request has one reader, and ends when that one leaves."""
        cursor = subscriber.cursors.pop(key, None)
        if cursor is None:
            return
        subscriber.ready.pop(cursor, None)
        log = cursor.log
        log.cursors.remove(cursor)
        if not log.kept and log.id in self.cache.logs:
            if log.ending is None:
                self.metrics.add(ABORTED)
                reason = reason or Aborted("the request was aborted")
            self.cache.remove(log, reason)

    def _refuse(self, subscriber: Subscriber, key: str, error: Error) -> None:
        if len(subscriber.refused) < REMEMBERED_IDS:  # the rest are asked for again
            subscriber.refused[key] = error
        subscriber.status_due = True

    def _turn_readers_away(self, log: Log, reason: Error) -> None:
        for cursor in list(log.cursors):
            self._unsubscribe(cursor.subscriber, cursor.key)
            self._refuse(cursor.subscriber, cursor.key, reason)

    def _forget(self, subscriber: Subscriber, reason: Error | None) -> None:
        for key in list(subscriber.cursors):
            self._unsubscribe(subscriber, key, reason)
        del self.subscribers[subscriber.name]
        self._routes.close(subscriber.name)

    def abort(self, request_id: str) -> bool:
        log = self.cache.logs.get(request_id)
        if log is not None:
            self.metrics.add(ABORTED, log.ending is None)
            self.cache.remove(log, Aborted("the request was aborted"))
        return log is not None

    def expire(self, now: float) -> None:
        self.cache.expire(now)
        lease = self._limits.lease
        for subscriber in list(self.subscribers.values()):
            if now - subscriber.heard_at > lease:
                self.metrics.add(LAPSED)
                self._forget(subscriber, Expired(f"the engine heard nothing from this client for {lease} s"))

    # From the engine

    def publish(self, outputs: Iterable[Output], now: float) -> None:
        cache, largest = self.cache, self._limits.message_bytes
        for output in outputs:
            log = cache.logs.get(output.request_id)
            if log is None or log.ending is not None:
                continue  # the engine hasn't heard yet that it was given up
            if output.error is not None and output.text:  # the reader gets the text, then the error
                text = replace(output, error=None, finish_reason=None)
                self.publish([text, Output(log.id, error=output.error)], now)
                continue
            try:
                row = wire.encode_row(output)
                if len(row) > largest:
                    raise ValueError(f"it has {len(row)} bytes: message_bytes is {largest}")
            except Exception as error:
                cache.cancel(log)
                output = Output(log.id, error=EngineError(f"an output can't be sent: {error}"))
                row = wire.encode_row(output)
            cache.append(log, row)
            if output.error is not None:
                cache.finish(log, {"error": errors.to_json(output.error)}, now)
            elif output.finish_reason is not None:
                cache.finish(log, {"finish_reason": output.finish_reason, "usage": output.usage}, now)
            for cursor in log.cursors:
                cursor.subscriber.ready[cursor] = None
        cache.make_room()

    # To clients

    def flush(self, now: float) -> float | None:
        """Send all that can be sent. Returns when to try again, if anything had to stay."""
        retries = []
        for subscriber in self.subscribers.values():
            if not (subscriber.ready or subscriber.status_due):
                continue
            if now >= subscriber.retry_at:
                if self._send_status(subscriber) and self._send_outputs(subscriber):
                    subscriber.retry_after = FIRST_RETRY
                    continue
                subscriber.retry_at = now + subscriber.retry_after
                subscriber.retry_after = min(subscriber.retry_after * 2, LAST_RETRY)
            retries.append(subscriber.retry_at)
        return min(retries, default=None)

    def _send_status(self, subscriber: Subscriber) -> bool:
        """It travels behind the outputs that it counts, so a client that has fewer has lost some."""
        if not subscriber.status_due:
            return True
        cursors = subscriber.cursors
        ended = {key: {"error": errors.to_json(error)} for key, error in subscriber.refused.items()}
        for key, cursor in cursors.items():
            if cursor.log.ending is not None and cursor.position >= cursor.log.end:
                ended[key] = cursor.log.ending
        status = {
            "to": subscriber.name,
            "n": subscriber.n,
            "epoch": self.epoch,
            "sent": {key: cursor.position for key, cursor in cursors.items()},
            "ended": ended,
            "unknown": list(subscriber.unknown),
            "meta": {key: cursors[key].log.meta for key in subscriber.attached if key in cursors},
            "load": len(self.cache.queue) + len(self.cache.running),
            "draining": self.draining,
            "lease": self._limits.lease,
            "message_bytes": self._limits.message_bytes,
            **self._vitals(),
        }
        if not self._routes.send(subscriber.name, wire.encode("status", status)):
            return False
        subscriber.status_due, subscriber.unanswered_syncs = False, 0
        subscriber.unknown, subscriber.attached, subscriber.refused = set(), set(), {}
        return True

    def _send_outputs(self, subscriber: Subscriber) -> bool:
        waiting = deque(subscriber.ready)
        subscriber.ready.clear()
        full = BATCH_BYTES if self._mode.batched else 1  # unbatched, any one run fills a message
        while waiting:
            runs, moved, size = [], [], 0
            while waiting and size < full:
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
            if runs and not self._routes.send(subscriber.name, wire.encode_out(subscriber.quoted_name, runs)):
                for cursor, position in reversed(moved):
                    cursor.position = position
                    waiting.appendleft(cursor)
                subscriber.ready = dict.fromkeys(waiting)
                return False
        return True


def _size_of_meta(meta: object) -> int:
    try:
        size = len(wire.to_json(meta)) if is_shallow(meta) else None
    except ValueError:  # 1e999 parses, as infinity, but can't be sent back
        size = None
    if size is None or size > META_BYTES:
        raise InvalidRequest(f"meta must be JSON of at most {META_BYTES} bytes", "meta")
    return size
