"""attention() on tensors: autocast, seeds, and the choice between an eager call and a custom op.

PyTorch's dispatcher costs more than the rest of a call, so a call that nothing is tracing goes around it."""

from collections.abc import Hashable, Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd.forward_ad import unpack_dual
from torch.compiler import is_compiling

from .._attention import attention
from .._attention_backward import refuse_untrainable
from .._attention_desc import ARRAYS, SETTINGS, AttentionCall, padded_lse_length
from .._errors import InvalidError, UnsupportedError
from ._autograd import attend_differentiably
from ._ops import attend_by_op
from ._routes import Route, TrainingCall, recall, remember
from ._seeds import fresh_seed
from ._shortcuts import is_traced, may_autocast

_DEFAULTS = attention.__kwdefaults__ or {}


class Form:
    """A way to call attention(): by the values of some arrays and some settings, in order, with others fixed.

    The first array is q, and the first setting is dropout. Passing only these saves a third of a call's Python.
    """

    def __init__(self, arrays: Iterable[str], settings: Iterable[str], **fixed: Any) -> None:
        self._arrays, self._settings, self._fixed = (*arrays, "seed"), tuple(settings), _DEFAULTS | fixed
        self._routes: dict[Hashable, Route] = {}

    def _arguments(self, arrays: tuple[Any, ...], settings: tuple[Any, ...], seed: Any) -> dict[str, Any]:
        arguments = {**self._fixed, **dict(zip(self._settings, settings, strict=True)), "seed": seed}
        for name, array in zip(self._arrays, arrays, strict=False):
            if array is not None or name not in arguments:
                arguments[name] = array
        return arguments

    def _operands(self, q: Any, k: Any, v: Any) -> tuple[Any, ...]:
        return cast_for_autocast(q, k, v)

    def attend(self, arrays: tuple[Any, ...], settings: tuple[Any, ...], seed: Any = None) -> Any:
        if is_traced():
            return self._attend_anew(arrays, settings, seed, key=None, traced=True)
        if settings[0] and seed is None:
            seed = fresh_seed(arrays[0].device)
        if seed is not None and type(seed) is not int and isinstance(seed, Tensor):
            arrays, seed = (*arrays, seed), None
        route, tensors, key = self._recall(arrays, settings)
        if route is None:
            return self._attend_anew(arrays, settings, seed, key, traced=False)
        return _follow(route, tensors, seed)

    def known_route(self, arrays: tuple[Any, ...], settings: tuple[Any, ...]) -> Route | None:
        """That of an earlier call like this."""
        return self._recall(arrays, settings)[0]

    def _recall(
        self, arrays: tuple[Any, ...], settings: tuple[Any, ...]
    ) -> tuple[Route | None, list[Tensor], Hashable]:
        return recall(self._routes, arrays, (settings, is_grad_enabled(), may_autocast() and _autocast(arrays[0])))

    def _attend_anew(
        self, arrays: tuple[Any, ...], settings: tuple[Any, ...], seed: Any, key: Hashable, traced: bool
    ) -> Any:
        arguments = self._arguments(arrays, settings, seed)
        q, k, v = self._operands(*arrays[:3]) if arguments["out"] is None else arrays[:3]
        if q is not arrays[0] or k is not arrays[1] or v is not arrays[2]:
            # A seed that has joined the arrays must leave them, or another would be drawn.
            return self.attend((q, k, v, *arrays[3 : len(self._arrays) - 1]), settings, arguments["seed"])

        given = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        _refuse_absent_values(given)
        learned = [name for name, tensor in given.items() if tensor.requires_grad] if is_grad_enabled() else []
        if learned:
            refuse_untrainable(arguments, learned)
        if traced and not is_compiling():
            _refuse_tangents(given)
        traced = traced or any(_has_own_dispatch(tensor) for tensor in given.values())
        if arguments["lse_length"] is not None and (learned or traced):
            length = padded_lse_length(arguments, arguments["lse_length"])
            arguments["lse_length"] = None
            out, lse, *highest = attention(**arguments)
            return out, _padded_lse(lse, arguments["cu_seqlens_q"], length), *highest
        if traced:
            return attend_by_op(arguments, bool(learned))

        names = [name for name in self._arrays if name in given]
        route = Route(TrainingCall if learned else AttentionCall, names, arguments, learned)
        if route.is_reusable:
            remember(self._routes, key, route)
        return _follow(route, [given[name] for name in names], seed)


class _OwnForm(Form):
    """godwit.attention() computes in the type that its operands share, under autocast too."""

    def _operands(self, q: Any, k: Any, v: Any) -> tuple[Any, ...]:
        is_mixed = any(isinstance(x, Tensor) and x.dtype != q.dtype for x in (k, v))
        return cast_for_autocast(q, k, v) if is_mixed else (q, k, v)


PLAIN = _OwnForm("qkv", SETTINGS)
WHOLE = _OwnForm((name for name in ARRAYS if name != "seed"), (*SETTINGS, "shift"))


def _follow(route: Route, tensors: list[Tensor], seed: Any) -> Any:
    if route.learned:
        return attend_differentiably((route, tensors, seed), *compress(tensors, route.learned))
    results = route.run(tensors, seed)
    return results[0] if len(results) == 1 else tuple(results)


def _autocast(like: Tensor) -> torch.dtype | None:
    kind = "cuda" if like.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def cast_for_autocast(*operands: Any) -> tuple[Any, ...]:
    """In the type that torch.autocast() asks for, if it does."""
    if (dtype := _autocast(operands[0])) is None:
        return operands
    casts = (torch.float32, torch.float16, torch.bfloat16)
    return tuple(
        x.to(dtype) if isinstance(x, Tensor) and x.dtype != dtype and x.dtype in casts else x for x in operands
    )


def _refuse_tangents(tensors: dict[str, Tensor]) -> None:
    """PyTorch would take the op's tangent to be 0."""
    for name, tensor in tensors.items():
        if unpack_dual(tensor).tangent is not None:
            raise UnsupportedError(f"{name} has a tangent, but attention has no forward-mode derivative")


def _refuse_absent_values(tensors: dict[str, Tensor]) -> None:
    """PyTorch would run the op's fake, and give a real q a result that nothing has written."""
    for name, tensor in tensors.items():
        if tensor.is_meta and not tensors["q"].is_meta:
            raise InvalidError(f"{name} is a tensor on meta, but q is on {tensors['q'].device}")


def _has_own_dispatch(tensor: Tensor) -> bool:
    """As a fake or a distributed tensor has, whose memory is not its own."""
    return tensor.is_meta or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def _padded_lse(lse: Tensor, offsets: Any, length: int) -> Tensor:
    """[B, H, length] from [T, H], differentiably."""
    rows, heads = lse.shape
    offsets = torch.as_tensor(offsets, device=lse.device).long().clamp(0, rows)
    indices = offsets[:-1, None] + torch.arange(length, device=lse.device)
    with_padding = torch.cat([lse, lse.new_full((1, heads), -torch.inf)])
    return with_padding[indices.where(indices < offsets[1:, None], rows)].transpose(1, 2).contiguous()
