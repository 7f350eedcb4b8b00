"""The steps of an API call, with no HTTP in them. Subclass `Pipeline` to change one.

Each call runs on its own thread. What calls share locks itself: admission, metrics and the Client.
"""

from __future__ import annotations

import contextlib
import importlib
from dataclasses import fields
from operator import itemgetter
from typing import Any, Callable, Mapping, Sequence

from .. import layers
from ..errors import ConfigError, InvalidRequest, UnknownRequest, as_error
from ..limits import Limits
from ..messages import Request, must_be, require
from ..metrics import Metrics, Samples, labelled
from ..options import check_request, engines_for
from ..transport.caller_side.client import Backend
from . import kept
from .admission import Admission
from .body import Json
from .call import Call, choice_id
from .chunks import DONE_ID, ChunkFormatter
from .errors import Refused, describe
from .formatter import Formatter
from .master import other_master
from .models import Models
from .reply import Reply

_OUTCOMES = {
    outcome: labelled("fdcomm_requests_total", outcome=outcome)
    for outcome in ("success", "refused", "overloaded", "aborted", "error")
}
_OWN_ROUTES = {".completions": "Completion", ".chat": "Chat", ".embeddings": "Embedding"}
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
        self.models = Models(client, model)
        self.chat_template = chat_template
        self.trust_request_chat_template = trust_request_chat_template
        self.limits = Limits.of(limits)
        _check_limits(self.limits, client.limits, given=set(limits))
        self.routes = _find_routes()
        self._other_master = other_master(ips)
        self.admission = Admission(self.limits.max_concurrency, self.limits.max_waiting_time)
        self._metrics = Metrics(*_OUTCOMES.values(), PROMPT_TOKENS, COMPLETION_TOKENS)

    def handle(
        self,
        route: str,
        body: Json,
        connected: Callable[[], bool] = lambda: True,
        headers: Mapping[str, str] | None = None,
        visit: Callable[[Reply], None] | None = None,
    ) -> Json | Reply:
        """Answer with a whole body, or with events that the caller must close.

        `visit` is called with the reply once the engine has the requests, before the wait.
        """
        kind = self.routes[route]
        reply = None
        try:
            self.check_master()
            call = kind(model=self.check_model(body.get("model")))
            respelled = call.respell(body, self.client, self.limits)
            respelled.pop("model", None)
            requests = self.validate(call, respelled)
            _forward(headers or {}, requests)
            reply = Reply(call, call.formatter(self.limits), connected)
            self.admit(reply, connected)
            self.submit(reply, requests)
            call.after_submit(reply)
            del respelled, requests  # they may be large, and the wait for outputs may be long
            if visit is not None:
                visit(reply)
            answer = self.build_reply(reply)
            if answer is not reply:
                reply.close()
            return answer
        except BaseException as error:
            if isinstance(error, InvalidRequest) and error.param not in body:
                error.param = kind.field_names.get(error.param or "", error.param)
            self._give_up(reply, error)
            raise

    # The steps, in order. The first error ends the call.

    def check_master(self) -> None:
        if self._other_master is not None:
            message = f"this node takes no requests: send them to the master, {self._other_master}"
            raise Refused(421, message, "not_master")

    def check_model(self, name: object) -> str:
        """Returns the name that the reply will carry."""
        if name is not None and not isinstance(name, str):
            raise must_be("model", "a string")
        return self.models.find("default" if name is None else name)

    def validate(self, call: Call, body: Json) -> list[Request]:
        """Turn the body into one engine request per choice."""
        template = self._take_chat_template(body) or self.chat_template
        if template and call.is_chat:
            body["chat_template"] = template
        requests = call.read(body, self.limits)
        if call.model in [engine["model"] or "default" for engine in self.models.engines()]:
            for request in requests:
                request.model = call.model
        self._check_options(requests)
        return requests

    def admit(self, reply: Reply, connected: Callable[[], bool]) -> None:
        self.admission.enter(connected)
        reply.on_close.append(self.release)

    def submit(self, reply: Reply, requests: list[Request]) -> None:
        call = reply.call
        meta = call.meta() if call.resumable else None
        for index, request in enumerate(requests):
            if index % call.n == 0:
                reply.prompt_lengths[index] = request.count_prompt()
            if request.echo and not request.prompt_token_ids:
                reply.echoes[index] = request.prompt
            stream = self.client.generate(
                request, resumable=call.resumable, meta=meta, on_outputs=reply.callback(index)
            )
            reply.streams.append(stream)
            if reply.error is not None:
                break

    def build_reply(self, reply: Reply) -> Json | Reply:
        if not reply.formatter.is_stream:
            return reply.wait_for_body()
        reply.wait_for_first_output()
        return reply

    def release(self, reply: Reply) -> None:
        """Runs exactly once for each admitted call, however it ended."""
        self.admission.leave()
        self._metrics.add(_OUTCOMES[_outcome_of(reply.error)])
        if not reply.is_replay:  # whose tokens were counted the first time
            usage = reply.usage()
            self._metrics.add(PROMPT_TOKENS, usage["prompt_tokens"])
            self._metrics.add(COMPLETION_TOKENS, usage["completion_tokens"])
            if reply.first_output_at is not None:
                seconds = reply.first_output_at - reply.formatter.began
                self._metrics.observe("fdcomm_time_to_first_token_seconds", seconds)
        if reply.call.resumable:
            kept.clean_up(self.client, reply)

    # Resumable calls

    def resume(
        self,
        call_id: str,
        last_event_id: str | None,
        connected: Callable[[], bool],
        visit: Callable[[Reply], None] | None = None,
        once: bool = False,
    ) -> Reply:
        """The rest of a resumable stream.

        `once` is for a browser's EventSource, which comes back after every end until it gets a 204.
        """
        if once and last_event_id == DONE_ID:
            raise Refused(204, "the stream has ended")

        def formatter_for(call: Call, description: Json) -> Formatter:
            formatter = call.formatter(self.limits)
            if not isinstance(formatter, ChunkFormatter):
                raise UnknownRequest("there is no such stream")
            formatter.names_its_end = once
            if last_event_id:
                formatter.skip_past(last_event_id)
            return formatter

        reply = self.replay(call_id, formatter_for, connected)
        if visit is not None:
            visit(reply)
        return reply

    def replay(
        self,
        call_id: str,
        formatter_for: Callable[[Call, Json], Formatter],
        connected: Callable[[], bool],
    ) -> Reply:
        """Admit a reader of a resumable call. `formatter_for` gets what `kept.recall` returns."""
        reply = None
        try:
            self.check_master()
            call, description = kept.recall(self.client, self.routes, call_id)
            reply = Reply(call, formatter_for(call, description), connected)
            reply.is_replay = True
            self.admit(reply, connected)
            with kept.gone_is_unknown():
                for index, start in enumerate(reply.formatter.starts):
                    key = choice_id(call.id, index)
                    stream = self.client.attach(key, start, on_outputs=reply.callback(index))
                    reply.streams.append(stream)
            return reply
        except BaseException as error:
            self._give_up(reply, error)
            raise

    def abort(self, call_id: str) -> None:
        self.check_master()
        with kept.silence_is_unavailable():
            try:
                call, _ = kept.recall(self.client, self.routes, call_id)
                choices = call.choices
            except UnknownRequest:  # its first choice was evicted, but a later one may still run
                choices = self.limits.max_resumable_choices
            if not kept.abort(self.client, call_id, choices):
                raise UnknownRequest("there is no such stream")

    def metrics(self) -> Samples:
        """This process's own figures, without the engine's."""
        gauges = {
            "fdcomm_admitted_calls": self.admission.admitted,
            "fdcomm_waiting_calls": len(self.admission.line),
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
        if given is not None and type(given) is not str:
            raise must_be("chat_template", "a string")
        if given and not self.trust_request_chat_template:
            message = "a request's chat_template needs --trust-request-chat-template"
            raise InvalidRequest(message, "chat_template")
        return given

    def _check_options(self, requests: list[Request]) -> None:
        """The runner applies this rule too, but a loop of the user's own does not."""
        first = requests[0]  # the others differ only in their prompts and seeds
        if not (first.options or first.prompt_token_ids or first.embed) and first.logprobs is None:
            return
        engines = self.models.engines()
        if len(engines) > 1:  # choosing is slow
            engines = engines_for(first, engines)
        capabilities = max(engines, key=itemgetter("up"))["capabilities"] if engines else []
        has_ours = self.chat_template and first.options.get("chat_template") == self.chat_template
        if has_ours and "chat_template" not in capabilities and "*" not in capabilities:
            # The caller never sent it, so only the server's owner has a remedy.
            raise InvalidRequest(
                "this engine can't honour --chat-template: start the server without it, or if the "
                "engine does render it, add 'chat_template' to its capabilities",
                "chat_template",
            )
        for request in requests:
            check_request(request, capabilities)

    def _give_up(self, reply: Reply | None, error: BaseException) -> None:
        if reply is None or not reply.on_close:  # never admitted, so `release` won't count it
            self._metrics.add(_OUTCOMES[_outcome_of(error)])
        if reply is not None:
            reply.error = reply.error or as_error(error)
            reply.delivered = False
            reply.close()


def _outcome_of(error: BaseException | None) -> str:
    if error is None:
        return "success"
    status, _ = describe(as_error(error))
    special = {410: "aborted", 429: "overloaded", 499: "aborted"}
    return special.get(status, "refused" if status < 500 else "error")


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


def _check_limits(own: Limits, clients: Limits, given: set[str]) -> None:
    """Both take every limit, so that one set serves both. Neither may be left without its own."""
    for limit in fields(Limits):
        name = limit.name
        if getattr(own, name) == getattr(clients, name):
            continue
        used_by = limit.metadata["used_by"]
        if "client" in used_by and name in given:
            remedy = f"pass {name}={getattr(own, name)} to the Client"
            raise ConfigError(f"{name} is a limit of the Client, not of the Pipeline: {remedy}")
        if used_by == ["http"] and name not in given:
            remedy = f"pass {name}={getattr(clients, name)} to the Pipeline"
            raise ConfigError(f"{name} is a limit of the Pipeline, not of the Client: {remedy}")


def _find_routes() -> dict[str, type[Call]]:
    kinds = [layer.CALL for layer in layers.find("routes")]
    for module, name in _OWN_ROUTES.items():
        with contextlib.suppress(ModuleNotFoundError):  # a vendored copy may leave it out
            kinds.append(getattr(importlib.import_module(module, __package__), name))
    return {kind.route: kind for kind in kinds}
