"""MessagePack, without extension types."""

from __future__ import annotations

import dataclasses
from struct import Struct
from struct import error as StructError
from typing import Any, NamedTuple

from ..limits import JSON_DEPTH

DEPTH = JSON_DEPTH + 8  # a user's data, and the lists and dicts of the message around it
KEY_TYPES = {str, int, bytes, float, bool, type(None)}

# A value's first byte, its code, says what follows.
_NIL = 0xC0
_FALSE = 0xC2
_TRUE = 0xC3
_DOUBLE = 0xCB
_UNSIGNED = range(0xCC, 0xD0)
_SIGNED = range(0xD0, 0xD4)
_SMALL = {value & 0xFF: value for value in range(-32, 128)}  # such an integer is its own code
_CONSTANTS = {_NIL: None, _FALSE: False, _TRUE: True, **_SMALL}
_NUMBERS = {code: Struct(">" + letter) for code, letter in enumerate("fdBHIQbhiq", 0xCA)}


class _Codes(NamedTuple):
    """The codes of a kind that has a length."""

    short: range  # these hold the length themselves: the first stands for 0, the next for 1...
    long: dict[int, Struct]  # these are followed by it


_BYTE = Struct(">B")
_SHORT = Struct(">H")
_LONG = Struct(">I")
_CODES: dict[type, _Codes] = {
    str: _Codes(range(0xA0, 0xC0), {0xD9: _BYTE, 0xDA: _SHORT, 0xDB: _LONG}),
    bytes: _Codes(range(0), {0xC4: _BYTE, 0xC5: _SHORT, 0xC6: _LONG}),
    list: _Codes(range(0x90, 0xA0), {0xDC: _SHORT, 0xDD: _LONG}),
    dict: _Codes(range(0x80, 0x90), {0xDE: _SHORT, 0xDF: _LONG}),
}
_KIND_AND_LENGTH = {
    code: (kind, length)
    for kind, codes in _CODES.items()
    for length, code in enumerate(codes.short)
}
_KIND_AND_LAYOUT = {
    code: (kind, layout) for kind, codes in _CODES.items() for code, layout in codes.long.items()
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


def pack_list(packed: list[bytes]) -> bytes:
    """A list of values that are packed already."""
    return _head(list, len(packed)) + b"".join(packed)


def _write(out: bytearray, value: Any, depth: int) -> None:
    if depth < 0:
        raise ValueError(f"nested more than {DEPTH} deep")
    if isinstance(value, str):
        # A lone surrogate would make the reader drop the whole frame.
        data = value.encode(errors="replace")
        out += _head(str, len(data)) + data
    elif value is None:
        out.append(_NIL)
    elif isinstance(value, bool):
        out.append(_TRUE if value else _FALSE)
    elif isinstance(value, int):
        out += _integer(value)
    elif isinstance(value, float):
        out.append(_DOUBLE)
        out += _NUMBERS[_DOUBLE].pack(value)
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
    for code in _UNSIGNED if value > 0 else _SIGNED:
        span = 256 ** _NUMBERS[code].size
        if -span // 2 <= value < span:
            return bytes([code]) + _NUMBERS[code].pack(value)
    raise ValueError("an integer has more than 64 bits")


def _head(kind: type, length: int) -> bytes:
    short, long = _CODES[kind]
    if length < len(short):
        return bytes([short[length]])
    for code, layout in long.items():
        if length < 256**layout.size:
            return bytes([code]) + layout.pack(length)
    raise ValueError(f"a {kind.__name__} is too long")


def unpack(data: bytes) -> Any:
    """Raises ValueError. No stated length is trusted, so memory follows the size of `data`."""
    try:
        [value], end = _read(data, 0, 1, DEPTH)
    except (IndexError, StructError):
        raise ValueError("the MessagePack is cut short") from None
    if end != len(data):
        raise ValueError("the MessagePack is cut short, or bytes follow it")
    return value


def _read(data: bytes, at: int, count: int, depth: int) -> tuple[list[Any], int]:
    """The `count` values that start at `at`, and where they end. Only a container costs a call."""
    if depth < 0 and count:
        raise ValueError(f"nested more than {DEPTH} deep")
    values: list[Any] = []
    for _ in range(count):
        code = data[at]
        at += 1
        if code in _KIND_AND_LENGTH:
            kind, length = _KIND_AND_LENGTH[code]
        elif code in _CONSTANTS:
            values.append(_CONSTANTS[code])
            continue
        elif code in _NUMBERS:
            layout = _NUMBERS[code]
            values += layout.unpack_from(data, at)
            at += layout.size
            continue
        elif code in _KIND_AND_LAYOUT:
            kind, layout = _KIND_AND_LAYOUT[code]
            [length] = layout.unpack_from(data, at)
            at += layout.size
        else:
            raise ValueError(f"MessagePack type {code:#x} is not supported")

        if kind is str or kind is bytes:  # a false length leaves `at` past the end
            chunk = data[at : at + length]
            values.append(chunk.decode() if kind is str else chunk)
            at += length
        else:
            items, at = _read(data, at, length * 2 if kind is dict else length, depth - 1)
            values.append(paired(items) if kind is dict else items)
    return values, at


def paired(items: list[Any]) -> dict[Any, Any]:
    """Keys and values in turn, as a dict. No key may be a container: hashing one can take hours."""
    keys = items[::2]
    if len(items) % 2 or not KEY_TYPES.issuperset(map(type, keys)):
        raise ValueError("a key is not a string or a number, or has no value")
    return dict(zip(keys, items[1::2]))
