"""From a method, a path and a body to a response: what the HTTP server and the WSGI app share.

Each request has its own thread. What the requests share locks itself, or is replaced whole.
"""

from __future__ import annotations

import json
import logging
import re
import time
from dataclasses import dataclass, field
from typing import Callable, Iterable, Mapping, NamedTuple, Union
from urllib.parse import parse_qsl

from .. import layers
from ..errors import Closed, ConfigError, Error, Timeout
from ..limits import LONGEST_TIME
from ..messages import is_number, new_id, short_id
from ..metrics import ENGINE_GAUGES, Metrics, Samples, family, prometheus_text, total
from ..transport.wire import to_json
from .access import PREFLIGHT_HEADERS, Access
from .body import Json
from .budget import Budget, Share, read_json
from .errors import Disconnected, Headers, Refused, describe, is_private
from .pipeline import Pipeline
from .reply import Reply

logger = logging.getLogger(__name__)
call_log = logging.getLogger(f"{__package__}.call_log")

CALLER_ID_CHARS = 128  # in the log
PROBE_WAIT = 1.0  # seconds that /health and /metrics wait for the engine

_CALL_IN_PATH = re.compile(r"/v1/\w+/([a-z]{1,16}[-_][0-9a-f]{32})")
_JSON = [("Content-Type", "application/json")]
_PROMETHEUS = [("Content-Type", "text/plain; version=0.0.4; charset=utf-8")]
_EVENTS = [
    ("Content-Type", "text/event-stream"),
    ("Cache-Control", "no-cache"),
    ("X-Accel-Buffering", "no"),
]
_ERROR_HEADERS = {
    401: [("WWW-Authenticate", "Bearer")],
    429: [("Retry-After", "1")],
    503: [("Retry-After", "1")],
}


@dataclass
class Incoming:
    """With no arguments, one whose head could not be read."""

    method: str = ""
    path: str = ""  # percent-decoded
    headers: Mapping[str, str] = field(default_factory=dict)  # names in lower case
    read_body: Callable[[], Iterable[bytes]] = list  # called only for a caller that is let in
    connected: Callable[[], bool] = lambda: True
    query: str = ""
    peer: str = ""  # the caller's address: empty on a unix socket
    began: float = field(default_factory=time.monotonic)
    reply: Reply | None = None  # of the call that it made or reads, once there is one
    _id: str = ""

    def id(self) -> str:
        """That of the call that it made or named, or else one of its own."""
        if self.reply is not None:
            return self.reply.call.id
        if not self._id:
            named = _CALL_IN_PATH.match(self.path)
            self._id = named[1] if named else f"req-{new_id()}"
        return self._id


class Response(NamedTuple):
    status: int
    headers: Headers  # never holds a caller's text
    body: bytes | Reply


Page = Callable[[Pipeline, str, Incoming], Union[Json, str, Reply]]  # a str is metrics


class App:
    def __init__(self, pipeline: Pipeline, access: Access, keepalive: float | None) -> None:
        if keepalive is not None and not (is_number(keepalive, 0, LONGEST_TIME) and keepalive > 0):
            rule = "seconds above zero, up to 10 days"
            raise ConfigError(f"keepalive must be {rule}, not {keepalive!r}")
        self.pipeline = pipeline
        self.worker_metrics: Callable[[], Samples] = self.own_metrics  # or the sum over workers
        self._access = access
        self._keepalive = keepalive
        self._budget = Budget(pipeline.limits)
        self._responses = Metrics()
        self._engines_samples: Samples = {}
        self._started = int(time.time())
        # By a pattern for the path, and by method. The page gets the pattern's group.
        pages: dict[str, dict[str, Page]] = {
            f"/v1/({'|'.join(pipeline.routes)})": {"POST": self._call},
            "/v1/models(?:/|$)(.*)": {"GET": self._models, "HEAD": self._models},
            "/v1/streams/(.{1,200})": {"GET": _resume, "DELETE": _delete},  # no id is longer
            "/(health)": {"GET": _health, "HEAD": _health},
            "/(metrics)": {"GET": self._scrape, "HEAD": self._scrape},
        }
        for layer in layers.find("routes"):
            pages.update(layer.PAGES)
        self._pages = {re.compile(pattern): methods for pattern, methods in pages.items()}

    def respond(self, request: Incoming) -> Response:
        """Raises only `Disconnected`. The caller must close a body that is a stream."""
        if request.method == "OPTIONS" and self._access.is_preflight(request.headers):
            return self._response(request, 204, PREFLIGHT_HEADERS, b"")
        try:
            answer = self._route(request)
            if isinstance(answer, Reply):
                request.reply = answer
                answer.keepalive = self._keepalive
                answer.on_close.append(lambda reply: self._log(request, 200, reply.error))
                return self._response(request, 200, _EVENTS, answer)
            if isinstance(answer, str):
                return self._response(request, 200, _PROMETHEUS, answer.encode(errors="replace"))
            body = to_json(answer).encode()
        except Exception as error:
            return self.refuse(request, error)
        self._log(request, 200, None)
        return self._response(request, 200, _JSON, body)

    def _route(self, request: Incoming) -> Json | str | Reply:
        path = request.path.rstrip("/")
        if path == "/v1" or path.startswith("/v1/"):
            self._access.check(request.peer, request.headers)
        for pattern, pages in self._pages.items():
            if found := pattern.fullmatch(path):
                if request.method in pages:
                    return pages[request.method](self.pipeline, found[1], request)
                error = Refused(405, f"this route takes {' or '.join(pages)}", "method_not_allowed")
                error.headers.append(("Allow", ", ".join(pages)))
                raise error
        raise Refused(404, f"there is no route {request.path!r:.100}", "not_found")

    # The pages

    def _call(self, pipeline: Pipeline, route: str, request: Incoming) -> Json | Reply:
        def submitted(reply: Reply) -> None:
            request.reply = reply
            reply.keepalive = self._keepalive
            body.clear()  # the frames above the wait for outputs would keep it alive
            if not reply.echoes:
                share.release()

        share = Share(self._budget, request.connected)
        try:
            body = read_json(request.read_body(), share, pipeline.limits)
            return pipeline.handle(
                route, body, request.connected, headers=request.headers, visit=submitted
            )
        finally:
            share.release()

    def _models(self, pipeline: Pipeline, asked: str, request: Incoming) -> Json:
        """The list, or the one model that was asked for."""
        names = pipeline.models.names(pipeline.models.engines()) or ["default"]
        if asked:
            names = [name for name in names if name.rstrip("/") == asked]  # as a path is stripped
            names = names or [pipeline.check_model(asked)]
        common = {"object": "model", "created": self._started, "owned_by": "fdcomm"}
        models = [{"id": name, **common, "root": name} for name in names]
        return models[0] if asked else {"object": "list", "data": models}

    def _scrape(self, pipeline: Pipeline, name: str, request: Incoming) -> str:
        return prometheus_text(total([self._engine_metrics(), self.worker_metrics()]))

    def own_metrics(self) -> Samples:
        bodies = {"fdcomm_bodies_bytes": self._budget.held}
        return {**self.pipeline.metrics(), **bodies, **self._responses.samples()}

    def _engine_metrics(self) -> Samples:
        """Every worker sees the same engines, so these are never summed over the workers."""
        try:
            samples = self.pipeline.client.control("get_metrics", timeout=PROBE_WAIT)
        except Timeout:
            # It is in a long step. Its last gauges will do, but not its last counters: another
            # worker may have shown later ones.
            last = self._engines_samples
            samples = {name: last[name] for name in last if family(name)[0] in ENGINE_GAUGES}
        except Error:
            samples = {}
        self._engines_samples = samples
        try:
            engines_up = self.pipeline.client.vitals()["up"]
        except Closed:
            engines_up = 0
        return {**(samples or dict.fromkeys(ENGINE_GAUGES, 0)), "fdcomm_engines_up": engines_up}

    # Endings

    def refuse(self, request: Incoming, error: Exception) -> Response:
        call_id = request.id()
        if not isinstance(error, Error):
            logger.error("the call %s failed", short_id(call_id), exc_info=error)
            message = f"the call {call_id} failed: the server's log says why"
            error = Refused(500, message, "internal_error")
        # A reply keeps its error, whose frames hold the reply and the body: a cycle to be broken.
        error.__traceback__ = error.__context__ = error.__cause__ = None
        status, body = describe(error, call_id)
        self._log(request, status, error)
        if isinstance(error, Disconnected):
            raise Disconnected(error.message) from None
        if status == 204:
            return self._response(request, status, [], b"")
        headers = _JSON + _ERROR_HEADERS.get(status, [])
        if isinstance(error, Refused):
            headers += error.headers
        return self._response(request, status, headers, to_json(body).encode())

    def _response(
        self, request: Incoming, status: int, headers: Headers, body: bytes | Reply
    ) -> Response:
        self._responses.add(f'fdcomm_http_responses_total{{status="{status}"}}')
        cors = self._access.cors_headers(request.headers)
        if isinstance(body, bytes) and status != 204:
            headers = [*headers, ("Content-Length", str(len(body)))]
        return Response(status, [*headers, ("X-Request-Id", request.id()), *cors], body)

    def _log(self, request: Incoming, status: int, error: Error | None) -> None:
        """One line for each API call, with neither its prompt nor its whole id."""
        if error is not None and is_private(error):  # an engine's own loop may have logged nothing
            logger.error("the call %s failed: %r", short_id(request.id()), str(error))
        if not call_log.isEnabledFor(logging.INFO) or not request.path.startswith("/v1/"):
            return
        # Only the route's name: the rest of a path is the caller's text, and may be a whole id.
        names = (*self.pipeline.routes, "streams", "models")
        path = request.path + "/"
        route = next((name for name in names if path.startswith(f"/v1/{name}/")), "-")
        method = request.method if request.method in ("GET", "HEAD", "POST", "DELETE") else "-"
        fields = [method, route, str(status), f"id={short_id(request.id())}"]
        if "x-request-id" in request.headers:
            caller_id = request.headers["x-request-id"][:CALLER_ID_CHARS]
            fields.append(f"caller_id={json.dumps(caller_id)}")
        usage = request.reply.usage() if request.reply else {}
        for name in ("prompt_tokens", "completion_tokens"):
            fields.append(f"{name}={usage.get(name, 0)}")
        fields.append(f"seconds={time.monotonic() - request.began:.3f}")
        if error is not None and status != 204:  # that one only stops an EventSource
            code = str(describe(error)[1]["error"]["code"])  # an engine may have written it
            fields.append(f"error={code if code.isidentifier() else json.dumps(code)}")
        call_log.info("%s", " ".join(fields))


def _resume(pipeline: Pipeline, call_id: str, request: Incoming) -> Json | Reply:
    once = dict(parse_qsl(request.query)).get("once", "").lower() in ("true", "1")
    last_event_id = request.headers.get("last-event-id")
    return pipeline.resume(call_id, last_event_id, request.connected, once=once)


def _delete(pipeline: Pipeline, call_id: str, request: Incoming) -> Json | Reply:
    pipeline.abort(call_id)
    return {"id": call_id, "object": "stream", "deleted": True}


def _health(pipeline: Pipeline, name: str, request: Incoming) -> Json:
    try:
        pipeline.client.check(PROBE_WAIT)
    except Error as error:
        raise Refused(503, str(error), "unavailable") from None
    if pipeline.client.vitals()["failing"]:
        raise Refused(503, "the engine has failed all its latest requests", "unavailable")
    return {"status": "ok"}
