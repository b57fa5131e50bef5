"""Attention on NumPy arrays and PyTorch tensors, its selector, and what goes with them."""

import ctypes
import inspect
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from . import _abi
from ._arrays import DTYPE_CODES, Array, Operand, Place, place_of
from ._attention_desc import PLACEHOLDER, AttentionCall, checked_operand, heads_operand, lse_axes
from ._attention_memo import likeness, remember, repeat
from ._errors import BY_STATUS, InvalidError, UnsupportedError
from ._library import call, core, failure, text_of
from ._matrices import dtype_name

Corner = Literal["top_left", "bottom_right"]
_MAX_PARTS = 8  # of one gw_attention_merge()
_CHOICE_SIZE = ctypes.sizeof(_abi.AttentionChoice)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: Corner | None = None,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    bias: Array | None = None,
    mask: Array | None = None,
    q_lens: Array | None = None,
    kv_lens: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    return_lse: bool = False,
    kernel: str | None = None,
    align: Corner | None = None,
    shift: int | Array | None = None,
    relative_bias: Array | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    page_table: Array | None = None,
    beam_table: Array | None = None,
    lse_length: int | None = None,
    return_max_logit: bool = False,
    out: Array | None = None,
) -> Any:
    """softmax(scale q k^T + bias) v, on the current stream and without waiting for it. See docs/attention.md.

    q, k and v are [B, S, H, D], or [T, H, D] with `cu_seqlens_*`. k and v may have fewer heads, and v its own D.
    Rows that are padding, or that see no key, give 0.

    scale             default: 1 / sqrt(D)
    causal            hides the keys after each query's position, which is counted from this corner
    align, shift      the corner where there is no causal mask (default: top left); and an int, or [B], added to it
    window            the keys seen to the left and right of the position; -1 lifts a side
    bias, mask        added, and true where visible; both broadcast to [B, H, Sq, Sk]
    relative_bias     [H, 2 R + 1], by the key's position less the query's, clamped to R; see t5_relative_bias()
    alibi_slopes      [H] or [B, H]
    sinks             [H]: a logit that has no value
    q_lens, kv_lens   [B]: the rows that each sequence uses
    page_table        [B, pages]: k and v are then [pages, page size, H, D]
    beam_table        [B / beams, beams, Sk]: which of an input's beams holds each key
    lse_length        pads the LSE of packed queries to [B, H, lse_length]
    kernel            forces a row of the kernel table

    Returns out; or a tuple of it, the LSE ([B, H, Sq] or [T, H]) and each head's highest score, as they are asked for.
    """
    arguments = dict(locals())
    key = likeness(arguments)
    results = repeat(key, arguments)
    if results is None:
        posed = AttentionCall(arguments, allocates=True)
        _run(posed)
        remember(key, arguments, posed)
        results = posed.results
    return results[0] if len(results) == 1 else tuple(results)


def _run(posed: AttentionCall) -> None:
    place, desc, choice = posed.place, posed.desc, _abi.AttentionChoice(_CHOICE_SIZE)
    call(core.gw_attention_select, place.context.address, desc, choice)
    _held, desc.workspace = place.workspace(choice.workspace_bytes)
    desc.workspace_bytes, desc.stream = choice.workspace_bytes, place.stream()
    call(core.gw_attention, place.context.address, desc)


@dataclass(frozen=True)
class AttentionKernel:
    name: str | None  # None where no row takes the problem, or it has no queries
    tactic: str
    workspace_bytes: int
    declined: dict[str, str]  # the reason of each row that does not take it
    accepted: tuple[str, ...]  # the others, any of which `kernel=` may force


def select_attention(q: Array, k: Array, v: Array, *, gpu: str | None = None, **options: Any) -> AttentionKernel:
    """What attention() would run with these arguments, of which it reads no element.

    `gpu` is a compute capability such as "8.6", for a GPU that need not be there. Without it, the arrays' own device
    answers.
    """
    arguments = inspect.signature(attention).bind(q, k, v, **options)
    arguments.apply_defaults()
    posed = AttentionCall(arguments.arguments, allocates=False)
    choice, reason = _abi.AttentionChoice(_CHOICE_SIZE), _abi.Reason()
    if gpu is None:
        status = core.gw_attention_select(posed.place.context.address, posed.desc, choice, reason)
    elif re.fullmatch(r"[0-9]{1,2}\.[0-9]", str(gpu)):
        info = _abi.DeviceInfo(size=ctypes.sizeof(_abi.DeviceInfo), compute_capability=int(str(gpu).replace(".", "")))
        status = core.gw_attention_select_for(info, posed.desc, choice, reason)
    else:
        raise InvalidError(f'gpu is {gpu!r}, but must be a compute capability such as "8.6"')
    if status and not (BY_STATUS.get(status) is UnsupportedError and choice.row_count):
        raise failure(status, reason)
    rows = choice.rows[: choice.row_count]
    return AttentionKernel(
        text_of(choice.kernel) or None,
        text_of(choice.tactic),
        choice.workspace_bytes,
        {text_of(row.name): text_of(row.declines) for row in rows if row.declines},
        tuple(text_of(row.name) for row in rows if not row.declines),
    )


def _out_view(out: Operand) -> _abi.View:
    missing = 4 - len(out.shape)
    return _abi.View(out.address or PLACEHOLDER, (1,) * missing + tuple(out.shape), (0,) * missing + out.strides)


def _lse_view(lse: Operand) -> _abi.View:
    axes = lse_axes(lse.shape, lse.strides)
    return _abi.View(lse.address or PLACEHOLDER, axes[:4], axes[4:])


def _merge(place: Place, parts: Sequence[tuple[Operand, Operand]], dtype: str) -> tuple[Operand, Operand]:
    out = place.operand("out", place.empty(parts[0][0].shape, dtype))
    lse = place.operand("lse", place.empty(parts[0][1].shape, "float32"))
    desc = _abi.AttentionMergeDesc()
    core.gw_attention_merge_desc_init(desc, ctypes.sizeof(desc))
    desc.part_count = len(parts)
    desc.part_outs = (_abi.View * len(parts))(*(_out_view(part) for part, _ in parts))
    desc.part_lses = (_abi.View * len(parts))(*(_lse_view(part) for _, part in parts))
    desc.part_dtypes = (ctypes.c_int * len(parts))(*(DTYPE_CODES[part.dtype] for part, _ in parts))
    desc.out, desc.lse, desc.dtype, desc.stream = _out_view(out), _lse_view(lse), DTYPE_CODES[dtype], place.stream()
    call(core.gw_attention_merge, place.context.address, desc)
    return out, lse


def _part(place: Place, index: int, out_array: Array, lse_array: Array) -> tuple[Operand, Operand]:
    out, lse = heads_operand(place, f"outs[{index}]", out_array), checked_operand(place, f"lses[{index}]", lse_array)
    *batch, rows, heads, _ = out.shape
    shape = (*batch, heads, rows) if batch else (rows, heads)
    if lse.dtype != "float32" or tuple(lse.shape) != shape:
        raise InvalidError(
            f"lses[{index}] is {lse.dtype} of shape {tuple(lse.shape)}, but an out of shape {tuple(out.shape)} needs "
            f"float32 of shape {shape}"
        )
    return out, lse


def merge_attention(outs: Sequence[Array], lses: Sequence[Array], *, out_dtype: Any = None) -> tuple[Array, Array]:
    """The out and LSE of attention over all the keys, from those of the same queries over disjoint parts of them.

    Parts may differ in type, and the result has the first one's unless `out_dtype` says otherwise. A sink belongs in
    one part only.
    """
    if len(outs) != len(lses) or len(outs) == 0:
        raise InvalidError(f"there are {len(outs)} outs and {len(lses)} LSEs, but a merge needs one or more of each")
    place = place_of("outs[0]", outs[0])
    parts = [_part(place, index, out, lse) for index, (out, lse) in enumerate(zip(outs, lses, strict=True))]
    dtype = parts[0][0].dtype if out_dtype is None else dtype_name("out_dtype", out_dtype)
    while len(parts) > _MAX_PARTS:
        parts[:_MAX_PARTS] = [_merge(place, parts[:_MAX_PARTS], "float32")]
    out, lse = _merge(place, parts, dtype)
    return out.array, lse.array


def alibi_slopes(heads: int) -> NDArray[np.float32]:
    """ALiBi's usual slope for each head."""
    if not isinstance(heads, int | np.integer) or not 0 <= heads < 2**31:
        raise InvalidError(f"heads is {heads!r}, but must be a count")
    slopes = np.empty(heads, np.float32)
    core.gw_alibi_slopes(heads, slopes.ctypes.data)
    return slopes


def t5_relative_bias(table: Array, *, bidirectional: bool, max_distance: int = 128) -> Array:
    """attention()'s `relative_bias`, from T5's table of [buckets, heads]. An encoder is bidirectional."""
    place = place_of("table", table)
    if table.ndim != 2 or not isinstance(max_distance, int) or not 0 <= max_distance <= 2**24:
        raise InvalidError(
            f"table has the shape {tuple(table.shape)} and max_distance is {max_distance!r}, but they must be "
            "[buckets, heads] and a distance of at most 2^24"
        )
    buckets = np.empty(2 * max_distance + 1, np.int32)
    call(core.gw_t5_buckets, table.shape[0], max_distance, bool(bidirectional), buckets.ctypes.data)
    return place.packed(table[place.from_numpy(buckets)].T, "float32")
