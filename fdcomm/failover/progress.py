"""The one rule of a retry: run it again, skip what the caller has, and check that it matches.

The number of outputs that the caller has is the seam. A new run's outputs before the seam are
only compared with the first run's. Those after it are passed on, and only if all before it matched.

Rules only: no socket, no clock and no lock.
"""

from __future__ import annotations

import json
from typing import Any
from zlib import crc32

from ..errors import Unavailable
from ..messages import Output

MISMATCH = "retry_mismatch"  # the code of the error that ends a run which differs


class Transcript:
    """What a run has said, in little memory. It is the same however the outputs were merged.

    Logprobs are left out, as their last digits may depend on what else was in the batch.
    """

    __slots__ = ("_others", "_reasoning", "_text", "count", "token_ids")

    def __init__(self) -> None:
        self.count = 0
        self.token_ids: list[int] = []
        # The digests. A running CRC is a plain number, which costs a token less than a hash object.
        self._text = 0
        self._reasoning = 0
        self._others = 0  # the parts that an engine never merges

    def add(self, output: Output) -> None:
        self.count += output.count
        self.token_ids += output.token_ids
        self._text = crc32(output.text.encode("utf-8", "surrogatepass"), self._text)
        if output.reasoning:
            reasoning = output.reasoning.encode("utf-8", "surrogatepass")
            self._reasoning = crc32(reasoning, self._reasoning)
        if output.tool_calls or output.embedding or output.extra is not None:
            others = [self.count, output.tool_calls, output.embedding, output.extra]
            self._others = crc32(json.dumps(others, sort_keys=True).encode(), self._others)

    def summary(self) -> tuple[Any, ...]:
        return self.count, self.token_ids, (self._text, self._reasoning, self._others)


class Progress(Transcript):
    """What the caller has, from all of a request's runs."""

    __slots__ = ("_repeated",)

    def __init__(self) -> None:
        super().__init__()
        self._repeated: Transcript | None = None  # by the new run, until it reaches the seam

    def start_again(self) -> int:
        """The next outputs are a new run's, from its beginning. Returns the seam."""
        seam = self.count
        self._repeated = Transcript() if seam else None
        return seam

    def take(self, outputs: list[Output]) -> list[Output]:
        """Of a run's next outputs, none of them an error, return those that are new to the caller.

        Raises if the run differs from what the caller has.
        """
        if self._repeated is not None:
            outputs = self._skip(self._repeated, outputs)
        for output in outputs:
            self.add(output)
        return outputs

    def _skip(self, repeated: Transcript, outputs: list[Output]) -> list[Output]:
        for at, output in enumerate(outputs):
            if output.finish_reason is not None:
                raise _mismatch()  # the first run went on from here
            repeated.add(output)
            if repeated.count >= self.count:
                self._check(repeated)
                self._repeated = None
                return outputs[at + 1 :]
        return []

    def _check(self, repeated: Transcript) -> None:
        if repeated.summary() != self.summary():
            raise _mismatch()


def _mismatch() -> Unavailable:
    return Unavailable("the engine was lost, and the next one gave another reply", code=MISMATCH)
