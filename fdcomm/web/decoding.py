"""From a request's bytes to its JSON object, or to the reason why it has none."""

from __future__ import annotations

import json
from typing import Any, Iterable

from ..errors import InvalidRequest
from ..limits import KIB, Limits
from ..transport.wire import from_json
from .budget import Share
from .errors import Refused
from .parsing import PIECE_BYTES

VALUE_BYTES = 64  # about what Python spends on a parsed value, beside its text
SHORT_CHARS = KIB  # a body no longer than this has too few values to be worth counting


def read_json(pieces: Iterable[bytes], share: Share, limits: Limits) -> dict[str, Any]:
    """Whatever the Content-Type says, since `curl -d` calls JSON a form."""
    try:
        text = _read_text(pieces, share)
        if len(text) > min(SHORT_CHARS, limits.body_values):
            _make_room_for_parsing(text, share, limits.body_values)
        body = from_json(text)
    except (ValueError, RecursionError) as error:
        message = f"the body is not valid JSON: {error}. Send one object, uncompressed, in UTF-8"
        raise InvalidRequest(message, code="invalid_json") from None
    if not isinstance(body, dict):
        message = f"the body must be a JSON object, not a {type(body).__name__}"
        raise InvalidRequest(message, code="invalid_json")
    return body


def _read_text(pieces: Iterable[bytes], share: Share) -> str:
    data = bytearray()
    for piece in pieces:
        share.grow(len(piece))
        data += piece
    text = data.decode(json.detect_encoding(data), "surrogatepass")  # as json.loads does
    return text.lstrip("\ufeff")  # converting a file can double its BOM


def _make_room_for_parsing(text: str, share: Share, most: int) -> None:
    """Count first: parsing millions of values takes seconds, in which no other thread runs."""
    values = count_values(text, most)
    if values > most:
        reason = f"the body has more than {most} JSON values, which is body_values"
        raise Refused(413, reason, "body_too_large")
    share.grow(values * VALUE_BYTES)
    if not text.isascii() or "\\u" in text:
        # One emoji makes Python spend four bytes on each character of its string, not one.
        share.grow(3 * len(text))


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
