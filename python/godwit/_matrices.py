"""Arrays as the rows and scales that gemm() and quantize() hand to the library."""

import math
import numbers
from typing import Any, NamedTuple

from ._arrays import DTYPE_CODES, Array, Operand, Place
from ._errors import InvalidError

E4M3 = "float8_e4m3fn"
NO_SCALE, BY_TENSOR, BY_ROW = range(3)  # gw_scaling
_RESULT_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


class Matrix(NamedTuple):
    array: Array
    address: int
    rows: int
    width: int
    stride: int

    def overlaps(self, other: "Matrix") -> bool:
        """Whether the two surely share an element. Views of different columns of one matrix do not."""
        (start, width, step), (other_start, other_width, other_step) = self._bytes(), other._bytes()
        if min(self.rows, other.rows, width, other_width) == 0:
            return False
        if start >= other_start + (other.rows - 1) * other_step + other_width:
            return False
        if other_start >= start + (self.rows - 1) * step + width:
            return False
        distance = (other_start - start) % step
        return step != other_step or distance < width or distance + other_width > step

    def _bytes(self) -> tuple[int, int, int]:
        return self.address, self.width * self.array.itemsize, self.stride * self.array.itemsize


def _row_stride(shape: tuple[int, ...], strides: tuple[int, ...]) -> int | None:
    """None unless rows are contiguous, apart, and all the same distance from the next."""
    width = shape[-1]
    if width > 1 and strides[-1] != 1:
        return None
    stride = expected = None
    for axis in range(len(shape) - 2, -1, -1):
        if shape[axis] == 1:
            continue
        if expected is None:
            stride = strides[axis]
        elif strides[axis] != expected:
            return None
        expected = strides[axis] * shape[axis]
    return width if stride is None else stride if stride >= width else None


def matrix_of(place: Place, name: str, operand: Operand) -> Matrix:
    """The last axis by all the others, copied only if one stride cannot describe them."""
    array, address, shape, strides, _ = operand
    rows, width = math.prod(shape[:-1]), shape[-1]
    stride = _row_stride(shape, strides) if rows and width else width
    if stride is None:
        array, address, *_ = place.operand(name, place.packed(array))
    return Matrix(array, address, rows, width, stride or width)


def element_type(name: str, operand: Operand) -> str:
    found = E4M3 if operand.dtype == "uint8" else operand.dtype
    if found not in DTYPE_CODES:
        raise InvalidError(f"{name} is {found}, but must be float32, float16, bfloat16 or e4m3 (uint8 in NumPy)")
    return found


def dtype_name(name: str, dtype: Any) -> str:
    """Of a result's type, given as NumPy's or PyTorch's, or by name."""
    text = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    text = _RESULT_TYPES.get(text, text)
    if text not in _RESULT_TYPES.values():
        raise InvalidError(f"{name} is {text}, but must be float32, float16 or bfloat16")
    return text


def number(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise InvalidError(f"{name} is a {type(value).__name__}, but must be a number")
    return float(value)


def scales_of(place: Place, name: str, scales: Array, rows: tuple[int, ...]) -> Operand:
    """As contiguous float32: one value, or one for each row, with or without axes of one."""
    found = place.operand(name, scales)
    axes = [length for length in found.shape if length != 1]
    if axes and axes != [length for length in rows if length != 1] and axes != [math.prod(rows)]:
        raise InvalidError(
            f"{name} has the shape {tuple(found.shape)}, but must hold one value, or one for each of {tuple(rows)} rows"
        )
    return found if not axes and found.dtype == "float32" else place.floats(name, found)
