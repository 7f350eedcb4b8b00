"""The caller's end of the transport: the methods that a user calls.

A Client holds no lock. It keeps one `Session` for each process, made at first use, because neither
threads nor ZeroMQ sockets survive a fork.
"""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any, Protocol, Sequence

from ...errors import Closed, ConfigError, sendable
from ...limits import ID_CHARS, Limits
from ...messages import Request, is_integer, is_number, is_shallow, new_id, require
from ...metrics import Samples
from .. import wire
from ..addresses import channel_of, parse_endpoint, resolve
from ..modes import check_mode
from ..sockets import check_may_bind
from ..trace import Trace, watcher
from .links import Settings
from .session import Session
from .shortcuts import Shortcuts
from .stream import Callback, Reader, Stream
from .timer import Timer


class Backend(Protocol):
    """What the web layer needs of a Client, so that something else can take its place."""

    @property
    def limits(self) -> Limits: ...
    def generate(
        self,
        prompt: Request,
        *,
        resumable: bool = ...,
        meta: Any = ...,
        on_outputs: Callback | None = ...,
    ) -> Stream: ...
    def attach(
        self, request_id: str, start: int = ..., *, on_outputs: Callback | None = ...
    ) -> Stream: ...
    def describe(self, request_id: str) -> dict[str, Any]: ...
    def abort(self, request_id: str) -> bool: ...
    def control(self, name: str, /, *, timeout: float | None = ..., **args: Any) -> Any: ...
    def check(self, timeout: float | None = ...) -> None: ...
    def vitals(self) -> dict[str, Any]: ...
    def metrics(self) -> Samples: ...
    def close(self) -> None: ...


class Client(Shortcuts):
    """Sends requests to one engine and reads their outputs. Blocking, thread-safe and fork-safe."""

    def __init__(
        self,
        address: str,
        mode: str | None = None,
        *,
        connections: int = 2,
        reply_bind: str | None = None,
        reply_address: str | None = None,
        secret: str | None = None,
        insecure: bool = False,
        trace: Trace | None = None,
        **limits: Any,
    ) -> None:
        """With no mode, use the engine's. `connections` is the pool's size in per-query mode."""
        if not is_integer(connections, 1, 256):
            raise ConfigError(f"connections must be from 1 to 256, not {connections!r}")
        self.address = address
        self.limits = Limits.of(limits)
        # Sockets come later, but a mistake should show here.
        channel_of(address, "requests")
        if reply_bind:
            endpoint = parse_endpoint(reply_bind)
            if endpoint.host:  # now, as a slow name would hold up the I/O thread
                endpoint = endpoint._replace(host=resolve(endpoint.host))
            check_may_bind(endpoint, secret, insecure)
            reply_bind = str(endpoint)
        if reply_address:
            parse_endpoint(reply_address)
        self._settings = Settings(
            address,
            None if mode is None else check_mode(mode),
            connections,
            reply_bind,
            reply_address,
            secret,
            insecure,
            watcher(trace, "client"),
            self.limits,
        )
        self._sessions: dict[int, Session] = {}  # by process id
        self._closed = False
        weakref.finalize(self, _abandon, self._sessions).atexit = False

    def generate(
        self,
        prompt: str | Sequence[int] | Request = "",
        *,
        timeout: float | None = None,
        resumable: bool = False,
        meta: Any = None,
        on_outputs: Callback | None = None,
        **fields: Any,
    ) -> Stream:
        """Start a request and read it. Closing the stream aborts it, unless it is `resumable`.

        `fields` are those of `Request`; other names become its options. `timeout` is the longest
        wait for the next output. `on_outputs` takes the place of iterating: it is called on the
        client's own thread with each batch, and must not block.
        """
        request = Request.of(prompt, fields)
        require(is_shallow(meta), "meta", "less deeply nested")
        submission = sendable(wire.submit, request, resumable, meta)
        reader = self._reader(request.id, submission, timeout, on_outputs)
        return self._open(reader, is_work=True, confirm=resumable, group=request.group)

    def submit(
        self,
        prompt: str | Sequence[int] | Request = "",
        *,
        timeout: float | None = None,
        meta: Any = None,
        **fields: Any,
    ) -> str:
        """Start a request that nobody reads yet. Returns its id, once the engine has it."""
        request = Request.of(prompt, fields)
        require(is_shallow(meta), "meta", "less deeply nested")
        submission = sendable(wire.submit, request, True, meta)
        reader = self._reader(request.id, submission, timeout, window=0)
        self._open(reader, is_work=True, confirm=True).close()
        return request.id

    def attach(
        self,
        request_id: str,
        start: int = 0,
        timeout: float | None = None,
        *,
        on_outputs: Callback | None = None,
    ) -> Stream:
        """Read a submitted or resumable request from output number `start`: replay, then live."""
        _check_id(request_id)
        require(is_integer(start, 0, 2**62), "start", "an integer, 0 or more")
        reader = self._reader(request_id, None, timeout, on_outputs, start)
        return self._open(reader, is_work=False, confirm=True)

    def describe(self, request_id: str, timeout: float | None = None) -> dict[str, Any]:
        """A kept request's `meta`, its `state`, and how many `outputs` it has so far."""
        _check_id(request_id)
        reader = self._reader(request_id, None, timeout, window=0)  # so the attach is a question
        self._open(reader, is_work=False, confirm=True).close()
        return {"state": None, "outputs": None, **reader.state, "meta": reader.meta}

    def abort(self, request_id: str) -> bool:
        """Stop a request and forget its result. Returns whether the engine knew it."""
        return bool(self.control("abort", request_id=request_id))

    def control(self, name: str, /, *, timeout: float | None = None, **args: Any) -> Any:
        """Run a command on the engine, once, and return its reply."""
        require(isinstance(name, str), "name", "a string")
        require(is_shallow(args), "args", "less deeply nested")
        reader = self._reader(new_id(), sendable(wire.control, name, args), timeout)
        with self._open(reader, is_work=False, confirm=False) as stream:
            return next(stream).extra

    def check(self, timeout: float | None = None) -> None:
        """Raise the error that a new request would get for want of an engine, if there is one."""
        self._session().check(seconds_of(timeout, self.limits))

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

    def _session(self) -> Session:
        pid = os.getpid()
        if pid not in self._sessions:  # two threads may each make one, so making it starts nothing
            self._sessions.setdefault(pid, Session(self._settings))
        if self._closed:  # checked last, so that close() either sees the session or is seen here
            raise Closed("the client is closed")
        return self._sessions[pid]

    def _reader(
        self,
        request_id: str,
        submission: bytes | None,
        timeout: float | None,
        callback: Callback | None = None,
        start: int = 0,
        window: int | None = None,
    ) -> Reader:
        if window is None:
            window = self.limits.window
        timer = Timer(seconds_of(timeout, self.limits), self.limits.total_timeout)
        reader = Reader(request_id, window, start, submission, timer, callback)
        reader.client = self
        return reader

    def _open(
        self, reader: Reader, is_work: bool, confirm: bool, group: str | None = None
    ) -> Stream:
        session = self._session()
        stream = Stream(reader, session)  # first, so that a Ctrl-C leaves no reader unowned
        session.open(reader, group, is_work, confirm)
        return stream


def seconds_of(timeout: float | None, limits: Limits) -> float:
    """A user's `timeout`, checked, as a number that a wait takes."""
    if timeout is None:
        return limits.stall_timeout
    require(is_number(timeout, 0, float("inf")), "timeout", "a number of seconds, 0 or more")
    return min(timeout, threading.TIMEOUT_MAX / 2)


def _abandon(sessions: dict[int, Session]) -> None:
    for session in sessions.values():
        session.abandoned = True


def _check_id(request_id: object) -> None:
    is_valid = isinstance(request_id, str) and len(request_id) <= ID_CHARS
    require(is_valid, "request_id", "a request's id")
