"""The caller's end of the transport. `base` has `check`, `load`, `metrics` and `close`."""

from __future__ import annotations

from typing import Any, Callable, Protocol, Sequence, cast

from ...errors import ConfigError, InvalidRequest
from ...limits import ID_CHARS, Limits
from ...messages import Request, is_integer, is_shallow, new_id, require
from ...metrics import Samples
from .. import wire
from ..addresses import channel_of, parse_endpoint, resolve
from ..modes import mode_named
from ..sockets import check_may_bind
from ..trace import Trace, watcher
from .base import BaseClient
from .links import Settings
from .session import Session
from .stream import Callback, Reader, Stream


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
    def control(self, name: str, *, timeout: float | None = ...) -> Any: ...
    def check(self, timeout: float | None = ...) -> None: ...
    def vitals(self) -> dict[str, Any]: ...
    def metrics(self) -> Samples: ...
    def close(self) -> None: ...


class Client(BaseClient):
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
        super().__init__(address, connections, Limits.of(limits))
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
            None if mode is None else mode_named(mode),
            connections,
            reply_bind,
            reply_address,
            secret,
            insecure,
            watcher(trace, "client"),
            self.limits,
        )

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
        submission = _encoded(wire.submit, request, resumable, meta)
        reader = self._reader(request.id, submission, timeout, on_outputs)
        return self._open(reader, is_work=True, confirm=resumable)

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
        reader = self._reader(request.id, _encoded(wire.submit, request, True, meta), timeout)
        reader.window = 0
        self._open(reader, is_work=True, confirm=True).close()
        return request.id

    def rerun(
        self,
        request: Request,
        seam: int,
        timeout: float | None = None,
        on_outputs: Callback | None = None,
        hurry: Callable[[], bool] | None = None,
        spent: float = 0,
    ) -> Stream:
        """As `generate`, for a caller that has the outputs before `seam` from an earlier run.

        No output is merged across the seam, so it can skip exactly those. While the link is down
        and `hurry()` is true, the stream fails at once rather than after `grace`. `spent` is how
        many seconds of `total_timeout` are gone already.
        """
        request.check()
        reader = self._reader(request.id, _encoded(wire.submit, request), timeout, on_outputs)
        reader.seam = seam
        reader.hurry = hurry
        reader.timer.backdate(spent)
        return self._open(reader, is_work=True, confirm=False)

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
        """A kept request's `meta`, and its `state` and `outputs` if the engine tells them."""
        _check_id(request_id)
        reader = self._reader(request_id, None, timeout)
        reader.window = 0  # with room for no output, an attach is only a question
        self._open(reader, is_work=False, confirm=True).close()
        return {"state": None, "outputs": None, **reader.state, "meta": reader.meta}

    def status(self, request_id: str, timeout: float | None = None) -> dict[str, Any]:
        """A kept request's `state`, and how many `outputs` it has so far."""
        described = self.describe(request_id, timeout)
        if described["state"] is None:
            raise ConfigError(f"the engine at {self.address} is too old to tell a request's state")
        return {"state": described["state"], "outputs": described["outputs"]}

    def abort(self, request_id: str) -> bool:
        """Stop a request and forget its result. Returns whether the engine knew it."""
        return bool(self.control("abort", request_id=request_id))

    def control(self, name: str, /, *, timeout: float | None = None, **args: Any) -> Any:
        """Run a command on the engine, once, and return its reply."""
        require(isinstance(name, str), "name", "a string")
        require(is_shallow(args), "args", "less deeply nested")
        reader = self._reader(new_id(), _encoded(wire.control, name, args), timeout)
        with self._open(reader, is_work=False, confirm=False) as stream:
            return next(stream).extra

    def _new_session(self) -> Session:
        return Session(self._settings)

    def _reader(
        self,
        request_id: str,
        submission: bytes | None,
        timeout: float | None,
        callback: Callback | None = None,
        start: int = 0,
    ) -> Reader:
        timer = self._timer(timeout)
        reader = Reader(request_id, self.limits.window, start, submission, timer, callback)
        reader.client = self
        return reader

    def _open(self, reader: Reader, is_work: bool, confirm: bool) -> Stream:
        session = cast(Session, self._session())
        stream = Stream(reader, session)  # first, so that a Ctrl-C leaves no reading unowned
        session.add(reader, is_work, confirm)
        return stream


def _check_id(request_id: object) -> None:
    is_valid = isinstance(request_id, str) and len(request_id) <= ID_CHARS
    require(is_valid, "request_id", "a request's id")


def _encoded(build: Callable[..., bytes], *parts: Any) -> bytes:
    try:
        return build(*parts)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the request can't be sent: {error}") from None
