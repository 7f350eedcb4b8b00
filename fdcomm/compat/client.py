"""The caller's end of FastDeploy's wire. `BaseClient` has `check`, `load` and `close`."""

from __future__ import annotations

import contextlib
import re
from functools import partial
from typing import Any, NoReturn, Sequence, cast

from ..errors import Aborted, ConfigError, InvalidRequest, UnknownRequest
from ..limits import ID_CHARS, Limits
from ..messages import Request, new_id, require
from ..metrics import Samples
from ..transport.caller_side import client as native
from ..transport.caller_side.base import BaseClient
from ..transport.caller_side.stream import Callback, Stream
from ..transport.trace import Trace, watcher
from ..transport.wire import Fields
from . import frames
from .backlog import Exchange
from .lanes import Plan
from .requests import RequestWriter, Written
from .results import ResultReader
from .session import DialectSession
from .settings import ABORT_STATUS, check_choice, check_shared, layout_of
from .tokens import Tokenizer

# FastDeploy takes these on the request socket, even where it has a control socket.
METHODS = ("pause", "resume", "is_paused", "update_weights", "sleep", "wakeup", "abort_requests")

_CHOICE_ID = re.compile(r"((?:cmpl|chatcmpl|embd)-[0-9a-f]{32})-([0-9]+)")  # the endpoint's
_SAMPLE = re.compile(r"^([A-Za-z_:][\w:]*(?:\{.*\})?) (\S+)", re.MULTILINE | re.ASCII)


class Client(BaseClient):
    """Sends requests to a FastDeploy engine and reads them. Blocking, thread-safe and fork-safe.

    `check` and `load` go by the links alone, so they can't show an engine that is stuck.
    """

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
        max_model_len: int | None = None,
        eos_token_ids: Sequence[int] | None = None,
        **limits: Any,
    ) -> None:
        """The mode and `request_codec` must be the engine's. With no `abort_status`, none is sent.

        `max_model_len` and `eos_token_ids` are the tokenizer's, unless they are given.
        """
        layout = layout_of(address, mode, result_port, control_port)
        check_choice("request_codec", request_codec, ("json", "pickle"))
        check_shared(tokenizer, abort_status)
        if not (isinstance(id_separator, str) and re.fullmatch(r"[!-~]{1,16}", id_separator)):
            what = "1 to 16 visible ASCII characters"
            raise ConfigError(f"id_separator must be {what}, not {id_separator!r}")
        super().__init__(layout.address, connections, Limits.of(limits))
        self._writer = RequestWriter(tokenizer, max_model_len, eos_token_ids)
        self._abort_status = abort_status
        self._id_separator = id_separator
        encode = partial(frames.encode_request, codec=request_codec, envelope=envelope)
        watch = watcher(trace, "client", frames.describe)
        self._plan = Plan(layout, connections, encode, watch, self.limits)
        self.mode = layout.mode
        self.max_model_len = self._writer.max_model_len
        self.eos_token_ids = self._writer.eos_token_ids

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
        require(not resumable, "resumable", "false in FastDeploy's dialect, which replays nothing")
        request = Request.of(prompt, fields)
        written = self._writer.write(request, self._wire_id(request.id))
        wants_ids = isinstance(prompt, (list, tuple)) or request.options.get("return_token_ids")
        needs_text = bool(request.stop) or not wants_ids
        results = ResultReader(request, written, self._writer, needs_text)
        exchange = self._exchange(request.id, results, timeout, on_outputs)
        exchange.abort = self._abort_message(request.id)
        return self._open(exchange, written.message)

    def submit(
        self,
        prompt: str | Sequence[int] | Request = "",
        *,
        timeout: float | None = None,
        meta: Any = None,
        **fields: Any,
    ) -> str:
        """Start a request that nobody reads yet, and return its id. Nothing confirms it."""
        if not self._reads_by_id or meta is not None:
            raise InvalidRequest("in FastDeploy's dialect, submit needs per-query mode and no meta")
        request = Request.of(prompt, fields)
        # Whoever attaches knows only the id, so can't apply these, or tell that the engine did not.
        needs_a_reader = {
            "stop": request.stop,
            "echo": request.echo,
            "logprobs": request.logprobs is not None,
            "stop_token_ids": request.options.get("stop_token_ids"),
        }
        for name, is_given in needs_a_reader.items():
            require(not is_given, name, "left out of submit in FastDeploy's dialect")
        message, refusal = self._writer.write(request, self._wire_id(request.id))
        if refusal is not None:
            raise refusal
        self._session().send(None, message, self._seconds(timeout))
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
        if not self._reads_by_id or start != 0:
            _nothing_is_kept()
        results = ResultReader(Request(request_id), Written({}, None), self._writer, True)
        return self._open(self._exchange(request_id, results, timeout, on_outputs), None)

    def describe(self, request_id: str, timeout: float | None = None) -> dict[str, Any]:
        _nothing_is_kept()

    def status(self, request_id: str, timeout: float | None = None) -> dict[str, Any]:
        _nothing_is_kept()

    def abort(self, request_id: str) -> bool:
        """Ask the engine to stop a request. Returns whether this client was reading it."""
        session = self._session()
        was_open = session.fail(self._wire_id(request_id), Aborted("the request was aborted"))
        session.send(None, self._abort_message(request_id), self._seconds(None))
        return was_open

    def control(self, name: str, /, *, timeout: float | None = None, **args: Any) -> Any:
        """Run a command on the engine and return its reply."""
        require(isinstance(name, str), "name", "a string")
        command_id = f"control-{new_id()}"
        if self._plan.layout.control is not None and name not in METHODS:
            message = {**args, "task_id": command_id, "cmd": name}
        elif name == "get_metrics" and not self._session().engine_is_fdcomm:
            # Every scrape of /metrics asks, and an older FastDeploy would take it for a request.
            raise InvalidRequest("FastDeploy gives its metrics only in per-step mode", "name")
        else:
            message = {"request_id": command_id, "method": name, "args": args}
        with self._open(self._exchange(command_id, None, timeout, None), message) as stream:
            reply = next(stream).extra
        return _samples_in(reply) if name == "get_metrics" else reply

    @property
    def _reads_by_id(self) -> bool:
        """Only then can a request be read later, or by another client."""
        return self.mode == "per-query"

    def _session(self) -> DialectSession:
        return cast(DialectSession, super()._session())

    def _new_session(self) -> DialectSession:
        return DialectSession(self._plan)

    def _wire_id(self, request_id: str) -> str:
        is_text = isinstance(request_id, str) and request_id.isprintable()
        valid = is_text and 0 < len(request_id) <= ID_CHARS
        require(valid, "id", f"1 to {ID_CHARS} printable characters")
        choice = _CHOICE_ID.fullmatch(request_id)
        return self._id_separator.join(choice.groups()) if choice else request_id

    def _abort_message(self, request_id: str) -> Fields | None:
        if self._abort_status is None:
            return None
        return {"request_id": self._wire_id(request_id), "status": self._abort_status}

    def _exchange(
        self,
        request_id: str,
        results: ResultReader | None,
        timeout: float | None,
        callback: Callback | None,
    ) -> Exchange:
        exchange = Exchange(request_id, self.limits.window, self._timer(timeout), callback, results)
        exchange.key = self._wire_id(request_id)
        exchange.client = self
        return exchange

    def _open(self, exchange: Exchange, message: Fields | None) -> Stream:
        session = self._session()
        stream = Stream(exchange, session)  # first, so that a Ctrl-C leaves no exchange unowned
        session.send(exchange, message, exchange.timer.seconds_left())
        return stream


native.Client.register(Client)


def _nothing_is_kept() -> NoReturn:
    raise UnknownRequest(
        "in FastDeploy's dialect a result is read once, from its start, in per-query mode"
    )


def _samples_in(text: Any) -> Samples:
    """Prometheus text, in the form that the native `get_metrics` has."""
    samples: Samples = {}
    for name, value in _SAMPLE.findall(str(text)):
        with contextlib.suppress(ValueError):
            samples[name] = float(value)
    return samples
