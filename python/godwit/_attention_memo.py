"""Checking and describing a call takes longer than a small kernel, so a call on tensors that is like an earlier one
reuses that one's descriptor, with new addresses."""

import operator
from collections.abc import Hashable, Mapping
from typing import Any

from . import _abi
from ._arrays import Array
from ._attention_desc import AttentionCall
from ._library import core

_MOST_REMEMBERED = 512
_FIELDS = {
    **{name: name for name in ("q", "k", "v", "out", "bias", "mask", "page_table", "beam_table")},
    **{name: name for name in ("relative_bias", "alibi_slopes", "sinks")},
    "cu_seqlens_q": "q_offsets",
    "cu_seqlens_k": "kv_offsets",
    "q_lens": "q_lengths",
    "kv_lens": "kv_lengths",
}
_arrays_of = operator.itemgetter(*_FIELDS)
_settings_of = operator.itemgetter(
    "scale", "causal", "window", "softcap", "return_lse", "kernel", "align", "shift", "lse_length", "return_max_logit"
)


def _word_of(field: str) -> int:
    """Where the field's address lies in a descriptor, which has it first even if it is a struct."""
    return int(getattr(_abi.AttentionDesc, field).offset) // 8


def _words_of(desc: _abi.AttentionDesc) -> memoryview:
    return memoryview(desc).cast("B").cast("Q")


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)


class _Precedent:
    def __init__(self, call: AttentionCall, arguments: Mapping[str, Any]) -> None:
        self._place, self._desc = call.place, call.desc
        self._results = [(_word_of(field), shape, dtype) for field, shape, dtype in call.allocations]
        self.inputs = [(name, _word_of(field)) for name, field in _FIELDS.items() if arguments[name] is not None]

    def follow(self, arguments: Mapping[str, Any]) -> list[Array] | None:
        place, desc = self._place, _abi.AttentionDesc.from_buffer_copy(self._desc)
        words = _words_of(desc)
        for name, word in self.inputs:
            tensor = arguments[name]
            if tensor.requires_grad and place.wants_gradient(tensor):
                return None
            words[word] = tensor.data_ptr()
        results = [] if arguments["out"] is None else [arguments["out"]]
        for word, shape, dtype in self._results:
            results.append(place.empty(shape, dtype))
            words[word] = results[-1].data_ptr()
        if desc.workspace_bytes:
            _held, desc.workspace = place.workspace(desc.workspace_bytes)
        desc.stream = place.stream()
        return None if core.gw_attention(place.context.address, desc, None) else results


_precedents: dict[Hashable, _Precedent] = {}


def likeness(arguments: Mapping[str, Any]) -> Hashable:
    """All that a call's descriptor depends on but addresses; None unless its arrays are all plain tensors."""
    try:
        arrays = [None if a is None else (a.stride(), a.shape, a.dtype, a.device) for a in _arrays_of(arguments)]
    except (AttributeError, TypeError, RuntimeError):
        return None
    return (_settings_of(arguments), *arrays)


def repeat(key: Hashable, arguments: Mapping[str, Any]) -> list[Array] | None:
    """The results; or None, if there is no precedent or anything is amiss, which a full call will then explain."""
    try:
        precedent = _precedents.get(key)
    except TypeError:
        return None
    return precedent.follow(arguments) if precedent else None


def remember(key: Hashable, arguments: Mapping[str, Any], call: AttentionCall) -> None:
    """Unless an array had to be copied or converted, or a setting could change unseen."""
    if key is None or not _is_constant(_settings_of(arguments)) or not all(map(call.place.address, call.results)):
        return
    if call.desc.shifts:  # from a tuple, whose array does not outlive the call
        return
    precedent, words = _Precedent(call, arguments), _words_of(call.desc)
    if all(words[word] == arguments[name].data_ptr() for name, word in precedent.inputs):
        if len(_precedents) >= _MOST_REMEMBERED:
            _precedents.clear()
        _precedents[key] = precedent
