"""The caller's end of FastDeploy's wire: the native Client, with other messages and another `Connection`."""

from __future__ import annotations

import contextlib
import os
import re
import weakref
from functools import partial
from typing import Any, Sequence

from ..errors import Aborted, Closed, ConfigError, InvalidRequest, UnknownRequest
from ..limits import ID_CHARS, Limits
from ..messages import Request, is_integer, new_id, require
from ..metrics import Samples
from ..transport.caller_side import client as native
from ..transport.caller_side.stream import Callback, Reader, Stream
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

_CHOICE_ID = re.compile(
    r"((?:cmpl|chatcmpl|embd)-[0-9a-f]{32})-([0-9]+)"
)  # as the endpoint makes them


class Client(native.Client):
    """Blocking, thread-safe and fork-safe. `check` and `load` go by the links, so they can't show a stuck engine."""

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
            raise ConfigError(
                f"id_separator must be 1 to 16 visible ASCII characters, not {id_separator!r}"
            )
        self.address, self.mode, self.limits = layout.address, layout.mode, Limits.of(limits)
        self._tokenizer, self._abort_status, self._id_separator = (
            tokenizer,
            abort_status,
            id_separator,
        )
        settings = Settings(layout, connections, frames.watcher(trace, "client"), self.limits)
        encode = partial(frames.encode_request, codec=request_codec, envelope=envelope)
        self._new_connection = partial(Connection, settings, encode)
        self._connections: dict[int, Any] = {}
        self._closed = False
        weakref.finalize(self, native._abandon, self._connections).atexit = False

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
        require(
            not resumable,
            "resumable",
            "false in FastDeploy's dialect, where a result is sent only once",
        )
        request = Request.of(prompt, fields)
        message = requests.to_dict(request, self._wire_id(request.id), self._tokenizer)
        wants_ids = isinstance(prompt, (list, tuple)) or request.options.get("return_token_ids")
        needs_text = bool(request.stop) or not wants_ids
        results = ResultReader(
            request, message.get("prompt_token_ids", []), self._tokenizer, needs_text
        )
        return self._open(
            request.id, message, results, timeout, on_outputs, self._abort_message(request.id)
        )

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
            raise InvalidRequest(
                "in FastDeploy's dialect, submit needs per-query mode and takes no meta"
            )
        request = Request.of(prompt, fields)
        # Whoever attaches knows only the id, so can't apply these, or tell that the engine did not.
        for name in ("stop", "echo", "logprobs", "stop_token_ids"):
            given = getattr(request, name, request.options.get(name))
            require(
                given is None or given is False or given == [],
                name,
                "left out of submit in FastDeploy's dialect",
            )
        requests.refuse_ignored(request, self._tokenizer)
        self._send(
            None, requests.to_dict(request, self._wire_id(request.id), self._tokenizer), timeout
        )
        return request.id

    def attach(
        self,
        request_id: str,
        start: int = 0,
        timeout: float | None = None,
        *,
        on_outputs: Callback | None = None,
    ) -> Stream:
        """Read a submitted request: replay, then live."""
        if self.mode != "per-query" or start != 0:
            raise UnknownRequest(
                "in FastDeploy's dialect a result is read once, from its start, in per-query mode"
            )
        results = ResultReader(Request(request_id), [], self._tokenizer, needs_text=True)
        return self._open(request_id, None, results, timeout, on_outputs)

    def abort(self, request_id: str) -> bool:
        """Ask the engine to stop a request. Returns whether this client was reading it, as no answer comes."""
        was_open = self._connection().fail(
            self._wire_id(request_id), Aborted("the request was aborted"), abort=False
        )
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
        with self._open(command_id, message, None, timeout, None) as stream:
            reply = next(stream).extra
        return _samples_in(reply) if name == "get_metrics" else reply

    def _connection(self) -> Connection:  # type: ignore[override]
        pid, connections = os.getpid(), self._connections
        connection: Connection = connections.get(pid) or connections.setdefault(
            pid, self._new_connection()
        )
        if self._closed:  # checked last, so that close() either sees the connection or is seen here
            raise Closed("the client is closed")
        return connection

    def _wire_id(self, request_id: str) -> str:
        valid = (
            isinstance(request_id, str)
            and 0 < len(request_id) <= ID_CHARS
            and request_id.isprintable()
        )
        require(valid, "id", f"1 to {ID_CHARS} printable characters")
        choice = _CHOICE_ID.fullmatch(request_id)
        return self._id_separator.join(choice.groups()) if choice else request_id

    def _abort_message(self, request_id: str) -> Message | None:
        status = self._abort_status
        return (
            None if status is None else {"request_id": self._wire_id(request_id), "status": status}
        )

    def _send(self, call: Call | None, message: Message | None, timeout: float | None) -> None:
        try:
            self._connection().send(call, message, self._seconds(timeout))
        except ConfigError:
            raise
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidRequest(f"the request can't be sent: {error}") from None

    def _open(
        self,
        request_id: str,
        message: Message | None,
        results: ResultReader | None,
        timeout: float | None,
        callback: Callback | None,
        abort: Message | None = None,
    ) -> Stream:
        reader = Reader(request_id, NO_WINDOW, 0, None, self._seconds(timeout), callback)
        reader.key, reader.client, connection = self._wire_id(request_id), self, self._connection()
        self._send(Call(reader.key, reader, results, abort), message, timeout)
        return Stream(reader, connection)


def _samples_in(text: Any) -> Samples:
    """Prometheus text, in the form that the native `get_metrics` has."""
    samples: Samples = {}
    for name, value in re.findall(
        r"^([A-Za-z_:][\w:]*(?:\{.*\})?) (\S+)", str(text), re.MULTILINE | re.ASCII
    ):
        with contextlib.suppress(ValueError):
            samples[name] = float(value)
    return samples
