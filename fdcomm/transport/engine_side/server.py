"""The engine's end of the transport: its methods, its one lock and its I/O thread.

With `Dispatcher`, this is the course's `Engine`. In the package, an `Engine` is only the model.

The I/O thread owns the request socket. `_lock` guards everything else: the result cache, the
request queue, the peers and the result sockets. Whoever holds the lock sends, so a step's outputs
leave on the engine's own thread. No send blocks. `receive` waits on the lock's condition.
"""

from __future__ import annotations

import logging
import os
import threading
from functools import partial
from typing import Any, Callable, Iterable, Iterator

import zmq

from ... import layers
from ...errors import Closed, ConfigError
from ...limits import HEADROOM_BYTES, LONGEST_TIME, Limits
from ...messages import Output, Request, is_number
from ...metrics import ENGINE_GAUGES, Samples
from ...rows import Row, Step, row_of
from .. import wire
from ..addresses import channel_of, parse_endpoint
from ..clock import PatientClock
from ..closing import Closing
from ..io_thread import IoThread
from ..modes import ResultSockets, check_mode
from ..socket_files import remove_dead_reply_files
from ..sockets import Sockets
from ..trace import Trace, watcher
from .cache import ResultCache
from .commands import Commands
from .descriptors import cut_excess_connections, watch_connections
from .dispatcher import Dispatcher
from .log import Log

logger = logging.getLogger(__name__)

CLOSE_WAIT = 0.75  # seconds that close() gives readers to fetch finished results


class Server(Closing):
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
        self.address = address
        self.mode = check_mode(mode)
        self.limits = Limits.of(limits)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._clock = PatientClock(longest_gap=2 * self.limits.sync_interval)
        self._io = IoThread("fdcomm-server", self._receive_forever, self._clean_up, self.close)
        self._reported: dict[str, Any] = {}
        self._waiting_threads = 0  # in receive()
        self._engine_seen_at = 0.0
        self._wake_at = 0.0  # when the I/O thread's poll ends by itself
        self._close_by: float | None = None
        self._store: Any = None

        largest = self.limits.message_bytes + HEADROOM_BYTES
        self._sockets = Sockets("engine", largest, secret, insecure)
        with self._io.starting(self._release):
            results = self._open_sockets(trace)
            arguments = (mode, self.limits, results, self._step_age, aggregate)
            if store is None:
                self._dispatcher = Dispatcher(*arguments)
            elif not (found := layers.find("store")):
                raise ConfigError("this copy of fdcomm has no store: vendor it with all its parts")
            else:  # it has a thread, and a Dispatcher that saves kept work before it answers
                shared = (self._changed, self._clock, self._flush)
                with self._lock:  # that thread flushes, which needs `_dispatcher`
                    self._store = found[0].Store(store, *shared, *arguments)
                    self._dispatcher = self._store.dispatcher
            self._cache = self._dispatcher.cache
            self._queue = self._dispatcher.queue
            self._commands = Commands(
                get_payload=self._payload,
                get_metrics=self.metrics,
                list_requests=lambda: self._cache.list_requests(self._clock.now()),
                abort=self._dispatcher.abort,
                stop_request=self._stop_request,
            )

    def _open_sockets(self, trace: Trace | None) -> ResultSockets:
        self._pull = self._sockets.bind(zmq.PULL, channel_of(self.address, "requests"))
        results = ResultSockets(self._sockets, self.address, self.mode)
        self._pull.watcher = watcher(trace, "engine")
        results.router.watcher = self._pull.watcher
        listeners = (self._pull, results.router) if self._pull.endpoint.path else ()
        self._listeners = {watch_connections(listener): listener for listener in listeners}
        return results

    def receive(self, timeout: float | None = None) -> Request | None:
        """The next request, or None after `timeout` seconds. By default it waits until `close`."""
        self._io.check_process("Server")
        with self._lock:
            taken = self._take() if timeout == 0 else self._wait_for_a_request(timeout)
        if taken is None:
            return None
        request_id, line = taken
        return wire.decode_request(request_id, wire.from_json(line.decode())["request"])

    def send(self, outputs: Iterable[Output]) -> None:
        """Hand over one step's outputs. Never blocks: what can't leave now waits in the cache."""
        self.send_rows([(output.request_id, row_of(output)) for output in outputs])

    def send_rows(self, step: Step) -> None:
        self._io.check_process("Server")
        with self._lock:
            now = self._note_engine_call()
            self._dispatcher.publish(step, now)
            self._flush(now)

    def cancelled(self) -> list[str]:
        """The ids given up since the last call. Further outputs for them are ignored."""
        self._io.check_process("Server")
        with self._lock:
            self._note_engine_call()
            request_ids = list(self._queue.cancelled)
            self._queue.cancelled.clear()
            return request_ids

    def register(self, name: str, handler: Callable[..., Any]) -> None:
        """Answer `client.control(name, **args)` with `handler(**args)`."""
        with self._lock:
            self._commands.register(name, handler)

    def report(self, **figures: Any) -> None:
        """Add to the reply of `get_payload`. Clients hear of `capabilities` and `model`."""
        with self._lock:
            self._reported.update(figures)
            if isinstance(figures.get("model"), str):
                self._dispatcher.model = figures["model"]
            self._dispatcher.is_stopping = bool(self._reported.get("stopping"))
            capabilities = figures.get("capabilities")
            if isinstance(capabilities, (list, tuple, set, frozenset)):
                names = [name for name in capabilities if isinstance(name, str)]
                self._dispatcher.capabilities = names
                self._reported["capabilities"] = names
            if "capabilities" in figures or "model" in figures:
                self._dispatcher.tell_everyone()
                self._io.wake()

    def metrics(self) -> Samples:
        with self._lock:
            gauges = gauges_of(self._cache, self._count_cached(), self._reported)
            return {**gauges, **self._dispatcher.metrics.samples(), **self._sockets.samples()}

    def drain(self) -> bool:
        """Refuse new requests from now on. Returns whether those taken are finished and read."""
        self._io.check_process("Server")
        with self._lock:
            if not self._dispatcher.draining and self._close_by is None:
                self._dispatcher.draining = True
                self._dispatcher.tell_everyone()
                self._flush(self._clock.now())
            return self._dispatcher.is_drained()

    def close(self) -> None:
        """Stop within two seconds. Threads waiting in `receive` get `Closed`."""
        if self._io.is_forked:
            return
        with self._lock:
            if self._close_by is None:
                self._close_by = self._clock.now() + CLOSE_WAIT
                self._dispatcher.draining = True
                self._changed.notify_all()
                self._io.wake()
        self._io.join()

    # Under the lock

    def _take(self) -> tuple[str, bytes] | None:
        self._note_engine_call()  # which raises once the server is closed
        return self._dispatcher.take() if self._queue else None

    def _wait_for_a_request(self, timeout: float | None) -> tuple[str, bytes] | None:
        if timeout is not None:
            timeout = min(timeout, threading.TIMEOUT_MAX / 2)
        self._waiting_threads += 1
        try:
            return self._changed.wait_for(self._take, timeout)
        finally:
            self._waiting_threads -= 1

    def _flush(self, now: float) -> None:
        retry_at = self._dispatcher.flush(now)
        if retry_at is not None and retry_at < self._wake_at:
            self._wake_at = retry_at
            self._io.wake()

    def _note_engine_call(self) -> float:
        if self._close_by is not None:
            raise Closed("the server is closed")
        self._engine_seen_at = self._clock.now()
        return self._engine_seen_at

    def _engine_owes_work(self) -> bool:
        has_work = bool(self._queue or self._queue.running or self._queue.cancelled)
        return has_work and not self._waiting_threads

    def _step_age(self) -> float:
        """For how long the engine has had work, and done none."""
        silent_for = self._clock.now() - self._engine_seen_at if self._engine_owes_work() else 0
        stalled_for = self._reported.get("stalled_for", 0)
        return max(silent_for, stalled_for if is_number(stalled_for, 0, LONGEST_TIME) else 0)

    def _count_cached(self) -> int:
        return sum(map(_holds_a_result, self._cache.logs.values()))

    # The built-in commands, also under the lock

    def _payload(self) -> dict[str, Any]:
        return {
            "mode": self.mode,
            "running": len(self._queue.running),
            "waiting": len(self._queue),
            "cached_requests": self._count_cached(),
            "cache_bytes_used": self._cache.size,
            "cache_bytes": self.limits.cache_bytes,
            "clients": len(self._dispatcher.peers),
            **self._reported,
        }

    def _stop_request(self, request_id: str, error: wire.Fields | None = None) -> None:
        self._dispatcher.stop_request(request_id, error, self._clock.now())

    def _reply_to_command(self, command_id: str, row: Row) -> None:
        with self._lock:  # a handler's own thread calls it too
            if self._close_by is None:
                now = self._clock.now()
                self._dispatcher.publish([(command_id, row)], now)
                self._flush(now)

    # The I/O thread

    def _receive_forever(self) -> None:
        for source in (self._pull.socket, *self._listeners):
            self._io.watch(source)
        tidy_at = 0.0
        while True:
            ready = self._io.poll(self._wake_at - self._clock.now())  # blocks, without the lock
            for source in ready.keys() & self._listeners.keys():
                cut_excess_connections(self._listeners[source])
            messages = list(self._read()) if self._pull.socket in ready else []
            with self._lock:
                now = self._clock.tick()
                self._handle(messages, now)
                if now >= tidy_at:
                    self._dispatcher.tidy(now)
                    tidy_at = now + self.limits.sync_interval * (1 if self._cache.logs else 2)
                if self._queue:
                    self._changed.notify(len(self._queue))
                retry_at = self._dispatcher.flush(now)
                deadlines = [tidy_at, retry_at, self._close_by]
                self._wake_at = min(at for at in deadlines if at is not None)
                if self._may_stop(now):
                    return

    def _read(self) -> Iterator[tuple[wire.Fields, bytes]]:
        """Each message that is waiting, parsed and as it came."""
        for pieces in self._pull.receive():
            if sum(map(len, pieces)) > self._sockets.largest:  # libzmq limits only each piece
                self._pull.reject(wire.BadMessage("its pieces exceed message_bytes"))
                continue
            fault = None
            for line in wire.lines_of(b"".join(pieces)):
                try:
                    yield wire.decode(line, wire.UP), line
                except wire.BadMessage as error:
                    fault = error
            if fault is not None:  # once, as the other counters count whole frames too
                self._pull.reject(fault)

    def _handle(self, messages: list[tuple[wire.Fields, bytes]], now: float) -> None:
        if not self._engine_owes_work():
            self._engine_seen_at = now  # an idle engine is not a stalled one
        for message, line in messages:
            self._dispatcher.handle(message, line, now)
            while self._dispatcher.commands:
                command_id, name, args = self._dispatcher.commands.pop()
                self._commands.start(name, args, partial(self._reply_to_command, command_id))

    def _may_stop(self, now: float) -> bool:
        if self._close_by is None:
            return False
        finished = [log for log in self._cache.logs.values() if log.ending and not log.is_command]
        return now >= self._close_by or not any(log.cursors for log in finished)

    def _clean_up(self) -> None:
        with self._lock:
            self._close_by = self._clock.now()
            self._changed.notify_all()
            unread = sum(log.is_owed for log in self._cache.logs.values())
        if unread and self._store is None:
            logger.warning("the engine stops, and loses %d unread results: see --store", unread)
        remove_dead_reply_files(parse_endpoint(self.address).file)
        self._release()

    def _release(self) -> None:
        if self._store is not None:
            self._store.close()  # first, so that whoever binds the address next finds it all
        self._sockets.close()


def _holds_a_result(log: Log) -> bool:
    """An ordinary request stops counting once it is all sent, ahead of the acknowledgement."""
    if log.is_command:
        return False
    return log.keep or log.ending is None or not all(cursor.is_at_end for cursor in log.cursors)


def gauges_of(cache: ResultCache, cached: int, reported: dict[str, Any]) -> Samples:
    """A reported figure whose name ends in `_used` is a gauge too."""
    values = (len(cache.queue.running), len(cache.queue), cached, cache.size)
    gauges: Samples = dict(zip(ENGINE_GAUGES, values))
    for name, value in reported.items():
        if name.endswith("_used") and is_number(value, 0, 2**63):
            gauges.setdefault(f"fdcomm_{name}", value)
    return gauges
