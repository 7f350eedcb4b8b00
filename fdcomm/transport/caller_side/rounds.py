"""In one round, a session's thread hands everything that has arrived to its readers.

A callback can put a system call off until the round's end. Formatting a step's tokens first, and
writing them all afterwards, is much cheaper than taking turns between Python and the kernel.

Each thread has its own round, so there is no lock.
"""

from __future__ import annotations

import contextlib
import threading
from typing import Callable, Iterator


class _Round(threading.local):
    chores: list[Callable[[], None]] | None = None  # at most one for each delivery


_round = _Round()


@contextlib.contextmanager
def one_round() -> Iterator[None]:
    chores: list[Callable[[], None]] = []
    _round.chores = chores
    try:
        yield
    finally:
        _round.chores = None
    for chore in chores:
        chore()


def after_round(chore: Callable[[], None]) -> None:
    """Outside a round, it runs at once. It must neither block nor raise."""
    chores = _round.chores
    if chores is None:
        chore()
    else:
        chores.append(chore)
