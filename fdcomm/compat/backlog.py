"""Outputs that have arrived, and that their readers have no room for yet or no longer want.

The engine can't be told to wait. So a reader is handed a window at a time, as on the native wire,
and the rest waits here under one budget. Rules only: the caller holds the session's lock.
"""

from __future__ import annotations

import math
from collections import OrderedDict, deque

from ..errors import EngineError, Error
from ..limits import REMEMBERED_IDS
from ..messages import Output, size_of
from ..transport.caller_side.stream import Callback, Reader
from ..transport.caller_side.timer import Timer
from ..transport.wire import Fields
from .lanes import Lane
from .results import ResultReader, error_in


class Exchange(Reader):
    """A request that is being read. With no `results`, it is a command."""

    def __init__(
        self,
        request_id: str,
        window: int,
        timer: Timer,
        callback: Callback | None,
        results: ResultReader | None,
    ) -> None:
        super().__init__(request_id, window, 0, None, timer, callback)
        self.results = results
        self.abort: Fields | None = None  # what to send if it is given up
        self.lane: Lane | None = None  # the way its results come
        self.fails_at = math.inf
        self.backlog: deque[tuple[Output, int]] = deque()  # each with its size

    @property
    def needs_room(self) -> bool:
        return bool(self.backlog) and self.consumed + self.window // 2 >= self.limit

    def check_timer(self, seconds: float) -> Error | None:
        self.move_limit()  # or a callback that has read a whole window would seem held back
        return super().check_timer(seconds)

    def read(self, result: Fields) -> list[Output]:
        """Raises an `Error` if the result is one, or can't be read."""
        try:
            error = error_in(result)
            if error is not None:
                raise error
            if self.results is None:
                return [Output(self.request_id, extra=result.get("result"), finish_reason="stop")]
            return self.results.read(result)
        except Error:
            raise
        except Exception as fault:
            raise EngineError(f"the engine sent a result that can't be read: {fault!r}") from None


class Backlogs:
    def __init__(self) -> None:
        self.due: dict[Exchange, None] = {}  # these may have both outputs and room for them
        self._sizes: dict[Exchange, int] = {}  # bytes, of each backlog that is not empty
        self._size = 0

    def add(self, exchange: Exchange, output: Output) -> None:
        size = size_of(output)
        exchange.backlog.append((output, size))
        self._sizes[exchange] = self._sizes.get(exchange, 0) + size
        self._size += size
        self.due[exchange] = None

    def release(self, everything: bool = False) -> list[tuple[Exchange, list[Output]]]:
        """Take out what the readers have room for."""
        released = []
        for exchange in list(self._sizes if everything else self.due):
            exchange.move_limit()
            outputs = []
            while exchange.backlog:
                output, size = exchange.backlog[0]
                if exchange.next >= exchange.limit and output.error is None and not everything:
                    break
                exchange.backlog.popleft()
                self._sizes[exchange] -= size
                self._size -= size
                output.seq = exchange.next
                exchange.next += output.count
                outputs.append(output)
            if outputs:
                released.append((exchange, outputs))
            if not exchange.backlog:
                self._sizes.pop(exchange, None)
        self.due.clear()
        return released

    def discard(self, exchange: Exchange) -> None:
        exchange.backlog.clear()
        self._size -= self._sizes.pop(exchange, 0)

    def tidy(self) -> None:
        """A reader marks how far it has got, and that it has left, without the lock."""
        for exchange in list(self._sizes):
            if exchange.closed:
                self.discard(exchange)
            else:
                self.due[exchange] = None

    def shed(self, budget: int) -> list[Exchange]:
        """Come back under the budget. Returns those whose outputs were dropped, largest first."""
        losers = []
        while self._size > budget:
            largest = max(self._sizes, key=lambda each: (each.closed, self._sizes[each]))
            self.discard(largest)
            losers.append(largest)
        return losers


class GivenUp:
    """Ids whose results may still come. A new request with such an id would take them as its own.

    An engine may never answer an abort, so an id is also free after `patience` seconds of silence.
    """

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._free_at: OrderedDict[str, float] = OrderedDict()

    def add(self, wire_id: str, now: float) -> None:
        self._free_at[wire_id] = now + self._patience
        if len(self._free_at) > REMEMBERED_IDS:
            self._free_at.popitem(last=False)

    def note_result(self, wire_id: str, is_last: bool, now: float) -> None:
        was_held = self._free_at.pop(wire_id, None) is not None
        if was_held and not is_last:
            self.add(wire_id, now)

    def holds(self, wire_id: str, now: float) -> bool:
        return now < self._free_at.get(wire_id, -math.inf)

    def clear(self) -> None:
        self._free_at.clear()
