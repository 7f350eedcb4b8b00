"""The client's side of delivery: accept outputs only in order, and ask again for what was lost.

Rules only. The caller holds the session's lock.
"""

from __future__ import annotations

from typing import Any, Callable, Generic, TypeVar

from ...errors import Error, Unavailable, copy_of, engine_lost
from ...messages import Output, is_last
from .. import wire


class Reading:
    """One reader's place in one request's outputs. The engine has a cursor to match it."""

    # Slots, here and in `Reader`, are for what every token touches: see docs/performance.md.
    __slots__ = (
        "__dict__",
        "attaching",
        "consumed",
        "limit",
        "next",
        "request_id",
        "submission",
        "window",
    )

    def __init__(
        self, request_id: str, window: int, start: int = 0, submission: bytes | None = None
    ) -> None:
        self.request_id = request_id
        self.key = ""
        self.submission = submission  # held until the engine is known to have it
        self.attaching = submission is None
        self.meta: Any = None
        self.state: wire.Fields = {}  # how far the request was when this attached

        self.window = window
        self.seam = 0  # no output is merged across this one, as the window stops there first
        self.next = start  # the only output that will be accepted
        self.consumed = start  # how far the reader has got
        self.limit = start + window  # what the engine was last told
        self.redo = False
        self.asked_in = 0  # a status from before this message knows nothing of what was asked

        self.ended = False
        self.failure: Error | None = None

    @property
    def confirmed(self) -> bool:
        return self.submission is None and not self.attaching

    @property
    def needs_room(self) -> bool:
        """Half the window is used, so the engine should hear of it before it has to wait."""
        return self.consumed + self.window // 2 >= self.limit and not self.ended

    def move_limit(self) -> None:
        self.limit = self.consumed + self.window
        if self.next < self.seam:
            self.limit = min(self.limit, self.seam)


R = TypeVar("R", bound=Reading)


class Receiver(Generic[R]):
    """All that is read under one name. The engine has a `Sender` to match it."""

    def __init__(self, name: str, send: Callable[[bytes], object]) -> None:
        self.name = name
        self._send = send
        self.open: dict[str, R] = {}
        self.arrived: dict[R, list[Output]] = {}  # for the session to hand to the readers
        self.dropped: list[str] = []  # these keys ride on the next message
        self.epoch = ""
        self.n = 0  # the number of the latest message sent
        self._status_n = 0
        self._streams = 0
        self.set_route(None, None)

    def set_route(self, mode: str | None, reply_to: str | None) -> None:
        self._route = (mode, reply_to)
        self._header = wire.header(self.name, mode, reply_to, self.epoch)

    # To the engine

    def _post(self, body: bytes) -> None:
        """A failed send needs no handling: it is one more lost message."""
        self.n += 1
        self._send(wire.upward(self._header, self.n, self.dropped, body))
        self.dropped = []

    def add(self, reading: R) -> None:
        self._streams += 1
        reading.key = f"{reading.request_id}#{self._streams}"
        self.open[reading.key] = reading
        if reading.attaching:
            self.sync()
        else:
            self._submit(reading)

    def _submit(self, reading: R) -> None:
        assert reading.submission
        reading.move_limit()
        self._post(wire.on_stream(reading.submission, reading.key, reading.limit))
        reading.asked_in = self.n

    def sync(self) -> None:
        want = {}
        redo = []
        attach = []
        for key, reading in self.open.items():
            reading.move_limit()
            want[key] = (reading.next, reading.limit)
            if reading.redo:
                redo.append(key)
                reading.redo = False
                reading.asked_in = self.n + 1
            if reading.attaching:
                attach.append(key)
        self.dropped = []  # what a sync doesn't list is dropped
        self._post(wire.sync(want, redo, attach))

    def leave(self, reading: R) -> None:
        """Stop reading. The engine aborts an ordinary request, and lets a kept one run on."""
        if not reading.ended:
            self._remove(reading)
            self._post(wire.DROP)

    def say_goodbye(self) -> None:
        self._post(wire.BYE)

    # From the engine

    def on_out(self, runs: list[Any]) -> None:
        for key, seq, *rows in runs:
            reading = self.open.get(key)
            if reading is None or reading.attaching:
                continue
            for row in rows:
                output = wire.decode_row(reading.request_id, seq, row)
                seq += output.count
                if output.seq != reading.next:
                    continue  # a repeat, or beyond a gap that the next status will show
                reading.next = seq
                reading.submission = None
                self.arrived.setdefault(reading, []).append(output)
                if is_last(output):
                    reading.failure = output.error
                    self._remove(reading)
                    break

    def on_status(self, status: wire.Fields) -> None:
        if status["n"] < self._status_n:
            return
        self._status_n = status["n"]
        if status["epoch"] != self.epoch:
            self.epoch = status["epoch"]
            self.set_route(*self._route)
            self.fail_all(engine_lost("the engine restarted, and its requests were lost"))
        unknown = set(status["unknown"])
        needs_sync = False
        for reading in list(self.open.values()):
            if status["n"] >= reading.asked_in:
                needs_sync |= self._compare(reading, status, reading.key in unknown)
        if needs_sync:
            self.sync()

    def _compare(self, reading: R, status: wire.Fields, is_unknown: bool) -> bool:
        """Act on what a status says of one stream. Returns whether a sync must follow."""
        key = reading.key
        if key in status["meta"]:
            reading.meta = status["meta"][key]
            reading.state = status.get("states", {}).get(key, {})
            reading.attaching = False
        if key in status["sent"]:
            reading.submission = None
            if reading.attaching:
                return False  # the status with its meta was lost, and the next sync asks again
            if status["sent"][key] > reading.next:
                reading.redo = True
                return True
        if key in status["ended"]:
            ending = wire.decode_row(reading.request_id, 0, ["", [], status["ended"][key]])
            if reading.submission is not None and type(ending.error) is Unavailable:
                ending.error.request_state = "unstarted"  # the engine is draining
            self._end(reading, ending)
        elif is_unknown and reading.submission is not None:
            self._submit(reading)
        elif is_unknown:  # it arrived once, so it must not run again: find it, or learn why not
            reading.attaching = True
            reading.asked_in = self.n + 1
            return True
        return False

    # Endings

    def fail_all(self, error: Error) -> None:
        for reading in list(self.open.values()):
            self.fail(reading, copy_of(error))

    def fail(self, reading: R, error: Error) -> None:
        if not reading.ended:
            self._end(reading, Output(reading.request_id, error=error))

    def _end(self, reading: R, ending: Output) -> None:
        ending.seq = reading.next
        ending.count = 0  # an ending alone, not an output of the request
        reading.failure = ending.error
        self.arrived.setdefault(reading, []).append(ending)
        self._remove(reading)

    def _remove(self, reading: R) -> None:
        reading.ended = True
        del self.open[reading.key]
        self.dropped.append(reading.key)
