"""From a method, a path and a body to a response: what the HTTP server and the WSGI app share.

Each request has its own thread. What the requests share locks itself.
"""

from __future__ import annotations

import json
import logging
import math
import re
import time
from functools import partial
from typing import Callable, Dict, Iterable, Mapping, NamedTuple, Union
from urllib.parse import parse_qsl

from .. import layers
from ..errors import ConfigError, Error
from ..limits import LONGEST_TIME
from ..messages import is_number, new_id, short_id
from ..metrics import Metrics, Samples, prometheus_text, total
from ..transport.wire import to_json
from .access import PREFLIGHT_HEADERS, Access, Headers
from .body import Json
from .budget import Budget
from .decoding import read_json
from .errors import Disconnected, Refused, describe, is_private
from .pipeline import OnOpen, Pipeline
from .probes import Probes
from .reply import Reply

logger = logging.getLogger(__name__)
call_log = logging.getLogger(f"{__package__}.call_log")

CALLER_ID_CHARS = 128  # in the log

_CALL_IN_PATH = re.compile(r"/v1/\w+/([a-z]{1,16}[-_][0-9a-f]{32})")
_JSON = ("Content-Type", "application/json")
_PROMETHEUS = ("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
_EVENTS = (
    ("Content-Type", "text/event-stream"),
    ("Cache-Control", "no-cache"),
    ("X-Accel-Buffering", "no"),
)
_ERROR_HEADERS = {
    401: [("WWW-Authenticate", "Bearer")],
    429: [("Retry-After", "1")],
    503: [("Retry-After", "1")],
}


class Incoming(NamedTuple):
    method: str
    path: str  # percent-decoded
    headers: Mapping[str, str]  # names in lower case
    read_body: Callable[[], Iterable[bytes]]  # called only for a caller that is let in
    connected: Callable[[], bool]
    query: str = ""
    peer: str = ""  # the caller's address: empty on a unix socket


class Response(NamedTuple):
    status: int
    headers: Headers  # never holds a caller's text
    body: bytes | Reply


# What answers at one path, by method.
Pages = Dict[str, Callable[[Incoming, OnOpen], Union[Json, Reply, Response]]]


def check_keepalive(seconds: float | None) -> None:
    if seconds is not None and not (is_number(seconds, 0, LONGEST_TIME) and seconds > 0):
        raise ConfigError(f"keepalive must be seconds above zero, up to 10 days, not {seconds!r}")


class App:
    def __init__(
        self, pipeline: Pipeline, access: Access | None = None, keepalive: float | None = None
    ) -> None:
        check_keepalive(keepalive)
        self.pipeline = pipeline
        self.budget = Budget(pipeline.limits)
        self.worker_metrics: Callable[[], Samples] = self.own_metrics  # or the sum over workers
        self._access = access or Access()
        self._keepalive = keepalive or math.inf
        self._probes = Probes()
        self._responses = Metrics()
        self._started = int(time.time())
        # By a pattern for the path under /v1/, and by method. The pattern's group is a call's id.
        # Each page takes the pipeline, that id, the request and `on_open`.
        self._pages_of_calls = {"streams/(.+)": {"GET": _resume, "DELETE": _delete}}
        for layer in layers.find("routes"):
            self._pages_of_calls.update(layer.PAGES)

    def respond(self, request: Incoming) -> Response:
        """Raises only `Disconnected`. The caller must close a body that is a stream."""
        if self._access.origins.is_preflight(request.method, request.headers):
            preflight = Response(204, PREFLIGHT_HEADERS, b"")
            return self._finish(preflight, request.headers, _new_reply_id())
        began = time.monotonic()
        reply: Reply | None = None

        def on_open(opened: Reply) -> None:
            nonlocal reply
            reply = opened
            reply.keepalive = self._keepalive

        try:
            response = self._answer(request, on_open)
        except Exception as error:
            return self._answer_failure(request, reply, began, error)

        if not isinstance(response.body, bytes):
            reply = response.body  # an override of `handle` may have made it
        call_id = _id_of(request, reply)
        log = partial(self._log, request, response.status, call_id, reply, began)
        if isinstance(response.body, bytes):
            log()
        else:
            response.body.after_close = log
        return self._finish(response, request.headers, call_id)

    def _answer_failure(
        self, request: Incoming, reply: Reply | None, began: float, raised: Exception
    ) -> Response:
        call_id = _id_of(request, reply)
        error = raised if isinstance(raised, Error) else _server_failure(call_id, raised)
        # A reply keeps its error, whose frames hold the reply and the body: a cycle to be broken.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        response = error_response(error, call_id)
        self._log(request, response.status, call_id, reply, began, error)
        if isinstance(error, Disconnected):
            raise Disconnected(error.message) from None
        return self._finish(response, request.headers, call_id)

    def refuse(self, error: Error, headers: Mapping[str, str]) -> Response:
        """For a request that the server turns away before it has a route."""
        return self._finish(error_response(error), headers, _new_reply_id())

    def own_metrics(self) -> Samples:
        bodies = {"fdcomm_bodies_bytes": self.budget.held}
        return {**self.pipeline.metrics(), **bodies, **self._responses.samples()}

    def _finish(self, response: Response, asked: Mapping[str, str], reply_id: str) -> Response:
        """What every reply gets."""
        self._responses.add(f'fdcomm_http_responses_total{{status="{response.status}"}}')
        headers = [*response.headers, ("X-Request-Id", reply_id)]
        headers += self._access.origins.headers_for(asked.get("origin"))
        return Response(response.status, headers, response.body)

    def _log(
        self,
        request: Incoming,
        status: int,
        call_id: str,
        reply: Reply | None,
        began: float,
        error: Error | None = None,
    ) -> None:
        """One line for each API call, with neither its prompt nor its whole id."""
        if error is None and reply is not None:
            error = reply.error
        if error is not None and is_private(error):  # an engine's own loop may have logged nothing
            logger.error("the call %s failed: %r", short_id(call_id), str(error))
        if not call_log.isEnabledFor(logging.INFO) or not request.path.startswith("/v1/"):
            return
        # Only the route's name: the rest of a path is the caller's text, and may be a whole id.
        names = (*self.pipeline.routes, "streams", "models")
        path = request.path + "/"
        route = next((name for name in names if path.startswith(f"/v1/{name}/")), "-")
        method = request.method if request.method in ("GET", "HEAD", "POST", "DELETE") else "-"
        fields = [method, route, str(status), f"id={short_id(call_id)}"]
        if "x-request-id" in request.headers:
            caller_id = request.headers["x-request-id"][:CALLER_ID_CHARS]
            fields.append(f"caller_id={json.dumps(caller_id)}")
        usage = reply.tokens_so_far() if reply else {"prompt_tokens": 0, "completion_tokens": 0}
        fields += [f"{name}={count}" for name, count in usage.items()]
        fields.append(f"seconds={time.monotonic() - began:.3f}")
        if error is not None and status != 204:  # that one only stops an EventSource
            code = str(describe(error)[1]["error"]["code"])  # an engine may have written it
            fields.append(f"error={code if code.isidentifier() else json.dumps(code)}")
        call_log.info("%s", " ".join(fields))

    # Routing

    def _answer(self, request: Incoming, on_open: OnOpen) -> Response:
        path = request.path.rstrip("/")
        if path == "/v1" or path.startswith("/v1/"):
            self._access.check(request.peer, request.headers)
            pages = self._api_pages(path[len("/v1/") :])
        elif path == "/health":
            pages = {"GET": self._health, "HEAD": self._health}
        elif path == "/metrics":
            pages = {"GET": self._metrics, "HEAD": self._metrics}
        else:
            pages = {}
        if not pages:
            raise Refused(404, f"there is no route {request.path!r:.100}", "not_found")
        if request.method not in pages:
            error = Refused(405, f"this route takes {' or '.join(pages)}", "method_not_allowed")
            refusal = error_response(error)
            refusal.headers.append(("Allow", ", ".join(pages)))
            return refusal
        answer = pages[request.method](request, on_open)
        if isinstance(answer, Response):
            return answer
        if isinstance(answer, Reply):
            return Response(200, list(_EVENTS), answer)
        return Response(200, [_JSON], to_json(answer).encode())

    def _api_pages(self, path: str) -> Pages:
        """For a path under /v1/."""
        if path in self.pipeline.routes:
            return {"POST": partial(self._call, path)}
        first, _, rest = path.partition("/")
        if first == "models":
            models = partial(self._models, rest)
            return {"GET": models, "HEAD": models}
        for pattern, pages in self._pages_of_calls.items():
            if found := re.fullmatch(pattern, path):
                return {
                    method: partial(page, self.pipeline, found[1]) for method, page in pages.items()
                }
        return {}

    # The pages

    def _call(self, route: str, request: Incoming, on_open: OnOpen) -> Json | Reply:
        def drop_body(reply: Reply) -> None:
            body.clear()  # the frames above the wait for outputs would keep it alive
            share.release()
            on_open(reply)

        share = self.budget.new_share(request.connected)
        try:
            body = read_json(request.read_body(), share, self.pipeline.limits)
            return self.pipeline.handle(
                route, body, request.connected, headers=request.headers, on_open=drop_body
            )
        finally:
            share.release()

    def _models(self, asked: str, request: Incoming, on_open: OnOpen) -> Json:
        """The list, or the one model that was asked for."""
        name = self.pipeline.model or "default"
        if asked and asked != name.rstrip("/"):  # a path has lost its last slash
            name = self.pipeline.check_model(asked)
        model = {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "fdcomm",
            "root": name,
        }
        return model if asked else {"object": "list", "data": [model]}

    def _health(self, request: Incoming, on_open: OnOpen) -> Json:
        self._probes.check_health(self.pipeline.client)
        return {"status": "ok"}

    def _metrics(self, request: Incoming, on_open: OnOpen) -> Response:
        samples = total([self._probes.engine_metrics(self.pipeline.client), self.worker_metrics()])
        return Response(200, [_PROMETHEUS], prometheus_text(samples).encode(errors="replace"))


def _resume(pipeline: Pipeline, call_id: str, request: Incoming, on_open: OnOpen) -> Json | Reply:
    once = dict(parse_qsl(request.query)).get("once", "").lower() in ("true", "1")
    last_event_id = request.headers.get("last-event-id")
    return pipeline.resume(call_id, last_event_id, request.connected, once=once, on_open=on_open)


def _delete(pipeline: Pipeline, call_id: str, request: Incoming, on_open: OnOpen) -> Json | Reply:
    pipeline.abort(call_id)
    return {"id": call_id, "object": "stream", "deleted": True}


def _id_of(request: Incoming, reply: Reply | None) -> str:
    """The id of the call that a request made or named, or else one of its own."""
    if reply is not None:
        return reply.call.id
    named = _CALL_IN_PATH.match(request.path)
    return named[1] if named else _new_reply_id()


def _new_reply_id() -> str:
    return f"req-{new_id()}"


def _server_failure(call_id: str, error: Exception) -> Error:
    logger.error("the call %s failed", short_id(call_id), exc_info=error)
    return Refused(500, f"the call {call_id} failed: the server's log says why", "internal_error")


def error_response(error: Error, call_id: str = "") -> Response:
    status, body = describe(error, call_id)
    if status == 204:
        return Response(status, [], b"")
    return Response(status, [_JSON, *_ERROR_HEADERS.get(status, [])], to_json(body).encode())
