"""The endpoint as a WSGI application, to mount in an existing site."""

from __future__ import annotations

from functools import partial
from http import HTTPStatus
from typing import Any, Callable, Iterable

from .app import App, Incoming
from .errors import Refused
from .pipeline import Pipeline


class WsgiApp:
    """A stream is aborted when the server closes its iterator, which is how WSGI reports a disconnect."""

    def __init__(self, pipeline: Pipeline, *, api_key: str | None = None) -> None:
        self._app = App(pipeline, api_key)
        self._largest = pipeline.limits.body_bytes

    def __call__(
        self, environ: dict[str, Any], start_response: Callable[..., Any]
    ) -> Iterable[bytes]:
        headers = {
            key[5:].replace("_", "-").lower(): value
            for key, value in environ.items()
            if key.startswith("HTTP_")
        }
        method, path = environ["REQUEST_METHOD"], environ.get("PATH_INFO", "")
        response = self._app.respond(
            Incoming(method, path, headers, partial(self._read, environ), lambda: True)
        )
        self._app.count(response.status)
        status, body = f"{response.status} {HTTPStatus(response.status).phrase}", response.body
        if isinstance(body, bytes):
            start_response(status, [*response.headers, ("Content-Length", str(len(body)))])
            return [] if method == "HEAD" else [body]
        try:
            start_response(status, response.headers)
        except BaseException:
            body.close()
            raise
        return body

    def _read(self, environ: dict[str, Any]) -> bytes:
        length = environ.get("CONTENT_LENGTH") or ""
        if length and not (length.isascii() and length.isdigit() and len(length) <= 30):
            raise Refused(400, "Content-Length must be one decimal number")
        if not length and not environ.get("wsgi.input_terminated"):
            raise Refused(411, "this server needs a Content-Length")
        wanted, body = int(length or self._largest + 1), bytearray()
        if not length or wanted <= self._largest:
            try:
                while len(body) < wanted and (
                    data := environ["wsgi.input"].read(wanted - len(body))
                ):
                    body += data
            except OSError as error:
                raise Refused(400, f"the body could not be read: {type(error).__name__}") from None
        if max(len(body), int(length or 0)) > self._largest:
            raise Refused(413, f"the body exceeds {self._largest} bytes", "body_too_large")
        return bytes(body)
