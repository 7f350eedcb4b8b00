"""The caller's end of the transport.

A Client holds no lock. It keeps one `Connection` per process, made at first use, because neither
threads nor ZeroMQ sockets survive a fork.
"""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any, Protocol, Sequence

from ...errors import Closed, ConfigError, InvalidRequest
from ...limits import ID_CHARS, Limits
from ...messages import Request, is_integer, is_number, is_shallow, new_id, require
from ...metrics import Samples
from .. import wire
from ..addresses import channel_of, parse_endpoint
from ..modes import mode_named
from ..sockets import check_may_bind
from ..trace import Trace, watcher
from .links import Settings
from .session import Connection
from .stream import Callback, Reader, Stream


class Backend(Protocol):
    """What the web layer needs of a Client, so that it can be handed something else in its place."""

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
    def abort(self, request_id: str) -> bool: ...
    def control(self, name: str, *, timeout: float | None = ...) -> Any: ...
    def check(self, timeout: float | None = ...) -> None: ...
    def metrics(self) -> Samples: ...
    def close(self) -> None: ...


class Client:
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
        """With no mode, use the engine's. `connections` is the size of the pool in per-query mode."""
        self.address = address
        self.limits = Limits.of(limits)
        # Sockets come later, but a mistake should show here.
        channel_of(address, "requests")
        if reply_bind:
            check_may_bind(parse_endpoint(reply_bind), secret, insecure)
        if reply_address:
            parse_endpoint(reply_address)
        if not is_integer(connections, 1, 256):
            raise ConfigError(f"connections must be from 1 to 256, not {connections!r}")
        self._settings = Settings(
            address, None if mode is None else mode_named(mode), connections, reply_bind, reply_address,
            secret, insecure, watcher(trace, "client"), self.limits,
        )  # fmt: skip
        self._connections: dict[int, Connection] = {}
        self._closed = False
        weakref.finalize(self, _abandon, self._connections).atexit = False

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
        client's own thread with each batch, the last of which ends with a finish reason or an error.
        It must not block.
        """
        request = Request.of(prompt, fields)
        require(is_shallow(meta), "meta", "less deeply nested")
        body = {"type": "submit", "request": wire.encode_request(request)}
        kept = {"keep": True, "meta": meta} if resumable else {}
        return self._read(request.id, {**body, **kept}, timeout, on_outputs)

    def submit(
        self,
        prompt: str | Sequence[int] | Request = "",
        *,
        timeout: float | None = None,
        meta: Any = None,
        **fields: Any,
    ) -> str:
        """Start a request that nobody reads yet. Returns its id, for `attach`, once the engine has it."""
        with self.generate(prompt, timeout=timeout, resumable=True, meta=meta, **fields) as stream:
            return stream.id

    def attach(
        self,
        request_id: str,
        start: int = 0,
        timeout: float | None = None,
        *,
        on_outputs: Callback | None = None,
    ) -> Stream:
        """Read a submitted or resumable request from output number `start`: replay, then live."""
        require(
            isinstance(request_id, str) and len(request_id) <= ID_CHARS,
            "request_id",
            "a request's id",
        )
        require(is_integer(start, 0, 2**62), "start", "an integer, 0 or more")
        return self._read(request_id, None, timeout, on_outputs, start)

    def abort(self, request_id: str) -> bool:
        """Stop a request and forget its result. Returns whether the engine knew it."""
        return bool(self.control("abort", request_id=request_id))

    def control(self, name: str, /, *, timeout: float | None = None, **args: Any) -> Any:
        """Run a command on the engine, once, and return its reply."""
        require(isinstance(name, str), "name", "a string")
        require(is_shallow(args), "args", "less deeply nested")
        with self._read(
            new_id(), {"type": "control", "name": name, "args": args}, timeout, None
        ) as stream:
            return next(stream).extra

    def check(self, timeout: float | None = None) -> None:
        """Raise the error that a new request would get for want of an engine, if it would get one."""
        self._connection().check(self._seconds(timeout))

    def load(self) -> float:
        """About how many requests the engine has, or infinity if it can't take one this instant."""
        return self._connection().load()

    def metrics(self) -> Samples:
        """This process's counters. The engine's come from `control("get_metrics")`."""
        connection = self._connections.get(os.getpid())
        return connection.metrics() if connection else {}

    def close(self) -> None:
        """Stop within two seconds. Open streams end with `Closed`, and their requests are aborted."""
        self._closed = True
        for connection in list(self._connections.values()):
            connection.close()

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _connection(self) -> Connection:
        pid = os.getpid()
        connection = self._connections.get(pid) or self._connections.setdefault(
            pid, Connection(self._settings)
        )
        if self._closed:  # checked last, so that close() either sees the connection or is seen here
            raise Closed("the client is closed")
        return connection

    def _seconds(self, timeout: float | None) -> float:
        if timeout is None:
            return self.limits.stall_timeout
        require(is_number(timeout, 0, float("inf")), "timeout", "a number of seconds, 0 or more")
        return min(timeout, threading.TIMEOUT_MAX / 2)

    def _read(
        self,
        request_id: str,
        body: wire.Message | None,
        timeout: float | None,
        callback: Callback | None,
        start: int = 0,
    ) -> Stream:
        try:
            submission = None if body is None else wire.to_json(body)[1:-1]
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"the request can't be sent: {error}") from None
        seconds, connection = self._seconds(timeout), self._connection()
        reader = Reader(request_id, self.limits.window, start, submission, seconds, callback)
        reader.client = self
        is_work = body is not None and body["type"] == "submit"
        connection.add(reader, seconds, is_work, confirm=body is None or "keep" in body)
        return Stream(reader, connection)


def _abandon(connections: dict[int, Connection]) -> None:
    for connection in connections.values():
        connection.abandoned = True
