"""Messages as bytes: each is one line of JSON. docs/protocol.md is the specification."""

from __future__ import annotations

import json
from itertools import groupby
from json.encoder import encode_basestring_ascii as quote
from operator import index
from typing import Any, Dict

from .. import errors
from ..limits import FRAME_MESSAGES, ID_CHARS, JSON_DEPTH
from ..messages import Output, Request, is_integer, is_shallow, merge

VERSION = 1

Fields = Dict[str, Any]
Message = Fields


class BadMessage(ValueError):
    """A frame that is not a message of this protocol."""


def _as_list(value: Any) -> Any:
    """Arrays and tensors, without importing their libraries."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} is not JSON")
    return value.tolist()


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not JSON")


to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_as_list).encode
from_json = json.JSONDecoder(parse_constant=_refuse_constant).decode

# The fields that a message of each type must have. Others are optional, and unknown ones ignored.
_SENDER = {"from": str, "n": int}
UP: dict[str, dict[str, type]] = {
    "submit": {**_SENDER, "stream": str, "limit": int, "request": dict},
    "control": {**_SENDER, "stream": str, "limit": int, "name": str, "args": dict},
    "sync": {**_SENDER, "want": dict},
    "drop": _SENDER,
    "bye": _SENDER,
}
DOWN: dict[str, dict[str, type]] = {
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


def encode(kind: str, body: Message) -> bytes:
    return to_json({"v": VERSION, "type": kind, **body}).encode()


def lines_of(frame: bytes) -> list[bytes]:
    """Any beyond the limit stay joined to the last, which then fails to parse."""
    return frame.rstrip(b"\n").split(b"\n", FRAME_MESSAGES - 1)


def decode(frame: bytes, types: dict[str, dict[str, type]]) -> Message:
    """Parse a frame and check its shape. A message of another version is returned unchecked."""
    try:
        message: Message = from_json(frame.decode())
        if message["v"] != VERSION:
            return message
        for name, kind in types[message["type"]].items():
            if type(message[name]) is not kind:
                raise TypeError(f"{name} must be {kind.__name__}")
        if types is UP:
            _check_streams(message)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BadMessage(f"{type(error).__name__}: {str(error)[:80]!r}") from None
    return message


def _check_streams(message: Message) -> None:
    want = message.get("want", {})
    lists = [message.get(name, []) for name in ("drop", "redo", "attach")]
    if type(want) is not dict or any(type(keys) is not list for keys in lists):
        raise TypeError("want must be an object; drop, redo and attach must be lists")
    for keys in ([message["from"], message.get("stream", "")], want, *lists):
        for key in keys:
            if type(key) is not str or len(key) > ID_CHARS + 32:
                raise ValueError("a name is too long, or not a string")
    for position, limit in want.values():
        if not (is_integer(position, 0) and is_integer(limit, 0)):
            raise ValueError("want holds pairs of integers")


def request_id_of(stream: str) -> str:
    """A stream's key is `id#number`, so that one client can read a request several times at once."""
    return stream.rpartition("#")[0]


_REQUEST_DEFAULTS = vars(Request(id=""))


def encode_request(request: Request) -> Message:
    return {
        name: value for name, value in vars(request).items() if value != _REQUEST_DEFAULTS.get(name)
    }


def decode_request(request_id: str, parts: Message) -> Request:
    known = {name: value for name, value in parts.items() if name in _REQUEST_DEFAULTS}
    request = Request(**{**known, "id": request_id})
    request.check()
    return request


# An output travels as a row: [text, token ids], and an object with its other parts if it has any.
_PARTS = {
    "finish_reason": str, "logprobs": list, "reasoning": str, "embedding": list,
    "usage": dict, "prompt": dict, "extra": object,
}  # fmt: skip


def encode_row(output: Output, count: int = 1) -> str:
    """Raises whatever a wrong type causes. The result is ASCII, so its length is its size."""
    # Nearly every row is one bare token, and these paths are several times cheaper than the encoder.
    tokens = output.token_ids
    if len(tokens) == 1 and type(tokens[0]) is int:
        ids = str(tokens[0])
    else:
        ids = ",".join(map(int.__repr__, map(index, tokens))) if len(tokens) else ""
    if (
        output.finish_reason is None and output.logprobs is None and output.reasoning is None
        and output.embedding is None and output.usage is None and output.prompt is None
        and output.extra is None and output.error is None and count == 1
    ):  # fmt: skip
        return f"[{quote(output.text)},[{ids}]]"
    parts: Message = {} if count == 1 else {"count": count}
    for name, kind in _PARTS.items():
        part = getattr(output, name)
        if part is not None:
            parts[name] = part if isinstance(part, kind) else _as_list(part)
            if not isinstance(parts[name], kind):
                raise TypeError(f"{name} must be {kind.__name__}")
    if not is_shallow(output.extra):
        raise ValueError(f"extra is nested more than {JSON_DEPTH} deep")
    if output.error is not None:
        parts["error"] = errors.to_dict(output.error)
    return f"[{quote(output.text)},[{ids}],{to_json(parts)}]"


def decode_row(request_id: str, seq: int, row: list[Any]) -> Output:
    output = Output(request_id, row[0], row[1])
    output.seq = seq
    if len(row) > 2:
        for name, part in row[2].items():
            if name == "error":
                output.error = errors.from_dict(part)
            elif name in _PARTS or name == "count":
                setattr(output, name, part)
    return output


def merge_rows(rows: list[str]) -> list[str]:
    """Aggregate one request's rows. One with a part that can't be joined stays as it is."""
    merged: list[str] = []
    outputs = [decode_row("", 0, from_json(row)) for row in rows]
    for joinable, group in groupby(outputs, _is_joinable):
        for output in [merge(list(group))] if joinable else group:
            merged.append(encode_row(output, output.count))
    return merged


def _is_joinable(output: Output) -> bool:
    alone = (output.extra, output.embedding, output.error, output.prompt)
    return all(part is None for part in alone) and (
        output.usage is None or output.finish_reason is not None
    )


def encode_out(quoted_name: str, runs: list[str]) -> bytes:
    """Rows are encoded once, as they enter the cache; a message only strings them together."""
    return f'{{"v":{VERSION},"type":"out","to":{quoted_name},"runs":[{",".join(runs)}]}}'.encode()
