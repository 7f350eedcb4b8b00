"""From a method, a path and a body to a response: what the HTTP server and the WSGI app share."""

from __future__ import annotations

import hmac
import json
import logging
import os
import time
from typing import Callable, Mapping, NamedTuple

from ..errors import Error, InvalidRequest, Timeout
from ..metrics import ENGINE_GAUGES, Metrics, Samples, prometheus_text, total
from ..transport.wire import from_json, to_json
from .call import Json
from .errors import Disconnected, Refused, describe
from .pipeline import Pipeline
from .sse import EventStream

logger = logging.getLogger(__name__)

PROBE_WAIT = 1.0  # seconds that /health and /metrics wait for the engine

_JSON = [("Content-Type", "application/json")]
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


class Incoming(NamedTuple):
    method: str
    path: str
    headers: Mapping[str, str]  # names in lower case
    read_body: Callable[[], bytes]  # called only for a caller that is let in
    connected: Callable[[], bool]


class Response(NamedTuple):
    status: int
    headers: list[tuple[str, str]]  # never holds a caller's text
    body: bytes | EventStream


class App:
    def __init__(self, pipeline: Pipeline, api_key: str | None = None) -> None:
        self.pipeline = pipeline
        self.worker_metrics: Callable[[], Samples] = (
            self.own_metrics
        )  # or the sum over several workers
        self._responses = Metrics()
        self._api_key = os.fsencode(
            os.environ.get("FDCOMM_API_KEY", "") if api_key is None else api_key
        )
        self._engine_metrics: Samples = {}
        self._started = int(time.time())

    def respond(self, request: Incoming) -> Response:
        try:
            return self._route(request, request.path.rstrip("/"))
        except Disconnected:
            raise
        except Error as error:
            return error_response(error)
        except Exception:
            logger.exception("%r failed", request.method)
            return error_response(Error("the server failed: see its log"))

    def count(self, status: int) -> None:
        self._responses.add(f'fdcomm_http_responses_total{{status="{status}"}}')

    def own_metrics(self) -> Samples:
        return {**self.pipeline.metrics(), **self._responses.samples()}

    def _route(self, request: Incoming, path: str) -> Response:
        in_api, name = path.startswith("/v1/"), path[len("/v1/") :]
        if in_api or path == "/v1":
            self._check_key(request.headers.get("authorization", ""))
        handlers: dict[str, Callable[[], Response]]
        if in_api and name in self.pipeline.routes:
            handlers = {"POST": lambda: self._call(name, request)}
        elif path.startswith("/v1/streams/"):
            call_id = name[len("streams/") :]
            handlers = {
                "GET": lambda: self._resume(call_id, request),
                "DELETE": lambda: self._abort(call_id),
            }
        else:
            page = {
                "/v1/models": self._models,
                "/health": self._health,
                "/metrics": self._metrics,
            }.get(path)
            if page is None:
                raise Refused(404, f"there is no route {request.path!r:.100}", "not_found")
            handlers = {"GET": page, "HEAD": page}
        if request.method not in handlers:
            refusal = error_response(
                Refused(405, f"this route takes {' or '.join(handlers)}", "method_not_allowed")
            )
            return refusal._replace(headers=[*refusal.headers, ("Allow", ", ".join(handlers))])
        return handlers[request.method]()

    def _check_key(self, authorization: str) -> None:
        if self._api_key:
            scheme, _, key = authorization.partition(" ")
            if (
                not hmac.compare_digest(key.strip(" ").encode("latin-1"), self._api_key)
                or scheme.lower() != "bearer"
            ):
                raise Refused(401, "the API key is missing or wrong", "invalid_api_key")

    def _call(self, route: str, request: Incoming) -> Response:
        return _success(self.pipeline.handle(route, _parse(request.read_body()), request.connected))

    def _resume(self, call_id: str, request: Incoming) -> Response:
        return _success(
            self.pipeline.resume(call_id, request.headers.get("last-event-id"), request.connected)
        )

    def _abort(self, call_id: str) -> Response:
        self.pipeline.abort(call_id)
        return _success({"id": call_id, "object": "stream", "deleted": True})

    def _models(self) -> Response:
        name = self.pipeline.model or "default"
        model = {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "fdcomm",
            "root": name,
        }
        return _success({"object": "list", "data": [model]})

    def _health(self) -> Response:
        try:
            self.pipeline.client.check(PROBE_WAIT)
        except Error as error:
            return error_response(Refused(503, str(error), "unavailable"))
        return _success({"status": "ok"})

    def _metrics(self) -> Response:
        try:
            self._engine_metrics = self.pipeline.client.control("get_metrics", timeout=PROBE_WAIT)
        except Timeout:
            # It is in a long step. Its last gauges will do, but another worker may have shown later counts.
            self._engine_metrics = {
                name: self._engine_metrics.get(name, 0) for name in ENGINE_GAUGES
            }
        except Error:
            self._engine_metrics = {}
        samples = total(
            [dict.fromkeys(ENGINE_GAUGES, 0), self._engine_metrics, self.worker_metrics()]
        )
        content_type = ("Content-Type", "text/plain; version=0.0.4; charset=utf-8")
        return Response(200, [content_type], prometheus_text(samples).encode(errors="replace"))


def _parse(data: bytes) -> Json:
    """Whatever the Content-Type says, as `curl -d` calls JSON a form. Windows saves it with a BOM, or as UTF-16."""
    try:
        body = from_json(data.decode(json.detect_encoding(data)).lstrip("\ufeff"))
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise InvalidRequest(f"the body is not valid JSON: {reason}", code="invalid_json") from None
    if not isinstance(body, dict):
        raise InvalidRequest("the body must be a JSON object", code="invalid_json")
    return body


def _success(body: Json | EventStream) -> Response:
    if isinstance(body, EventStream):
        return Response(200, [*_EVENTS, ("X-Request-Id", body.call.id)], body)
    return Response(200, _JSON, to_json(body).encode())


def error_response(error: Error) -> Response:
    status, body = describe(error)
    return Response(status, _JSON + _ERROR_HEADERS.get(status, []), to_json(body).encode())
