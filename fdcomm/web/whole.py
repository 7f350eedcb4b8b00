"""The formatter of a reply that is not streamed."""

from __future__ import annotations

import time
from typing import Callable

from ..messages import Output, count_tokens, merge, size_of
from .body import Json
from .formatter import Formatter, Outcome, too_large


class WholeFormatter(Formatter):
    def __init__(
        self, choices: int, largest: int, make_body: Callable[[list[Output], Json, float], Json]
    ) -> None:
        """`make_body` gets one output for each choice, the usage and the seconds gone by."""
        super().__init__(choices)
        self._largest = largest
        self._make_body = make_body
        self._outputs: list[list[Output]] = [[] for _ in range(choices)]
        self._size = 0

    def add(self, index: int, outputs: list[Output]) -> int:
        tokens = 0
        for output in outputs:
            tokens += count_tokens(output)
            self._size += size_of(output)
        if self._size > self._largest:
            raise too_large(self._largest, "stream it, or ask for less")
        self._outputs[index] += outputs
        return tokens

    def body(self, outcome: Outcome) -> Json:
        if outcome.error is not None:
            raise outcome.error
        assert outcome.usage is not None
        wholes = [each[0] if len(each) == 1 else merge(each) for each in self._outputs]
        return self._make_body(wholes, outcome.usage, time.monotonic() - self.began)
