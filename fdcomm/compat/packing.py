"""MessagePack, without extension types."""

from __future__ import annotations

import dataclasses
from struct import Struct
from struct import error as StructError
from typing import Any

from ..limits import JSON_DEPTH

DEPTH = JSON_DEPTH + 8  # a user's data, and the lists and dicts of the message around it
KEY_TYPES = (str, int, bytes, float, bool, type(None))

_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True}
_NUMBERS = {0xCA + at: Struct(">" + code) for at, code in enumerate("fdBHIQbhiq")}
# A kind's first byte when a short length is folded into it, how many lengths are short, and its longer forms.
_HEADS: dict[type, tuple[int, int, dict[int, Struct]]] = {
    str: (0xA0, 32, {0xD9: Struct(">B"), 0xDA: Struct(">H"), 0xDB: Struct(">I")}),
    bytes: (0, 0, {0xC4: Struct(">B"), 0xC5: Struct(">H"), 0xC6: Struct(">I")}),
    list: (0x90, 16, {0xDC: Struct(">H"), 0xDD: Struct(">I")}),
    dict: (0x80, 16, {0xDE: Struct(">H"), 0xDF: Struct(">I")}),
}
_SHORT = {
    first + length: (kind, length)
    for kind, (first, count, _) in _HEADS.items()
    for length in range(count)
}
_LONG = {
    code: (kind, layout) for kind, (_, _, forms) in _HEADS.items() for code, layout in forms.items()
}


def simplify(value: Any) -> Any:
    """An array, a tensor or a dataclass as a list or a dict. A named tuple is a list already."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    raise TypeError(f"a {type(value).__name__} can't be sent")


def pack(value: Any) -> bytes:
    out = bytearray()
    _write(out, value, DEPTH)
    return bytes(out)


def _write(out: bytearray, value: Any, depth: int) -> None:
    if depth < 0:
        raise ValueError(f"nested more than {DEPTH} deep")
    if isinstance(value, str):
        data = value.encode(
            errors="replace"
        )  # a lone surrogate would make the reader drop the whole frame
        out += _head(str, len(data)) + data
    elif value is None or isinstance(value, bool):
        out.append(0xC0 if value is None else 0xC2 + value)
    elif isinstance(value, int):
        out += _integer(value)
    elif isinstance(value, float):
        out += b"\xcb" + _NUMBERS[0xCB].pack(value)
    elif isinstance(value, dict):
        out += _head(dict, len(value))
        for key, item in value.items():
            _write(out, key, depth - 1)
            _write(out, item, depth - 1)
    elif isinstance(value, (list, tuple)):
        out += _head(list, len(value))
        for item in value:
            _write(out, item, depth - 1)
    elif isinstance(value, (bytes, bytearray)):
        out += _head(bytes, len(value)) + value
    else:
        _write(out, simplify(value), depth - 1)


def _integer(value: int) -> bytes:
    if -32 <= value < 128:
        return bytes([value & 0xFF])
    for code in range(0xCC, 0xD0) if value > 0 else range(0xD0, 0xD4):
        span = 256 ** _NUMBERS[code].size
        if -span // 2 <= value < span:
            return bytes([code]) + _NUMBERS[code].pack(value)
    raise ValueError("an integer has more than 64 bits")


def _head(kind: type, length: int) -> bytes:
    first, count, forms = _HEADS[kind]
    if length < count:
        return bytes([first + length])
    for code, layout in forms.items():
        if length < 256**layout.size:
            return bytes([code]) + layout.pack(length)
    raise ValueError(f"a {kind.__name__} is too long")


def unpack(data: bytes) -> Any:
    """Raises ValueError. Nothing is allocated on a length's word, so memory follows the size of `data`."""
    try:
        value, end = _read(data, 0, DEPTH)
    except (IndexError, StructError):
        raise ValueError("the MessagePack is cut short") from None
    if end != len(data):
        raise ValueError("bytes follow the MessagePack")
    return value


def _read(data: bytes, at: int, depth: int) -> tuple[Any, int]:
    """The value that starts at `at`, and where it ends."""
    if depth < 0:
        raise ValueError(f"nested more than {DEPTH} deep")
    code, at = data[at], at + 1
    if code in _SHORT:
        kind, length = _SHORT[code]
    elif code < 0x80 or code >= 0xE0:
        return code - 256 * (code >= 0xE0), at
    elif code in _CONSTANTS:
        return _CONSTANTS[code], at
    elif code in _NUMBERS:
        return _NUMBERS[code].unpack_from(data, at)[0], at + _NUMBERS[code].size
    elif code in _LONG:
        kind, layout = _LONG[code]
        (length,), at = layout.unpack_from(data, at), at + layout.size
    else:
        raise ValueError(f"MessagePack type {code:#x} is not supported")
    if length > len(data) - at:
        raise ValueError("the MessagePack is cut short")
    if kind is str or kind is bytes:
        chunk = data[at : at + length]
        return chunk.decode() if kind is str else chunk, at + length
    items = []
    for _ in range(length * 2 if kind is dict else length):
        item, at = _read(data, at, depth - 1)
        items.append(item)
    return paired(items) if kind is dict else items, at


def paired(items: list[Any]) -> dict[Any, Any]:
    """Keys and values in turn, as a dict. Hashing a key that is a container could take any time."""
    keys = items[::2]
    if len(items) % 2 or not set(map(type, keys)).issubset(KEY_TYPES):
        raise ValueError("a key is not a string or a number, or has no value")
    return dict(zip(keys, items[1::2]))
