"""One process's open requests to an engine that speaks FastDeploy's wire.

The I/O thread owns every socket; other threads add to a link's backlog and wake it. `_lock` guards the
backlogs and the open requests. Readers get their outputs on the I/O thread, outside the lock.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import threading
import time
from dataclasses import dataclass
from typing import Callable

import zmq

from ..errors import (
    Closed,
    EngineError,
    Error,
    InvalidRequest,
    Overloaded,
    Timeout,
    Unavailable,
    copy_of,
)
from ..messages import Output
from ..metrics import Samples
from ..transport.caller_side.stream import Reader
from ..transport.sockets import Waker
from ..transport.wire import Message
from . import frames, packing
from .links import Link, Links, Settings
from .results import ResultReader, error_in

logger = logging.getLogger(__name__)

OUTPUT_BYTES = 512  # about what an unread output costs in memory
LAST_RESULTS = 0.25  # seconds they get to arrive once the request link drops, which a closing engine's does first


@dataclass
class Call:
    """An open request, or with no `results`, a command."""

    wire_id: str
    reader: Reader
    results: ResultReader | None
    abort: Message | None = None  # what to send if it is given up
    link: Link | None = None  # the way its results come
    heard_at: float = 0.0
    fails_at: float = math.inf


class Connection:
    def __init__(self, settings: Settings, encode: Callable[[Message], bytes]) -> None:
        self.pid = os.getpid()
        self.engine_is_fdcomm = False
        self.abandoned = (
            False  # its Client was collected, perhaps on a thread that can't take the lock
        )
        self._settings, self._limits, self._encode = settings, settings.limits, encode
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._calls: dict[str, Call] = {}
        self._arrived: dict[Reader, list[Output]] = {}
        self._was_up = self._closed = False
        self._dropped = Unavailable(
            f"the link to {settings.layout.address} dropped, so outputs may be lost"
        )
        self._thread: threading.Thread | None = None

    # For any thread

    def send(self, call: Call | None, message: Message | None, timeout: float) -> None:
        """Read `call` and send `message`. A submit has only the second, and an attach only the first."""
        if call is not None and call.results is None and threading.current_thread() is self._thread:
            raise Error(
                "a callback can't wait for the engine, whose answer would come on this very thread"
            )
        with self._lock:
            links, is_command = (
                self._links_when_up(timeout),
                message is not None and "cmd" in message,
            )
            frame = (
                None
                if message is None
                else packing.pack(message)
                if is_command
                else self._frame(message)
            )
            outlet = links.control if is_command and links.control else links.requests
            if frame and len(frame) > self._limits.message_bytes:
                raise InvalidRequest(
                    f"the request has {len(frame)} bytes: message_bytes is {self._limits.message_bytes}"
                )
            if (
                frame
                and sum(len(parts[-1]) for parts in outlet.backlog) > self._limits.message_bytes
            ):
                raise Overloaded("the engine is not reading its requests")
            if call is not None:
                if call.wire_id in self._calls:
                    raise InvalidRequest(f"request id {call.wire_id!r} is already in use", "id")
                call.link = outlet if is_command else min(links.results, key=lambda link: link.load)
                call.link.load += 1
                call.heard_at, self._calls[call.wire_id] = time.monotonic(), call
                if not is_command:
                    links.subscribe(call.link, call.wire_id)
            if frame:
                outlet.backlog.append((b"", frame) if is_command else (frame,))
            self._waker.wake()

    def _frame(self, message: Message) -> bytes:
        pid = self._links.worker_pid
        return self._encode(message if pid is None else {**message, "zmq_worker_pid": pid})

    def check(self, timeout: float) -> None:
        with self._lock:
            self._links_when_up(timeout)

    def _links_when_up(self, timeout: float) -> Links:
        if self._thread is None and not self._closed:
            self._links, self._waker = Links(self._settings, time.monotonic()), Waker()
            self._thread = threading.Thread(target=self._run, name="fdcomm-client", daemon=True)
            self._thread.start()
            atexit.register(self.close)  # so that no socket file stays
        if threading.current_thread() is self._thread:
            timeout = 0  # a callback would keep the links from coming up
        if not self._changed.wait_for(self._is_up, timeout):
            raise Timeout(
                f"the engine at {self._settings.layout.address} gave no answer in {timeout} s"
            )
        return self._links

    def _is_up(self) -> bool:
        """Raises once waiting is of no use."""
        if self._closed:
            raise Closed("the client is closed")
        now, since = time.monotonic(), self._links.down_since()
        if since is not None and now - since > (
            self._limits.grace if self._was_up else self._limits.connect_timeout
        ):
            layout = self._settings.layout
            raise Unavailable(
                f"no FastDeploy engine in {layout.mode} mode is reachable at {layout.address}"
            )
        return since is None and now >= self._links.ready_at

    def fail(self, wire_id: str, error: Error, abort: bool = True) -> bool:
        with self._lock:
            call = self._calls.get(wire_id)
            if call is not None:
                self._fail(call, error, abort)
                self._waker.wake()
            return call is not None

    def make_room(self, reader: Reader) -> None:
        """This wire has no window to open."""

    def leave(self, reader: Reader) -> None:
        if self.pid == os.getpid():
            with self._lock:
                call = self._calls.get(reader.key)
                if call is not None and call.reader is reader:
                    self._end(call, abort=True)

    def load(self) -> float:
        with self._lock:
            try:
                self._links_when_up(0)
            except Error:
                return math.inf
            return len(self._calls)

    def metrics(self) -> Samples:
        with self._lock:
            return self._links.sockets.samples() if self._thread else {}

    def close(self) -> None:
        if self.pid != os.getpid():
            return
        with self._lock:
            if self._thread is not None and not self._closed:
                self._waker.wake()
            self._closed = True
            self._changed.notify_all()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(1.9)

    # Under the lock

    def _end(self, call: Call, abort: bool) -> None:
        assert call.link
        del self._calls[call.wire_id]
        call.link.load -= 1
        call.reader.ended = True
        if abort and call.abort is not None:
            self._links.requests.backlog.append((self._frame(call.abort),))
        if abort:
            self._waker.wake()

    def _fail(self, call: Call, error: Error, abort: bool = True) -> None:
        ending = Output(call.reader.request_id, error=copy_of(error), seq=call.reader.next, count=0)
        self._arrived.setdefault(call.reader, []).append(ending)
        call.reader.failure = ending.error
        self._end(call, abort)

    def _on_frame(self, link: Link, frame: bytes, now: float) -> None:
        try:
            for result in frames.results_in(frames.decode(frame)):
                call = self._calls.get(
                    result["task_id" if link is self._links.control else "request_id"]
                )
                if call is not None:
                    call.heard_at = now
                    self._on_result(call, result)
        except (ValueError, TypeError, LookupError) as error:
            link.channel.reject(ValueError(f"{error!r:.200}"))
            # Every codec spells ids out, so even this frame shows whose outputs it held.
            for call in [call for call in self._calls.values() if call.wire_id.encode() in frame]:
                self._fail(
                    call, EngineError(f"the engine sent a frame that can't be read: {error}")
                )

    def _on_result(self, call: Call, result: Message) -> None:
        reader, running = call.reader, not result.get("finished", True)
        try:
            error = error_in(result)
            if error is not None:
                raise error
            if call.results is None:
                outputs = [
                    Output(reader.request_id, extra=result.get("result"), finish_reason="stop")
                ]
            else:
                outputs = call.results.read(result)
                self.engine_is_fdcomm = call.results.from_fdcomm
        except Exception as error:
            unreadable = EngineError(f"the engine sent a result that can't be read: {error!r}")
            self._fail(call, error if isinstance(error, Error) else unreadable, running)
            return
        for output in outputs:
            output.seq, reader.next = reader.next, reader.next + 1
            self._arrived.setdefault(reader, []).append(output)
        if outputs and outputs[-1].finish_reason is not None:
            self._end(call, abort=running)  # it runs on past a stop string that only we have seen

    def _tick(self, now: float) -> None:
        self._links.redial(now)
        for call in list(self._calls.values()):
            if call.reader.closed:
                self._end(call, abort=True)
            elif now >= call.fails_at:
                self._fail(call, self._dropped)
            elif call.reader.timeout is not None and now - call.heard_at > call.reader.timeout:
                self._fail(call, Timeout(f"the engine sent no output for {call.reader.timeout} s"))
        # The engine can't be told to wait, so what a slow reader leaves piles up here.
        unread = {
            call.wire_id: call.reader.next - call.reader.consumed for call in self._calls.values()
        }
        while sum(unread.values()) * OUTPUT_BYTES > self._limits.cache_bytes:
            slowest = max(unread, key=unread.__getitem__)
            del unread[slowest]
            self.fail(
                slowest,
                Overloaded(
                    f"too much output was left unread: cache_bytes is {self._limits.cache_bytes}"
                ),
            )

    # The I/O thread

    def _run(self) -> None:
        links = self._links
        links.poller.register(self._waker.fd, zmq.POLLIN)
        tick_at = wait = 0.0
        try:
            while not (self._closed or self.abandoned):
                ready = dict(links.poller.poll(math.ceil(wait * 1000)))
                self._waker.clear()
                with self._lock:
                    now = time.monotonic()
                    self._read([link for link in links.inlets if link.channel.socket in ready], now)
                    if now >= tick_at:
                        tick_at = now + self._limits.sync_interval
                        self._tick(now)
                    wait = 0.01 if links.flush() or now < links.ready_at else tick_at - now
                    self._was_up = self._was_up or links.down_since() is None
                    self._changed.notify_all()
                self._deliver()
        except Exception:
            logger.exception("the client's I/O thread failed")  # closing tells every waiter
        finally:
            with self._lock:
                self._closed = True
                for call in list(self._calls.values()):
                    self._fail(call, Closed("the client is closed"))
                links.flush()
                self._waker.close()
                self._changed.notify_all()
            self._deliver()
            links.sockets.close()
            atexit.unregister(self.close)

    def _read(self, inlets: list[Link], now: float) -> None:
        """What came before a drop is good. What comes after one may lie beyond a gap."""
        links = self._links
        messages = [(link, parts) for link in inlets for parts in frames.receive(link.channel)]
        lost = links.watch(now)
        for link in [link for link in lost if link in links.inlets]:
            while link.down_since is not None and (more := frames.receive(link.channel)):
                messages += [(link, parts) for parts in more]
                lost += links.watch(now)
        for link, parts in messages:
            if link not in lost or link.down_since is not None:
                self._on_frame(link, parts[-1], now)
        if lost:
            self.engine_is_fdcomm = False  # another may take its place
            for call in list(self._calls.values()):
                if call.link in lost:
                    self._fail(call, self._dropped)
                elif any(link not in links.inlets for link in lost):
                    call.fails_at = min(call.fails_at, now + LAST_RESULTS)

    def _deliver(self) -> None:
        with self._lock:
            arrived, self._arrived = self._arrived, {}
        for reader, outputs in arrived.items():
            reader.deliver(outputs, self)
