"""The engine's end of FastDeploy's wire: a `Frontend`, with the methods of `fdcomm.Server`.

The I/O thread does all the receiving and sending. `_lock` guards the ledger, its cache and the
outlet, and nothing done under it blocks, unless the user's tokenizer does.
"""

from __future__ import annotations

import logging
import math
import pickle
from array import array
from functools import partial
from typing import Any, Callable, Iterable, Sequence

import zmq

from ..errors import Aborted, ConfigError, EngineError, Error, InvalidRequest, Unavailable
from ..limits import BATCH_BYTES, ID_CHARS
from ..messages import Output, Request, new_id, short_id
from ..metrics import Samples, prometheus_text
from ..rows import Row, Step, error_row, row_of
from ..transport.channel import Channel
from ..transport.engine_side.commands import Commands
from ..transport.engine_side.log import Log
from ..transport.engine_side.server import CLOSE_WAIT, gauges_of
from ..transport.socket_files import probe
from ..transport.sockets import Options
from ..transport.wire import Fields
from .end import NO_HEARTBEATS, RETRY, End
from .frames import OURS, decode_request
from .ledger import Ledger
from .outlets import QueryOutlet, StepOutlet, WorkerOutlet
from .recipient import FORMS, Recipient
from .requests import read_request
from .results import ReplyWriter, ResultWriter
from .settings import read_arguments, variable

logger = logging.getLogger(__name__)

ROUNDS = 16  # of sending between two polls, so that a backlog doesn't pay for a poll each time


class Server(End):
    """Takes requests and sends results, as a FastDeploy engine. Any thread may call any method."""

    def __init__(self, address: str | int, mode: str | None = None, **given: Any) -> None:
        """`given` are `Settings` and limits. A tokenizer serves engines that deal in text alone."""
        self._layout, self._settings, limits = read_arguments(address, mode, given)
        requests = self._layout.requests
        if requests.path and probe(requests.path) == 0:  # FastDeploy takes no lock on its files
            raise ConfigError(f"can't bind {requests}: address already in use")
        settings = self._settings
        super().__init__("engine", limits, limits.message_bytes, settings.insecure, settings.trace)
        self.address = self._layout.address
        self.mode = self._layout.mode
        self._commands = Commands(
            get_payload=self._payload,
            get_metrics=lambda: prometheus_text(self.metrics()),
            list_requests=lambda: self._cache.list_requests(self._clock.now()),
            abort_requests=self._abort,
        )
        aggregate = self._settings.aggregate
        if aggregate is None:  # FastDeploy reads the variable only in this mode
            aggregate = self.mode == "per-query" and bool(variable("FD_USE_AGGREGATE_SEND"))
        self._ledger = Ledger(limits, aggregate)
        self._cache = self._ledger.cache
        self._reported: dict[str, Any] = {}
        self._draining = False
        self._close_by = math.inf

        # libzmq's queue is outside the budget, so it gets about a quarter as many bytes.
        queue_length = min(max(limits.cache_bytes // (4 * BATCH_BYTES), 8), 4096)
        options = {**NO_HEARTBEATS, zmq.SNDHWM: variable("FD_ZMQ_SNDHWM") or queue_length}
        with self._io.starting(self._sockets.close):
            # Subscriptions are read first, so that a request which was sent after one finds it.
            self._outlet = self._make_outlet(options)
            self._listen(self._bind(zmq.PULL, self._layout.requests, options), self._on_request)
            if self._layout.control is not None:
                router = self._bind(zmq.ROUTER, self._layout.control, options)
                self._listen(router, partial(self._on_command, router))

    def _make_outlet(self, options: Options) -> QueryOutlet | StepOutlet | WorkerOutlet:
        if self.mode == "per-worker":
            connect = partial(self._connect, zmq.PUSH, options=options)
            return WorkerOutlet(self._ledger, self._layout, connect, self._sockets.close_channel)
        router = self._bind(zmq.ROUTER, self._layout.results, options)
        outlet: QueryOutlet | StepOutlet
        if self.mode == "per-query":
            outlet = QueryOutlet(self._ledger, router, FORMS[self._settings.codec])
        else:
            outlet = StepOutlet(self._ledger, Recipient(FORMS["per-step"], router))
        self._listen(router, lambda who, _, name: outlet.subscribe(who, name, self._clock.now()))
        return outlet

    def receive(self, timeout: float | None = None) -> Request | None:
        self._check_open()
        with self._lock:
            self._wait_for(lambda: self._cache.queue, timeout)
            taken = self._cache.take()
        return None if taken is None else pickle.loads(taken[1])

    def send(self, outputs: Iterable[Output]) -> None:
        self.send_rows([(output.request_id, row_of(output)) for output in outputs])

    def send_rows(self, step: Step) -> None:
        self._check_open()
        with self._lock:
            for request_id, row in step:
                self._ledger.publish(request_id, row)
            self._cache.make_room()
            if self._ledger.due:
                self._io.wake()

    def cancelled(self) -> list[str]:
        self._check_open()
        with self._lock:
            request_ids = list(self._cache.queue.cancelled)
            self._cache.queue.cancelled.clear()
            return request_ids

    def register(self, name: str, handler: Callable[..., Any]) -> None:
        with self._lock:
            self._commands.register(name, handler)

    def report(self, **figures: Any) -> None:
        with self._lock:
            self._reported.update(figures)

    def metrics(self) -> Samples:
        with self._lock:
            gauges = gauges_of(self._cache, len(self._requests()), self._reported)
            return {**gauges, **self._ledger.metrics.samples(), **self._sockets.samples()}

    def drain(self) -> bool:
        self._io.check_process("Server")
        with self._lock:
            self._draining = True
            queue = self._cache.queue
            return not (queue or queue.running or self._ledger.owes_anyone_present())

    # Under the lock

    def _requests(self) -> list[str]:
        return [log.id for log in self._cache.logs.values() if not log.is_command]

    def _payload(self) -> dict[str, Any]:
        running = len(self._cache.queue.running)
        waiting = len(self._cache.queue)
        payload = {"mode": self.mode, "running": running, "waiting": waiting}
        payload.update(splitwise_role="mixed", unhandled_request_num=waiting)
        max_batch = self._reported.get("max_batch")
        if max_batch:
            payload.update(max_batch_size=max_batch, available_batch=max(max_batch - running, 0))
        return {**payload, **self._reported}

    def _abort(self, req_ids: Sequence[str] = (), abort_all: bool = False) -> dict[str, list[str]]:
        named = dict.fromkeys([*(self._requests() if abort_all else ()), *req_ids])
        found = [name for name in named if name in self._cache.logs]
        missing = [name for name in named if name not in self._cache.logs]
        for name in found:
            self._ledger.fail(self._cache.logs[name], Aborted("the request was aborted"))
        return {"aborted": found, "not_found": missing}

    def _on_request(self, *parts: bytes) -> None:
        """The request socket also carries aborts and commands."""
        message = decode_request(parts[-1])
        status = message.get("status")
        if status is not None:
            if status != self._settings.abort_status:
                raise ValueError(f"status {status!r:.20} is not this engine's abort_status")
            request_ids = message.get("req_ids") or [message.get("request_id", "")]
            self._abort(request_ids, bool(message.get("abort_all")))
            return

        request_id = _id_in(message, "request_id")
        if request_id in self._cache.logs:  # an error would reach the first caller, who is innocent
            raise ValueError("a request's id is already in use")
        recipient = self._outlet.recipient_of(message, self._clock.now())
        if message.get("method") is None:
            self._queue(request_id, recipient, message)
        else:
            writer = ReplyWriter(request_id, for_fdcomm=OURS in message)
            log = Log(request_id, recipient, meta=writer)
            self._start_command(log, message["method"], message.get("args") or {})
        self._cache.make_room()

    def _queue(self, request_id: str, recipient: Recipient, message: Fields) -> None:
        writer = ResultWriter(request_id, self._settings.tokenizer, for_fdcomm=OURS in message)
        log = Log(request_id, recipient, meta=writer)
        now = self._clock.now()
        try:
            if self._draining or self._closed:
                raise Unavailable("the engine is shutting down")
            request = read_request(message, writer.tokenizer)
            prompt_ids = array("q", request.prompt_token_ids or ())
            log.size += len(request.prompt) + prompt_ids.itemsize * len(prompt_ids)
            log.group = request.group or log.id
            self._cache.add(log, now, pickle.dumps(request))  # not JSON, as it may hold arrays
            writer.prompt = request.prompt
            writer.prompt_ids = prompt_ids
        except Exception as error:
            refusal = error if isinstance(error, Error) else _unreadable(request_id, error)
            if recipient.identity is None:  # it waits for its subscriber, like any result
                log = Log(request_id, recipient, meta=writer)
                self._cache.add(log, now, None)
                self._ledger.append(log, error_row(refusal))
            else:
                self._ledger.refuse(recipient, writer, refusal)

    def _on_command(self, router: Channel, identity: bytes, _: bytes, frame: bytes) -> None:
        args = decode_request(frame)
        writer = ReplyWriter(_id_in(args, "task_id"), for_fdcomm=OURS in args, key="task_id")
        args.pop(OURS, None)
        del args["task_id"]
        # The log has an id of our own, since two clients may choose the same task_id.
        log = Log(new_id(), Recipient(FORMS["control"], router, identity), meta=writer)
        self._start_command(log, args.pop("cmd", None), args)

    def _start_command(self, log: Log, name: Any, args: Any) -> None:
        def reply(row: Row) -> None:
            error = row[2].get("error")
            if isinstance(error, EngineError):
                logger.error("the command %.100r failed: %r", name, str(error))
            with self._lock:  # a handler's own thread calls it too
                self._ledger.append(log, row)
                self._io.wake()

        log.is_command = True
        self._cache.add(log, self._clock.now(), None)
        self._commands.start(str(name), args, reply)

    # The I/O thread

    def _tidy(self, now: float) -> None:
        self._ledger.expire(now)
        self._outlet.tidy(now)
        self._cache.make_room()

    def _take_turn(self, now: float) -> float | None:
        if self._closed and self._close_by == math.inf:
            self._close_by = now + CLOSE_WAIT
            self._ledger.aggregate = True  # token by token, a backlog might not leave in time
            # Unfinished requests end with an error, as their readers have no other sign.
            error = Unavailable("the engine shut down before the request's end")
            for log in list(self._cache.logs.values()):
                self._ledger.append(log, error_row(error))
        has_sent = all(self._ledger.flush() for _ in range(ROUNDS))
        if self._closed and (now >= self._close_by or not self._ledger.owes_anyone_present()):
            return None
        if self._ledger.due:
            return 0 if has_sent else RETRY
        return math.inf


def _unreadable(request_id: str, error: Exception) -> InvalidRequest:
    """The exception may be the tokenizer's, so its text goes to the log alone."""
    logger.warning("the request %r can't be read: %.200r", short_id(request_id), error)
    return InvalidRequest(f"the request is malformed ({type(error).__name__})")


def _id_in(message: Fields, key: str) -> str:
    name = message.get(key)
    if type(name) is not str or not 0 < len(name) <= ID_CHARS:
        raise ValueError(f"{key} must be a string of 1 to {ID_CHARS} characters")
    return name
