"""The engine's end of the transport.

The I/O thread owns the request socket. `_lock` guards everything else: the dispatcher, its cache
and the result sockets. Whoever holds the lock sends, so a step's outputs leave on the engine's own
thread, and nothing done under the lock blocks. Each of the user's control handlers runs on a
thread of its own, outside the lock.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import threading
from typing import Any, Callable, Iterable

import zmq

from ...errors import Closed, ConfigError, Error, InvalidRequest, Overloaded, as_error
from ...limits import HEADROOM_BYTES, RUNNING_COMMANDS, Limits
from ...messages import Output, Request
from ...metrics import Samples
from .. import wire
from ..addresses import channel_of
from ..clock import PatientClock
from ..modes import mode_named
from ..sockets import Sockets, Waker
from ..trace import Trace, watcher
from .dispatcher import Dispatcher
from .result_cache import Log
from .result_sockets import ResultRoutes

logger = logging.getLogger(__name__)

CLOSE_WAIT = 0.75  # seconds that close() gives readers to fetch finished results


class Server:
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
        **limits: Any,
    ) -> None:
        self.address = address
        self.mode = mode
        self.limits = Limits.of(limits)
        send_mode, requests_at = mode_named(mode), channel_of(address, "requests")
        self._sockets = Sockets(
            "engine", self.limits.message_bytes + HEADROOM_BYTES, secret, insecure
        )
        try:
            self._requests = self._sockets.bind(zmq.PULL, requests_at)
            self._requests.watcher = watcher(trace, "engine")
            self._routes = ResultRoutes(self._sockets, address, send_mode, self._requests.watcher)
        except BaseException:
            self._sockets.close()
            raise
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._clock = PatientClock(longest_gap=2 * self.limits.sync_interval)
        self._dispatcher = Dispatcher(send_mode, self.limits, self._routes, self._vitals, aggregate)
        self._cache = self._dispatcher.cache
        self._built_in: dict[str, Callable[..., Any]] = {
            "get_payload": self._payload,
            "get_metrics": self.metrics,
            "abort": self._dispatcher.abort,
        }
        self._handlers: dict[str, Callable[..., Any]] = {}
        self._handler_threads: list[threading.Thread] = []
        self._reported: dict[str, Any] = {}
        self._receivers = 0  # threads waiting in receive()
        self._engine_seen_at = 0.0
        self._wake_at = 0.0  # when the I/O thread's poll ends by itself
        self._close_by: float | None = None
        self._pid = os.getpid()
        self._waker = Waker()
        self._thread = threading.Thread(target=self._run, name="fdcomm-server", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # so that no socket file stays

    def receive(self, timeout: float | None = None) -> Request | None:
        """The next request, or None after `timeout` seconds. With no timeout, wait until `close`."""
        self._check_process()
        with self._lock:
            if not self._cache.queue and timeout != 0:
                timeout = None if timeout is None else min(timeout, threading.TIMEOUT_MAX / 2)
                self._receivers += 1
                try:
                    self._changed.wait_for(
                        lambda: self._cache.queue or self._close_by is not None, timeout
                    )
                finally:
                    self._receivers -= 1
            self._note_engine_call()
            return self._cache.next_request()

    def send(self, outputs: Iterable[Output]) -> None:
        """Hand over one step's outputs. Never blocks: what can't leave now waits in the cache."""
        self._check_process()
        outputs = list(outputs)  # the caller's own code must not run under the lock
        with self._lock:
            now = self._note_engine_call()
            self._dispatcher.publish(outputs, now)
            self._flush(now)

    def cancelled(self) -> list[str]:
        """The ids given up since the last call. Further outputs for them are ignored."""
        self._check_process()
        with self._lock:
            self._note_engine_call()
            request_ids = list(self._cache.cancelled)
            self._cache.cancelled.clear()
            return request_ids

    def register(self, name: str, handler: Callable[..., Any]) -> None:
        """Answer `client.control(name, **args)` with `handler(**args)`."""
        if name in self._built_in:
            raise ConfigError(f"the command {name!r} is built in")
        with self._lock:
            self._handlers[name] = handler

    def report(self, **figures: Any) -> None:
        """Add to the reply of `get_payload`. `kv_blocks_used` also sets its gauge."""
        with self._lock:
            self._reported.update(figures)

    def metrics(self) -> Samples:
        with self._lock:
            payload = self._payload()
            return {
                "fdcomm_requests_running": payload["running"],
                "fdcomm_requests_waiting": payload["waiting"],
                "fdcomm_cached_requests": payload["cached_requests"],
                "fdcomm_cache_bytes": payload["cache_bytes_used"],
                "fdcomm_kv_blocks_used": payload.get("kv_blocks_used", 0),
                **self._dispatcher.metrics.samples(),
                **self._sockets.samples(),
            }

    def drain(self) -> bool:
        """Refuse new requests from now on. Returns whether those taken are all finished and read."""
        with self._lock:
            if not self._dispatcher.draining and self._close_by is None:
                self._dispatcher.draining = True
                for subscriber in self._dispatcher.subscribers.values():
                    subscriber.status_due = True
                self._flush(self._clock.now())
            return not any(log.ending is None or log.cursors for log in self._cache.logs.values())

    def close(self) -> None:
        """Stop within two seconds. Threads waiting in `receive` get `Closed`."""
        if self._pid != os.getpid():
            return  # a forked child has no I/O thread, and the files are its parent's
        with self._lock:
            if self._close_by is None:
                self._close_by = self._clock.now() + CLOSE_WAIT
                self._dispatcher.draining = True
                self._changed.notify_all()
                self._waker.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join(1.9)

    def __enter__(self) -> Server:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check_process(self) -> None:
        if self._pid != os.getpid():
            raise Closed("a Server can't be used in a forked child: make it after the fork")

    # Under the lock

    def _note_engine_call(self) -> float:
        if self._close_by is not None:
            raise Closed("the server is closed")
        self._engine_seen_at = self._clock.now()
        return self._engine_seen_at

    def _engine_owes_work(self) -> bool:
        return (
            bool(self._cache.queue or self._cache.running or self._cache.cancelled)
            and not self._receivers
        )

    def _vitals(self) -> wire.Message:
        return {
            "step_age": self._clock.now() - self._engine_seen_at if self._engine_owes_work() else 0
        }

    def _payload(self) -> dict[str, Any]:
        return {
            "mode": self.mode,
            "running": len(self._cache.running),
            "waiting": len(self._cache.queue),
            "cached_requests": sum(_holds_a_result(log) for log in self._cache.logs.values()),
            "cache_bytes_used": self._cache.size,
            "cache_bytes": self.limits.cache_bytes,
            "clients": len(self._dispatcher.subscribers),
            **self._reported,
        }

    def _flush(self, now: float) -> None:
        retry_at = self._dispatcher.flush(now)
        if retry_at is not None and retry_at < self._wake_at:
            self._wake_at = retry_at
            self._waker.wake()

    def _start_command(self, command_id: str, name: str, args: wire.Message) -> None:
        """A command is a request with one output, so its reply is delivered like any other."""
        self._handler_threads = [thread for thread in self._handler_threads if thread.is_alive()]
        error: Error
        if name in self._built_in:
            self._run_command(command_id, self._built_in[name], args)
            return
        if name not in self._handlers:
            error = InvalidRequest(f"there is no command {name!r}", "name")
        elif len(self._handler_threads) >= RUNNING_COMMANDS:
            error = Overloaded(f"{RUNNING_COMMANDS} commands are running already")
        else:
            work = (command_id, self._handlers[name], args)
            thread = threading.Thread(
                target=self._run_command, args=work, name="fdcomm-command", daemon=True
            )
            self._handler_threads.append(thread)
            thread.start()
            return
        self._dispatcher.publish([Output(command_id, error=error)], self._clock.now())

    def _run_command(
        self, command_id: str, handler: Callable[..., Any], args: wire.Message
    ) -> None:
        try:
            reply = Output(command_id, extra=handler(**args), finish_reason="stop")
        except BaseException as error:
            reply = Output(command_id, error=as_error(error))
        with self._lock:
            if self._close_by is None:
                self._dispatcher.publish([reply], self._clock.now())
                self._flush(self._clock.now())

    # The I/O thread

    def _run(self) -> None:
        poller = zmq.Poller()
        poller.register(self._requests.socket, zmq.POLLIN)
        poller.register(self._waker.fd, zmq.POLLIN)
        tidy_at = 0.0
        try:
            while True:
                ready = dict(
                    poller.poll(math.ceil(max(self._wake_at - self._clock.now(), 0) * 1000))
                )
                if self._waker.fd in ready:
                    self._waker.clear()
                messages = self._read() if self._requests.socket in ready else []
                with self._lock:
                    now = self._clock.tick()
                    self._handle(messages, now)
                    if now >= tidy_at:
                        tidy_at = now + self.limits.sync_interval * (
                            1 if self._cache.logs else 2
                        )  # idle, rest more
                        self._dispatcher.expire(now)
                        self._routes.tidy()
                    self._wake_at = min(
                        self._dispatcher.flush(now) or tidy_at, tidy_at, self._close_by or tidy_at
                    )
                    if self._close_by is not None and (
                        now >= self._close_by or not self._has_unread_results()
                    ):
                        return
        except Exception:
            logger.exception(
                "the server's I/O thread failed"
            )  # closing tells the engine and the clients
        finally:
            with self._lock:
                self._close_by = self._clock.now()
                self._changed.notify_all()
                self._routes.remove_dead_clients_files()
                self._waker.close()
            self._sockets.close()
            atexit.unregister(self.close)

    def _read(self) -> list[tuple[wire.Message, int]]:
        messages = []
        for frame in self._requests.receive():
            fault = None
            for line in wire.lines_of(frame):
                try:
                    messages.append((wire.decode(line, wire.UP), len(line)))
                except wire.BadMessage as error:
                    fault = error
            if fault is not None:  # once, as the other counters count frames too
                self._requests.reject(fault)
        return messages

    def _handle(self, messages: list[tuple[wire.Message, int]], now: float) -> None:
        if not self._engine_owes_work():
            self._engine_seen_at = now  # an idle engine is not a stalled one
        for message, size in messages:
            self._dispatcher.handle(message, size, now)
            while self._dispatcher.commands:
                self._start_command(*self._dispatcher.commands.pop())
        if self._cache.queue:
            self._changed.notify(len(self._cache.queue))

    def _has_unread_results(self) -> bool:
        return any(
            log.ending is not None and log.cursors and not log.is_command
            for log in self._cache.logs.values()
        )


def _holds_a_result(log: Log) -> bool:
    """An ordinary request stops counting once its last output is sent, ahead of the acknowledgement."""
    if log.is_command:
        return False
    return (
        log.kept or log.ending is None or any(cursor.position < log.end for cursor in log.cursors)
    )
