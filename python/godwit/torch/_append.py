"""gw_cache_append() on tensors: directly, or as a custom op where something is tracing."""

import ctypes
from array import array
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from .. import _abi
from .._arrays import DTYPE_CODES, Operand, place_of
from .._attention_desc import Allocation, heads_operand
from .._errors import InvalidError
from .._library import call, core
from ._routes import ON_ADDRESSES, recall, remember
from ._shortcuts import allocator, is_traced

# The descriptor's fields for a call's tensors, in their order.
_FIELDS = ("k_cache", "v_cache", "k", "v", "lengths", "page_table", "q", "cos", "sin")


def _word(field: str) -> int:
    return int(getattr(_abi.CacheAppendDesc, field).offset) // 8


def _view(operand: Operand) -> _abi.View:
    missing = 4 - len(operand.shape)
    return _abi.View(operand.address, (1,) * missing + tuple(operand.shape), (0,) * missing + operand.strides)


class Append:
    """The descriptor of calls whose tensors differ only in their addresses."""

    def __init__(self, tensors: dict[str, Tensor], interleaved: bool, queries_advance: bool) -> None:
        self._place = place = place_of("k_cache", tensors["k_cache"])
        operands = {name: place.operand(name, tensor) for name, tensor in tensors.items()}
        desc = _abi.CacheAppendDesc()
        core.gw_cache_append_desc_init(desc, ctypes.sizeof(desc))
        desc.interleaved, desc.queries_advance = interleaved, queries_advance
        desc.dtype = DTYPE_CODES[heads_operand(place, "k_cache", tensors["k_cache"]).dtype]
        for name in operands.keys() - {"lengths", "page_table"}:
            setattr(desc, name, _view(operands[name]))
        if table := operands.get("page_table"):
            desc.page_table = _abi.IndexTable(table.address, *table.shape, table.strides[0])
        results = [Allocation("new_lengths", tuple(operands["lengths"].shape), (1,), "int32")]
        if q := operands.get("q"):
            desc.rotary_dtype = DTYPE_CODES[operands["cos"].dtype]
            desc.rotated_q = core.gw_view_of(None, *q.shape)
            results.append(Allocation("rotated_q", tuple(q.shape), tuple(desc.rotated_q.strides), q.dtype))
        self._words = array("Q", bytes(desc))
        self._inputs, self._stream = [_word(name) for name in tensors], _word("stream")
        self._results = [(_word(result.field), allocator(result, tensors["k_cache"].device)) for result in results]
        self._launch = ctypes.cast(core.gw_cache_append, ON_ADDRESSES)

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        """Other tensors may follow its own."""
        words, results = self._words[:], []
        for word, tensor in zip(self._inputs, tensors):  # noqa: B905 (the keyword would triple its cost)
            words[word] = tensor.data_ptr()
        for word, new in self._results:
            results.append(result := new())
            words[word] = result.data_ptr()
        words[self._stream] = self._place.stream() or 0
        context = self._place.context.address
        if self._launch(context, words.buffer_info()[0], None):  # once more, for the reason
            call(core.gw_cache_append, context, _abi.CacheAppendDesc.from_buffer(words))
        return results


def _as_the_kernel_reads(name: str, tensor: Tensor, caches_type: torch.dtype) -> Tensor:
    if name in ("lengths", "page_table"):
        if tensor.is_floating_point() or tensor.ndim != (1 if name == "lengths" else 2):
            raise InvalidError(f"the cache's {name} cannot be {tensor.dtype} of shape {tuple(tensor.shape)}")
        tensor = tensor.int()
    elif name in ("cos", "sin"):
        tensor = tensor if tensor.dtype == caches_type else tensor.float()
    elif tensor.dtype != caches_type or tensor.ndim != 4:
        raise InvalidError(
            f"{name} is {tensor.dtype} of shape {tuple(tensor.shape)}, but must be {caches_type} of four axes"
        )
    return tensor if name.endswith("_cache") or tensor.stride(-1) == 1 else tensor.contiguous()


_appends: dict[Hashable, Append] = {}


def _append(*arguments: Any) -> list[Tensor]:
    *given, interleaved, queries_advance = arguments
    known, tensors, key = recall(_appends, given, (interleaved, queries_advance))
    if known:
        return known.run(tensors)
    named = zip(_FIELDS, given, strict=True)
    read = {name: _as_the_kernel_reads(name, x, given[0].dtype) for name, x in named if x is not None}
    posed = Append(read, interleaved, queries_advance)
    if all(converted is x for converted, x in zip(read.values(), tensors, strict=True)):
        remember(_appends, key, posed)
    return posed.run(list(read.values()))


def known_append(*arguments: Any) -> Append | None:
    """That of an earlier call like this."""
    return recall(_appends, arguments[:-2], arguments[-2:])[0]


def _append_for_op(*arguments: Any) -> tuple[Tensor, Tensor]:
    new_lengths, *rotated = _append(*arguments)
    return new_lengths, rotated[0] if rotated else arguments[0].new_empty(0)


_op = torch.library.custom_op(
    "godwit::cache_append",
    _append_for_op,
    mutates_args=("k_cache", "v_cache"),
    schema="(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor lengths, Tensor? page_table, "
    "Tensor? q, Tensor? cos, Tensor? sin, bool interleaved, bool queries_advance) -> (Tensor, Tensor)",
)


@_op.register_fake  # type: ignore[untyped-decorator]
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    k_cache, lengths, q = (arguments[_FIELDS.index(name)] for name in ("k_cache", "lengths", "q"))
    return lengths.new_empty(lengths.shape, dtype=torch.int32), k_cache.new_empty(0 if q is None else q.shape)


def append(*arguments: Any) -> Any:
    """Takes the op's arguments. Returns the new lengths, and then the rotated q if there is a q."""
    if is_traced() or type(arguments[0]) is not Tensor or arguments[0].is_meta:
        return _op(*arguments)
    return _append(*arguments)
