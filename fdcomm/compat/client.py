"""The caller's end of FastDeploy's wire.

A Client holds no lock. It keeps one `Connection` per process, made at first use, because neither
threads nor ZeroMQ sockets survive a fork.
"""

from __future__ import annotations

import contextlib
import os
import re
import threading
from functools import partial
from typing import Any, Sequence

from ..errors import Aborted, Closed, ConfigError, InvalidRequest, UnknownRequest
from ..limits import ID_CHARS, Limits
from ..messages import Request, is_integer, is_number, new_id, require
from ..metrics import Samples
from ..transport.stream import Callback, Reader, Stream
from ..transport.trace import Trace
from ..transport.wire import Message
from . import frames, requests
from .connection import Call, Connection
from .links import Settings
from .results import ResultReader
from .settings import ABORT_STATUS, Tokenizer, check_choice, check_shared, layout_of

# FastDeploy takes these on the request socket, even where it has a control socket.
METHODS = ("pause", "resume", "is_paused", "update_weights", "sleep", "wakeup", "abort_requests")
NO_WINDOW = 2**62

_CHOICE_ID = re.compile(r"((?:cmpl|chatcmpl|embd)-[0-9a-f]{32})-([0-9]+)")  # as the endpoint makes them


class Client:
    """Has the methods of `fdcomm.Client`. Blocking, thread-safe and fork-safe."""

    def __init__(
        self,
        address: str | int,
        mode: str | None = None,
        *,
        tokenizer: Tokenizer | None = None,
        request_codec: str = "json",
        envelope: bool = False,
        abort_status: int | None = ABORT_STATUS,
        id_separator: str = "_",
        result_port: int | None = None,
        control_port: int | None = None,
        connections: int = 2,
        trace: Trace | None = None,
        **limits: Any,
    ) -> None:
        """The mode and `request_codec` must be the engine's. An `abort_status` of None sends no aborts."""
        layout = layout_of(address, mode, result_port, control_port)
        check_choice("request_codec", request_codec, ("json", "pickle"))
        check_shared(tokenizer, abort_status)
        if not is_integer(connections, 1, 256):
            raise ConfigError(f"connections must be from 1 to 256, not {connections!r}")
        if not (isinstance(id_separator, str) and re.fullmatch(r"[!-~]{1,16}", id_separator)):
            raise ConfigError(f"id_separator must be 1 to 16 visible ASCII characters, not {id_separator!r}")
        self.address, self.mode, self.limits = layout.address, layout.mode, Limits.of(limits)
        self._tokenizer, self._abort_status, self._id_separator = tokenizer, abort_status, id_separator
        self._encode = partial(frames.encode_request, codec=request_codec, envelope=envelope)
        self._settings = Settings(layout, connections, frames.watcher(trace, "client"), self.limits)
        self._connections: dict[int, Connection] = {}
        self._closed = False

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
        """Start a request and read it. Closing the stream aborts it."""
        require(not resumable, "resumable", "false in FastDeploy's dialect, where a result is sent only once")
        request = Request.of(prompt, fields)
        message = requests.to_dict(request, self._wire_id(request.id), self._tokenizer)
        needs_text = not (isinstance(prompt, (list, tuple)) or request.options.get("return_token_ids"))
        results = ResultReader(request, message.get("prompt_token_ids", []), self._tokenizer, needs_text)
        return self._read(request.id, message, results, timeout, on_outputs, self._abort_message(request.id))

    def submit(
        self,
        prompt: str | Sequence[int] | Request = "",
        *,
        timeout: float | None = None,
        meta: Any = None,
        **fields: Any,
    ) -> str:
        """Start a request that nobody reads yet, and return its id. Nothing confirms that it arrived."""
        if self.mode != "per-query" or meta is not None:
            raise InvalidRequest("in FastDeploy's dialect, submit needs per-query mode and takes no meta")
        request = Request.of(prompt, fields)
        self._send(None, requests.to_dict(request, self._wire_id(request.id), self._tokenizer), timeout)
        return request.id

    def attach(
        self, request_id: str, start: int = 0, timeout: float | None = None, *, on_outputs: Callback | None = None
    ) -> Stream:
        """Read a submitted request: replay, then live."""
        if self.mode != "per-query" or start != 0:
            raise UnknownRequest("in FastDeploy's dialect a result is read once, from its start, in per-query mode")
        results = ResultReader(Request(request_id), [], self._tokenizer, needs_text=True)
        return self._read(request_id, None, results, timeout, on_outputs)

    def abort(self, request_id: str) -> bool:
        """Ask the engine to stop a request. Returns whether this client was reading it, as no answer comes."""
        was_open = self._connection().fail(self._wire_id(request_id), Aborted("the request was aborted"), abort=False)
        self._send(None, self._abort_message(request_id), None)
        return was_open

    def control(self, name: str, /, *, timeout: float | None = None, **args: Any) -> Any:
        """Run a command on the engine and return its reply."""
        require(isinstance(name, str), "name", "a string")
        command_id = f"control-{new_id()}"
        if self.mode == "per-step" and name not in METHODS:
            message = {**args, "task_id": command_id, "cmd": name}
        elif name != "get_metrics" or self._connection().engine_is_fdcomm:
            message = {"request_id": command_id, "method": name, "args": args}
        else:  # every scrape of /metrics asks, and an older FastDeploy would take it for an empty request
            raise InvalidRequest("FastDeploy gives its metrics only in per-step mode", "name")
        with self._read(command_id, message, None, timeout, None) as stream:
            reply = next(stream).extra
        return _samples_in(reply) if name == "get_metrics" else reply

    def check(self, timeout: float | None = None) -> None:
        """Raise unless the links are up. This wire can't show an engine that is up but stuck."""
        self._connection().check(self._seconds(timeout))

    def load(self) -> float:
        """How many requests this client has open, or infinity if it can't take one this instant."""
        return self._connection().load()

    def metrics(self) -> Samples:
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
        pid, connections = os.getpid(), self._connections
        connection = connections.get(pid) or connections.setdefault(pid, Connection(self._settings, self._encode))
        if self._closed:  # checked last, so that close() either sees the connection or is seen here
            raise Closed("the client is closed")
        return connection

    def _seconds(self, timeout: float | None) -> float:
        require(timeout is None or is_number(timeout, 0, float("inf")), "timeout", "a number of seconds, 0 or more")
        return self.limits.stall_timeout if timeout is None else min(timeout, threading.TIMEOUT_MAX / 2)

    def _wire_id(self, request_id: str) -> str:
        valid = isinstance(request_id, str) and 0 < len(request_id) <= ID_CHARS and request_id.isprintable()
        require(valid, "id", f"1 to {ID_CHARS} printable characters")
        choice = _CHOICE_ID.fullmatch(request_id)
        return self._id_separator.join(choice.groups()) if choice else request_id

    def _abort_message(self, request_id: str) -> Message | None:
        status = self._abort_status
        return None if status is None else {"request_id": self._wire_id(request_id), "status": status}

    def _send(self, call: Call | None, message: Message | None, timeout: float | None) -> None:
        try:
            self._connection().send(call, message, self._seconds(timeout))
        except ConfigError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"the request can't be sent: {error}") from None

    def _read(
        self,
        request_id: str,
        message: Message | None,
        results: ResultReader | None,
        timeout: float | None,
        callback: Callback | None,
        abort: Message | None = None,
    ) -> Stream:
        reader = Reader(request_id, NO_WINDOW, 0, None, self._seconds(timeout), callback)
        reader.key, connection = self._wire_id(request_id), self._connection()
        self._send(Call(reader.key, reader, results, abort), message, timeout)
        return Stream(reader, connection)


def _samples_in(text: Any) -> Samples:
    """Prometheus text, in the form that the native `get_metrics` has."""
    samples: Samples = {}
    for name, value in re.findall(r"^([A-Za-z_:][\w:]*(?:\{.*\})?) (\S+)", str(text), re.MULTILINE | re.ASCII):
        with contextlib.suppress(ValueError):
            samples[name] = float(value)
    return samples
