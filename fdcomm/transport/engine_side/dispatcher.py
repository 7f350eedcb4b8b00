"""The engine's side of delivery: what each message from a client does, and where each output goes.

Rules only. The caller passes the time in, and holds whatever lock is needed.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Callable, Iterable, Protocol

from ... import errors
from ...errors import (
    Aborted,
    Busy,
    ConfigError,
    EngineError,
    Error,
    Expired,
    InvalidRequest,
    Overloaded,
    Unavailable,
)
from ...limits import META_BYTES, Limits
from ...messages import Output, is_shallow, new_id
from ...metrics import Metrics
from .. import wire
from ..modes import Mode
from ..wire import Message
from .result_cache import EVICTED, EXPIRED, Log, ResultCache
from .sender import Subscriber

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


class Dispatcher:
    def __init__(
        self,
        mode: Mode,
        limits: Limits,
        routes: Routes,
        vitals: Callable[[], Message] = dict,
        aggregate: bool = False,
    ) -> None:
        self._mode = mode
        self._limits = limits
        self._routes = routes
        self._vitals = vitals  # the engine's own part of a status
        self._aggregate = aggregate
        self.epoch = new_id()[:16]  # tells this run of the engine from any other
        self.metrics = Metrics(
            SUBMITTED, ABORTED, REFUSED, REPLAYS, REWINDS, UNKNOWN, LAPSED, EXPIRED, EVICTED
        )
        self.cache = ResultCache(limits, self.metrics, self._turn_readers_away)
        self.subscribers: dict[str, Subscriber] = {}
        self.commands: list[
            tuple[str, str, Message]
        ] = []  # id, name and arguments, for the caller to run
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
                self._expect_answers_to_arrive(subscriber, message.get("reply_to"), now)
                self._sync(subscriber, message)
            elif message["type"] != "drop":
                self._submit(subscriber, message, size)
        except Error as error:
            refusal = {"to": name[:300], "mode": self._mode.name, "error": errors.to_dict(error)}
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
                self._forget(
                    holder,
                    Busy("another client took the engine over while this one's link was down"),
                )
        if len(self.subscribers) >= self._limits.max_clients:
            raise Overloaded(
                f"the engine has too many clients: max_clients is {self._limits.max_clients}"
            )
        self._routes.open(name, message.get("reply_to"))
        send = partial(self._routes.send, name)
        subscriber = self.subscribers[name] = Subscriber(
            name, send, self._mode.batched, self._aggregate
        )
        return subscriber

    def _expect_answers_to_arrive(
        self, subscriber: Subscriber, reply_to: object, now: float
    ) -> None:
        """Syncs come up but no status goes down: the client can't know why unless it is told."""
        if not subscriber.unanswered_syncs:
            subscriber.unanswered_since = now
        subscriber.unanswered_syncs += 1
        # Time alone would blame a client that was paused; a count alone, an engine that was.
        long_enough = now - subscriber.unanswered_since > self._limits.grace
        if self._mode.pushed and long_enough and subscriber.unanswered_syncs > 4:
            error = Unavailable(f"the engine can't connect back to {reply_to}: see reply_address")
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
                log = Log(
                    wire.request_id_of(key), owner, message.get("keep") is True, message.get("meta")
                )
                self._open(log, message, size)
        except Error as error:
            self.metrics.add(REFUSED)
            subscriber.refuse(key, error)
            return
        if key not in subscriber.cursors:
            subscriber.subscribe(key, log, 0, max(message["limit"], 0))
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
            raise InvalidRequest(
                f"the request has {size} bytes: message_bytes is {self._limits.message_bytes}"
            )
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
            subscriber.subscribe(key, log, start, limit)
        else:
            self.metrics.add(UNKNOWN)
            subscriber.refuse(key, self.cache.why_missing(wire.request_id_of(key)))

    def _unsubscribe(self, subscriber: Subscriber, key: str, reason: Error | None = None) -> None:
        """An ordinary request has one reader, and ends when that one leaves."""
        log = subscriber.unsubscribe(key)
        if log is not None and not log.kept:
            if log.ending is None:
                self.metrics.add(ABORTED)
                reason = reason or Aborted("the request was aborted")
            self.cache.remove(log, reason)

    def _turn_readers_away(self, log: Log, reason: Error) -> None:
        for cursor in list(log.cursors):
            cursor.subscriber.unsubscribe(cursor.key)
            cursor.subscriber.refuse(cursor.key, reason)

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
                self._forget(
                    subscriber, Expired(f"the engine heard nothing from this client for {lease} s")
                )

    # From the engine

    def publish(self, outputs: Iterable[Output], now: float) -> None:
        cache, logs, largest = self.cache, self.cache.logs, self._limits.message_bytes
        for output in outputs:
            log = logs.get(output.request_id)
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
                cache.finish(log, {"error": errors.to_dict(output.error)}, now)
            elif output.finish_reason is not None:
                cache.finish(
                    log, {"finish_reason": output.finish_reason, "usage": output.usage}, now
                )
            for cursor in log.cursors:
                cursor.subscriber.ready[cursor] = None
        cache.make_room()

    # To clients

    def flush(self, now: float) -> float | None:
        """Send all that can be sent. Returns when to try again, if anything had to stay."""
        retries = [
            subscriber.flush(now, self._describe_engine)
            for subscriber in self.subscribers.values()
            if subscriber.ready or subscriber.status_due
        ]
        return min(filter(None, retries), default=None)

    def _describe_engine(self) -> Message:
        return {
            "epoch": self.epoch,
            "load": len(self.cache.queue) + len(self.cache.running),
            "draining": self.draining,
            "lease": self._limits.lease,
            "message_bytes": self._limits.message_bytes,
            **self._vitals(),
        }


def _size_of_meta(meta: object) -> int:
    try:
        size = len(wire.to_json(meta)) if is_shallow(meta) else None
    except ValueError:  # 1e999 parses, as infinity, but can't be sent back
        size = None
    if size is None or size > META_BYTES:
        raise InvalidRequest(f"meta must be JSON of at most {META_BYTES} bytes", "meta")
    return size
