"""Pickles as data. A pickle is a program for a stack machine; this machine can only build values.

`pickle.Unpickler` with a strict `find_class` is not enough: ten bytes can make it allocate
gigabytes, and a few hundred can make it hash a tuple for hours.
"""

from __future__ import annotations

import math
import pickle as op
import sys
from dataclasses import dataclass
from struct import Struct
from struct import error as StructError
from typing import Any, Callable, Iterable, Iterator, Sequence

from .arrays import Array
from .packing import DEPTH, KEY_TYPES, paired, simplify

# A pickle can mention one part many times. Written out in full, it may grow this much and no more.
GROWTH = 256
LARGEST = 2**27  # items and characters, or twice the pickle's own size if that is more
LONGEST_KEY = 4096  # bytes; two bytes of a pickle can have a key compared again

_B, _H, _I, _Q = (Struct("<" + code) for code in "BHIQ")
_ARGUMENTS = {
    op.PROTO: _B, op.FRAME: _Q, op.BININT1: _B, op.BININT2: _H, op.BININT: Struct("<i"), op.BINFLOAT: Struct(">d"),
    op.BINPUT: _B, op.LONG_BINPUT: _I, op.BINGET: _B, op.LONG_BINGET: _I,
    op.SHORT_BINUNICODE: _B, op.BINUNICODE: _I, op.SHORT_BINBYTES: _B, op.BINBYTES: _I, op.BYTEARRAY8: _Q, op.LONG1: _B,
}  # fmt: skip
_NUMBERS = {op.BININT1, op.BININT2, op.BININT, op.BINFLOAT}
_CONSTANTS = {op.NONE: None, op.NEWTRUE: True, op.NEWFALSE: False, op.EMPTY_TUPLE: ()}
_EMPTY = {op.EMPTY_LIST: list, op.EMPTY_SET: list, op.EMPTY_DICT: dict}
# How many values an instruction takes off the stack. None is all since the last mark.
_TAKES = {
    op.APPEND: 1, op.APPENDS: None, op.ADDITEMS: None, op.SETITEM: 2, op.SETITEMS: None,
    op.TUPLE1: 1, op.TUPLE2: 2, op.TUPLE3: 3, op.TUPLE: None,
    op.STACK_GLOBAL: 2, op.REDUCE: 2, op.NEWOBJ: 2, op.BUILD: 1,
}  # fmt: skip


def _text(chunk: bytes) -> str:
    return chunk.decode(errors="surrogatepass")


def _long(chunk: bytes) -> int:
    if len(chunk) > 9:
        raise ValueError("an integer has more than 64 bits")
    return int.from_bytes(chunk, "little", signed=True)


_SIZED: dict[bytes, Callable[[bytes], Any]] = {
    op.SHORT_BINUNICODE: _text, op.BINUNICODE: _text, op.SHORT_BINBYTES: bytes, op.BINBYTES: bytes,
    op.BYTEARRAY8: bytearray, op.LONG1: _long,
}  # fmt: skip


@dataclass
class _Dtype:
    code: str
    order: str = "|"

    def __str__(self) -> str:
        if type(self.code) is not str or type(self.order) is not str:
            raise ValueError("a dtype is malformed")
        return self.order[:2] + self.code[:16]


def _array(buffer: Any, dtype: _Dtype, shape: Any, order: str = "C", axes: Any = None) -> Array:
    array = Array(_Dtype.__str__(dtype), shape, buffer)
    if order == "F":
        array.shape, axes = shape[::-1], tuple(reversed(range(len(shape))))
    return array if axes is None else array.transposed(axes)


def _empty() -> dict[str, Any]:
    """Not `dict` itself, which would hash and copy whatever the pickle passed to it."""
    return {}


# What each name that FastDeploy sends is read as. Named tuples become lists, and dataclasses dicts.
_STAND_INS: dict[str, Callable[..., Any]] = {
    "fastdeploy.worker.output.LogprobsLists": lambda ids, logprobs, ranks: [ids, logprobs, ranks],
    "fastdeploy.worker.output.LogprobsTensors": lambda ids, logprobs, ranks: [ids, logprobs, ranks],
    "fastdeploy.worker.output.Logprob": _empty,
    "fastdeploy.engine.request.ImagePosition": _empty,
    "numpy.dtype": lambda code, align=False, copy=False: _Dtype(code),
    "numpy.ndarray": lambda shape, dtype, buffer, offset, strides: Array(
        dtype, shape, buffer, strides
    ),
    "numpy.core.numeric._frombuffer": _array,
    "numpy.core.multiarray._reconstruct": lambda kind, shape, code: Array("|u1", (0,), b""),
    "numpy.core.multiarray.scalar": lambda dtype, buffer: _array(buffer, dtype, ()).tolist(),
}


def loads(data: bytes, buffers: Sequence[bytes] = ()) -> Any:
    """Raises ValueError, naming the class or the instruction that is refused."""
    size = len(data) + sum(map(len, buffers))
    try:
        value = _run(data, map(bytearray, buffers))
    except (LookupError, TypeError, AttributeError, StopIteration, StructError) as error:
        raise ValueError(f"the pickle is malformed ({type(error).__name__})") from None
    if _measure(value, DEPTH, {})[0] > min(GROWTH * size, max(LARGEST, 2 * size)):
        raise ValueError("the pickle claims to hold far more than its size")
    return value


def _run(data: bytes, buffers: Iterator[bytearray]) -> Any:
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[int, Any] = {}
    at = number = 0
    while True:
        code, at = data[at : at + 1], at + 1
        if code in _ARGUMENTS:
            (number,), at = _ARGUMENTS[code].unpack_from(data, at), at + _ARGUMENTS[code].size
        if code == op.MEMOIZE:
            memo[len(memo)] = stack[-1]
        elif code in _SIZED:  # a length that lies leaves `at` past the end, where there is no STOP
            stack.append(_SIZED[code](data[at : at + number]))
            at += number
        elif code in _NUMBERS or code in _CONSTANTS:
            stack.append(_CONSTANTS.get(code, number))
        elif code in (op.BINGET, op.LONG_BINGET):
            stack.append(memo[number])
        elif code in _EMPTY:
            stack.append(_EMPTY[code]())
        elif code == op.MARK:
            marks.append(len(stack))
        elif code in _TAKES:
            count = _TAKES[code]
            start = marks.pop() if count is None else len(stack) - count
            taken, stack[start:] = stack[start:], []
            _apply(code, taken, stack)
        elif code in (op.BINPUT, op.LONG_BINPUT):
            memo[number] = stack[-1]
        elif code == op.GLOBAL:
            end = data.index(b"\n", data.index(b"\n", at) + 1)
            stack.append(_stand_in(*_text(data[at:end]).split("\n")))
            at = end + 1
        elif code == op.NEXT_BUFFER:
            stack.append(next(buffers))
        elif code == op.STOP:
            return stack.pop()
        elif code not in (op.PROTO, op.FRAME, op.READONLY_BUFFER):
            raise ValueError(
                f"the pickle instruction {code!r} is refused" if code else "the pickle is cut short"
            )


def _apply(code: bytes, taken: list[Any], stack: list[Any]) -> None:
    if code in (op.SETITEM, op.SETITEMS):
        if max(map(sys.getsizeof, taken[::2]), default=0) > LONGEST_KEY:
            raise ValueError("a key is too long")
        dict.update(stack[-1], paired(taken))
    elif code in (op.APPEND, op.APPENDS, op.ADDITEMS):
        list.extend(stack[-1], taken)
    elif code == op.STACK_GLOBAL:
        stack.append(_stand_in(*taken))
    elif code in (op.REDUCE, op.NEWOBJ):
        stand_in, arguments = taken  # nothing else on the stack can be called
        stack.append(stand_in(*arguments[:6]))
    elif code == op.BUILD:
        _set_state(stack[-1], taken[0])
    else:
        stack.append(tuple(taken))


def _stand_in(module: str, name: str) -> Callable[..., Any]:
    dotted = ".".join([module[:100], name[:100]])
    stand_in = _STAND_INS.get(dotted.replace("numpy._core.", "numpy.core."))
    if stand_in is None:
        raise ValueError(f"the pickle names {dotted!r}, which is refused")
    return stand_in


def _set_state(target: Any, state: Any) -> None:
    if type(target) is _Dtype:
        target.order = state[1]
    elif type(target) is Array:
        _, shape, dtype, is_fortran, buffer = state
        vars(target).update(vars(_array(buffer, dtype, shape, "F" if is_fortran else "C")))
    elif type(state) is dict and len(state) <= 16:
        dict.update(target, state)
    else:
        raise ValueError("the pickle gives an object a state that is refused")


def _measure(value: Any, depth: int, known: dict[int, tuple[int, int]]) -> tuple[int, int]:
    """A value's size when it is written out in full, and its height. Each container is visited once."""
    kind = type(value)
    if kind in (str, bytes, bytearray):
        return 1 + len(value), 0
    if kind in KEY_TYPES:
        return 1, 0
    if kind is Array:  # an axis of length 0 makes the others free
        return math.prod(size or 1 for size in value.shape), 0
    if kind not in (list, tuple, dict):
        raise ValueError("the pickle holds a class where data should be")
    if id(value) not in known and depth > 0:
        parts = [
            _measure(item, depth - 1, known)
            for item in ([*value, *value.values()] if kind is dict else value)
        ]
        sizes, heights = zip((1, 0), *parts)
        known[id(value)] = sum(sizes), 1 + max(heights)
    if id(value) not in known or known[id(value)][1] > depth:
        raise ValueError(f"nested more than {DEPTH} deep")
    return known[id(value)]


def dumps(value: Any, buffers: list[bytes] | None = None) -> bytes:
    """A pickle of built-in types and arrays. Given `buffers`, the arrays' bytes go there, out of band."""
    return (
        op.PROTO + (b"\4" if buffers is None else b"\5") + _write(value, buffers, DEPTH) + op.STOP
    )


def _write(value: Any, buffers: list[bytes] | None, depth: int) -> bytes:
    def marked(items: Iterable[Any]) -> bytes:
        return op.MARK + b"".join([_write(item, buffers, depth - 1) for item in items])

    if depth < 0:
        raise ValueError(f"nested more than {DEPTH} deep")
    if type(value) in KEY_TYPES:
        return op.dumps(value, 3)[2:-1]  # without its PROTO and STOP
    if isinstance(value, dict):
        return op.EMPTY_DICT + marked(part for pair in value.items() for part in pair) + op.SETITEMS
    if isinstance(value, (list, tuple)):
        return (
            marked(value) + op.TUPLE
            if isinstance(value, tuple)
            else op.EMPTY_LIST + marked(value) + op.APPENDS
        )
    if not isinstance(value, Array):
        is_array = hasattr(value, "__array_interface__") and value.shape != ()
        return _write(Array.of(value) if is_array else simplify(value), buffers, depth - 1)
    if buffers is not None:
        buffers.append(bytes(value.buffer))
    buffer = _write(bytes(value.buffer), None, 0) if buffers is None else op.NEXT_BUFFER
    # The constructor has one name in NumPy 1 and 2, which NumPy's own helpers don't.
    arguments = (
        marked([value.shape, value.dtype]) + buffer + marked([0, value.strides])[1:] + op.TUPLE
    )
    return op.GLOBAL + b"numpy\nndarray\n" + arguments + op.REDUCE
