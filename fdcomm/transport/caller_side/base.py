"""What a Client is, whichever wire it speaks.

It holds no lock. It keeps one session for each process, made at first use, because neither threads
nor ZeroMQ sockets survive a fork.
"""

from __future__ import annotations

import os
import threading
import weakref
from abc import ABC, abstractmethod
from typing import Any, Mapping, Protocol, TypeVar

from ...errors import Closed, ConfigError
from ...limits import Limits
from ...messages import is_integer, is_number, require
from ...metrics import Samples
from .timer import Timer


class AnySession(Protocol):
    abandoned: bool

    def check(self, timeout: float) -> None: ...
    def load(self) -> float: ...
    def vitals(self) -> dict[str, Any]: ...
    def metrics(self) -> Samples: ...
    def close(self) -> None: ...


C = TypeVar("C", bound="BaseClient")


class BaseClient(ABC):
    def __init__(self, address: str, connections: int, limits: Limits) -> None:
        if not is_integer(connections, 1, 256):
            raise ConfigError(f"connections must be from 1 to 256, not {connections!r}")
        self.address = address
        self.limits = limits
        self._sessions: dict[int, AnySession] = {}  # by process id
        self._closed = False
        weakref.finalize(self, _abandon, self._sessions).atexit = False

    def check(self, timeout: float | None = None) -> None:
        """Raise the error that a new request would get for want of an engine, if there is one."""
        self._session().check(self._seconds(timeout))

    def load(self) -> float:
        """About how many requests the engine has, or infinity if it can't take one this instant."""
        return self._session().load()

    def vitals(self) -> dict[str, Any]:
        """What was last heard of the engine. It starts connecting, but never waits."""
        return self._session().vitals()

    def metrics(self) -> Samples:
        """This process's counters. The engine's come from `control("get_metrics")`."""
        session = self._sessions.get(os.getpid())
        return session.metrics() if session else {}

    def close(self) -> None:
        """Stop within two seconds. Open streams end with `Closed`, and their requests stop."""
        self._closed = True
        for session in list(self._sessions.values()):
            session.close()

    def __enter__(self: C) -> C:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def _new_session(self) -> AnySession:
        """It must start nothing, since two threads may each make one, and only one is kept."""

    def _session(self) -> AnySession:
        pid = os.getpid()
        session = self._sessions.get(pid) or self._sessions.setdefault(pid, self._new_session())
        if self._closed:  # checked last, so that close() either sees the session or is seen here
            raise Closed("the client is closed")
        return session

    def _seconds(self, timeout: float | None) -> float:
        if timeout is None:
            return self.limits.stall_timeout
        require(is_number(timeout, 0, float("inf")), "timeout", "a number of seconds, 0 or more")
        return min(timeout, threading.TIMEOUT_MAX / 2)

    def _timer(self, timeout: float | None) -> Timer:
        return Timer(self._seconds(timeout), self.limits.total_timeout)


def _abandon(sessions: Mapping[int, AnySession]) -> None:
    for session in sessions.values():
        session.abandoned = True
