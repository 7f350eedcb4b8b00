"""Every way that a request, or setting one up, can fail."""

from __future__ import annotations

from typing import Any, Callable, Literal, TypeVar

T = TypeVar("T")

LONGEST_TEXT = 2000  # characters: an error must fit in any message
BAD_OUTPUT = "bad_output"  # the code of an EngineError whose message fdcomm wrote


class Error(Exception):
    """The base of all fdcomm's failures. `param` names the field at fault, if one is."""

    # What became of the request, where that is known. It tells whether a retry may run it twice.
    # "lost": its engine died, froze or restarted. "unstarted": it was refused before it ran.
    request_state: Literal["lost", "unstarted"] | None = None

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
    name: kind
    for name, kind in dict(globals()).items()
    if isinstance(kind, type) and issubclass(kind, Error)
}


def engine_lost(message: str) -> Unavailable:
    error = Unavailable(message)
    error.request_state = "lost"
    return error


def bad_output(message: str) -> EngineError:
    """The message must quote no text of the engine's or a caller's, as HTTP callers see it."""
    return EngineError(message, code=BAD_OUTPUT)


def sendable(encode: Callable[..., T], *parts: Any) -> T:
    """What can't be encoded is the caller's fault. That includes 1e999, which parses."""
    try:
        return encode(*parts)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidRequest(f"the request can't be sent: {error}") from None


def as_error(error: BaseException) -> Error:
    """What to tell a caller when the engine's code raises."""
    if not isinstance(error, Error):
        name = type(error).__name__
        return EngineError(f"{name}: {_message_of(error)}", code=name)
    if error.request_state is None:
        return error
    # That was the state of some request which the engine's code made, not of the caller's.
    copy = copy_of(error)
    copy.request_state = None
    return copy


def to_dict(error: BaseException) -> dict[str, Any]:
    """Describe an exception as the nearest type that the other side knows."""
    if not isinstance(error, Error):
        error = as_error(error)
    known_types = [kind for kind in type(error).__mro__ if kind in _TYPES.values()]
    parts = {
        "type": known_types[0].__name__,
        "message": _message_of(error),
        "param": getattr(error, "param", None),  # a subclass may not have called our __init__
        "code": getattr(error, "code", None),
        "fate": error.request_state,  # its name on the wire
    }
    return {name: str(part)[:LONGEST_TEXT] for name, part in parts.items() if part is not None}


def from_dict(parts: dict[str, Any]) -> Error:
    kind = _TYPES.get(parts["type"], Error)
    error = kind(str(parts["message"]), parts.get("param"), parts.get("code"))
    error.request_state = parts.get("fate")
    return error


def copy_of(error: Error) -> Error:
    """A fresh instance: one that is raised again and again grows its traceback for ever."""
    return from_dict(to_dict(error))


def _message_of(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "its message can't be printed"
