"""The engine's end of FastDeploy's wire.

The I/O thread owns every socket. `_lock` guards the outbox, its cache and the fields below it, and
nothing done under the lock blocks. Each of the user's control handlers runs on a thread of its own.
"""

from __future__ import annotations

import atexit
import logging
import math
import os
import threading
import time
from typing import Any, Callable, Iterable, Sequence

import zmq

from ..errors import Aborted, Closed, Error, InvalidRequest, Overloaded, Unavailable, as_error
from ..limits import HEADROOM_BYTES, ID_CHARS, RUNNING_COMMANDS, Limits
from ..messages import Output, new_id
from ..metrics import Samples, prometheus_text
from ..transport.engine_side import server as native
from ..transport.engine_side.result_cache import Log
from ..transport.sockets import Channel, Sockets, Waker
from ..transport.trace import Trace
from ..transport.wire import Message
from . import frames, requests
from .outbox import Outbox, Ticket
from .results import ResultWriter
from .routes import ENCODERS, Commander, Routes
from .settings import (
    ABORT_STATUS,
    Tokenizer,
    check_choice,
    check_exposure,
    check_shared,
    layout_of,
    variable,
)

logger = logging.getLogger(__name__)


class Server(native.Server):
    """The native Server's request queue and commands, behind other sockets. Any thread may call any method."""

    def __init__(
        self,
        address: str | int,
        mode: str | None = None,
        *,
        codec: str = "pickle",
        tokenizer: Tokenizer | None = None,
        abort_status: int | None = ABORT_STATUS,
        result_port: int | None = None,
        control_port: int | None = None,
        aggregate: bool | None = None,
        insecure: bool = False,
        trace: Trace | None = None,
        **limits: Any,
    ) -> None:
        """`codec` is for per-query results. A tokenizer serves engines that deal in text alone."""
        layout = layout_of(address, mode, result_port, control_port)
        check_choice("codec", codec, list(ENCODERS))
        check_exposure(layout.requests, insecure)
        check_shared(tokenizer, abort_status)
        self.address, self.mode, self.limits = layout.address, layout.mode, Limits.of(limits)
        self._tokenizer, self._abort_status = tokenizer, abort_status
        if aggregate is None:
            aggregate = self.mode == "per-query" and bool(variable("FD_USE_AGGREGATE_SEND"))
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._outbox = Outbox(self.limits, aggregate)
        self._cache = self._outbox.cache
        self._built_in: dict[str, Callable[..., Any]] = {
            "get_payload": self._payload,
            "get_metrics": lambda: prometheus_text(self.metrics()),
            "abort_requests": self._abort,
        }
        self._handlers: dict[str, Callable[..., Any]] = {}
        self._handler_threads: list[threading.Thread] = []
        self._reported: dict[str, Any] = {}
        self._receivers = 0  # counted by receive()
        self._draining = False
        self._close_by: float | None = None
        self._sockets = Sockets("engine", self.limits.message_bytes + HEADROOM_BYTES, "", insecure)
        try:
            watcher = frames.watcher(trace, "engine")
            self._outlets = Routes(self._sockets, layout, self._outbox, codec, self.limits, watcher)
        except BaseException:
            self._sockets.close()
            raise
        self._pid = os.getpid()
        self._waker = Waker()
        self._thread = threading.Thread(target=self._run, name="fdcomm-server", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # so that no socket file stays

    def send(self, outputs: Iterable[Output]) -> None:
        """Hand over one step's outputs. Never blocks: what can't leave now waits in the cache."""
        self._check_process()
        outputs = list(outputs)  # the caller's own code must not run under the lock
        with self._lock:
            self._outbox.publish(outputs, self._note_engine_call())
            if self._outbox.owed:
                self._waker.wake()

    def metrics(self) -> Samples:
        with self._lock:
            return {
                "fdcomm_requests_running": len(self._cache.running),
                "fdcomm_requests_waiting": len(self._cache.queue),
                "fdcomm_cached_requests": sum(
                    not log.is_command for log in self._cache.logs.values()
                ),
                "fdcomm_cache_bytes": self._cache.size,
                "fdcomm_kv_blocks_used": self._reported.get("kv_blocks_used", 0),
                **self._outbox.metrics.samples(),
                **self._sockets.samples(),
            }

    def drain(self) -> bool:
        """Refuse new requests from now on. Returns whether those taken are all finished and sent."""
        with self._lock:
            self._draining = True
            return not (
                self._cache.queue or self._cache.running or self._outlets.owes_a_live_reader()
            )

    def close(self) -> None:
        """Stop within two seconds. Unfinished requests end with an error, as their readers have no other sign."""
        if self._pid != os.getpid():
            return  # a forked child has no I/O thread, and the files are its parent's
        with self._lock:
            if self._close_by is None:
                self._close_by, self._draining = time.monotonic() + native.CLOSE_WAIT, True
                for log in list(self._cache.logs.values()):
                    farewell = Output(
                        log.id, error=Unavailable("the engine shut down before the request's end")
                    )
                    self._outbox.append(log, farewell, time.monotonic())
                self._changed.notify_all()
                self._waker.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join(1.9)

    # Under the lock

    def _note_engine_call(self) -> float:
        if self._close_by is not None:
            raise Closed("the server is closed")
        return time.monotonic()

    def _payload(self) -> dict[str, Any]:
        running, waiting, batch = (
            len(self._cache.running),
            len(self._cache.queue),
            self._reported.get("max_batch", 0),
        )
        theirs = {"splitwise_role": "mixed", "unhandled_request_num": waiting}
        room = (
            {"max_batch_size": batch, "available_batch": max(batch - running, 0)} if batch else {}
        )
        return {
            "mode": self.mode,
            "running": running,
            "waiting": waiting,
            **theirs,
            **room,
            **self._reported,
        }

    def _abort(self, req_ids: Sequence[str] = (), abort_all: bool = False) -> dict[str, list[str]]:
        logs = (
            {log.id: log for log in self._cache.logs.values() if not log.is_command}
            if abort_all
            else {}
        )
        logs.update({name: self._cache.logs[name] for name in req_ids if name in self._cache.logs})
        for log in logs.values():
            self._outbox.fail(log, Aborted("the request was aborted"))
        return {"aborted": list(logs), "not_found": [name for name in req_ids if name not in logs]}

    def _on_request(self, parts: list[bytes], now: float) -> None:
        message = frames.decode_request(parts[-1])
        if message.get("status") is not None:
            if message["status"] != self._abort_status:
                raise ValueError(
                    f"status {message['status']!r:.20} is not abort_status, {self._abort_status}"
                )
            self._abort(
                message.get("req_ids") or [message.get("request_id", "")],
                bool(message.get("abort_all")),
            )
            return
        writer = ResultWriter(_id_in(message, "request_id"), tokenizer=self._tokenizer)
        reader = self._outlets.reader_of(message, now)
        if message.get("method") is not None:
            writer.reply_key = "request_id"
            self._begin_command(
                Log(writer.id, reader, meta=Ticket(writer)), message["method"], message.get("args")
            )
            return
        log = Log(writer.id, reader, meta=Ticket(writer))
        if log.id in self._cache.logs:  # an error would reach the first caller, who is not at fault
            raise ValueError("a request's id is already in use")
        try:
            if self._draining:
                raise Unavailable("the engine is shutting down")
            request = requests.from_dict(message, self._tokenizer)
            writer.prompt, writer.prompt_ids = request.prompt, request.prompt_token_ids or []
            self._cache.add(log, request, len(parts[-1]), meta_size=len(writer.prompt))
            self._changed.notify()
        except Exception as error:
            refusal = (
                error
                if isinstance(error, Error)
                else InvalidRequest(f"the request is malformed: {error!r}")
            )
            if reader is None:  # it waits for its subscriber like any result
                self._cache.add(log, None)
                self._outbox.append(log, Output(log.id, error=refusal), now)
            else:
                self._outbox.refuse(reader, writer, refusal)

    def _on_subscription(self, parts: list[bytes], now: float) -> None:
        identity, _, name = parts
        self._outlets.subscribe(identity, name, now)

    def _on_command(self, parts: list[bytes], now: float) -> None:
        identity, _, frame = parts
        message = frames.decode_request(frame)
        ticket = Ticket(ResultWriter(_id_in(message, "task_id"), reply_key="task_id"))
        args = {name: value for name, value in message.items() if name not in ("task_id", "cmd")}
        # Under an id of our own, since two clients may choose the same.
        self._begin_command(
            Log(new_id(), Commander(identity), meta=ticket), message.get("cmd"), args
        )

    def _begin_command(self, log: Log, name: Any, args: Any) -> None:
        """A command is a request with one output, so its reply is delivered like any other."""
        handler = {**self._handlers, **self._built_in}.get(str(name))
        log.is_command = True
        self._cache.add(log, None)
        self._handler_threads = [thread for thread in self._handler_threads if thread.is_alive()]
        if handler is None:
            self._reply(
                log, Output(log.id, error=InvalidRequest(f"there is no command {name!r:.100}"))
            )
        elif name in self._built_in:
            self._answer(log, handler, args)
        elif len(self._handler_threads) >= RUNNING_COMMANDS:
            self._reply(
                log,
                Output(
                    log.id, error=Overloaded(f"{RUNNING_COMMANDS} commands are running already")
                ),
            )
        else:
            work = (log, handler, args)
            thread = threading.Thread(
                target=self._answer, args=work, name="fdcomm-command", daemon=True
            )
            self._handler_threads.append(thread)
            thread.start()

    def _answer(self, log: Log, handler: Callable[..., Any], args: Any) -> None:
        try:
            reply = Output(log.id, extra=handler(**(args or {})), finish_reason="stop")
        except BaseException as error:  # even after sys.exit() the caller is owed a reply
            reply = Output(log.id, error=as_error(error))
        self._reply(log, reply)

    def _reply(self, log: Log, reply: Output) -> None:
        with self._lock:
            self._outbox.append(log, reply, time.monotonic())
            self._waker.wake()

    # The I/O thread

    def _run(self) -> None:
        routes = self._outlets
        # Subscriptions first, so that a request sent after one finds it.
        every = {
            routes.results: self._on_subscription,
            routes.requests: self._on_request,
            routes.control: self._on_command,
        }
        inlets = {channel: handler for channel, handler in every.items() if channel}
        poller = zmq.Poller()
        for source in (self._waker.fd, *(channel.socket for channel in inlets)):
            poller.register(source, zmq.POLLIN)
        tidy_at = wait = 0.0
        try:
            while True:
                ready = dict(poller.poll(math.ceil(wait * 1000)))
                self._waker.clear()
                with self._lock:
                    now = time.monotonic()
                    for channel, handler in inlets.items():
                        if channel.socket in ready:
                            self._take_in(channel, handler, now)
                    if now >= tidy_at:
                        tidy_at = now + self.limits.sync_interval
                        self._outbox.expire(now)
                        routes.tidy(now)
                    retry = routes.flush()
                    wait = tidy_at - now if retry is None else retry
                    if self._close_by is not None and (
                        now >= self._close_by or not routes.owes_a_live_reader()
                    ):
                        return
        except Exception:
            logger.exception(
                "the server's I/O thread failed"
            )  # closing tells the engine and the clients
        finally:
            with self._lock:
                self._close_by = time.monotonic()
                self._changed.notify_all()
                self._waker.close()
            self._sockets.close()
            atexit.unregister(self.close)

    def _take_in(
        self, channel: Channel, handler: Callable[[list[bytes], float], None], now: float
    ) -> None:
        for parts in frames.receive(channel):
            try:
                handler(parts, now)
            except Exception as error:  # there is nobody to tell
                channel.reject(error)
        self._cache.make_room()


def _id_in(message: Message, key: str) -> str:
    name = message.get(key)
    if type(name) is not str or not 0 < len(name) <= ID_CHARS:
        raise ValueError(f"{key} must be a string of 1 to {ID_CHARS} characters")
    return name
