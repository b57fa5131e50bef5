"""Turns the arguments of attention() into a gw_attention_desc. The library checks that their shapes agree."""

import ctypes
import functools
import operator
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import _abi
from ._arrays import DTYPE_CODES, Array, Operand, Place, place_of
from ._errors import InvalidError, UnsupportedError
from ._library import core

PLACEHOLDER = 256  # GW_PLACEHOLDER
FLOAT_TYPES = ("float32", "float16", "bfloat16")
_CORNERS = {"top_left": 0, "bottom_right": 1}
_INT32_MAX = 2**31 - 1

# One call fills a whole gw_view, where ctypes would take nine.
_pack_view = struct.Struct("P8q").pack_into
_VIEWS = {name: getattr(_abi.AttentionDesc, name).offset for name in ("q", "k", "v", "out", "bias", "mask", "lse")}


@functools.cache
def _defaults() -> bytes:
    desc = _abi.AttentionDesc()
    core.gw_attention_desc_init(desc, ctypes.sizeof(desc))
    return bytes(desc)


def _whole_number(name: str, value: Any) -> int:
    try:
        return max(-(2**62), min(operator.index(value), 2**62))
    except TypeError:
        raise InvalidError(f"{name} is {value!r}, but must be a whole number") from None


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        raise InvalidError(f"{name} is {value!r}, but must be a number") from None


def _corner(name: str, value: object) -> int:
    if not isinstance(value, str) or value not in _CORNERS:
        raise InvalidError(f'{name} is {value!r}, but must be None, "top_left" or "bottom_right"')
    return _CORNERS[value]


def checked_operand(place: Place, name: str, array: Array) -> Operand:
    operand = place.operand(name, array)
    if place.wants_gradient(array):
        raise UnsupportedError(
            f"{name} requires a gradient, and attention has no backward pass: use torch.no_grad(), or detach it"
        )
    return operand


def heads_operand(place: Place, name: str, array: Array) -> Operand:
    """[B, S, H, D] or [T, H, D], copied only if its channels are not contiguous."""
    operand = checked_operand(place, name, array)
    if len(operand.shape) not in (3, 4):
        raise InvalidError(f"{name} has the shape {tuple(operand.shape)}, but must be [B, S, H, D], or [T, H, D]")
    if operand.dtype not in FLOAT_TYPES:
        raise InvalidError(f"{name} is {operand.dtype}, but must be float32, float16 or bfloat16")
    if operand.strides[-1] != 1 and operand.shape[-1] > 1:
        return place.operand(name, place.packed(array))
    return operand


def lse_axes(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, ...]:
    """The shape and strides of a gw_view of [B, H, S] or [T, H]."""
    if len(shape) == 2:
        return (1, *shape, 1, 0, *strides, 1)
    return (shape[0], shape[2], shape[1], 1, strides[0], strides[2], strides[1], 1)


class AttentionCall:
    """A descriptor, and the arrays that it points into. Without `allocates`, it only suits the selector."""

    __slots__ = ("_allocates", "_held", "_q", "_sequences", "allocations", "desc", "place", "results")

    def __init__(self, arguments: Mapping[str, Any], allocates: bool) -> None:
        self.place = place_of("q", arguments["q"])
        self.desc = _abi.AttentionDesc.from_buffer_copy(_defaults())
        self.results: list[Array] = []
        self.allocations: list[tuple[str, tuple[int, ...], str]] = []  # each new result's field, shape and type
        self._allocates = allocates
        self._held: list[Array] = []
        self._q, k, v = self._set_operands(arguments)
        self._sequences = self._set_sides(arguments, k)
        self._set_scores(arguments)
        self._set_positions(arguments)
        self._set_results(arguments, v)

    def _set_view(self, name: str, operand: Operand) -> None:
        array, address, shape, strides, _ = operand
        self._held.append(array)
        if len(shape) < 4:
            missing = 4 - len(shape)
            shape, strides = (1,) * missing + tuple(shape), (0,) * missing + strides
        _pack_view(self.desc, _VIEWS[name], address or PLACEHOLDER, *shape, *strides)

    def _set_operands(self, arguments: Mapping[str, Any]) -> list[Operand]:
        q, k, v = operands = [heads_operand(self.place, name, arguments[name]) for name in "qkv"]
        if not q.dtype == k.dtype == v.dtype:
            raise InvalidError(f"q is {q.dtype}, k {k.dtype} and v {v.dtype}, but they must have one type")
        self._set_view("q", q)
        self._set_view("k", k)
        self._set_view("v", v)
        self.desc.dtype = DTYPE_CODES[q.dtype]
        if (kernel := arguments["kernel"]) is not None:
            self.desc.kernel = str(kernel).replace("\0", "?").encode(errors="replace")
        return operands

    def _small_array(self, name: str, values: Any, dtype: str, *shapes: tuple[int | None, ...]) -> Operand:
        """Contiguous int32 or float32, in one of the shapes, where None stands for any extent."""
        if isinstance(values, list | tuple | range):
            values = self._from_list(name, values, dtype)
        operand = checked_operand(self.place, name, values)
        if "float" not in operand.dtype if dtype == "float32" else "int" not in operand.dtype:
            raise InvalidError(f"{name} is {operand.dtype}, but must be {dtype}")
        if not any(
            len(shape) == len(operand.shape) and all(a in (None, b) for a, b in zip(shape, operand.shape, strict=True))
            for shape in shapes
        ):
            wanted = " or ".join(str(shape).replace("None", "any") for shape in shapes)
            raise InvalidError(f"{name} has the shape {tuple(operand.shape)}, but must have {wanted}")
        if operand.dtype != dtype or operand.strides != (1,):
            values = operand.array.clip(-_INT32_MAX, _INT32_MAX) if operand.dtype == "int64" else operand.array
            operand = self.place.operand(name, self.place.packed(values, dtype))
        self._held.append(operand.array)
        return operand

    def _from_list(self, name: str, values: Sequence[Any], dtype: str) -> Array:
        try:
            array = np.asarray(values, dtype if dtype == "float32" or not values else None)
            return self.place.from_numpy(array)
        except (TypeError, ValueError, OverflowError):
            raise InvalidError(f"{name} is not a list of numbers that {dtype} can hold") from None

    def _integers(self, name: str, values: Any, count: int) -> int:
        return self._small_array(name, values, "int32", (count,)).address

    def _set_offsets(self, q_offsets: Any, kv_offsets: Any) -> int:
        """Returns the number of sequences."""
        name, first = ("cu_seqlens_q", q_offsets) if q_offsets is not None else ("cu_seqlens_k", kv_offsets)
        offsets = self._small_array(name, first, "int32", (None,))
        if offsets.shape[0] == 0:
            raise InvalidError(f"{name} is empty, but needs one more entry than there are sequences")
        if q_offsets is not None:
            self.desc.q_offsets = offsets.address
        if kv_offsets is first:
            self.desc.kv_offsets = offsets.address
        elif kv_offsets is not None:
            self.desc.kv_offsets = self._integers("cu_seqlens_k", kv_offsets, offsets.shape[0])
        self.desc.sequences = offsets.shape[0] - 1
        return offsets.shape[0] - 1

    def _set_sides(self, arguments: Mapping[str, Any], k: Operand) -> int:
        """Returns the number of sequences."""
        desc, q = self.desc, self._q
        q_offsets, kv_offsets = arguments["cu_seqlens_q"], arguments["cu_seqlens_k"]
        for name, operand, offsets in (("q", q, q_offsets), ("k", k, kv_offsets)):
            if (len(operand.shape) == 3) != (offsets is not None):
                raise InvalidError(
                    f"{name} has the shape {tuple(operand.shape)}, but must be [T, H, D] with cu_seqlens_{name}, and "
                    "[B, S, H, D] without"
                )
        sequences = q.shape[0] if q_offsets is None and kv_offsets is None else self._set_offsets(q_offsets, kv_offsets)
        if (q_lens := arguments["q_lens"]) is not None:
            desc.q_lengths = self._integers("q_lens", q_lens, sequences)
        if (kv_lens := arguments["kv_lens"]) is not None:
            desc.kv_lengths = desc.q_lengths if kv_lens is q_lens else self._integers("kv_lens", kv_lens, sequences)
        if (pages := arguments["page_table"]) is not None:
            table = self._small_array("page_table", pages, "int32", (sequences, None))
            desc.page_table = _abi.IndexTable(table.address or PLACEHOLDER, sequences, table.shape[1], table.shape[1])
        if (beams := arguments["beam_table"]) is not None:
            table = self._small_array("beam_table", beams, "int32", (None, None, None))
            inputs, desc.beams, keys = table.shape
            desc.beam_table = _abi.IndexTable(table.address or PLACEHOLDER, inputs * desc.beams, keys, keys)
        return sequences

    def _score_table(self, name: str, array: Array) -> Operand:
        operand = checked_operand(self.place, name, array)
        if len(operand.shape) > 4:
            raise InvalidError(f"{name} has the shape {tuple(operand.shape)}, but must broadcast to [B, H, Sq, Sk]")
        return operand

    def _set_scores(self, arguments: Mapping[str, Any]) -> None:
        desc, heads = self.desc, self._q.shape[-2]
        if (scale := arguments["scale"]) is not None:
            desc.scale = _number("scale", scale)
        if (softcap := arguments["softcap"]) is not None:
            desc.softcap = _number("softcap", softcap)
        if arguments["bias"] is not None:
            bias = self._score_table("bias", arguments["bias"])
            if bias.dtype == "float64":
                bias = self.place.operand("bias", self.place.packed(bias.array, "float32"))
            if bias.dtype not in FLOAT_TYPES:
                raise InvalidError(f"bias is {bias.dtype}, but must be floating-point: booleans go in mask")
            self._set_view("bias", bias)
            desc.bias_dtype = DTYPE_CODES[bias.dtype]
        if arguments["mask"] is not None:
            mask = self._score_table("mask", arguments["mask"])
            if mask.dtype not in ("bool", "uint8"):
                raise InvalidError(f"mask is {mask.dtype}, but must be bool: an additive mask goes in bias")
            self._set_view("mask", mask)
        if (relative := arguments["relative_bias"]) is not None:
            table = self._small_array("relative_bias", relative, "float32", (heads, None))
            if table.shape[1] % 2 == 0:
                raise InvalidError(f"relative_bias has {table.shape[1]} distances, but needs as many on each side of 0")
            desc.relative_bias, desc.relative_reach = table.address, table.shape[1] // 2
        if (slopes := arguments["alibi_slopes"]) is not None:
            table = self._small_array("alibi_slopes", slopes, "float32", (heads,), (self._sequences, heads))
            desc.alibi_slopes, desc.alibi_stride = table.address, heads * (len(table.shape) - 1)
        if (sinks := arguments["sinks"]) is not None:
            desc.sinks = self._small_array("sinks", sinks, "float32", (heads,)).address

    def _set_positions(self, arguments: Mapping[str, Any]) -> None:
        desc, causal, align, shift = self.desc, arguments["causal"], arguments["align"], arguments["shift"]
        if align is not None:
            desc.corner = _corner("align", align)
        if causal is not None and causal is not False:
            desc.causal, desc.corner = 1, _corner("causal", causal)
            if align not in (None, causal):
                raise InvalidError(f"causal is {causal!r}, but align is {align!r}")
        if isinstance(shift, list | tuple) or getattr(shift, "ndim", 0) > 0:
            desc.shifts = self._integers("shift", shift, self._sequences)
        elif shift is not None:
            desc.shift = _whole_number("shift", shift)
        window = arguments["window"]
        if not isinstance(window, list | tuple) or len(window) != 2:
            raise InvalidError(f"window is {window!r}, but must be a pair: the keys seen on the left and on the right")
        if window != (-1, -1):
            desc.window_left, desc.window_right = (-1 if n is None else _whole_number("window", n) for n in window)

    def _add_result(self, field: str, shape: tuple[int, ...], dtype: str) -> int:
        """Returns the address."""
        if not self._allocates:
            return PLACEHOLDER
        self.allocations.append((field, shape, dtype))
        self.results.append(self.place.empty(shape, dtype))
        return self.place.address(self.results[-1]) or PLACEHOLDER

    def _set_callers_out(self, out: Array) -> None:
        operand = checked_operand(self.place, "out", out)
        if operand.dtype != self._q.dtype or len(operand.shape) != len(self._q.shape):
            raise InvalidError(
                f"out is {operand.dtype} of shape {tuple(operand.shape)}, but q is {self._q.dtype} of shape "
                f"{tuple(self._q.shape)}"
            )
        if operand.array is not out or not self.place.is_writable(out):
            raise InvalidError("out must be writable and aligned, with no negative stride")
        self._set_view("out", operand)
        self.results.append(out)

    def _set_results(self, arguments: Mapping[str, Any], v: Operand) -> None:
        desc, (*batch, rows, heads, _) = self.desc, self._q.shape
        if arguments["out"] is None:
            size = v.shape[-1]
            address = self._add_result("out", (*batch, rows, heads, size), self._q.dtype)
            axes = (batch[0] if batch else 1, rows, heads, size, rows * heads * size, heads * size, size, 1)
            _pack_view(desc, _VIEWS["out"], address, *axes)
        else:
            self._set_callers_out(arguments["out"])
        if (length := arguments["lse_length"]) is not None:
            if batch or not arguments["return_lse"] or not 0 <= _whole_number("lse_length", length) <= _INT32_MAX:
                raise InvalidError("lse_length is a number of queries, and needs packed queries and return_lse=True")
            batch, rows, desc.padded_lse = [self._sequences], length, 1
        if arguments["return_lse"]:
            shape, strides = ((*batch, heads, rows), (heads * rows, rows, 1)) if batch else ((rows, heads), (heads, 1))
            _pack_view(desc, _VIEWS["lse"], self._add_result("lse", shape, "float32"), *lse_axes(shape, strides))
        if arguments["return_max_logit"]:
            desc.max_logits = self._add_result("max_logits", (heads,), "float32")
