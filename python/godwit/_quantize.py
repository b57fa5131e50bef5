"""Conversion of the caller's arrays to FP8."""

import ctypes
import math
import numbers
from typing import Any

from . import _abi
from ._arrays import DTYPE_CODES, Array, Operand, Place, place_of
from ._errors import InvalidError
from ._library import call, core
from ._matrices import BY_ROW, BY_TENSOR, E4M3, dtype_name, matrix_of, scales_of


def _filled(place: Place, shape: tuple[int, ...], value: float) -> Operand:
    scales = place.zeros(shape, "float32")
    scales += value
    return place.operand("scale", scales)


def _static_scales(place: Place, scale: Any, shape: tuple[int, ...]) -> Operand:
    if isinstance(scale, numbers.Real):
        if not 2.0**-126 <= float(scale) < 2.0**127:
            raise InvalidError(f"scale is {scale}, but must be a positive float32 number")
        return _filled(place, shape, float(scale))
    count = math.prod(place.operand("scale", scale).shape)
    if count != math.prod(shape):
        raise InvalidError(f"scale has {count} values, and this granularity needs {math.prod(shape)}")
    if place.is_on_host(scale) and not bool(((scale > 0) & (scale < math.inf)).all()):
        raise InvalidError("scale must hold positive, finite numbers")
    return scales_of(place, "scale", scale, shape[:-1])


def quantize(x: Array, granularity: str = "tensor", *, scale: Any = None) -> tuple[Array, Array]:
    """Returns (values, scale), where x is nearly values * scale. The values are e4m3, which in NumPy is uint8.

    The scale is float32, of shape () for the "tensor" or [..., 1] for each "row". Unless it is given, it is the largest
    finite magnitude over 448, or 1 where that is 0. Values round to the nearest and saturate at 448.
    """
    if granularity not in ("tensor", "row"):
        raise InvalidError(f'granularity is {granularity!r}, but must be "tensor" or "row"')
    place = place_of("x", x)
    given = place.operand("x", x)
    x_type = dtype_name("x", given.dtype)
    matrix = matrix_of(place, "x", given if given.shape else given._replace(shape=(1,), strides=(1,)))
    values = place.empty(given.shape, E4M3)
    shape = (*given.shape[:-1], 1) if granularity == "row" else ()
    if scale is not None:
        scales = _static_scales(place, scale, shape)
    elif matrix.rows and matrix.width:
        scales = place.operand("scale", place.empty(shape, "float32"))
    else:
        scales = _filled(place, shape, 1.0)

    desc = _abi.QuantizeDesc(
        ctypes.sizeof(_abi.QuantizeDesc),
        matrix.rows,
        matrix.width,
        matrix.address,
        place.address(values),
        matrix.stride,
        matrix.width,
        DTYPE_CODES[x_type],
        BY_ROW if granularity == "row" else BY_TENSOR,
        None if scale is None else scales.address,
        scales.address if scale is None else None,
    )
    size = ctypes.c_size_t()
    call(core.gw_quantize_workspace, place.context.address, desc, size)
    _workspace, desc.workspace = place.workspace(size.value)
    desc.workspace_bytes, desc.stream = size.value, place.stream()
    call(core.gw_quantize, place.context.address, desc)
    return values, scales.array if scales.shape == shape else scales.array.reshape(shape)
