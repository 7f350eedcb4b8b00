"""The requests that wait for the engine, those that it has, and those that it should give up.

Rules only. The caller holds the Server's lock.
"""

from __future__ import annotations

import json
from collections import OrderedDict, deque
from typing import Callable

from ...errors import Overloaded
from ...limits import REMEMBERED_IDS
from ...messages import Request, call_of
from ..wire import encode_request

_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def _pack(request: Request) -> bytes:
    return _to_json(encode_request(request)).encode(errors="surrogatepass")


def _unpack(packed: bytes) -> Request:
    return Request(**json.loads(packed))


class RequestQueue:
    """API calls take turns, so that one with thousands of choices can't hold up the others.

    A request waits as bytes. As objects, its token ids would take seven times the room.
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
        self._calls: OrderedDict[str, dict[str, bytes]] = OrderedDict()  # the next to go is first
        self._costs: dict[str, int] = {}  # of each waiting request, with its empty log
        self._cost = 0
        self.size = 0  # bytes of the requests themselves
        self.running: set[str] = set()
        self.cancelled: deque[str] = deque(maxlen=REMEMBERED_IDS)

    def __len__(self) -> int:
        return len(self._costs)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._costs

    def put(self, request: Request, log_size: int) -> None:
        packed = self._pack(request)
        cost = len(packed) + log_size
        # Half is left for outputs, so that a flood of requests can't fail the running ones.
        if self._cost + cost > self._cache_bytes // 2:
            raise Overloaded(f"no room to queue the request: cache_bytes is {self._cache_bytes}")
        self._calls.setdefault(call_of(request.id), {})[request.id] = packed
        self._costs[request.id] = cost
        self._cost += cost
        self.size += len(packed)

    def take(self) -> Request | None:
        """The next request, which from now on counts as running."""
        if not self._calls:
            return None
        call = next(iter(self._calls))
        self._calls.move_to_end(call)
        request_id = next(iter(self._calls[call]))
        self.running.add(request_id)
        return self._unpack(self._remove(request_id, call))

    def end(self, request_id: str, tell_engine: bool) -> None:
        """The request is over, whether it was waiting or running."""
        if request_id in self.running:
            self.running.remove(request_id)
            if tell_engine:
                self.cancelled.append(request_id)
        elif request_id in self:
            self._remove(request_id, call_of(request_id))

    def _remove(self, request_id: str, call: str) -> bytes:
        packed = self._calls[call].pop(request_id)
        if not self._calls[call]:
            del self._calls[call]
        self._cost -= self._costs.pop(request_id)
        self.size -= len(packed)
        return packed
