"""Checking and describing a call takes longer than a small kernel, so calls on tensors that differ only in their
addresses and seeds share a route, which keeps the first one's descriptor."""

import ctypes
import functools
from array import array
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any, TypeVar

import torch

from .. import _abi
from .._attention_backward import VECTOR_BYTES, BackwardCall
from .._attention_desc import ARRAYS, Allocation, AttentionCall, seed_bits
from .._library import core
from ._shortcuts import allocator

_MOST_REMEMBERED = 512
ON_ADDRESSES = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)
_SEED_WORD = _abi.AttentionDesc.dropout_seed.offset // 8
_TENSORS = {*ARRAYS, "lse", "d_out", "d_lse"}

Pose = Callable[[Mapping[str, Any]], AttentionCall]
Tensors = Sequence[torch.Tensor]
Value = TypeVar("Value")
TrainingCall = functools.partial(AttentionCall, training=True)


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)


def recall(
    table: dict[Hashable, Value], arrays: Iterable[Any], settings: Any
) -> tuple[Value | None, list[torch.Tensor], Hashable]:
    """What the table has for calls like this one; the arrays that are not None; and the key, if the call has one."""
    tensors, traits, previous = [], [settings], None
    try:
        for x in arrays:
            if x is None:
                traits.append(None)
                continue
            tensors.append(x)
            if x is previous:  # as the two sides' offsets often are
                traits.append(True)
            else:
                traits += x.stride(), x.shape, x.dtype, x.device, x.requires_grad, type(x)
                previous = x
        return table.get(key := tuple(traits)), tensors, key
    except (AttributeError, TypeError, RuntimeError):
        return None, tensors, None


def remember(table: dict[Hashable, Value], key: Hashable, value: Value) -> None:
    if key is None:
        return
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value


class _Precedent:
    """A call's descriptors, end to end as 64-bit words, and the words that change from call to call."""

    def __init__(self, posed: AttentionCall, names: Sequence[str], device: torch.device) -> None:
        backward = posed.backward if isinstance(posed, BackwardCall) else None
        self._descriptors = (posed.desc, backward) if backward else (posed.desc,)  # which own the kernel's name
        self._words = array("Q", b"".join(map(bytes, self._descriptors)))
        self._entry = ctypes.sizeof(posed.desc) if backward else 0

        def word_of(field: str) -> int:
            """An address comes first in its field, even if that is a struct."""
            owner = posed.owner_of(field)
            return int(getattr(type(owner), field).offset + (self._entry if owner is backward else 0)) // 8

        self._inputs = [word_of(ARRAYS.get(name, name)) for name in names]
        self._results = [(word_of(new.field), allocator(new, device)) for new in posed.allocations]
        self._callers_out = names.index("out") if "out" in names and not backward else None
        size = self._descriptors[-1].workspace_bytes
        self._new_workspace = allocator(Allocation("workspace", (size,), (1,), "uint8"), device) if size else None
        self._workspace, self._stream = word_of("workspace"), word_of("stream")
        self._link = word_of("forward") if backward else None
        self._launch = ctypes.cast(core.gw_attention_backward if backward else core.gw_attention, ON_ADDRESSES)
        self._context, self._current_stream = posed.place.context.address, posed.place.stream

    def points_into(self, tensors: Tensors) -> bool:
        """False if one had to be copied or converted."""
        return [self._words[word] for word in self._inputs] == [tensor.data_ptr() for tensor in tensors]

    def follow(self, tensors: Tensors, seed: Any) -> list[torch.Tensor] | None:
        """None if the library refuses."""
        words = self._words[:]
        address = words.buffer_info()[0]
        for word, tensor in zip(self._inputs, tensors):  # noqa: B905 (the keyword would triple its cost)
            words[word] = tensor.data_ptr()
        results = [] if self._callers_out is None else [tensors[self._callers_out]]
        for word, new in self._results:
            result = new()
            words[word] = result.data_ptr()
            results.append(result)
        if self._new_workspace:
            workspace = self._new_workspace()
            words[self._workspace] = workspace.data_ptr()
        if self._link:
            words[self._link] = address
        words[_SEED_WORD] = 0 if seed is None else seed_bits(seed)
        words[self._stream] = self._current_stream() or 0
        return None if self._launch(self._context, address + self._entry, None) else results


class Route:
    """`names` are those of the tensors that each call brings. The other arguments, but for the seed, stay the same."""

    def __init__(
        self, pose: Pose, names: Sequence[str], arguments: Mapping[str, Any], learned: Collection[str] = ()
    ) -> None:
        self.names, self._pose = names, pose
        self.constants = {name: value for name, value in arguments.items() if name not in names and name != "seed"}
        # The caller may change a list before the backward pass.
        self.constants |= {name: deepcopy(value) for name, value in self.constants.items() if isinstance(value, list)}
        self.learned = [name in learned for name in names] if learned else []  # which of them require a gradient
        self.gives_out_alone = not (arguments["return_lse"] or arguments["return_max_logit"])
        # A list could change unseen, and the tensor that is made of a tuple does not outlive its call.
        self.is_reusable = all(map(_is_constant, self.constants.values())) and not any(
            isinstance(self.constants.get(name), tuple) for name in ARRAYS
        )
        self._precedent: _Precedent | None = None

    def arguments(self, tensors: Tensors, seed: Any) -> dict[str, Any]:
        return {**self.constants, "seed": seed, **dict(zip(self.names, tensors, strict=True))}

    def run(self, tensors: Tensors, seed: Any) -> list[torch.Tensor]:
        if self._precedent and (results := self._precedent.follow(tensors, seed)):
            return results
        # The first call; or something is amiss, which a full call will explain.
        posed = self._pose(self.arguments(tensors, seed))
        results = posed.run()
        if self.is_reusable and not posed.keeps_cpu_busy() and all(result.numel() for result in results):
            precedent = _Precedent(posed, self.names, tensors[0].device)
            self._precedent = precedent if precedent.points_into(tensors) else None
        return results


_routes: dict[Hashable, Route] = {}


def _run(pose: Pose, arguments: Mapping[str, Any]) -> list[torch.Tensor]:
    names: list[str] = []
    tensors: list[torch.Tensor] = []
    traits: list[Any] = [pose]
    try:
        for name, x in arguments.items():
            if x is None or (name == "seed" and type(x) is int):
                continue
            if name in _TENSORS and isinstance(x, torch.Tensor):
                names.append(name)
                tensors.append(x)
                traits += name, x.stride(), x.shape, x.dtype, x.device
            else:
                traits += name, x
        route = _routes.get(key := tuple(traits))
    except (TypeError, RuntimeError):
        return pose(arguments).run()
    if route is None:
        route = Route(pose, names, arguments)
        if route.is_reusable:
            remember(_routes, key, route)
    return route.run(tensors, None if "seed" in names else arguments["seed"])


def results_of(arguments: Mapping[str, Any], training: bool) -> list[torch.Tensor]:
    return _run(TrainingCall if training else AttentionCall, arguments)


def gradients_of(arguments: dict[str, Any]) -> list[torch.Tensor]:
    """dq, dk, dv and the gradients of the terms."""
    for name in ("d_out", "d_lse"):
        # Some derivatives are zeros that have no memory.
        if isinstance(given := arguments[name], torch.Tensor) and not given.data_ptr():
            arguments[name] = given.clone()
    d_out = arguments["d_out"]
    # A route does not see addresses; and a call that copies has no precedent, though sum() gives one such a gradient.
    if isinstance(d_out, torch.Tensor) and d_out.ndim and (d_out.data_ptr() % VECTOR_BYTES or d_out.stride(-1) != 1):
        arguments["d_out"] = d_out.clone(memory_format=torch.contiguous_format)
    if torch.are_deterministic_algorithms_enabled():
        arguments["deterministic"] = True
    return _run(BackwardCall, arguments)
