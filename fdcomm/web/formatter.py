"""What a route gives to a `Reply`: something that turns rows into events, or into a body.

A formatter has no socket, lock or thread. Its reply calls it, one call at a time.
"""

from __future__ import annotations

import math
import time
from typing import Callable

from ..errors import Error, InvalidRequest
from ..messages import Output
from ..rows import Row, count_tokens, merge, output_of, size_of
from .body import Json


class Formatter:
    # Every token touches them, and slots measure faster.
    __slots__ = ("__dict__", "began", "events", "tokens")
    is_stream = False

    def __init__(self, choices: int) -> None:
        self.began = time.monotonic()
        self.starts = [0] * choices  # each choice's first output: a replay may begin later
        self.events: list[str] = []  # the reply takes them out as it writes them
        self.tokens = [0] * choices  # counted by `add`, in case a choice ends with no usage
        self.answer_by = math.inf  # when the status line stops waiting for the call's end

    def begin(self, index: int, first: Output) -> None:
        """Comes before a choice's first `add`."""

    def add(self, index: int, rows: list[Row]) -> None:
        """Take a choice's next rows, none of them an error."""
        raise NotImplementedError

    # One of these two comes last, on the call's own thread and with no lock, so it may block.
    # A stream adds its last events, and a whole reply is returned.

    def finish(self, usage: Json) -> Json | None:
        """The call has ended well, or a whole reply has reached `answer_by`."""
        raise NotImplementedError

    def fail(self, error: Error, is_final: bool) -> Json | None:
        """`is_final` means that the error is the call's own, so a replay would meet it too."""
        raise error


class WholeFormatter(Formatter):
    """For a reply that is not streamed."""

    def __init__(
        self, choices: int, largest: int, make_body: Callable[[list[Output], Json, float], Json]
    ) -> None:
        """`make_body` gets one output for each choice, the usage and the seconds gone by."""
        super().__init__(choices)
        self._largest = largest
        self._make_body = make_body
        self._rows: list[list[Row]] = [[] for _ in range(choices)]
        self._size = 0

    def add(self, index: int, rows: list[Row]) -> None:
        self._size += sum(map(size_of, rows))
        if self._size > self._largest:
            raise too_large(self._largest, "stream it, or ask for less")
        self._rows[index] += rows
        self.tokens[index] += sum(map(count_tokens, rows))

    def finish(self, usage: Json) -> Json:
        wholes = [output_of(merge(rows)) for rows in self._rows]
        return self._make_body(wholes, usage, time.monotonic() - self.began)


def too_large(largest: int, advice: str) -> Error:
    """A 400 and not a 429, which clients would retry."""
    message = f"the reply outgrew reply_bytes, {largest}: {advice}"
    return InvalidRequest(message, code="reply_too_large")
