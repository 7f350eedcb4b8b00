"""What a route gives to a `Reply`: something that turns outputs into events, or into a body.

A formatter has no socket, lock or thread. Its reply calls it, one call at a time.
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from ..errors import Error, InvalidRequest
from ..messages import Output
from .body import Json


class Outcome(NamedTuple):
    """How a call stands. With neither usage nor an error, it is still running."""

    usage: Json | None
    error: Error | None
    is_final: bool  # the error is the call's own, so a replay would meet it too


class Formatter:
    is_stream = False

    def __init__(self, choices: int) -> None:
        self.began = time.monotonic()
        self.starts = [0] * choices  # the first output of each choice that a replay has to read
        self.events: list[str] = []  # the reply takes them out as it writes them
        self.answer_by = math.inf  # when the status line stops waiting for the call's end

    def begin(self, index: int, first: Output) -> None:
        """Comes before a choice's first `add`."""

    def add(self, index: int, outputs: list[Output]) -> int:
        """Take a choice's next outputs, none of them an error. Returns their number of tokens."""
        raise NotImplementedError

    def end_stream(self, outcome: Outcome) -> None:
        """For a stream: add the last events."""
        raise NotImplementedError

    def body(self, outcome: Outcome) -> Json:
        """For a whole reply: return it, or raise."""
        raise NotImplementedError


def too_large(largest: int, advice: str) -> Error:
    """A 400 and not a 429, which clients would retry."""
    message = f"the reply outgrew reply_bytes, {largest}: {advice}"
    return InvalidRequest(message, code="reply_too_large")
