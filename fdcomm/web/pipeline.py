"""The steps of an API call, with no HTTP in them. Subclass `Pipeline` to change one.

Each call runs on its own thread. What the calls share locks itself: admission, metrics and the Client.
"""

from __future__ import annotations

import contextlib
import importlib
import socket
from functools import partial
from typing import Any, Callable, Sequence

from ..errors import Aborted, Error, InvalidRequest, Overloaded, UnknownRequest, as_error
from ..limits import ID_CHARS, Limits
from ..messages import Request, require
from ..metrics import Metrics, Samples, labelled
from ..transport.caller_side.client import Backend
from ..transport.caller_side.stream import Callback, Stream
from .admission import Admission
from .call import Call, Json, respell
from .errors import Disconnected, NotMaster, UnknownModel, describe
from .reply import Reply, WholeReply
from .sse import EventStream

_ROUTE_MODULES = {"completions": "Completion", "chat": "Chat", "embeddings": "Embedding"}
_OUTCOMES = {
    outcome: labelled("fdcomm_requests_total", outcome=outcome)
    for outcome in ("success", "refused", "overloaded", "aborted", "error")
}
PROMPT_TOKENS = "fdcomm_prompt_tokens_total"
COMPLETION_TOKENS = "fdcomm_completion_tokens_total"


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
        nodes = [
            node.strip()
            for node in (ips.split(",") if isinstance(ips, str) else ips)
            if node.strip()
        ]
        self._other_master = nodes[0] if nodes and not _is_this_host(nodes[0]) else None
        self._admission = Admission(self.limits.max_concurrency, self.limits.max_waiting_time)
        self._metrics = Metrics(*_OUTCOMES.values(), PROMPT_TOKENS, COMPLETION_TOKENS)

    def handle(
        self, route: str, body: Json, connected: Callable[[], bool] = lambda: True
    ) -> Json | EventStream:
        """Answer with a whole body, or with events that the caller must close. The first error ends it."""
        reply = None
        try:
            body = {name: value for name, value in body.items() if value is not None}
            self.check_master()
            call = self.routes[route](model=self.check_model(body.pop("model", None)))
            requests = self.validate(call, body)
            largest = self.limits.reply_bytes
            reply = (
                EventStream(call, requests, connected)
                if call.stream
                else WholeReply(call, requests, connected, largest)
            )
            self.admit(reply, connected)
            self.submit(reply, requests)
            answer = self.build_reply(reply)
            if answer is not reply:
                reply.close()
            return answer
        except BaseException as error:
            self._give_up(reply, error)
            raise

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
            raise UnknownModel(
                f"the model {name!r:.100} is not served here: use {self.model!r}", "model"
            )
        return self.model or name or "default"

    def validate(self, call: Call, body: Json) -> list[Request]:
        """Turn the body into one engine request per choice."""
        respell(body)  # first, so that nothing inside `suffix` escapes a check
        template = self._take_chat_template(body) or self.chat_template
        if template and call.route.startswith("chat"):
            body["chat_template"] = template
        return call.read(body, self.limits)

    def admit(self, reply: Reply, connected: Callable[[], bool]) -> None:
        self._admission.enter(connected)
        reply.on_close = self.release

    def submit(self, reply: Reply, requests: list[Request]) -> None:
        call = reply.call
        meta = (
            {"route": call.route, "call": {**vars(call), "offsets": list(call.offsets)}}
            if call.resumable
            else None
        )
        for index, request in enumerate(requests):
            on_outputs = partial(reply.on_outputs, index)
            reply.streams.append(
                self.client.generate(
                    request, resumable=call.resumable, meta=meta, on_outputs=on_outputs
                )
            )
            if reply.error is not None:
                break

    def build_reply(self, reply: EventStream | WholeReply) -> Json | EventStream:
        if isinstance(reply, EventStream):
            reply.wait_for_first_output()
            return reply
        return reply.wait_for_body()

    def release(self, reply: Reply) -> None:
        """Runs exactly once for each admitted call, however it ended."""
        self._admission.leave()
        self._count(reply.error)
        if reply.is_replay:
            return  # its tokens were counted the first time
        usage = reply.call.total_usage(reply.usages)
        self._metrics.add(PROMPT_TOKENS, usage["prompt_tokens"])
        self._metrics.add(COMPLETION_TOKENS, max(usage["completion_tokens"], sum(reply.tokens)))
        if reply.first_output_at is not None:
            self._metrics.observe(
                "fdcomm_time_to_first_token_seconds", reply.first_output_at - reply.began
            )
        if isinstance(reply, EventStream) and reply.call.resumable and not reply.delivered:
            with contextlib.suppress(Error):  # nobody learned its id, so nobody can resume it
                self._abort(reply.call.id, reply.call.choices)

    def resume(
        self, call_id: str, last_event_id: str | None, connected: Callable[[], bool]
    ) -> EventStream:
        """The rest of a resumable stream. The engine has all that it takes, so any worker can do it."""
        reply = None
        try:
            self.check_master()
            reply = EventStream(self._recall(call_id), [], connected)
            starts = reply.skip_past(last_event_id)
            self.admit(reply, connected)
            for index, start in enumerate(starts):
                reply.streams.append(
                    self._attach(f"{call_id}-{index}", start, partial(reply.on_outputs, index))
                )
            return reply
        except BaseException as error:
            self._give_up(reply, error)
            raise

    def abort(self, call_id: str) -> None:
        self.check_master()
        if len(call_id) > ID_CHARS - 8 or not self._abort(
            call_id, self.limits.max_resumable_choices
        ):
            raise UnknownRequest("there is no such stream")

    def metrics(self) -> Samples:
        """This process's own figures, without the engine's."""
        gauges = {
            "fdcomm_admitted_calls": self._admission.admitted,
            "fdcomm_waiting_calls": len(self._admission.line),
        }
        return {**gauges, **self._metrics.samples(), **self.client.metrics()}

    def _take_chat_template(self, body: Json) -> object:
        """The engine renders it. A template is a program, so a caller may bring one only if trusted."""
        given = body.pop("chat_template", None)
        if "chat_template_kwargs" in body:
            require(type(body["chat_template_kwargs"]) is dict, "chat_template_kwargs", "an object")
            arguments = body["chat_template_kwargs"] = dict(body["chat_template_kwargs"])
            given = arguments.pop("chat_template", None) or given
        require(given is None or type(given) is str, "chat_template", "a string")
        if given and not self.trust_request_chat_template:
            raise InvalidRequest(
                "a request's chat_template needs --trust-request-chat-template", "chat_template"
            )
        return given

    def _recall(self, call_id: str) -> Call:
        if len(call_id) <= ID_CHARS - 8:
            with self._attach(
                f"{call_id}-0", 2**62
            ) as probe:  # past every output: only the meta comes
                if isinstance(probe.meta, dict) and probe.meta.get("route") in self.routes:
                    return self.routes[probe.meta["route"]](**probe.meta["call"])
        raise UnknownRequest("there is no such stream")

    def _attach(self, request_id: str, start: int, on_outputs: Callback | None = None) -> Stream:
        try:
            return self.client.attach(request_id, start, on_outputs=on_outputs)
        except (Aborted, Overloaded) as error:
            self.client.check()  # if the engine itself is fine, the result is gone and a retry won't help
            raise UnknownRequest(f"the stream is gone: {error}") from None

    def _abort(self, call_id: str, choices: int) -> int:
        return sum(self.client.abort(f"{call_id}-{index}") for index in range(choices))

    def _give_up(self, reply: Reply | None, error: BaseException) -> None:
        if (
            reply is None or reply.on_close is None
        ):  # it was never admitted, so `release` won't count it
            self._count(error)
        if reply is not None:
            reply.error = reply.error or as_error(error)
            reply.close()

    def _count(self, error: BaseException | None) -> None:
        if error is None:
            outcome = "success"
        elif isinstance(error, (Disconnected, Aborted)):
            outcome = "aborted"
        else:
            status = describe(as_error(error))[0]
            outcome = "overloaded" if status == 429 else "refused" if status < 500 else "error"
        self._metrics.add(_OUTCOMES[outcome])


def _find_routes() -> dict[str, type[Call]]:
    """A vendored copy may leave out the routes that it has no use for."""
    routes = {}
    for module, name in _ROUTE_MODULES.items():
        with contextlib.suppress(ModuleNotFoundError):
            call = getattr(importlib.import_module(f".{module}", __package__), name)
            routes[call.route] = call
    return routes


def _is_this_host(host: str) -> bool:
    """Only an address of this machine can be bound."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except (OSError, TypeError):
        return False
    return True
