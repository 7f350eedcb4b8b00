"""An unfinished kept request that this engine owns, and the rules for running it again.

Rules only: no socket, no clock and no lock.
"""

from __future__ import annotations

from dataclasses import dataclass

from ..errors import Unavailable, sendable
from ..rows import Row
from ..transport import wire
from ..transport.engine_side.log import Log
from .progress import CAPABILITY, Progress

MOST_RUNS = 5  # or a request that kills its engine would do so for ever. Clean stops don't count


@dataclass(eq=False)
class Entry:
    log: Log
    number: int = 0  # in the store, once it is there
    runs: int = 0  # before the present one
    is_adopted: bool = False
    trimmed_size: int = 0  # of the rows that only the store has
    progress: Progress | None = None  # while a run repeats what is saved

    def runs_with_the_next(self, is_repeatable: bool) -> int:
        """A run that can't be repeated uses them all up. Raises if there may be no next one."""
        has_run = self.runs or self.log.end
        if has_run and not (is_repeatable and self.runs < MOST_RUNS):
            rule = f"that takes the capability {CAPABILITY!r}, and {MOST_RUNS} runs at most"
            raise _lost(rule)
        return self.runs + 1 if is_repeatable else MOST_RUNS

    def prepare_run(self, message: bytes, seed: int) -> bytes:
        """The stored message, with the seed, and with what earlier runs have said."""
        request = wire.decode_request(self.log.id, wire.from_json(message.decode())["request"])
        if self.is_adopted and request.handoff:
            raise _lost("its other half was on a prefill node")
        if request.seed is None:
            request.seed = seed
        if self.log.rows:
            self.progress = Progress()
            self.progress.take([wire.decode_row(row) for row in self.log.rows])
            request.said = self.progress.start_again()
        return b"{%b}" % sendable(wire.submit, request)

    def skip(self, row: Row) -> None:
        """Take a row that is saved already. Raises if it differs, or if the run has failed."""
        assert self.progress is not None
        if "error" in row[2]:
            raise row[2]["error"]
        self.progress.take([wire.decode_row(wire.encode_row(row))])
        if self.progress.repeated is None:
            self.progress = None


def _lost(why: str) -> Unavailable:
    message = f"the engine was lost, and the request may not run again: {why}"
    return Unavailable(message, code="engine_lost")
