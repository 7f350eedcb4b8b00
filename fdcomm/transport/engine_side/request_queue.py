"""The requests that wait for the engine, those that it has, and those that it should give up.

Rules only. The caller holds the Server's lock.
"""

from __future__ import annotations

import json
from collections import OrderedDict, deque
from typing import Callable, NamedTuple

from ...errors import Overloaded
from ...limits import REMEMBERED_IDS
from ...messages import Request, call_of
from ..wire import encode_request

NEARLY_EMPTY = 1 / 128  # of cache_bytes

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _pack(request: Request) -> bytes:
    return _to_json(encode_request(request)).encode(errors="surrogatepass")


def _unpack(packed: bytes) -> Request:
    return Request(**json.loads(packed))


class Waiting(NamedTuple):
    request: Request | bytes
    size: int
    cost: int  # with its empty log
    call: str


class RequestQueue:
    """API calls take turns, so that one with thousands of choices can't hold up the others.

    A request waits as bytes, since its token ids would take seven times the room as objects.
    Only while the queue is nearly empty is that not worth the time.
    """

    def __init__(
        self,
        cache_bytes: int,
        pack: Callable[[Request], bytes] = _pack,
        unpack: Callable[[bytes], Request] = _unpack,
    ) -> None:
        self._cache_bytes = cache_bytes
        self._pack = pack
        self._unpack = unpack
        self._waiting: dict[str, Waiting] = {}
        self._calls: OrderedDict[str, dict[str, None]] = OrderedDict()  # the next to go is first
        self._cost = 0
        self.size = 0  # bytes of the requests themselves
        self.running: set[str] = set()
        self.cancelled: deque[str] = deque(maxlen=REMEMBERED_IDS)

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._waiting

    def put(self, request: Request, log_size: int, size: int | None = None) -> None:
        """`size` is that of the message which brought it."""
        held: Request | bytes = request
        if size is None or self.size + size > NEARLY_EMPTY * self._cache_bytes:
            held = self._pack(request)
            size = len(held)
        waiting = Waiting(held, size, size + log_size, request.group or call_of(request.id))
        # Half is left for outputs, so that a flood of requests can't fail the running ones.
        if self._cost + waiting.cost > self._cache_bytes // 2:
            raise Overloaded(f"no room to queue the request: cache_bytes is {self._cache_bytes}")
        self._waiting[request.id] = waiting
        self._calls.setdefault(waiting.call, {})[request.id] = None
        self._cost += waiting.cost
        self.size += size

    def take(self) -> Request | None:
        """The next request, which from now on counts as running."""
        if not self._calls:
            return None
        call = next(iter(self._calls))
        self._calls.move_to_end(call)
        request_id = next(iter(self._calls[call]))
        self.running.add(request_id)
        held = self._remove(request_id)
        return held if isinstance(held, Request) else self._unpack(held)

    def end(self, request_id: str, tell_engine: bool) -> None:
        """The request is over, whether it was waiting or running."""
        if request_id in self.running:
            self.running.remove(request_id)
            if tell_engine:
                self.cancelled.append(request_id)
        elif request_id in self._waiting:
            self._remove(request_id)

    def _remove(self, request_id: str) -> Request | bytes:
        held, size, cost, call = self._waiting.pop(request_id)
        del self._calls[call][request_id]
        if not self._calls[call]:
            del self._calls[call]
        self._cost -= cost
        self.size -= size
        return held
