"""From a method, a path and a body to a response: what the HTTP server and the WSGI app share.

Each request has its own thread. What the requests share locks itself.
"""

from __future__ import annotations

import inspect
import logging
import re
import time
from functools import partial
from typing import Any, Callable, Dict, Iterable, Mapping, NamedTuple
from urllib.parse import parse_qsl

from ..errors import ConfigError, Error, log_failure
from ..limits import LONGEST_TIME
from ..messages import is_number, new_id, short_id
from ..metrics import Metrics, Samples, prometheus_text, total
from ..transport.wire import to_json
from . import call_log
from .access import PREFLIGHT_HEADERS, Access, Headers
from .budget import Budget
from .call import Json, Visit
from .decoding import read_json
from .errors import Disconnected, Refused, describe
from .pipeline import Pipeline
from .probes import Probes
from .sse import EventStream

logger = logging.getLogger(__name__)

CALLER_LEFT = 499  # nginx's status for it: logged, and never sent

_PLAIN_ID = re.compile(r"[-_0-9A-Za-z]+")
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
    body: bytes | EventStream


Pages = Dict[str, Callable[[Incoming, Visit], Response]]  # what answers at one path, by method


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
        self._keepalive = keepalive
        self._probes = Probes()
        self._responses = Metrics()
        self._started = int(time.time())
        # A subclass may have overridden these with only their first three arguments.
        self._handle_takes = _keywords_taken(pipeline.handle, "headers", "visit")
        self._resume_takes = _keywords_taken(pipeline.resume, "visit", "once")

    def respond(self, request: Incoming) -> Response:
        """Raises only `Disconnected`. The caller must close a body that is a stream."""
        if self._access.origins.is_preflight(request.method, request.headers):
            return self._finish(Response(204, PREFLIGHT_HEADERS, b""), request.headers)
        began = time.monotonic()
        visit = Visit(keepalive=self._keepalive)
        try:
            response = self._answer(request, visit)
        except Disconnected as error:
            visit.error = error
            self._log(request, CALLER_LEFT, visit, began)
            raise
        except Error as error:
            visit.error = error
            response = error_response(error)
        except Exception as error:
            visit.id = visit.id or _new_reply_id()
            log_failure(logger, f"the call {short_id(visit.id)} failed", error)
            visit.error = Error("the server failed: see its log")
            response = error_response(visit.error)
        visit.id = visit.id or _new_reply_id()
        if isinstance(response.body, bytes):
            self._log(request, response.status, visit, began)
        else:
            response.body.after_close = partial(self._log, request, response.status, visit, began)
        return self._finish(response, request.headers, visit.id)

    def refuse(self, error: Error, headers: Mapping[str, str]) -> Response:
        """For a request that the server turns away before it has a route."""
        return self._finish(error_response(error), headers)

    def own_metrics(self) -> Samples:
        bodies = {"fdcomm_bodies_bytes": self.budget.held}
        return {**self.pipeline.metrics(), **bodies, **self._responses.samples()}

    def _finish(self, response: Response, asked: Mapping[str, str], reply_id: str = "") -> Response:
        """What every reply gets."""
        self._responses.add(f'fdcomm_http_responses_total{{status="{response.status}"}}')
        headers = [*response.headers, ("X-Request-Id", reply_id or _new_reply_id())]
        headers += self._access.origins.headers_for(asked.get("origin"))
        return Response(response.status, headers, response.body)

    def _log(self, request: Incoming, status: int, visit: Visit, began: float) -> None:
        if not call_log.logger.isEnabledFor(logging.INFO) or not request.path.startswith("/v1/"):
            return
        # Only the route's name: the rest of a path is the caller's text, and may be a whole id.
        names = (*self.pipeline.routes, "streams", "models")
        path = request.path + "/"
        route = next((name for name in names if path.startswith(f"/v1/{name}/")), "-")
        method = request.method if request.method in ("GET", "HEAD", "POST", "DELETE") else "-"
        caller_id = request.headers.get("x-request-id")
        call_log.log_call(f"{method} {route}", status, visit, caller_id, began)

    # Routing

    def _answer(self, request: Incoming, visit: Visit) -> Response:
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
        return pages[request.method](request, visit)

    def _api_pages(self, path: str) -> Pages:
        """For a path under /v1/. A layer adds its own through `pipeline.routes`."""
        routes = self.pipeline.routes
        if path in routes:
            return {"POST": partial(self._call, path)}
        first, _, rest = path.partition("/")
        if first == "models":
            models = partial(self._models, rest)
            return {"GET": models, "HEAD": models}
        if first == "streams" and rest:
            return {"GET": partial(self._resume, rest), "DELETE": partial(self._abort, rest)}
        if first in routes:
            pages = routes[first].pages(rest)
            return {method: partial(self._route_page, page) for method, page in pages.items()}
        return {}

    # The pages

    def _call(self, route: str, request: Incoming, visit: Visit) -> Response:
        share = self.budget.new_share(request.connected)
        visit.on_submitted = share.release
        offered = {"headers": request.headers, "visit": visit}
        keywords = {name: offered[name] for name in self._handle_takes}
        handle: Callable[..., Json | EventStream] = self.pipeline.handle
        try:
            body = read_json(request.read_body(), request.headers, share, self.pipeline.limits)
            if "visit" not in keywords:
                # Nothing will say when the body leaves, and a running call must not hold room.
                share.release()
            return _success(handle(route, body, request.connected, **keywords), visit)
        finally:
            share.release()

    def _resume(self, call_id: str, request: Incoming, visit: Visit) -> Response:
        once = dict(parse_qsl(request.query)).get("once", "").lower() in ("true", "1")
        offered = {"visit": visit, "once": once}
        keywords = {name: offered[name] for name in self._resume_takes}
        resume: Callable[..., EventStream] = self.pipeline.resume
        last_event_id = request.headers.get("last-event-id")
        return _success(resume(call_id, last_event_id, request.connected, **keywords), visit)

    def _abort(self, call_id: str, request: Incoming, visit: Visit) -> Response:
        self.pipeline.abort(call_id)
        if _PLAIN_ID.fullmatch(call_id):  # it goes into a header and the log
            visit.id = call_id
        return _success({"id": call_id, "object": "stream", "deleted": True}, visit)

    def _route_page(
        self, page: Callable[..., Json | EventStream], request: Incoming, visit: Visit
    ) -> Response:
        query = dict(parse_qsl(request.query))
        return _success(page(self.pipeline, query, request.connected, visit), visit)

    def _models(self, asked: str, request: Incoming, visit: Visit) -> Response:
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
        return _success(model if asked else {"object": "list", "data": [model]}, visit)

    def _health(self, request: Incoming, visit: Visit) -> Response:
        self._probes.check_health(self.pipeline.client)
        return _success({"status": "ok"}, visit)

    def _metrics(self, request: Incoming, visit: Visit) -> Response:
        samples = total([self._probes.engine_metrics(self.pipeline.client), self.worker_metrics()])
        return Response(200, [_PROMETHEUS], prometheus_text(samples).encode(errors="replace"))


def _keywords_taken(function: Callable[..., Any], *names: str) -> list[str]:
    parameters = inspect.signature(function).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [name for name in names if takes_any or name in parameters]


def _new_reply_id() -> str:
    return f"req-{new_id()}"


def _success(body: Json | EventStream, visit: Visit) -> Response:
    if isinstance(body, EventStream):
        visit.id = body.call.id
        return Response(200, list(_EVENTS), body)
    return Response(200, [_JSON], to_json(body).encode())


def error_response(error: Error) -> Response:
    status, body = describe(error)
    if status == 204:
        return Response(status, [], b"")
    return Response(status, [_JSON, *_ERROR_HEADERS.get(status, [])], to_json(body).encode())
