"""The one rule of a retry: run it again, skip what the caller has, and check that it matches.

Rules only: no socket, no clock and no lock.
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, field
from zlib import crc32

from ..errors import Unavailable
from ..rows import Row, count_outputs, is_last

CAPABILITY = "retries"
MISMATCH = "retry_mismatch"  # the code of the error that ends a run which differs
ELSEWHERE = "elsewhere"  # and of an engine's answer that another one has an unfinished request


def new_seed() -> int:
    """For a request that has none: a random one, but the same for every run."""
    return int.from_bytes(os.urandom(4), "big") // 2


@dataclass
class Transcript:
    """What a run has said, in little memory. It is the same however the outputs were merged.

    Logprobs are left out, as their last digits may depend on what else was in the batch.
    """

    count: int = 0
    token_ids: list[int] = field(default_factory=list)
    # The digests. A running CRC is a plain number, which costs a token less than a hash object.
    text: int = 0
    reasoning: int = 0
    others: int = 0  # the parts that an engine never merges

    def add(self, row: Row) -> None:
        text, token_ids, parts = row
        self.count += count_outputs(row)
        self.token_ids += token_ids
        self.text = crc32(text.encode("utf-8", "surrogatepass"), self.text)
        if not parts:
            return
        reasoning = parts.get("reasoning", "").encode("utf-8", "surrogatepass")
        self.reasoning = crc32(reasoning, self.reasoning)
        if parts.get("tool_calls") or parts.get("embedding") or "extra" in parts:
            others = [self.count, *map(parts.get, ("tool_calls", "embedding", "extra"))]
            self.others = crc32(json.dumps(others, sort_keys=True).encode(), self.others)


class Progress:
    """What the caller has, from all of a request's runs."""

    def __init__(self) -> None:
        self._delivered = Transcript()
        self.repeated: Transcript | None = None  # by the new run, until it has caught up

    def start_again(self) -> list[int]:
        """Expect a new run's outputs, unmerged, from its start. Returns the caller's token ids."""
        self.repeated = Transcript() if self._delivered.count else None
        return list(self._delivered.token_ids)

    def take(self, rows: list[Row]) -> list[Row]:
        """Of a run's next rows, none of them an error, return those that are new to the caller.

        Raises if the run differs from what the caller has.
        """
        if self.repeated is not None:
            rows = self._skip(self.repeated, rows)
        for row in rows:
            self._delivered.add(row)
        return rows

    def _skip(self, repeated: Transcript, rows: list[Row]) -> list[Row]:
        for at, row in enumerate(rows):
            if is_last(row):
                raise _mismatch()  # the first run went on from here
            repeated.add(row)
            if repeated.count >= self._delivered.count:
                if repeated != self._delivered:
                    raise _mismatch()
                self.repeated = None
                return rows[at + 1 :]
        return []


def _mismatch() -> Unavailable:
    return Unavailable("the engine was lost, and the next one gave another reply", code=MISMATCH)
