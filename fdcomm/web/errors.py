"""The endpoint's own failures, and how any failure looks to an OpenAI client."""

from __future__ import annotations

from typing import Any, List, Tuple

from ..errors import (
    BAD_OUTPUT,
    Aborted,
    Closed,
    Error,
    InvalidRequest,
    Overloaded,
    Timeout,
    Unavailable,
    UnknownRequest,
)

Headers = List[Tuple[str, str]]


class Disconnected(Error):
    """The HTTP caller left, so there is nobody to tell."""


class Refused(Error):
    """A refusal by the endpoint itself, with its HTTP status."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message, code=code)
        self.status = status
        self.headers: Headers = []


_STATUSES = (
    (InvalidRequest, 400, "invalid_value"),
    (UnknownRequest, 404, "not_found"),
    (Aborted, 410, "aborted"),
    (Overloaded, 429, "overloaded"),
    (Disconnected, 499, "disconnected"),  # nginx's status for it: logged, and never sent
    (Unavailable, 503, "unavailable"),
    (Closed, 503, "unavailable"),
    (Timeout, 504, "timeout"),
)


def describe(error: Error, call_id: str = "") -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body. All that a caller learns of a failure comes from here."""
    status, code = _status_and_code(error)
    if status >= 500:
        kind = "server_error"
    elif status == 429:
        kind = "rate_limit_error"
    else:
        kind = "invalid_request_error"
    details = {"message": str(error), "type": kind, "param": error.param, "code": code}
    if is_private(error):
        name = error.code or type(error).__name__  # the code is the type of what was raised
        details["message"] = f"the call {call_id} failed with {name}: the server's log says why"
        details["param"] = None
    return status, {"error": details}


def is_private(error: Error) -> bool:
    """Whether its text is for the log alone. It may hold a password, or another caller's prompt."""
    if isinstance(error, Refused) or error.code == BAD_OUTPUT:
        return False
    engine_raised_it = error.code == type(error).__name__
    return engine_raised_it or _status_and_code(error)[0] == 500


def _status_and_code(error: Error) -> tuple[int, str]:
    if isinstance(error, Refused):
        return error.status, error.code or "bad_request"
    for kind, status, code in _STATUSES:
        if isinstance(error, kind):
            return status, code if error.code in (None, type(error).__name__) else str(error.code)
    return 500, "internal_error"
