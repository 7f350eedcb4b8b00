"""The engine's ways out for results: a class for each mode, and one for the control socket.

Each shows its socket, how it learns who gets a result, and how it groups results into a message.
The Server's lock guards them.
"""

from __future__ import annotations

import logging
import pickle
from functools import partial
from itertools import zip_longest
from typing import Any, Callable, NamedTuple

import zmq

from ..errors import InvalidRequest, Overloaded, Unavailable, UnknownRequest
from ..limits import ID_CHARS, REMEMBERED_IDS, Limits
from ..messages import Output, is_integer
from ..transport.channel import Channel
from ..transport.wire import Fields, to_json
from . import packing
from .frames import Wiring, has_dropped
from .ledger import Batch, Ledger, Recipient
from .results import ResultWriter
from .settings import Layout, check_unused

logger = logging.getLogger(__name__)

ENCODERS: dict[str, Callable[[list[Fields]], bytes]] = {
    "json": lambda results: to_json(results[0]).encode(),
    "msgpack": packing.pack,
    "pickle": partial(pickle.dumps, protocol=4),  # results hold built-in types alone
}


class Setup(NamedTuple):
    wiring: Wiring
    layout: Layout
    ledger: Ledger
    codec: str
    limits: Limits


class Outlet:
    router: Channel | None = None
    most_requests = REMEMBERED_IDS  # in one message
    most_results = 64  # of one request in one message, so that requests take turns

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._ledger = setup.ledger

    def recipient_of(self, message: Fields, now: float) -> Recipient | None:
        """Who gets the answer to a message on the request socket. None is nobody yet."""
        raise NotImplementedError

    def subscribe(self, identity: bytes, name: bytes, now: float) -> None:
        raise NotImplementedError

    def send(self, name: Any, batch: Batch) -> bool:
        """Returns whether the socket took it. Raises ConnectionError if the recipient has gone."""
        raise NotImplementedError

    def is_present(self, name: Any) -> bool:
        return True

    def lose(self, recipient: Recipient) -> None:
        self._ledger.forget(recipient)

    def tidy(self, now: float) -> None:
        """Whatever waits for a peer gives up after a lease."""

    def _route(self, identity: bytes, frame: bytes) -> bool:
        assert self.router
        is_sent = self.router.send(identity, b"", frame)
        if not is_sent and self.router.send_errno == zmq.EHOSTUNREACH:
            raise ConnectionError
        return is_sent


class QueryOutlet(Outlet):
    """A ROUTER. A client subscribes to each request by its id, and a message holds one request."""

    most_requests = 1

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        check_unused(setup.layout.results)
        self.router = setup.wiring.bind(zmq.ROUTER, setup.layout.results)
        if setup.codec == "json":
            self.most_results = 1
        # Subscriptions that came ahead of their requests, and when each came.
        self._early: dict[str, tuple[Recipient, float]] = {}

    def recipient_of(self, message: Fields, now: float) -> Recipient | None:
        early = self._early.pop(message["request_id"], None)
        return early[0] if early else None

    def subscribe(self, identity: bytes, name: bytes, now: float) -> None:
        request_id = name.decode()
        if len(request_id) > ID_CHARS:
            raise ValueError("a subscription's id is too long")
        recipient = Recipient(self, identity)
        log = self._ledger.cache.logs.get(request_id)
        why_missing = self._ledger.cache.why_missing(request_id)
        refuse = partial(self._ledger.refuse, recipient, ResultWriter(request_id))
        if log is not None and log.owner in (None, recipient):
            log.owner = recipient
            self._ledger.owe(log)
        elif log is not None:  # it would get only the tail
            refuse(InvalidRequest(f"{request_id!r} already has a reader"))
        elif type(why_missing) is not UnknownRequest:
            refuse(why_missing)
        elif len(self._early) < REMEMBERED_IDS:
            self._early.setdefault(request_id, (recipient, now))
        else:
            refuse(Overloaded("too many subscriptions are waiting for their requests"))

    def send(self, name: bytes, batch: Batch) -> bool:
        return self._route(name, ENCODERS[self._setup.codec](batch[0]))

    def tidy(self, now: float) -> None:
        for request_id, (recipient, since) in list(self._early.items()):
            if now - since > self._setup.limits.lease:
                del self._early[request_id]
                error = UnknownRequest(f"no request {request_id!r} came to the engine")
                self._ledger.refuse(recipient, ResultWriter(request_id), error)


class StepOutlet(Outlet):
    """A ROUTER. The latest client to subscribe gets everything, as a list of steps."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.router = setup.wiring.bind(zmq.ROUTER, setup.layout.results)
        self._recipient = Recipient(self, None)
        self._holder: bytes | None = None

    def recipient_of(self, message: Fields, now: float) -> Recipient:
        return self._recipient

    def subscribe(self, identity: bytes, name: bytes, now: float) -> None:
        """Both clients are told of the requests that a takeover splits."""
        if self._holder not in (None, identity):
            error = Unavailable("another client took over this per-step engine")
            split = self._ledger.interrupt(self._recipient)
            if split:
                logger.warning("%s, which failed %d requests", error, len(split))
                step = [log.meta.writer.write(Output(log.id, error=error)) for log in split]
                assert self.router and self._holder
                self.router.send(self._holder, b"", packing.pack([step]))
        self._holder = identity

    def send(self, name: None, batch: Batch) -> bool:
        assert self._holder
        steps = [list(filter(None, step)) for step in zip_longest(*batch)]
        return self._route(self._holder, packing.pack(steps))

    def is_present(self, name: None) -> bool:
        return self._holder is not None

    def lose(self, recipient: Recipient) -> None:
        self._holder = None
        self._ledger.interrupt(recipient)  # the rest wait for the next client


class WorkerOutlet(Outlet):
    """A PUSH to each worker whose pid a request names. A message is a list of requests."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._workers: dict[int, Channel] = {}
        self._seen_up_at: dict[int, float] = {}

    def recipient_of(self, message: Fields, now: float) -> Recipient:
        pid: Any = message.get("zmq_worker_pid")
        if not is_integer(pid, 0):
            raise ValueError("zmq_worker_pid is missing, which per-worker mode needs")
        if pid not in self._workers:
            most = self._setup.limits.max_clients
            if len(self._workers) >= most:
                raise Overloaded(f"the engine has too many clients: max_clients is {most}")
            endpoint = self._setup.layout.worker(pid)
            self._workers[pid] = self._setup.wiring.connect(zmq.PUSH, endpoint)
            self._seen_up_at[pid] = now
        self.is_present(pid)  # so that a drop before this request is not held against it
        return Recipient(self, pid)

    def send(self, name: int, batch: Batch) -> bool:
        return self._workers[name].send(packing.pack(batch))

    def is_present(self, name: int) -> bool:
        """If the link has dropped since the last look, this fails the requests that had begun."""
        monitor = self._workers[name].monitor
        assert monitor
        if has_dropped(monitor):
            self._ledger.interrupt(Recipient(self, name))
        return monitor.up

    def tidy(self, now: float) -> None:
        for pid in list(self._workers):
            if self.is_present(pid):
                self._seen_up_at[pid] = now
            elif now - self._seen_up_at[pid] > self._setup.limits.lease:
                self._ledger.forget(Recipient(self, pid))
                self._setup.wiring.sockets.close_channel(self._workers.pop(pid))
                del self._seen_up_at[pid]


class ControlOutlet(Outlet):
    """Per-step mode's other ROUTER. A message is one reply, to whoever sent the command."""

    most_requests = 1

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        assert setup.layout.control
        self.router = setup.wiring.bind(zmq.ROUTER, setup.layout.control)

    def send(self, name: bytes, batch: Batch) -> bool:
        return self._route(name, packing.pack(batch[0][0]))


OUTLETS: dict[str, type[Outlet]] = {
    "per-query": QueryOutlet,
    "per-step": StepOutlet,
    "per-worker": WorkerOutlet,
}
