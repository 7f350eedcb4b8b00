"""The requests that wait for the engine, those that it has, and those that it should give up.

No socket, thread or clock. It is called with the Server's lock held.
"""

from __future__ import annotations

from collections import OrderedDict, deque

from ...errors import Overloaded
from ...limits import REMEMBERED_IDS


class RequestQueue:
    """Groups take turns, so that an API call with thousands of choices can't hold up the others.

    A request waits as the bytes that brought it: as objects, its token ids would take seven times
    the room.
    """

    def __init__(self, cache_bytes: int) -> None:
        self._cache_bytes = cache_bytes
        self._groups: OrderedDict[str, dict[str, bytes]] = OrderedDict()  # the next is first
        self._waiting: dict[str, tuple[str, int]] = {}  # each request's group, and its log's size
        self._logs_size = 0
        self.size = 0  # bytes of the messages
        self.running: set[str] = set()
        self.cancelled: deque[str] = deque(maxlen=REMEMBERED_IDS)

    def __len__(self) -> int:
        return len(self._waiting)

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._waiting

    def put(self, request_id: str, group: str, message: bytes, log_size: int) -> None:
        # Half is left for outputs, so that a flood of requests can't fail the running ones.
        if self.size + self._logs_size + len(message) + log_size > self._cache_bytes // 2:
            raise Overloaded(f"no room to queue the request: cache_bytes is {self._cache_bytes}")
        self._waiting[request_id] = (group, log_size)
        self._logs_size += log_size
        self._groups.setdefault(group, {})[request_id] = message
        self.size += len(message)

    def take(self) -> tuple[str, bytes] | None:
        """The next request's id and message. From now on it counts as running."""
        if not self._groups:
            return None
        group = next(iter(self._groups))
        self._groups.move_to_end(group)
        request_id = next(iter(self._groups[group]))
        self.running.add(request_id)
        return request_id, self._remove(request_id)

    def end(self, request_id: str, tell_engine: bool) -> None:
        """The request is over, whether it was waiting or running."""
        if request_id in self.running:
            self.running.remove(request_id)
            if tell_engine:
                self.cancelled.append(request_id)
        elif request_id in self._waiting:
            self._remove(request_id)

    def _remove(self, request_id: str) -> bytes:
        group, log_size = self._waiting.pop(request_id)
        self._logs_size -= log_size
        message = self._groups[group].pop(request_id)
        if not self._groups[group]:
            del self._groups[group]
        self.size -= len(message)
        return message
