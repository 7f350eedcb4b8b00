"""A clock for deadlines that stops while this process does.

One thread calls `tick`; any thread may call `now`. The state is one tuple, replaced whole.
"""

from __future__ import annotations

import time


class PatientClock:
    """After a SIGSTOP, or a step that held the GIL, the peer only seems to have been silent.

    A pause shows as a long gap between ticks, and all but `longest_gap` of it is left out.
    """

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._last_tick = (time.monotonic(), 0.0)  # in real time, and in ours

    def now(self) -> float:
        real, ours = self._last_tick
        return ours + min(time.monotonic() - real, self._longest_gap)

    def tick(self) -> float:
        now = self.now()
        self._last_tick = (time.monotonic(), now)
        return now
