"""The engine's side of delivery: what each message from a client does, and where each output goes.

Replay happens in `_attach`, which opens a cursor in a kept log. `sender` then sends from there.

Rules only. The caller passes the time in, and holds the Server's lock.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable

from ...errors import Aborted, ConfigError, Error, InvalidRequest, Unavailable, from_dict
from ...limits import META_BYTES, REMEMBERED_IDS, Limits
from ...messages import Output, call_of, is_integer, is_shallow, new_id
from ...metrics import Metrics
from .. import wire
from ..modes import Mode
from ..wire import Fields
from .breaker import Breaker
from .request_queue import RequestQueue
from .result_cache import EVICTED, EXPIRED, Log, ResultCache
from .roster import LAPSED, Roster, Routes
from .sender import Sender

SUBMITTED = "fdcomm_requests_submitted_total"
ABORTED = "fdcomm_requests_aborted_total"
REFUSED = "fdcomm_requests_refused_total"
REPLAYS = "fdcomm_replays_total"
REWINDS = "fdcomm_rewinds_total"
UNKNOWN = "fdcomm_unknown_subscriptions_total"
COUNTERS = (SUBMITTED, ABORTED, REFUSED, REPLAYS, REWINDS, UNKNOWN, LAPSED, EXPIRED, EVICTED)


class Dispatcher:
    def __init__(
        self,
        mode: Mode,
        limits: Limits,
        routes: Routes,
        step_age: Callable[[], float] = float,
        aggregate: bool = False,
    ) -> None:
        self._limits = limits
        self._step_age = step_age
        self.epoch = new_id()[:16]  # tells this run of the engine from any other
        self.metrics = Metrics(*COUNTERS)
        self.queue = RequestQueue(limits.cache_bytes)
        self.cache = ResultCache(limits, self.metrics, self.queue, self._turn_readers_away)
        self.roster = Roster(mode, limits, routes, aggregate, self.metrics, self._close_stream)
        self.commands: list[tuple[str, str, Fields]] = []  # id, name and arguments, still to run
        self.capabilities: list[str] = []
        self.draining = False
        self._breaker = Breaker()

    # From clients

    def handle(self, message: Fields, size: int, now: float) -> None:
        name = message.get("from")
        if isinstance(name, str):
            try:
                self._handle(name, message, size, now)
            except Error as error:
                self.roster.refuse(name, error)

    def _handle(self, name: str, message: Fields, size: int, now: float) -> None:
        if message["v"] != wire.VERSION:
            raise ConfigError(f"the engine speaks only version {wire.VERSION} of the protocol")
        kind = message["type"]
        if kind == "bye" and name not in self.roster.senders:
            return
        sender = self.roster.senders.get(name) or self.roster.admit(name, message)
        if message["n"] <= sender.n:
            return  # late or repeated. Ignoring it makes every mishap a loss, which syncs repair
        sender.n = message["n"]
        sender.heard_at = now
        for key in message.get("drop", ()):
            self._close_stream(sender, key, None)
        if kind == "sync":
            self.roster.note_sync(sender, message.get("reply_to"), now)
            self._sync(sender, message)
        elif kind in ("submit", "control"):
            self._submit(sender, message, size, now)
        elif kind == "bye":
            self.roster.forget(sender, None)

    def _submit(self, sender: Sender, message: Fields, size: int, now: float) -> None:
        if message.get("epoch") != self.epoch:
            sender.status_due = True  # which shows the client that the engine restarted
            return
        key = message["stream"]
        sender.unknown.discard(key)
        owner = (sender.name, key)
        log = self.cache.logs.get(wire.request_id_of(key))
        is_repeat = log is not None and log.owner == owner
        if log is None or not is_repeat:
            log = Log(wire.request_id_of(key), owner)
            try:
                self._open(log, message, size, now)
            except Error as error:
                self.metrics.add(REFUSED)
                sender.refuse(key, error)
                return
        if key not in sender.cursors:
            sender.open_cursor(key, log, 0, max(message["limit"], 0))
        if log.kept:
            sender.status_due = True  # its submitter waits to hear that it arrived
        self.cache.make_room()

    def _open(self, log: Log, message: Fields, size: int, now: float) -> None:
        if message["type"] == "control":
            log.is_command = True
            self.cache.add(log, None, now)
            self.commands.append((log.id, message["name"], message["args"]))
            return
        if self.draining:
            raise Unavailable("the engine is shutting down")
        largest = self._limits.message_bytes
        if size > largest:
            raise InvalidRequest(f"the request has {size} bytes: message_bytes is {largest}")
        request = wire.decode_request(log.id, message["request"])
        log.kept = message.get("keep") is True
        log.meta = message.get("meta")
        log.group = request.group or log.id
        self.cache.add(log, request, now, _size_of_meta(log.meta), size)
        self.metrics.add(SUBMITTED)

    def _sync(self, sender: Sender, message: Fields) -> None:
        """A sync lists all that the client reads, so it makes up for any message that was lost."""
        sender.status_due = True
        sender.knows_additions = wire.knows_additions(message)
        if message.get("epoch") != self.epoch:
            return
        want = message["want"]
        redo = set(message.get("redo", ()))
        sender.attached = set(message.get("attach", ()))
        sender.unknown = set()
        for key in sender.cursors.keys() - want.keys():
            self._close_stream(sender, key, None)
        for key, (received, limit) in want.items():
            cursor = sender.cursors.get(key)
            if cursor is not None:
                self.cache.trim(cursor.log, received)
                if key in redo:
                    self.metrics.add(REWINDS)
                    cursor.position = cursor.log.first
                cursor.position = max(cursor.position, received)
                cursor.limit = limit
                sender.ready[cursor] = None
            elif key in sender.attached:
                self._attach(sender, key, received, limit)
            else:
                sender.unknown.add(key)
        sender.attaching = set(sender.attached)

    def _attach(self, sender: Sender, key: str, start: int, limit: int) -> None:
        """Replay. With room for no output, it is only a question, which the status answers."""
        request_id = wire.request_id_of(key)
        log = self.cache.logs.get(request_id)
        if log is None or not log.kept:
            if key not in sender.attaching:  # each sync asks again, until the answer is there
                self.metrics.add(UNKNOWN)
            sender.refuse(key, self.cache.why_missing(request_id))
            return
        if limit > start:
            self.metrics.add(REPLAYS)
        sender.open_cursor(key, log, start, limit)

    # Endings

    def _close_stream(self, sender: Sender, key: str, reason: Error | None) -> None:
        """An ordinary request has one reader, and ends when that one leaves."""
        log = sender.close_cursor(key)
        if log is None or log.kept:
            return
        if log.ending is None:
            self.metrics.add(ABORTED)
            reason = reason or Aborted("the request was aborted")
        self.cache.remove(log, reason)

    def _turn_readers_away(self, log: Log, reason: Error) -> None:
        for cursor in list(log.cursors):
            cursor.sender.close_cursor(cursor.key)
            cursor.sender.refuse(cursor.key, reason)

    def abort(self, request_id: str) -> bool:
        log = self.cache.logs.get(request_id)
        if log is None:
            return False
        if log.ending is None:
            self.metrics.add(ABORTED)
        self.cache.remove(log, Aborted("the request was aborted"))
        return True

    def stop(self, request_ids: list[str], error: Error, now: float) -> None:
        """End requests with an error. Unlike an abort, that keeps what they have said so far."""
        queue = self.queue
        unfinished = [each for each in request_ids if each in queue or each in queue.running]
        for request_id in unfinished:
            self.metrics.add(ABORTED)
            queue.end(request_id, tell_engine=True)
        if unfinished:
            self.publish([Output(request_id, error=error) for request_id in unfinished], now)

    def expire(self, now: float) -> None:
        self.cache.expire(now)
        self.roster.expire(now)

    # From the engine

    def publish(self, outputs: Iterable[Output], now: float) -> None:
        cache = self.cache
        failed_calls = self._breaker.failed
        was_failing = self._breaker.is_open(now)
        for output in outputs:
            log = cache.logs.get(output.request_id)
            if log is None or log.ending is not None:
                continue  # the engine hasn't heard yet that it was given up
            cache.append(log, output, now)
            for cursor in log.cursors:
                cursor.sender.ready[cursor] = None
            if log.ending is not None:
                self._on_ending(log, log.ending, now)
            elif failed_calls:
                failed_calls.clear()
        cache.make_room()
        if self._breaker.is_open(now) != was_failing:
            self.tell_everyone()

    def _on_ending(self, log: Log, ending: Fields, now: float) -> None:
        if log.is_command:
            return
        if "error" not in ending:
            self._breaker.failed.clear()
            return
        if ending["error"]["type"] == "EngineError":
            self._breaker.on_failure(log.group, now)
        if log.kept:  # there may be no reader to stop the other choices of its call
            self.stop(_fellow_choices(log), from_dict(ending["error"]), now)

    # To clients

    def tell_everyone(self) -> None:
        """Something that every status says has changed."""
        for sender in self.roster.senders.values():
            sender.status_due = True

    def flush(self, now: float) -> float | None:
        """Send all that can be sent. Returns when to try again, if anything had to stay."""
        retries = [
            sender.flush(now, lambda sender: self._describe_engine(sender, now))
            for sender in self.roster.senders.values()
            if sender.ready or sender.status_due
        ]
        return min(filter(None, retries), default=None)

    def _describe_engine(self, sender: Sender, now: float) -> Fields:
        fields: Fields = {
            "epoch": self.epoch,
            "load": len(self.queue) + len(self.queue.running),
            "draining": self.draining,
            "lease": self._limits.lease,
            "message_bytes": self._limits.message_bytes,
            "step_age": self._step_age(),
        }
        if sender.knows_additions:
            fields["minor"] = wire.MINOR
            fields["failing"] = self._breaker.is_open(now)
            fields["capabilities"] = self.capabilities
            fields["states"] = {
                key: {"state": self.cache.state_of(log), "outputs": log.end}
                for key, log in sender.attached_logs().items()
            }
        return fields


def _fellow_choices(log: Log) -> list[str]:
    """The ids of all the choices of its call, if the endpoint has said how many there are."""
    choices: Any = log.meta.get("fdcomm_choices") if isinstance(log.meta, dict) else None
    if not is_integer(choices, 2, REMEMBERED_IDS):
        return []
    return [f"{call_of(log.id)}-{number}" for number in range(choices)]


def _size_of_meta(meta: object) -> int:
    if meta is None:
        return 0
    refusal = InvalidRequest(f"meta must be JSON of at most {META_BYTES} bytes", "meta")
    if not is_shallow(meta):
        raise refusal
    try:
        size = len(wire.to_json(meta))
    except ValueError:  # 1e999 parses, as infinity, but can't be sent back
        raise refusal from None
    if size > META_BYTES:
        raise refusal
    return size
