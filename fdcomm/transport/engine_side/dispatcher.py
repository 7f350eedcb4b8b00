"""The engine's side of delivery: what each message from a client does, and what is sent back.

Replay is `attach`. It gives a late client a cursor in a kept log, and `send_outputs` does the rest.

It has no thread or clock, and sends only through `ResultSockets`. It is called with the time, and
with the Server's lock held.
"""

from __future__ import annotations

from typing import Callable, Iterable

from ...errors import Aborted, ConfigError, Error, InvalidRequest, Unavailable, from_dict
from ...limits import META_BYTES, Limits
from ...messages import is_shallow, new_id
from ...metrics import Metrics
from ...rows import Step, error_row
from .. import wire
from ..modes import MODES, ResultSockets, Unsent
from ..wire import Fields
from .breaker import Breaker
from .cache import EVICTED, EXPIRED, SHARE_TO_RUN, ResultCache
from .leases import LAPSED, Leases
from .log import Log
from .peer import Peer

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
        mode: str,
        limits: Limits,
        sockets: ResultSockets,
        step_age: Callable[[], float] = float,
        aggregate: bool = False,
    ) -> None:
        self._mode = mode
        self._limits = limits
        self._sockets = sockets
        self._step_age = step_age
        self._aggregate = aggregate
        self._breaker = Breaker()
        self.epoch = new_id()[:16]  # tells this start of the engine from any other
        self.metrics = Metrics(*COUNTERS)
        self.cache = ResultCache(limits, self.metrics, self.turn_readers_away)
        self.queue = self.cache.queue
        self._leases = Leases(mode, limits, sockets, self.metrics, self.drop)
        self.peers = self._leases.peers
        self.commands: list[tuple[str, str, Fields]] = []  # id, name and arguments, still to run
        self.capabilities: list[str] = []
        self.model: str | None = None  # the engine's name, if it was given one
        self.is_stopping = False  # a drain is about to begin
        self.draining = False
        self.has_store = False

    # Requests to the engine, and its outputs

    def take(self) -> tuple[str, bytes] | None:
        return self.cache.take()

    def may_go_on(self) -> bool:
        """Whether the kept requests that are running may."""
        return self.cache.has_room_for_kept(SHARE_TO_RUN)

    def is_drained(self) -> bool:
        return not (self.queue or self.queue.running or self.has_readers())

    def has_readers(self) -> bool:
        return any(peer.cursors for peer in self.peers.values())

    def publish(self, step: Step, now: float) -> None:
        """Add each row to its request's log, and mark that log's cursors as ready."""
        cache = self.cache
        logs = cache.logs
        failed_calls = self._breaker.failed
        was_failing = self._breaker.is_open(now)
        last_error = None
        for request_id, row in step:
            log = logs.get(request_id)
            if log is None or log.ending is not None:
                continue  # the engine hasn't heard yet that it was given up
            cache.append(log, row)
            for cursor in log.cursors:
                cursor.ready[cursor] = None  # adds it to that ordered set
            if log.ending is not None:
                error = row[2].get("error")
                is_repeat = error is not None and error is last_error
                last_error = error
                self._on_ending(log, log.ending, is_repeat, now)
            elif failed_calls:
                failed_calls.clear()
        cache.make_room()
        if not self.may_go_on():
            self.stop_kept(cache.no_room_for_kept(), now)
        if self._breaker.is_open(now) != was_failing:
            self.tell_everyone()

    def _on_ending(self, log: Log, ending: Fields, is_repeat: bool, now: float) -> None:
        """`is_repeat`: one exception fails a whole batch, and has been counted."""
        if log.is_command:
            return
        if log.keep:
            self.keep(log, now)
        if "error" not in ending:
            self._breaker.failed.clear()
            return
        if ending["error"]["type"] == "EngineError" and not is_repeat:
            self._breaker.on_failure(log.group, now)
        if log.keep:  # there may be no reader to stop the other choices of its call
            self.stop(log.choices(), from_dict(ending["error"]), now)

    def keep(self, log: Log, now: float) -> None:
        self.cache.keep(log, now)

    # Sending

    def flush(self, now: float) -> float | None:
        """Send all that can be sent. Returns when to try again, if anything had to stay."""
        owed = [peer for peer in self.peers.values() if peer.ready or peer.status_due]
        if not owed:
            return None
        due = [peer for peer in owed if now >= peer.retry_at]
        for peer in due:
            peer.is_blocked = False
            if peer.status_due:
                self.send_status(peer, now)
        self.send_outputs(due)
        for peer in due:
            peer.plan_retry(now)
        return min([peer.retry_at for peer in owed if peer.is_blocked], default=None)

    def send_outputs(self, peers: list[Peer]) -> None:
        """Send the rows past each cursor. Live outputs, replays and redos all leave from here."""
        while True:
            unsent: Unsent = {}
            for peer in peers:
                if peer.ready and not peer.is_blocked:
                    runs = peer.take_runs(self._aggregate)
                    if runs:
                        unsent[peer] = runs
            if not unsent:
                return
            MODES[self._mode](self._sockets, unsent)

    def send_status(self, peer: Peer, now: float) -> None:
        """It takes the same socket as the outputs, so it arrives behind those that it counts."""
        status = {
            "to": peer.name,
            "n": peer.n,
            "epoch": self.epoch,
            **peer.describe_streams(self.cache),
            "load": len(self.queue) + len(self.queue.running),
            "draining": self.draining,
            "store": self.has_store,
            "failing": self._breaker.is_open(now),
            "step_age": self._step_age(),
            "capabilities": self.capabilities,
            "model": self.model,
            "lease": self._limits.lease,
            "message_bytes": self._limits.message_bytes,
            "minor": wire.MINOR,
        }
        send = self._sockets.push if self._mode == "per-worker" else self._sockets.route
        if send(peer.name, peer.frames_of(wire.encode("status", status))):
            peer.on_status_sent()
        else:
            peer.is_blocked = True

    def tell_everyone(self) -> None:
        """Something that every status says has changed."""
        for peer in self.peers.values():
            peer.status_due = True

    # Messages from clients

    def handle(self, message: Fields, line: bytes, now: float) -> None:
        """`line` is the message as it came."""
        name = message.get("from")
        if not isinstance(name, str):
            return
        try:
            if message["v"] != wire.VERSION:
                raise ConfigError(f"the engine speaks only version {wire.VERSION} of the protocol")
            if name in self.peers:
                self._handle_from(self.peers[name], message, line, now)
            elif message["type"] != "bye":
                self._handle_from(self._leases.admit(name, message), message, line, now)
        except Error as error:
            self._leases.refuse(name, error)

    def _handle_from(self, peer: Peer, message: Fields, line: bytes, now: float) -> None:
        if message["n"] <= peer.n:
            return  # late or repeated. Ignoring it makes every mishap a loss, which syncs repair
        peer.n = message["n"]
        peer.heard_at = now
        for key in message.get("drop", ()):
            self.drop(peer, key, None)
        kind = message["type"]
        if kind == "sync":
            self._leases.check_way_back(peer, message.get("reply_to"), now)
            peer.joins_pieces = wire.joins_pieces(message)

        if kind == "drop":
            return
        if kind == "bye":
            self._leases.forget(peer, None)
        elif message.get("epoch") != self.epoch:
            peer.status_due = True  # the client is new, or meant this for an earlier engine
        elif kind == "sync":
            self.on_sync(peer, message)
        elif kind == "attach":
            self.attach(peer, message["stream"], message["start"], message["limit"])
        else:
            self.on_submit(peer, message, line, now)

    def on_submit(self, peer: Peer, message: Fields, line: bytes, now: float) -> None:
        """Put a new log in the cache, and give the peer a cursor at its start."""
        key = message["stream"]
        owner = (peer.name, key)
        log = self.cache.logs.get(wire.request_id_of(key))
        if log is None or log.owner != owner:  # or else it is a repeat, which must not run twice
            log = Log(wire.request_id_of(key), owner)
            try:
                if message["type"] == "control":
                    self.on_control(log, message, now)
                else:
                    self._enqueue(log, message, line, now)
            except Error as error:
                self.metrics.add(REFUSED)
                peer.refuse(key, error)
                return
        self.acknowledge(peer, key, log, message["limit"])
        self.cache.make_room()

    def acknowledge(self, peer: Peer, key: str, log: Log, limit: int) -> None:
        if key not in peer.cursors:
            peer.open_cursor(key, log, 0, limit)
        if log.keep:
            peer.ask_about(key)  # its submitter waits to hear that it arrived

    def _enqueue(self, log: Log, message: Fields, line: bytes, now: float) -> None:
        if self.draining:
            raise Unavailable("the engine is shutting down")
        largest = self._limits.message_bytes
        if len(line) > largest:
            raise InvalidRequest(f"the request has {len(line)} bytes: message_bytes is {largest}")
        request = wire.decode_request(log.id, message["request"])
        request.check()
        log.group = request.group or log.id
        log.keep = message.get("keep") is True
        log.meta = message.get("meta")
        log.size += _size_of_meta(log.meta)
        self.cache.add(log, now, line)
        self.metrics.add(SUBMITTED)

    def on_control(self, log: Log, message: Fields, now: float) -> None:
        """A command is a request with one output, so its reply travels like any other."""
        log.is_command = True
        self.cache.add(log, now, None)
        self.commands.append((log.id, message["name"], message["args"]))

    def on_sync(self, peer: Peer, message: Fields) -> None:
        """A sync lists all that the client reads, so it makes up for any message that was lost."""
        want = message["want"]
        attach = [key for key in message.get("attach", ()) if key in want]
        for key in peer.cursors.keys() - want.keys():
            self.drop(peer, key, None)
        for key in attach:
            self.attach(peer, key, *want[key])
        self.redo(peer, message.get("redo", ()), want)
        self.move_windows(peer, want)
        peer.attaching = set(attach)
        peer.asked = dict.fromkeys(want)
        peer.status_due = True

    def attach(self, peer: Peer, key: str, start: int, limit: int) -> None:
        """Replay: give a late client a cursor at row `start` of a kept log, or else an error.

        If `limit` equals `start`, only a status is sent. That is how `Client.describe` asks.
        """
        is_repeat = key in peer.attaching  # each sync asks again, until the answer is there
        peer.attaching.add(key)
        peer.ask_about(key)
        if key in peer.cursors:
            return
        request_id = wire.request_id_of(key)
        log = self.cache.logs.get(request_id)
        if log is not None and log.keep:
            peer.open_cursor(key, log, start, limit)
            self.metrics.add(REPLAYS, int(limit > start))
        else:
            peer.refuse(key, self.cache.why_missing(request_id))
            self.metrics.add(UNKNOWN, int(not is_repeat))

    def redo(self, peer: Peer, keys: Iterable[str], want: Fields) -> None:
        """Move the cursors of these keys back to the first row that the client lacks."""
        for key in peer.cursors.keys() & keys:
            cursor = peer.cursors[key]
            cursor.sent = max(want[key][0], cursor.log.first)
            self.metrics.add(REWINDS)

    def move_windows(self, peer: Peer, want: Fields) -> None:
        """Give each cursor its new limit. `want` maps a key to [next, limit]."""
        for key, cursor in peer.cursors.items():
            received, cursor.limit = want[key]
            cursor.sent = max(cursor.sent, received)  # rows may have come after a redo was asked
            if not cursor.log.keep:  # so it has no other reader
                self.cache.trim(cursor.log, received)
            if cursor.sent < cursor.log.end:
                peer.ready[cursor] = None

    # Forgetting

    def drop(self, peer: Peer, key: str, reason: Error | None) -> None:
        """Close one stream. An ordinary request has one reader, and ends when that one leaves."""
        cursor = peer.close_cursor(key)
        if cursor is None:
            return
        log = cursor.log
        if log.keep:
            if cursor.is_at_end and reason is None:  # with a reason, its last rows may be lost
                self.on_read(log)
            return
        if log.ending is None:
            self.metrics.add(ABORTED)
            reason = reason or Aborted("the request was aborted")
        self.cache.remove(log, reason)

    def on_read(self, log: Log) -> None:
        self.cache.spare(log)

    def turn_readers_away(self, log: Log, reason: Error) -> None:
        for cursor in log.cursors:
            peer = self.peers[cursor.peer_name]
            peer.close_cursor(cursor.key)
            peer.refuse(cursor.key, reason)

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
        logs = self.cache.logs
        unfinished = [each for each in request_ids if each in logs and logs[each].ending is None]
        for request_id in unfinished:
            self.metrics.add(ABORTED)
            self.queue.end(request_id, tell_engine=True)
        if unfinished:
            self.publish([(request_id, error_row(error)) for request_id in unfinished], now)

    def stop_request(self, request_id: str, error: Fields | None, now: float) -> None:
        reason = Aborted("the request was stopped") if error is None else from_dict(error)
        self.stop([request_id], reason, now)

    def stop_kept(self, error: Error, now: float) -> None:
        self.stop([each for each in self.queue.running if self.cache.logs[each].keep], error, now)

    def tidy(self, now: float) -> None:
        self._sockets.tidy()
        self._leases.expire_leases(now)
        self.cache.expire(now)
        self.cache.make_room()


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
