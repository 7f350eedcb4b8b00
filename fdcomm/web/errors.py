"""The endpoint's own failures, and how any failure looks to an OpenAI client."""

from __future__ import annotations

from typing import Any

from ..errors import (
    Aborted,
    Closed,
    Error,
    InvalidRequest,
    Overloaded,
    Timeout,
    Unavailable,
    UnknownRequest,
)


class NotMaster(Error):
    """Another node takes this deployment's requests."""


class UnknownModel(Error):
    """The endpoint serves a model of another name."""


class Disconnected(Error):
    """The HTTP client left, so there is nobody to tell."""


class Refused(Error):
    """A fault in the HTTP request itself."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.status = status


_STATUSES = (
    (InvalidRequest, 400, "invalid_value"),
    (UnknownModel, 404, "model_not_found"),
    (UnknownRequest, 404, "not_found"),
    (Aborted, 410, "aborted"),
    (NotMaster, 421, "not_master"),
    (Overloaded, 429, "overloaded"),
    (Unavailable, 503, "unavailable"),
    (Closed, 503, "unavailable"),
    (Timeout, 504, "timeout"),
)


def describe(error: Error) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body."""
    status, code = next(
        (found[1:] for found in _STATUSES if isinstance(error, found[0])), (500, "internal_error")
    )
    if isinstance(error, Refused):
        status, code = error.status, "bad_request"
    kind = (
        "server_error"
        if status >= 500
        else "rate_limit_error"
        if status == 429
        else "invalid_request_error"
    )
    return status, {
        "error": {
            "message": str(error),
            "type": kind,
            "param": error.param,
            "code": error.code or code,
        }
    }
