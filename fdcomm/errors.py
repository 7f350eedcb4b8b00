"""Every way that a request, or setting one up, can fail."""

from __future__ import annotations

from typing import Any


class Error(Exception):
    """The base of all fdcomm's failures. `param` names the field at fault, if one is."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code


class ConfigError(Error, ValueError):
    """An address, mode, limit or engine that can't be used as given."""


class InvalidRequest(Error):
    """The request is at fault, so sending it again won't help."""


class UnknownRequest(Error):
    """The engine keeps no result under this id."""


class Expired(UnknownRequest):
    """The result was there, but its time ran out or its room was needed."""


class Aborted(Error):
    """Somebody gave the request up before its end."""


class EngineError(Error):
    """The engine's code raised, or produced something that can't be sent."""


class Overloaded(Error):
    """A queue or a cache is at its bound."""


class Timeout(Error):
    """Nothing came within the time allowed."""


class Unavailable(Error):
    """No engine can take the request: none is there, or it died, stalled or is shutting down."""


class Busy(Unavailable):
    """A per-step engine is serving another client."""


class Closed(Error):
    """This Client or Server was closed."""


_TYPES = {
    kind.__name__: kind
    for kind in (
        ConfigError, InvalidRequest, UnknownRequest, Expired, Aborted, EngineError,
        Overloaded, Timeout, Unavailable, Busy, Closed, Error,
    )
}  # fmt: skip
_LONGEST_TEXT = 2000  # characters: an error must fit in any message


def as_error(error: BaseException) -> Error:
    """What to tell a caller when the engine's code raises."""
    return error if isinstance(error, Error) else EngineError(f"{type(error).__name__}: {error}")


def to_dict(error: BaseException) -> dict[str, Any]:
    """Describe an exception as the nearest type that the other side knows."""
    error = as_error(error)
    name = next(kind.__name__ for kind in type(error).__mro__ if kind in _TYPES.values())
    parts = {"type": name, "message": str(error), "param": error.param, "code": error.code}
    return {key: str(part)[:_LONGEST_TEXT] for key, part in parts.items() if part is not None}


def from_dict(parts: dict[str, Any]) -> Error:
    kind = _TYPES.get(parts["type"], Error)
    return kind(str(parts["message"]), parts.get("param"), parts.get("code"))


def copy_of(error: Error) -> Error:
    """A fresh instance: one that is raised again and again grows its traceback for ever."""
    return from_dict(to_dict(error))
