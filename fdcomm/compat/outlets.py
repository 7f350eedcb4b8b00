"""The engine's ways out for results: a class for each mode, and one for the control socket.

Each shows its socket, how it learns who gets a result, and how it groups results into a message.
The Server's lock guards them.
"""

from __future__ import annotations

import pickle
from typing import Any, Callable, List

import zmq

from ..errors import InvalidRequest, Overloaded, Unavailable, UnknownRequest
from ..limits import ID_CHARS, REMEMBERED_IDS, Limits
from ..messages import Output, is_integer
from ..transport.channel import Channel
from ..transport.wire import Fields, to_json
from .frames import Wiring, has_dropped
from .ledger import Ledger, Recipient
from .packing import pack, pack_list
from .results import ResultWriter
from .settings import Layout

Encoder = Callable[[List[Fields]], bytes]  # takes some results of one request

CODECS: dict[str, Encoder] = {
    "json": lambda results: to_json(results[0]).encode(),
    "msgpack": pack,
    "pickle": lambda results: pickle.dumps(results, 4),  # they hold built-in types alone
}


def _pack_one(results: list[Fields]) -> bytes:
    return pack(results[0])


class ControlOutlet:
    """A ROUTER. A message is one reply, to whoever sent the command."""

    batches = False  # whether a message may hold the results of several requests
    lists_results = False  # and whether it may hold several of one request

    def __init__(self, ledger: Ledger, router: Channel) -> None:
        self._ledger = ledger
        self._router = router
        self.encode: Encoder = _pack_one

    def is_present(self, name: Any) -> bool:
        return True  # only a send shows that it is not

    def send(self, name: Any, parts: list[bytes]) -> bool:
        """Returns whether the socket took the message."""
        is_sent = self._router.send(name, b"", parts[0])
        if not is_sent and self._router.send_errno == zmq.EHOSTUNREACH:
            self._ledger.forget(Recipient(self, name))
        return is_sent


class QueryOutlet(ControlOutlet):
    """The same, but a message holds one request's results, for whoever has subscribed to its id."""

    def __init__(self, ledger: Ledger, router: Channel, codec: str, limits: Limits) -> None:
        super().__init__(ledger, router)
        self.encode = CODECS[codec]
        self.lists_results = codec != "json"
        self._lease = limits.lease
        # Subscriptions that came ahead of their requests: whose each is, and when it came.
        self._early: dict[str, tuple[bytes, float]] = {}

    def recipient_of(self, message: Fields, now: float) -> Recipient:
        """It has no name until somebody subscribes."""
        identity, _ = self._early.pop(message["request_id"], (None, now))
        return Recipient(self, identity)

    def subscribe(self, identity: bytes, name: bytes, now: float) -> None:
        request_id = name.decode()
        if len(request_id) > ID_CHARS:
            raise ValueError("a subscription's id is too long")
        recipient = Recipient(self, identity)
        cache = self._ledger.cache
        log = cache.logs.get(request_id)
        if log is not None and log.owner in (Recipient(self, None), recipient):
            log.owner = recipient
            self._ledger.owe(log)
        elif log is not None:  # it would get only the tail
            error = InvalidRequest(f"{request_id!r} already has a reader")
            self._ledger.refuse(recipient, ResultWriter(request_id), error)
        elif cache.knows(request_id) or len(self._early) >= REMEMBERED_IDS:
            self._ledger.refuse(recipient, ResultWriter(request_id), cache.why_missing(request_id))
        else:
            self._early.setdefault(request_id, (identity, now))

    def tidy(self, now: float) -> None:
        for request_id, (identity, since) in list(self._early.items()):
            if now - since > self._lease:
                del self._early[request_id]
                error = UnknownRequest(f"no request {request_id!r} came to the engine")
                self._ledger.refuse(Recipient(self, identity), ResultWriter(request_id), error)


class StepOutlet:
    """A ROUTER. The latest client to subscribe gets everything. A message is a list of one step."""

    batches = True
    lists_results = False
    encode = staticmethod(_pack_one)

    def __init__(self, ledger: Ledger, router: Channel) -> None:
        self._ledger = ledger
        self._router = router
        self._recipient = Recipient(self, "the holder")
        self._holder: bytes | None = None

    def recipient_of(self, message: Fields, now: float) -> Recipient:
        return self._recipient

    def subscribe(self, identity: bytes, name: bytes, now: float) -> None:
        """Both clients are told of the requests that a takeover splits."""
        if self._holder not in (None, identity):
            error = Unavailable("another client took over this per-step engine")
            split = [log for log in self._ledger.logs_of(self._recipient) if log.meta.has_begun]
            step = [log.meta.writer.write(Output(log.id, error=error)) for log in split]
            if step:
                self._router.send(self._holder, b"", pack([step]))
            self._ledger.interrupt(self._recipient)
        self._holder = identity

    def is_present(self, name: Any) -> bool:
        return self._holder is not None

    def send(self, name: Any, parts: list[bytes]) -> bool:
        is_sent = self._router.send(self._holder, b"", pack_list([pack_list(parts)]))
        if not is_sent and self._router.send_errno == zmq.EHOSTUNREACH:
            self._holder = None
            self._ledger.interrupt(self._recipient)  # the rest wait for the next client
        return is_sent

    def tidy(self, now: float) -> None:
        """Nothing here waits for a peer."""


class WorkerOutlet:
    """A PUSH to each worker whose pid a request names. A message is a list of requests."""

    batches = True
    lists_results = True
    encode = staticmethod(pack)

    def __init__(self, ledger: Ledger, wiring: Wiring, layout: Layout, limits: Limits) -> None:
        self._ledger = ledger
        self._wiring = wiring
        self._layout = layout
        self._limits = limits
        self._workers: dict[int, Channel] = {}
        self._seen_up_at: dict[int, float] = {}

    def recipient_of(self, message: Fields, now: float) -> Recipient:
        pid: Any = message.get("zmq_worker_pid")
        if not is_integer(pid, 0):
            raise ValueError("zmq_worker_pid is missing, which per-worker mode needs")
        if pid not in self._workers:
            most = self._limits.max_clients
            if len(self._workers) >= most:
                raise Overloaded(f"the engine has too many clients: max_clients is {most}")
            self._workers[pid] = self._wiring.connect(zmq.PUSH, self._layout.worker(pid))
            self._seen_up_at[pid] = now
        self.is_present(pid)  # so that a drop before this request is not held against it
        return Recipient(self, pid)

    def is_present(self, name: int) -> bool:
        """If the link has dropped since the last look, this fails the requests that had begun."""
        monitor = self._workers[name].monitor
        assert monitor
        if has_dropped(monitor):
            self._ledger.interrupt(Recipient(self, name))
        return monitor.up

    def send(self, name: int, parts: list[bytes]) -> bool:
        return self._workers[name].send(pack_list(parts))

    def tidy(self, now: float) -> None:
        for pid in list(self._workers):
            if self.is_present(pid):
                self._seen_up_at[pid] = now
            elif now - self._seen_up_at[pid] > self._limits.lease:
                self._ledger.forget(Recipient(self, pid))
                self._wiring.sockets.close_channel(self._workers.pop(pid))
                del self._seen_up_at[pid]
