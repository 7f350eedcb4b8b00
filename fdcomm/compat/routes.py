"""The engine's result sockets, and how each mode groups results. Only the Server's I/O thread uses the sockets."""

from __future__ import annotations

import logging
import pickle
import socket
from functools import partial
from itertools import zip_longest
from typing import Any, Callable, Hashable, NamedTuple

import zmq

from ..errors import ConfigError, Error, InvalidRequest, Overloaded, Unavailable, UnknownRequest
from ..limits import ID_CHARS, REMEMBERED_IDS, Limits
from ..messages import Output, is_integer
from ..transport.addresses import Endpoint
from ..transport.sockets import Channel, Sockets, Watcher
from ..transport.wire import Message, to_json
from . import frames, packing
from .outbox import BATCH_ROWS, Batch, Outbox
from .results import ResultWriter
from .settings import Layout, variable

logger = logging.getLogger(__name__)

STEP = "step"  # the one reader in per-step mode. In per-query a reader is an identity, in per-worker a pid.
MESSAGES_AT_ONCE = 1024  # to one reader, before the others get their turn

ENCODERS: dict[str, Callable[[list[Message]], bytes]] = {
    "json": lambda results: to_json(results[0]).encode(),
    "msgpack": packing.pack,
    "pickle": partial(pickle.dumps, protocol=4),  # results hold built-in types alone
}


class Commander(NamedTuple):
    """A reader on the control socket."""

    identity: bytes


class Routes:
    def __init__(
        self,
        sockets: Sockets,
        layout: Layout,
        outbox: Outbox,
        codec: str,
        limits: Limits,
        watcher: Watcher | None,
    ) -> None:
        self._sockets, self._layout, self._outbox = sockets, layout, outbox
        self._codec, self._limits, self._watcher = codec, limits, watcher
        self._options: dict[int, Any] = {
            **frames.NO_HEARTBEATS,
            zmq.SNDHWM: variable("FD_ZMQ_SNDHWM") or 4096,
        }
        self.requests = self._bind(zmq.PULL, layout.requests)
        self.results = (
            None if layout.mode == "per-worker" else self._bind(zmq.ROUTER, layout.results)
        )
        self.control = layout.control and self._bind(zmq.ROUTER, layout.control)
        self._early: dict[
            str, tuple[bytes, float]
        ] = {}  # subscriptions ahead of their requests, and when each came
        self._holder: bytes | None = None  # of the per-step stream
        self._workers: dict[int, Channel] = {}
        self._seen_up: dict[int, float] = {}  # when each worker's link last was
        self._gone: set[Hashable] = set()

    def _bind(self, kind: int, endpoint: Endpoint) -> Channel:
        # FastDeploy takes no lock on its files, so only connecting shows that one is alive.
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            if endpoint.path and probe.connect_ex(endpoint.path) == 0:
                raise ConfigError(f"can't bind {endpoint}: address already in use")
        channel = self._sockets.bind(kind, endpoint, self._options)
        channel.watcher = self._watcher
        return channel

    def reader_of(self, message: Message, now: float) -> Hashable:
        """Where the answer to a message on the request channel goes. Raises if there is no way to tell."""
        if self._layout.mode == "per-step":
            return STEP
        if self._layout.mode == "per-query":
            return self._early.pop(message["request_id"], (None,))[0]
        pid: Any = message.get("zmq_worker_pid")
        if not is_integer(pid, 0):
            raise ValueError("zmq_worker_pid is missing, which per-worker mode needs")
        if pid not in self._workers:
            if len(self._workers) >= self._limits.max_clients:
                raise Overloaded(
                    f"the engine has too many clients: max_clients is {self._limits.max_clients}"
                )
            self._workers[pid] = self._sockets.connect(
                zmq.PUSH, self._layout.worker(pid), self._options, True
            )
            self._workers[pid].watcher, self._seen_up[pid] = self._watcher, now
        self._watch_worker(pid)  # a drop before this request is no concern of its
        return int(pid)

    def subscribe(self, identity: bytes, name: bytes, now: float) -> None:
        if self._layout.mode == "per-step":
            self._hand_over(identity)
            return
        request_id = name.decode()
        if len(request_id) > ID_CHARS:
            raise ValueError("a subscription's id is too long")
        log, why = (
            self._outbox.cache.logs.get(request_id),
            self._outbox.cache.why_missing(request_id),
        )
        if log is not None and log.owner in (None, identity):
            log.owner = identity
            self._outbox.owe(log)
        elif log is not None:  # it would get only the tail
            self._refuse(
                identity, request_id, InvalidRequest(f"{request_id!r} already has a reader")
            )
        elif type(why) is not UnknownRequest:
            self._refuse(identity, request_id, why)
        elif len(self._early) < REMEMBERED_IDS:
            self._early.setdefault(request_id, (identity, now))
        else:
            self._refuse(
                identity,
                request_id,
                Overloaded("too many subscriptions are waiting for their requests"),
            )

    def _refuse(self, identity: bytes, request_id: str, error: Error) -> None:
        self._outbox.refuse(identity, ResultWriter(request_id), error)

    def _hand_over(self, identity: bytes) -> None:
        """As in FastDeploy the latest subscriber gets the stream, but both hear of the requests that this splits."""
        if self._holder not in (None, identity):
            error = Unavailable("another client took over this per-step engine")
            split = [
                log.meta.writer.write(Output(log.id, error=error))
                for log in self._outbox.interrupt(STEP)
            ]
            if split and self._send(STEP, [[result] for result in split]):
                logger.warning("%s, which failed %d requests", error, len(split))
        self._holder = identity

    def flush(self) -> float | None:
        """Send what can be sent. Returns how soon to come back, if anything is left."""
        sent = False
        for reader in list(self._outbox.owed):
            if isinstance(reader, int):
                self._watch_worker(reader)
            alone = isinstance(reader, (bytes, Commander))  # a message holds one request
            one_row = isinstance(reader, bytes) and self._codec == "json"  # a frame holds one dict
            shape = (1 if alone else REMEMBERED_IDS, 1 if one_row else BATCH_ROWS)
            send = partial(self._send, reader)
            for _ in range(MESSAGES_AT_ONCE if alone else 1):
                if reader not in self._outbox.owed or not self._outbox.flush(reader, send, *shape):
                    break
                sent = True
        while self._gone:
            reader = self._gone.pop()
            (self._outbox.interrupt if reader == STEP else self._outbox.forget)(reader)
        waits = self._holder is None and list(self._outbox.owed) == [
            STEP
        ]  # for a subscription, not for time
        return None if waits or not self._outbox.owed else 0 if sent else 0.01

    def owes_a_live_reader(self) -> bool:
        absent: set[Hashable] = {
            pid for pid, channel in self._workers.items() if not frames.is_up(channel)
        }
        return bool(self._outbox.owed.keys() - absent - ({STEP} if self._holder is None else set()))

    def _send(self, reader: Hashable, batch: Batch) -> bool:
        if isinstance(reader, int):
            return not frames.send(self._workers[reader], packing.pack(batch))
        if isinstance(reader, Commander):
            channel, identity, frame = self.control, reader.identity, packing.pack(batch[0][0])
        elif isinstance(reader, bytes):
            channel, identity, frame = self.results, reader, ENCODERS[self._codec](batch[0])
        elif self._holder is not None:
            steps = [list(filter(None, step)) for step in zip_longest(*batch)]
            channel, identity, frame = self.results, self._holder, packing.pack(steps)
        else:
            return False
        assert channel
        failure = frames.send(channel, identity, b"", frame)
        if failure == zmq.EHOSTUNREACH:
            self._gone.add(reader)
            self._holder = None if reader == STEP else self._holder
        return not failure

    def _watch_worker(self, pid: int) -> None:
        if frames.dropped(self._workers[pid]):
            self._outbox.interrupt(pid)

    def tidy(self, now: float) -> None:
        """Whatever waits for a peer gives up after a lease."""
        for request_id, (identity, since) in list(self._early.items()):
            if now - since > self._limits.lease:
                del self._early[request_id]
                self._refuse(
                    identity,
                    request_id,
                    UnknownRequest(f"no request {request_id!r} came to the engine"),
                )
        for pid, channel in list(self._workers.items()):
            self._watch_worker(pid)
            if frames.is_up(channel):
                self._seen_up[pid] = now
            elif now - self._seen_up[pid] > self._limits.lease:
                self._outbox.forget(pid)
                self._sockets.close_channel(self._workers.pop(pid))
                del self._seen_up[pid]
