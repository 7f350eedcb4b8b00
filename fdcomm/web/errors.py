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
    status, default_code = _status_and_code(error)
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    details = {
        "message": str(error),
        "type": kind,
        "param": error.param,
        "code": error.code or default_code,
    }
    return status, {"error": details}


def _status_and_code(error: Error) -> tuple[int, str]:
    if isinstance(error, Refused):
        return error.status, "bad_request"
    for kind, status, code in _STATUSES:
        if isinstance(error, kind):
            return status, code
    return 500, "internal_error"
