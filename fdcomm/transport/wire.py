"""Messages as bytes: each is one line of JSON. docs/protocol.md is the specification.

JSON is joined by hand where a part is encoded once and may be sent often: a row, and a request.
"""

from __future__ import annotations

import json
import math
from itertools import chain, groupby
from json.encoder import encode_basestring_ascii
from operator import index
from typing import Any, Dict, Iterable

from .. import errors
from ..limits import FRAME_MESSAGES, ID_CHARS, JSON_DEPTH, PIECE_BYTES
from ..messages import Request, is_integer, is_list_of, is_shallow
from ..rows import NO_PARTS, PARTS, Parts, Row, count_outputs, merge

VERSION = 1
MINOR = 1  # in a sync or a status, it says that the sender can join a message that comes in pieces

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON can't hold

_PART_NAMES = {*PARTS, "count"}

Fields = Dict[str, Any]
Shapes = Dict[str, Dict[str, type]]


class BadMessage(ValueError):
    """A frame that is not a message of this protocol."""


# JSON


def _as_list(value: Any) -> Any:
    """Arrays and tensors, without importing their libraries."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} is not JSON")
    return value.tolist()


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


_STRICT: dict[str, Any] = {"separators": (",", ":"), "allow_nan": False, "default": _as_list}
to_json = json.JSONEncoder(**_STRICT).encode
_decoder = json.JSONDecoder(parse_constant=_refuse_constant)
from_json = _decoder.decode
quote = encode_basestring_ascii  # `to_json` for a string, and much cheaper
_to_unescaped_json = json.JSONEncoder(ensure_ascii=False, **_STRICT).encode


# Reading a message

# The fields that a message of each type must have. Others are optional, and unknown ones ignored.
_FROM = {"from": str, "n": int}
UP: Shapes = {
    "submit": {**_FROM, "stream": str, "limit": int, "request": dict},
    "control": {**_FROM, "stream": str, "limit": int, "name": str, "args": dict},
    "attach": {**_FROM, "stream": str, "start": int, "limit": int},
    "sync": {**_FROM, "want": dict},
    "drop": _FROM,
    "bye": _FROM,
}
DOWN: Shapes = {
    "out": {"to": str, "runs": list},
    "status": {
        "to": str,
        "n": int,
        "epoch": str,
        "sent": dict,
        "ended": dict,
        "unknown": list,
        "meta": dict,
    },
    "refuse": {"to": str, "error": dict},
    "ping": {"to": str},
}


def lines_of(frame: bytes) -> list[bytes]:
    """Any beyond the limit stay joined to the last, which then fails to parse."""
    return frame.rstrip(b"\n").split(b"\n", FRAME_MESSAGES - 1)


def decode(line: bytes, shapes: Shapes) -> Fields:
    """Parse a message and check its shape. One of another version is returned unchecked."""
    try:
        text = line.decode().strip(" \t\r\n")
        parsed, end = _decoder.raw_decode(text)  # `from_json` costs a short message half again
        message: Fields = parsed
        if end < len(text):
            raise ValueError("there is more after the JSON")
        if message["v"] != VERSION:
            return message
        for name, kind in shapes[message["type"]].items():
            if type(message[name]) is not kind:
                raise TypeError(f"{name} must be {kind.__name__}")
        if shapes is UP:
            _check_streams(message)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadMessage(f"{type(error).__name__}: {str(error)[:80]!r}") from None
    return message


def _check_streams(message: Fields) -> None:
    want = message.get("want", {})
    if type(want) is not dict:
        raise TypeError("want must be an object")
    names = [message["from"], message.get("stream", ""), *want]
    for field in ("drop", "redo", "attach"):
        keys = message.get(field, [])
        if type(keys) is not list:
            raise TypeError(f"{field} must be a list")
        names += keys
    if not is_list_of(names, str) or max(map(len, names)) > ID_CHARS + 32:
        raise ValueError("a name is too long, or not a string")
    if message.get("start", 0) < 0:
        raise ValueError("start must be 0 or more")
    if want:  # a sync has a pair for each stream, so they are checked all at once
        numbers = list(chain(*want.values()))
        are_pairs = set(map(len, want.values())) == {2} and is_list_of(numbers, int)
        if not are_pairs or min(numbers) < 0 or max(numbers) > 2**63:
            raise ValueError("want holds pairs of integers")


def joins_pieces(message: Fields) -> bool:
    return is_integer(message.get("minor"), MINOR)


def request_id_of(key: str) -> str:
    """A stream's key is `id#number`, so one client can read a request several times at once."""
    return key.rpartition("#")[0]


def pieces_of(frame: bytes) -> list[bytes]:
    """libzmq takes a link for dead unless whole frames keep arriving, so a long one is cut up."""
    return [frame[start : start + PIECE_BYTES] for start in range(0, len(frame), PIECE_BYTES)]


# Messages from a client. Each is a header and a body.


def _body(fields: Fields) -> bytes:
    # Escapes would triple the size of most scripts. Only half a surrogate pair gets one.
    return _to_unescaped_json(fields)[1:-1].encode(errors="backslashreplace")


def submit(request: Request, keep: bool = False, meta: Any = None) -> bytes:
    body: Fields = {"type": "submit", "request": encode_request(request)}
    if keep:
        body["keep"] = True
    if meta is not None:
        body["meta"] = meta
    return _body(body)


def control(name: str, args: Fields) -> bytes:
    return _body({"type": "control", "name": name, "args": args})


def attach(start: int) -> bytes:
    return _body({"type": "attach", "start": start})


def on_stream(body: bytes, key: str, limit: int) -> bytes:
    """Add to a `submit`, a `control` or an `attach` the stream that its outputs are to take."""
    return b'"stream":%b,"limit":%d,%b' % (quote(key).encode(), limit, body)


def sync(want: dict[str, tuple[int, int]], redo: list[str], attach: list[str]) -> bytes:
    return _body({"type": "sync", "want": want, "redo": redo, "attach": attach, "minor": MINOR})


DROP = _body({"type": "drop"})
BYE = _body({"type": "bye"})


def header(name: str, mode: str | None, reply_to: str | None, epoch: str) -> bytes:
    return _body({"v": VERSION, "from": name, "mode": mode, "reply_to": reply_to, "epoch": epoch})


def upward(header: bytes, n: int, dropped: list[str], body: bytes) -> bytes:
    drop = b'"drop":[%b],' % ",".join(map(quote, dropped)).encode() if dropped else b""
    return b'{%b,"n":%d,%b%b}' % (header, n, drop, body)


_REQUEST_DEFAULTS = vars(Request(id=""))


def encode_request(request: Request) -> Fields:
    given = vars(request).items()
    return {name: value for name, value in given if value != _REQUEST_DEFAULTS.get(name)}


def decode_request(request_id: str, fields: Fields) -> Request:
    known = {name: value for name, value in fields.items() if name in _REQUEST_DEFAULTS}
    known["id"] = request_id
    return Request(**known)


# Messages from the engine


def encode(kind: str, fields: Fields) -> bytes:
    return to_json({"v": VERSION, "type": kind, **fields}).encode()


def refuse(to: str, mode: str, error: errors.Error) -> bytes:
    return encode("refuse", {"to": to[:300], "mode": mode, "error": errors.to_dict(error)})


def ping(to: str) -> bytes:
    return encode("ping", {"to": to})


def out(to: str, runs: Iterable[str]) -> bytes:
    return f'{{"v":{VERSION},"type":"out","to":{quote(to)},"runs":[{",".join(runs)}]}}'.encode()


# A row travels as [text, token ids], with an object after those if it has parts.


def encode_row(row: Row, count: int = 1) -> str:
    """Raises whatever a wrong type causes. The result is ASCII, so its length is its size."""
    text, token_ids, parts = row
    ids = ""
    for token in token_ids:  # one or none, as a rule, so a list and a join cost more
        ids += f",{index(token):d}" if ids else f"{index(token):d}"
    if parts:
        return f"[{quote(text)},[{ids}],{_encode_parts(parts, count)}]"
    return f"[{quote(text)},[{ids}]]"


def _encode_parts(given: Parts, count: int) -> str:
    """A `count` among them is left out: each row that an engine gives is one output."""
    parts = {name: given[name] for name in PARTS if name in given}
    for name, value in parts.items():
        kind = PARTS[name].kind
        if not isinstance(value, kind):
            parts[name] = _as_list(value)
        if not isinstance(parts[name], kind):
            raise TypeError(f"{name} must be {kind.__name__}")
    if not (is_shallow(given.get("extra")) and is_shallow(given.get("tool_calls"))):
        raise ValueError(f"extra or tool_calls is nested more than {JSON_DEPTH} deep")
    if "error" in given:
        parts["error"] = errors.to_dict(given["error"])
    if count != 1:
        parts["count"] = count
    try:
        return to_json(parts)
    except ValueError:  # a token may have had no chance at all. It is too rare to look for first
        for name in parts.keys() & {"logprobs", "prompt"}:
            parts[name] = _with_finite_logprobs(parts[name])
        return to_json(parts)


def _with_finite_logprobs(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_finite_logprobs(item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_with_finite_logprobs(item) for item in value]
    if hasattr(value, "tolist"):
        return _with_finite_logprobs(value.tolist())
    return LEAST_LOGPROB if value == -math.inf else value


def decode_parts(fields: Fields) -> Fields:
    known = fields.keys() & _PART_NAMES
    parts = {name: fields[name] for name in known if fields[name] is not None}
    if "count" in parts and not is_integer(parts["count"], 1):
        raise ValueError("count must be 1 or more")
    if "error" in parts:
        parts["error"] = errors.from_dict(parts["error"])
    return parts


def decode_row(encoded: str) -> Row:
    text, token_ids, *parts = from_json(encoded)
    return text, token_ids, decode_parts(parts[0]) if parts else NO_PARTS


def merge_rows(encoded: list[str]) -> list[str]:
    """Aggregate one request's rows. One with a part that a merge would harm stays as it is."""
    merged: list[Row] = []
    for aggregates, group in groupby(map(decode_row, encoded), _aggregates):
        if aggregates:
            merged.append(merge(list(group)))
        else:
            merged.extend(group)
    return [encode_row(row, count_outputs(row)) for row in merged]


def _aggregates(row: Row) -> bool:
    parts = row[2]
    if "usage" in parts and "finish_reason" not in parts:
        return False  # a later usage would take its place
    return all(PARTS[name].aggregates for name in parts)
