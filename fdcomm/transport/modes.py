"""The three send modes. They differ in grouping and addressing, and in nothing else."""

from __future__ import annotations

from typing import NamedTuple

from ..errors import ConfigError


class Mode(NamedTuple):
    name: str
    batched: bool  # one message holds outputs of many requests; if not, a client pools connections
    exclusive: bool  # one client at a time, so its message holds the whole step
    pushed: bool  # the client binds a PULL and the engine connects; if not, DEALER to ROUTER


PER_QUERY = Mode("per-query", batched=False, exclusive=False, pushed=False)
PER_STEP = Mode("per-step", batched=True, exclusive=True, pushed=False)
PER_WORKER = Mode("per-worker", batched=True, exclusive=False, pushed=True)
MODES = {mode.name: mode for mode in (PER_QUERY, PER_STEP, PER_WORKER)}


def mode_named(name: object) -> Mode:
    if not isinstance(name, str) or name not in MODES:
        raise ConfigError(f"there is no mode {name!r}: choose from {', '.join(MODES)}")
    return MODES[name]
