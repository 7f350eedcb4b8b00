"""The steps of an API call, with no HTTP in them. Subclass `Pipeline` to change one.

Each call runs on its own thread. What calls share locks itself: admission, metrics and the Client.
"""

from __future__ import annotations

import contextlib
import importlib
from typing import Any, Callable, Mapping, Sequence, TypeVar

from ..errors import Aborted, InvalidRequest, UnknownRequest, as_error
from ..fields import check_body
from ..limits import Limits
from ..messages import Request, require
from ..metrics import Metrics, Samples, labelled
from ..transport.caller_side.client import Backend
from . import kept
from .admission import Admission
from .body import Json, respell, without_nulls
from .call import Call, Visit
from .chunks import DONE_ID, ChunkStream
from .errors import Disconnected, NotMaster, Refused, UnknownModel, describe
from .master import other_master
from .probes import vitals_of
from .reply import Reply, WholeReply
from .sse import EventStream

AnyReply = TypeVar("AnyReply", bound=Reply)

# The module and the class of each route. A vendored copy may leave any of them out.
_ROUTES = {
    ".completions": "Completion",
    ".chat": "Chat",
    ".embeddings": "Embedding",
    "..responses.call": "ResponseCall",
}
_OUTCOMES = {
    outcome: labelled("fdcomm_requests_total", outcome=outcome)
    for outcome in ("success", "refused", "overloaded", "aborted", "error")
}
PROMPT_TOKENS = "fdcomm_prompt_tokens_total"
COMPLETION_TOKENS = "fdcomm_completion_tokens_total"
FORWARDED_HEADERS = ("x-request-id", "traceparent", "tracestate")
LONGEST_HEADER = 512  # characters; each choice carries a copy, so a longer one is not forwarded


class Pipeline:
    def __init__(
        self,
        client: Backend,
        *,
        model: str | None = None,
        ips: str | Sequence[str] = (),
        chat_template: str | None = None,
        trust_request_chat_template: bool = False,
        **limits: Any,
    ) -> None:
        self.client = client
        self.model = model
        self.chat_template = chat_template
        self.trust_request_chat_template = trust_request_chat_template
        self.limits = Limits.of(limits)
        self.routes = _find_routes()
        self._other_master = other_master(ips)
        self._admission = Admission(self.limits.max_concurrency, self.limits.max_waiting_time)
        self._metrics = Metrics(*_OUTCOMES.values(), PROMPT_TOKENS, COMPLETION_TOKENS)

    def handle(
        self,
        route: str,
        body: Json,
        connected: Callable[[], bool] = lambda: True,
        headers: Mapping[str, str] | None = None,
        visit: Visit | None = None,
    ) -> Json | EventStream:
        """Answer with a whole body, or with events that the caller must close."""
        visit = visit or Visit()
        call = None
        reply = None
        try:
            body = without_nulls(body)
            self.check_master()
            model = self.check_model(body.pop("model", None))
            call = self.routes[route](model=model)
            visit.id = call.id
            requests = self.validate(call, call.translate(body))
            _forward(headers or {}, requests)
            reply = self._new_reply(call, requests, connected, visit)
            self.admit(reply, connected)
            self.submit(reply, requests)
            if visit.on_submitted is not None:
                visit.on_submitted()
            answer = self.build_reply(reply)
            if answer is not reply:
                reply.close()
            return answer
        except BaseException as error:
            if call is not None and isinstance(error, InvalidRequest):
                error.param = call.own_name(error.param)
            self._give_up(reply, visit, error)
            raise

    # The steps, in order. The first error ends the call.

    def check_master(self) -> None:
        if self._other_master is not None:
            raise NotMaster(
                f"this node takes no requests: send them to the master, {self._other_master}"
            )

    def check_model(self, name: object) -> str:
        """Returns the name that the reply will carry."""
        if name is not None and not isinstance(name, str):
            raise InvalidRequest("model must be a string", "model")
        if self.model is not None and name not in (None, "default", self.model):
            message = f"the model {name!r:.100} is not served here: use {self.model!r}"
            raise UnknownModel(message, "model")
        return self.model or name or "default"

    def validate(self, call: Call, body: Json) -> list[Request]:
        """Turn the body into one engine request per choice."""
        respell(body)  # first, so that nothing inside `suffix` escapes a check
        template = self._take_chat_template(body) or self.chat_template
        if template and call.is_chat:
            body["chat_template"] = template
        check_body(body, body.get("n", 1), lambda: call.is_chat and self._engine_has_tools())
        return call.read(body, self.limits)

    def admit(self, reply: Reply, connected: Callable[[], bool]) -> None:
        self._admission.enter(connected)
        reply.on_close = self.release

    def submit(self, reply: Reply, requests: list[Request]) -> None:
        call = reply.call
        meta = call.meta() if call.resumable else None
        for request, choice in zip(requests, reply.choices):
            stream = self.client.generate(
                request, resumable=call.resumable, meta=meta, on_outputs=choice.on_outputs
            )
            reply.streams.append(stream)
            if reply.error is not None:
                break

    def build_reply(self, reply: Reply) -> Json | EventStream:
        if isinstance(reply, WholeReply):
            return reply.wait_for_body()
        assert isinstance(reply, EventStream)
        reply.wait_for_first_output()
        return reply

    def release(self, reply: Reply) -> None:
        """Runs exactly once for each admitted call, however it ended."""
        self._admission.leave()
        self._count_outcome(reply.error)
        if not reply.is_replay:  # whose tokens were counted the first time
            self._count_tokens(reply)
        if reply.call.resumable:
            kept.clean_up(self.client, reply)

    # Resumable calls

    def resume(
        self,
        call_id: str,
        last_event_id: str | None,
        connected: Callable[[], bool],
        visit: Visit | None = None,
        once: bool = False,
    ) -> EventStream:
        """The rest of a resumable stream.

        `once` is for a browser's EventSource, which comes back after every end until it gets a 204.
        """
        if once and last_event_id == DONE_ID:
            raise Refused(204, "the stream has ended")
        visit = visit or Visit()

        def new_reply(call: Call, description: Json) -> ChunkStream:
            if not call.streams_chunks:
                raise UnknownRequest("there is no such stream")
            reply = ChunkStream(call, [], connected, visit)
            reply.names_its_end = once
            if last_event_id:
                reply.skip_past(last_event_id)
            return reply

        return self.replay(call_id, new_reply, connected, visit)

    def replay(
        self,
        call_id: str,
        new_reply: Callable[[Call, Json], AnyReply],
        connected: Callable[[], bool],
        visit: Visit,
    ) -> AnyReply:
        """Admit a reader of a resumable call. `new_reply` is given what `kept.recall` returns."""
        reply = None
        try:
            self.check_master()
            call, description = kept.recall(self.client, self.routes, call_id)
            visit.id = call.id
            reply = new_reply(call, description)
            self.admit(reply, connected)
            kept.attach(self.client, reply)
            return reply
        except BaseException as error:
            self._give_up(reply, visit, error)
            raise

    def abort(self, call_id: str) -> None:
        self.check_master()
        with kept.silence_is_unavailable():
            try:
                call, _ = kept.recall(self.client, self.routes, call_id)
                choices = call.choices
            except UnknownRequest:  # its first choice has expired, but a later one may still run
                choices = self.limits.max_resumable_choices
            if not kept.abort(self.client, call_id, choices):
                raise UnknownRequest("there is no such stream")

    def metrics(self) -> Samples:
        """This process's own figures, without the engine's."""
        gauges = {
            "fdcomm_admitted_calls": self._admission.admitted,
            "fdcomm_waiting_calls": len(self._admission.line),
        }
        return {**gauges, **self._metrics.samples(), **self.client.metrics()}

    def _take_chat_template(self, body: Json) -> object:
        """The engine renders it. It is a program, so only a trusted caller may bring one."""
        given = body.pop("chat_template", None)
        if "chat_template_kwargs" in body:
            require(type(body["chat_template_kwargs"]) is dict, "chat_template_kwargs", "an object")
            arguments = dict(body["chat_template_kwargs"])
            given = arguments.pop("chat_template", None) or given
            body["chat_template_kwargs"] = arguments
        require(given is None or type(given) is str, "chat_template", "a string")
        if given and not self.trust_request_chat_template:
            message = "a request's chat_template needs --trust-request-chat-template"
            raise InvalidRequest(message, "chat_template")
        return given

    def _engine_has_tools(self) -> bool:
        """Asked here because an older runner, or a user's own loop, would ignore the tools."""
        if "tools" in vitals_of(self.client).get("capabilities", ()):
            return True
        self.client.check()  # it may not have been heard from yet
        return "tools" in vitals_of(self.client).get("capabilities", ())

    def _new_reply(
        self, call: Call, requests: list[Request], connected: Callable[[], bool], visit: Visit
    ) -> Reply:
        own_reply = call.own_reply(requests, connected, visit, self.limits)
        if own_reply is not None:
            return own_reply
        if call.stream:
            return ChunkStream(call, requests, connected, visit)
        return WholeReply(call, requests, connected, visit, self.limits.reply_bytes)

    def _give_up(self, reply: Reply | None, visit: Visit, error: BaseException) -> None:
        visit.error = as_error(error)
        if reply is None or reply.on_close is None:  # never admitted, so `release` won't count it
            self._count_outcome(error)
        if reply is not None:
            reply.error = reply.error or visit.error
            reply.delivered = False
            reply.close()

    def _count_outcome(self, error: BaseException | None) -> None:
        self._metrics.add(_OUTCOMES[_outcome_of(error)])

    def _count_tokens(self, reply: Reply) -> None:
        usage = reply.visit.usage or reply.tokens_so_far()
        self._metrics.add(PROMPT_TOKENS, usage["prompt_tokens"])
        self._metrics.add(COMPLETION_TOKENS, usage["completion_tokens"])
        if reply.first_output_at is not None:
            seconds = reply.first_output_at - reply.began
            self._metrics.observe("fdcomm_time_to_first_token_seconds", seconds)


def _outcome_of(error: BaseException | None) -> str:
    if error is None:
        return "success"
    if isinstance(error, (Disconnected, Aborted)):
        return "aborted"
    status, _ = describe(as_error(error))
    if status == 429:
        return "overloaded"
    return "refused" if status < 500 else "error"


def _forward(headers: Mapping[str, str], requests: list[Request]) -> None:
    """Give the engine the headers by which a call is traced, and no others."""
    forwarded = {
        name.lower(): value
        for name, value in headers.items()
        if name.lower() in FORWARDED_HEADERS and len(value) <= LONGEST_HEADER
    }
    if forwarded:
        for request in requests:
            request.headers = {**forwarded, **request.headers}


def _find_routes() -> dict[str, type[Call]]:
    routes = {}
    for module, name in _ROUTES.items():
        with contextlib.suppress(ModuleNotFoundError):
            call = getattr(importlib.import_module(module, __package__), name)
            routes[call.route] = call
    return routes
