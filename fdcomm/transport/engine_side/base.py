"""What a Server offers to the engine's loop, whichever wire it speaks.

`_lock` guards the request queue, the result cache and every other field. `_changed` is that lock's
condition, on which `receive` waits. A subclass adds the sockets and the I/O thread's loop.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from typing import Any, Callable, Iterable, TypeVar

from ...errors import Closed
from ...limits import HEADROOM_BYTES, Limits
from ...messages import Output, Request, short_id
from ...metrics import Samples
from ..clock import PatientClock
from ..io_thread import IoThread
from ..sockets import Sockets
from .commands import Commands
from .result_cache import ResultCache

CLOSE_WAIT = 0.75  # seconds that close() gives readers to fetch finished results

S = TypeVar("S", bound="BaseServer")


class BaseServer(ABC):
    _cache: ResultCache  # a subclass sets it, before it starts the thread

    def __init__(
        self,
        address: str,
        mode: str,
        limits: Limits,
        secret: str | None,
        insecure: bool,
        commands: Commands,
    ) -> None:
        self.address = address
        self.mode = mode
        self.limits = limits
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._clock = PatientClock(longest_gap=2 * limits.sync_interval)
        self._sockets = Sockets("engine", limits.message_bytes + HEADROOM_BYTES, secret, insecure)
        self._io = IoThread("fdcomm-server", self._run, self._clean_up, self.close)
        self._commands = commands
        self._reported: dict[str, Any] = {}
        self._waiting_threads = 0  # in receive()
        self._engine_seen_at = 0.0
        self._close_by: float | None = None

    def _start(self, bind: Callable[[], None]) -> None:
        """Make the sockets and start the thread, or else leave nothing behind."""
        try:
            bind()
            self._io.start()
        except BaseException:
            if self._io.has_started:
                self.close()
            else:
                self._close_by = self._clock.now()
                self._release()
            raise

    def receive(self, timeout: float | None = None) -> Request | None:
        """The next request, or None after `timeout` seconds. By default it waits until `close`."""
        self._io.check_process("Server")
        queue = self._cache.queue
        with self._lock:
            if not queue and timeout != 0:
                if timeout is not None:
                    timeout = min(timeout, threading.TIMEOUT_MAX / 2)
                self._waiting_threads += 1
                try:
                    self._changed.wait_for(lambda: queue or self._close_by is not None, timeout)
                finally:
                    self._waiting_threads -= 1
            self._note_engine_call()
            return queue.take()

    def send(self, outputs: Iterable[Output]) -> None:
        """Hand over one step's outputs. Never blocks: what can't leave now waits in the cache."""
        self._io.check_process("Server")
        outputs = list(outputs)  # the caller's own code must not run under the lock
        with self._lock:
            self._publish(outputs, self._note_engine_call())

    def cancelled(self) -> list[str]:
        """The ids given up since the last call. Further outputs for them are ignored."""
        self._io.check_process("Server")
        with self._lock:
            self._note_engine_call()
            request_ids = list(self._cache.queue.cancelled)
            self._cache.queue.cancelled.clear()
            return request_ids

    def register(self, name: str, handler: Callable[..., Any]) -> None:
        """Answer `client.control(name, **args)` with `handler(**args)`."""
        with self._lock:
            self._commands.register(name, handler)

    def report(self, **figures: Any) -> None:
        """Add to the reply of `get_payload`. `kv_blocks_used` also sets its gauge."""
        with self._lock:
            self._reported.update(figures)

    @abstractmethod
    def metrics(self) -> Samples: ...

    @abstractmethod
    def drain(self) -> bool:
        """Refuse new requests from now on. Returns whether those taken are finished and read."""

    def close(self) -> None:
        """Stop within two seconds. Threads waiting in `receive` get `Closed`."""
        if self._io.is_forked:
            return
        with self._lock:
            if self._close_by is None:
                self._close_by = self._clock.now() + CLOSE_WAIT
                self._begin_closing()
                self._changed.notify_all()
                self._io.wake()
        self._io.join()

    def __enter__(self: S) -> S:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # Under the lock

    @abstractmethod
    def _publish(self, outputs: list[Output], now: float) -> None: ...

    @abstractmethod
    def _begin_closing(self) -> None: ...

    def _note_engine_call(self) -> float:
        if self._close_by is not None:
            raise Closed("the server is closed")
        self._engine_seen_at = self._clock.now()
        return self._engine_seen_at

    def _gauges(self, cached_requests: int) -> Samples:
        return {
            "fdcomm_requests_running": len(self._cache.queue.running),
            "fdcomm_requests_waiting": len(self._cache.queue),
            "fdcomm_cached_requests": cached_requests,
            "fdcomm_cache_bytes": self._cache.size,
            "fdcomm_kv_blocks_used": self._reported.get("kv_blocks_used", 0),
        }

    def _list_requests(self) -> list[dict[str, Any]]:
        now = self._clock.now()
        return [
            {
                "id": short_id(log.id),
                "state": self._cache.state_of(log),
                "age": round(now - log.began, 3),
                "outputs": log.end,
            }
            for log in self._cache.logs.values()
            if not log.is_command
        ]

    # The I/O thread

    @abstractmethod
    def _run(self) -> None:
        """Serve until `_close_by`, or sooner if it is set and nobody is owed anything."""

    def _clean_up(self) -> None:
        with self._lock:
            self._close_by = self._clock.now()
            self._changed.notify_all()
        self._release()

    def _release(self) -> None:
        self._sockets.close()
