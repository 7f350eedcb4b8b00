"""From a request's bytes to its JSON object, or to the reason why it has none."""

from __future__ import annotations

import json
from functools import partial
from typing import Any, Iterable, Mapping

from ..errors import InvalidRequest
from ..limits import KIB, Limits
from ..transport.wire import from_json
from .budget import Share
from .call import Json
from .errors import Refused

PIECE_BYTES = 64 * KIB  # read, or searched, at a time
VALUE_BYTES = 64  # about what Python spends on a parsed value, beside its text
SHORT_CHARS = KIB  # a body no longer than this has too few values to be worth counting
SHOWN_CHARS = 20  # of a body, from where it stops being JSON

_KINDS: dict[type, str] = {list: "a list", str: "a string (was it encoded twice?)"}


def content_length(header: str) -> int:
    if not (header.isascii() and header.isdigit() and len(header) <= 30):
        raise Refused(400, "Content-Length must be one decimal number")
    return int(header)


def check_size(size: int, limits: Limits) -> None:
    if size > limits.body_bytes:
        raise Refused(413, f"the body exceeds {limits.body_bytes} bytes", "body_too_large")


def read_json(
    pieces: Iterable[bytes], headers: Mapping[str, str], share: Share, limits: Limits
) -> Json:
    """Whatever the Content-Type says, since `curl -d` calls JSON a form."""
    data = bytearray()
    for piece in pieces:
        share.grow(len(piece))
        data += piece
    decoder: Any = partial(_Decoder, data, share, limits.body_values)
    try:
        body = json.loads(data, cls=decoder)
    except (ValueError, RecursionError) as error:
        reason = _cause(error, headers)
        raise InvalidRequest(f"the body is not valid JSON: {reason}", code="invalid_json") from None
    if not isinstance(body, dict):
        kind = _KINDS.get(type(body), "a single value")
        raise InvalidRequest(f"the body must be a JSON object, not {kind}", code="invalid_json")
    return body


class _Decoder:
    """Counts the values first: parsing millions takes seconds, in which no other thread runs."""

    def __init__(self, data: bytearray, share: Share, most_values: int) -> None:
        self._data = data
        self._share = share
        self._most_values = most_values

    def decode(self, text: str) -> Any:
        self._data.clear()  # or a body that waits for room below would be held twice
        if len(text) > min(SHORT_CHARS, self._most_values):
            self._make_room_for_values(text)
        return from_json(text.lstrip("\ufeff"))  # converting a file can double its BOM

    def _make_room_for_values(self, text: str) -> None:
        values = count_values(text, self._most_values)
        if values > self._most_values:
            reason = f"the body has more than {self._most_values} JSON values, which is body_values"
            raise Refused(413, reason, "body_too_large")
        self._share.grow(values * VALUE_BYTES)


def count_values(text: str, most: int) -> int:
    """The values in a JSON text, or any number above `most`. An empty list or object counts twice.

    Each value but the outermost follows a comma or an opening bracket that is outside a string.
    """
    values = 1
    in_string = False
    carried = ""
    for start in range(0, len(text), PIECE_BYTES):
        piece = carried + text[start : start + PIECE_BYTES]
        piece = piece.replace("\\\\", "").replace('\\"', "")
        carried = "\\" if piece.endswith("\\") else ""  # it escapes the next piece's first letter
        parts = piece.split('"')
        first_outside = 1 if in_string else 0
        outside = "".join(parts[first_outside::2])
        values += outside.count(",") + outside.count("[") + outside.count("{")
        if values > most:
            break
        if len(parts) % 2 == 0:  # an odd number of quotes
            in_string = not in_string
    return values


def _cause(error: Exception, headers: Mapping[str, str]) -> str:
    """Why a body failed to parse, in terms of what its sender did."""
    if isinstance(error, json.JSONDecodeError) and not error.doc:
        return "it is empty"
    if headers.get("content-encoding", "").lower() not in ("", "identity"):
        return "it has a Content-Encoding, and compressed bodies are not read"
    if headers.get("content-type", "").lower().startswith("multipart/"):
        return "it is a multipart form"
    if isinstance(error, RecursionError):
        return "it is nested too deeply"
    if isinstance(error, UnicodeDecodeError):
        return f"it is not {error.encoding} text ({error.reason} at byte {error.start}): send UTF-8"
    if isinstance(error, json.JSONDecodeError):
        found = error.doc[error.pos : error.pos + SHOWN_CHARS]
        return f"{error}, where it has {found!r}" if found else f"{error}, where it ends"
    return str(error)
