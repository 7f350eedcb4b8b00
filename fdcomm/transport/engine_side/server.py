"""The engine's end of the transport. `base` has `receive`, `send` and `cancelled`.

The I/O thread owns the request socket. `_lock` guards everything else: the result cache, the
request queue, the rest of the dispatcher and the result sockets. Whoever holds the lock sends, so a
step's outputs leave on the engine's own thread. No send blocks.
"""

from __future__ import annotations

import logging
import os
from typing import Any, Iterator

import zmq

from ... import layers
from ...errors import Aborted, ConfigError, from_dict
from ...limits import LONGEST_TIME, Limits
from ...messages import Output, is_list_of, is_number
from ...metrics import Samples
from .. import wire
from ..addresses import channel_of
from ..modes import mode_named
from ..trace import Trace, watcher
from .base import BaseServer
from .commands import Commands
from .descriptors import cut_excess_connections, watch_connections
from .dispatcher import Dispatcher
from .result_cache import Log, Store
from .result_sockets import ResultSockets

logger = logging.getLogger(__name__)


class Server(BaseServer):
    """Takes requests from clients and sends their outputs back. Any thread may call any method."""

    def __init__(
        self,
        address: str,
        mode: str = "per-worker",
        *,
        aggregate: bool = False,
        secret: str | None = None,
        insecure: bool = False,
        trace: Trace | None = None,
        store: str | os.PathLike[str] | None = None,
        **limits: Any,
    ) -> None:
        commands = Commands(
            {"get_payload": self._payload, "get_metrics": self.metrics, "abort": self._abort},
            replaceable={"list_requests": self._list_requests, "stop_request": self._stop_request},
        )
        super().__init__(address, mode, Limits.of(limits), secret, insecure, commands)
        send_mode = mode_named(mode)
        self._wake_at = 0.0  # when the I/O thread's poll ends by itself
        self._store: Store | None = None

        def bind() -> None:
            self._requests = self._sockets.bind(zmq.PULL, channel_of(address, "requests"))
            self._requests.watcher = watcher(trace, "engine")
            self._results = ResultSockets(self._sockets, address, send_mode, self._requests.watcher)
            is_ipc = bool(self._requests.endpoint.path)
            listeners = (self._requests, self._results.router) if is_ipc else ()
            self._listeners = {watch_connections(listener): listener for listener in listeners}
            self._dispatcher = Dispatcher(
                send_mode, self.limits, self._results, self._step_age, aggregate
            )
            self._cache = self._dispatcher.cache
            if store is not None:
                self._store = _open_store(store, self.limits)
                self._cache.store = self._store

        self._start(bind)

    def report(self, **figures: Any) -> None:
        """Add to the reply of `get_payload`. Clients hear of `capabilities` and `stalled_for`."""
        with self._lock:
            super().report(**figures)
            if is_list_of(figures.get("capabilities"), str):
                self._dispatcher.capabilities = list(figures["capabilities"])
                self._dispatcher.tell_everyone()

    def metrics(self) -> Samples:
        with self._lock:
            return {
                **self._gauges(self._count_cached()),
                **self._dispatcher.metrics.samples(),
                **self._sockets.samples(),
            }

    def drain(self) -> bool:
        """Refuse new requests from now on. Returns whether those taken are finished and read."""
        self._io.check_process("Server")
        with self._lock:
            if not self._dispatcher.draining and self._close_by is None:
                self._dispatcher.draining = True
                self._dispatcher.tell_everyone()
                self._flush(self._clock.now())
            logs = self._cache.logs.values()
            return all(log.ending is not None and not log.cursors for log in logs)

    # Under the lock

    def _publish(self, outputs: list[Output], now: float) -> None:
        self._dispatcher.publish(outputs, now)
        self._flush(now)

    def _flush(self, now: float) -> None:
        retry_at = self._dispatcher.flush(now)
        if retry_at is not None and retry_at < self._wake_at:
            self._wake_at = retry_at
            self._io.wake()

    def _begin_closing(self) -> None:
        self._dispatcher.draining = True

    def _engine_owes_work(self) -> bool:
        queue = self._cache.queue
        has_work = bool(queue or queue.running or queue.cancelled)
        return has_work and not self._waiting_threads

    def _step_age(self) -> float:
        """For how long the engine has had work, and done none."""
        silent_for = self._clock.now() - self._engine_seen_at if self._engine_owes_work() else 0
        stalled_for = self._reported.get("stalled_for", 0)
        return max(silent_for, stalled_for if is_number(stalled_for, 0, LONGEST_TIME) else 0)

    def _count_cached(self) -> int:
        return sum(map(_holds_a_result, self._cache.logs.values()))

    def _payload(self) -> dict[str, Any]:
        return {
            "mode": self.mode,
            "running": len(self._cache.queue.running),
            "waiting": len(self._cache.queue),
            "cached_requests": self._count_cached(),
            "cache_bytes_used": self._cache.size,
            "cache_bytes": self.limits.cache_bytes,
            "clients": len(self._dispatcher.roster.senders),
            **self._reported,
        }

    def _abort(self, request_id: str) -> bool:
        return self._dispatcher.abort(request_id)

    def _stop_request(self, request_id: str, error: wire.Fields | None = None) -> None:
        reason = Aborted("the request was stopped") if error is None else from_dict(error)
        self._dispatcher.stop([request_id], reason, self._clock.now())

    def _reply_to_command(self, reply: Output) -> None:
        with self._lock:  # a handler's own thread calls it too
            if self._close_by is None:
                self._publish([reply], self._clock.now())

    # The I/O thread

    def _run(self) -> None:
        for source in (self._requests.socket, *self._listeners):
            self._io.watch(source)
        tidy_at = 0.0
        while True:
            ready = self._io.poll(self._wake_at - self._clock.now())
            for source in ready.keys() & self._listeners.keys():
                cut_excess_connections(self._listeners[source])
            messages = list(self._read()) if self._requests.socket in ready else []
            if self._store is not None:
                self._restore_named_results(self._store, messages)
            with self._lock:
                now = self._clock.tick()
                self._handle(messages, now)
                if now >= tidy_at:
                    tidy_at = self._tidy(now)
                retry_at = self._dispatcher.flush(now)
                deadlines = [tidy_at, retry_at, self._close_by]
                self._wake_at = min(at for at in deadlines if at is not None)
                if self._may_stop(now):
                    return

    def _read(self) -> Iterator[tuple[wire.Fields, int]]:
        """Each message that is waiting, and its size."""
        for pieces in self._requests.receive():
            if sum(map(len, pieces)) > self._sockets.largest:  # libzmq limits only each piece
                self._requests.reject(wire.BadMessage("its pieces exceed message_bytes"))
                continue
            fault = None
            for line in wire.lines_of(b"".join(pieces)):
                try:
                    yield wire.decode(line, wire.UP), len(line)
                except wire.BadMessage as error:
                    fault = error
            if fault is not None:  # once, as the other counters count whole frames too
                self._requests.reject(fault)

    def _restore_named_results(self, store: Store, messages: list[tuple[wire.Fields, int]]) -> None:
        """A result that the cache lacks may be in the store. The disk is read outside the lock."""
        for message, _ in messages:
            for request_id in _kept_ids_in(message):
                with self._lock:
                    if self._cache.knows(request_id):
                        continue
                found = store.load(request_id)
                if found is not None:
                    with self._lock:
                        self._cache.restore(*found, self._clock.now())

    def _handle(self, messages: list[tuple[wire.Fields, int]], now: float) -> None:
        if not self._engine_owes_work():
            self._engine_seen_at = now  # an idle engine is not a stalled one
        for message, size in messages:
            self._dispatcher.handle(message, size, now)
            while self._dispatcher.commands:
                self._commands.start(*self._dispatcher.commands.pop(), self._reply_to_command)
        if self._cache.queue:
            self._changed.notify(len(self._cache.queue))

    def _tidy(self, now: float) -> float:
        """Returns when to do it again."""
        self._dispatcher.expire(now)
        self._cache.make_room()
        self._results.tidy()
        is_idle = not self._cache.logs
        return now + self.limits.sync_interval * (2 if is_idle else 1)

    def _may_stop(self, now: float) -> bool:
        if self._close_by is None:
            return False
        finished = [log for log in self._cache.logs.values() if log.ending and not log.is_command]
        return now >= self._close_by or not any(log.cursors for log in finished)

    def _clean_up(self) -> None:
        with self._lock:
            self._results.remove_dead_clients_files()
            unread = sum(map(_awaits_a_reader, self._cache.logs.values()))
        if unread and self._store is None:
            logger.warning("the engine stops, and loses %d unread results: see --store", unread)
        super()._clean_up()

    def _release(self) -> None:
        if self._store is not None:
            self._store.close()  # first, so that whoever binds the address next finds it all
        super()._release()


def _holds_a_result(log: Log) -> bool:
    """An ordinary request stops counting once it is all sent, ahead of the acknowledgement."""
    if log.is_command:
        return False
    return log.kept or log.ending is None or not all(cursor.is_at_end for cursor in log.cursors)


def _awaits_a_reader(log: Log) -> bool:
    was_read = log.was_read or any(cursor.is_at_end for cursor in log.cursors)
    return log.kept and log.ending is not None and not was_read


def _kept_ids_in(message: wire.Fields) -> list[str]:
    """The requests that a message attaches to, or aborts."""
    if message["v"] != wire.VERSION:
        return []
    if message["type"] == "control" and message["name"] == "abort":
        request_id = message["args"].get("request_id")
        return [request_id] if isinstance(request_id, str) else []
    return [wire.request_id_of(key) for key in message.get("attach", ())]


def _open_store(directory: str | os.PathLike[str], limits: Limits) -> Store:
    """The store is in an optional layer, which loads only when it is asked for."""
    found = layers.find("store")
    if not found:
        raise ConfigError("this copy of fdcomm has no store: vendor it with all its parts")
    store: Store = found[0].Store(directory, limits)
    return store
