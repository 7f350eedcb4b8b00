"""A NumPy array, without NumPy."""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from typing import Any

_CODES = dict(
    zip(["b1", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"], "?bBhHiIqQefd")
)


@dataclass
class Array:
    """`numpy.ndarray(a.shape, a.dtype, a.buffer, 0, a.strides)` is the real thing, with no copy."""

    dtype: str  # byte order, kind and size, as in "<f4"
    shape: tuple[int, ...]
    buffer: bytes | bytearray
    strides: tuple[int, ...] | None = None  # in bytes; None for rows in order

    def __post_init__(self) -> None:
        if type(self.dtype) is not str:  # and not printed, as a pickle can make that take any time
            raise ValueError("an array's dtype must be a string")
        if self.dtype[:1] not in "<>|" or self.dtype[1:] not in _CODES:
            raise ValueError(f"arrays of dtype {self.dtype!r:.40} are refused")
        strides = self.shape if self.strides is None else self.strides
        if not (_are_sizes(self.shape) and _are_sizes(strides) and len(strides) == len(self.shape)):
            raise ValueError("an array's shape and strides must be sizes, one for each axis")
        if (
            type(self.buffer) not in (bytes, bytearray)
            or len(self.buffer) != math.prod(self.shape) * self.itemsize
        ):
            raise ValueError("an array's buffer doesn't match its shape")
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides or ()))
        if self.buffer and last + self.itemsize > len(self.buffer):
            raise ValueError("an array's strides reach past its buffer")

    @classmethod
    def of(cls, array: Any) -> Array:
        """From anything that has NumPy's array interface and `tobytes`."""
        interface = array.__array_interface__
        return cls(interface["typestr"], tuple(interface["shape"]), array.tobytes())

    @property
    def itemsize(self) -> int:
        return int(self.dtype[2:])

    def transposed(self, axes: tuple[int, ...]) -> Array:
        if not _are_sizes(axes) or sorted(axes) != list(range(len(self.shape))):
            raise ValueError("an array's axes don't match its shape")
        shape, strides = (
            tuple(sizes[axis] for axis in axes) for sizes in (self.shape, self._strides())
        )
        return Array(self.dtype, shape, self.buffer, strides)

    def tolist(self) -> Any:
        item = struct.Struct(self.dtype[0].replace("|", "<") + _CODES[self.dtype[1:]])
        strides = self._strides()

        def part(axis: int, at: int) -> Any:
            if axis == len(self.shape):
                return item.unpack_from(self.buffer, at)[0]
            return [part(axis + 1, at + index * strides[axis]) for index in range(self.shape[axis])]

        return part(0, 0)

    def _strides(self) -> tuple[int, ...]:
        in_order = (
            math.prod(self.shape[axis + 1 :]) * self.itemsize for axis in range(len(self.shape))
        )
        return self.strides or tuple(in_order)


def _are_sizes(sizes: Any) -> bool:
    return (
        type(sizes) is tuple
        and len(sizes) <= 32
        and all(type(size) is int and size >= 0 for size in sizes)
    )
