"""FlashAttention-2's call for decoding: it appends to a cache, and attends over it."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import InvalidError
from ._append import Append, append, known_append
from ._flash import CORNER, flash_form, flash_lse, window_of
from ._routes import Route, recall, remember
from ._shortcuts import is_traced, may_autocast

_CACHED = flash_form("kv_lens", "page_table")
# Both halves of a call that appends, so that the next one like it looks at each tensor once.
_steps: dict[Hashable, tuple[Append, Route]] = {}


def _checked_new_tokens(
    q: Tensor, k: Tensor | None, v: Tensor | None, lengths: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if k is None or v is None or lengths is None:
        raise InvalidError("appending to a cache needs k, v and cache_seqlens")
    if not lengths.shape == k.shape[:1] == q.shape[:1]:
        raise InvalidError(
            f"cache_seqlens has the shape {tuple(lengths.shape)} and k {tuple(k.shape)}, but q's batch is {len(q)}"
        )
    return (k.detach(), v.detach(), lengths) if k.requires_grad or v.requires_grad else (k, v, lengths)


def _check_rotary(q: Tensor, k: Tensor | None, cos: Tensor | None, sin: Tensor | None) -> None:
    if cos is None or sin is None or k is None:
        raise InvalidError("rotary_cos and rotary_sin go together, and need new k and v")
    if cos.ndim != 2 or cos.shape != sin.shape or cos.dtype != sin.dtype or 2 * cos.shape[1] > q.shape[-1]:
        raise InvalidError(
            f"rotary_cos has the shape {tuple(cos.shape)} and rotary_sin {tuple(sin.shape)}, but both must be "
            f"[positions, pairs] of one type, with at most {q.shape[-1] // 2} pairs"
        )


def _past_left_padding(caches: list[Tensor], entries: Tensor | None, skipped: Tensor) -> tuple[list[Tensor], Tensor]:
    """The caches as pages of one token, and a table of them that starts after the padding, which may hold NaN."""
    count, capacity = caches[0].shape[:2]
    starts = torch.arange(len(skipped), device=skipped.device) if entries is None else entries
    table = (starts * capacity + skipped)[:, None] + torch.arange(capacity, device=skipped.device)
    return [cache.reshape(count * capacity, 1, *cache.shape[2:]) for cache in caches], table.int()


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches from `cache_seqlens` on, which it leaves as it is, and attends over old and new.

    Caches are [B, capacity, H, D], or [pages, page size, H, D] with a `block_table`. The library divides the keys as it
    sees fit, whatever `num_splits` says. The result has no gradient.
    """
    window = window_of(window_size)
    settings = (0.0, softmax_scale, CORNER if causal else None, window, softcap, False, return_softmax_lse)
    key = None
    is_usual = k is not None and type(cache_seqlens) is Tensor and cache_batch_idx is cache_leftpad is None
    if is_usual and not (is_traced() or may_autocast()):
        # In the append's order, with what it may not take at the end.
        given = (k_cache, v_cache, k, v, cache_seqlens, block_table, q, rotary_cos, rotary_sin, alibi_slopes)
        step, tensors, key = recall(_steps, given, (settings, rotary_interleaved, torch.is_grad_enabled()))
        if step:
            new = step[0].run(tensors)
            arrays = (q if rotary_cos is None else new[1], k_cache, v_cache, alibi_slopes, new[0], block_table)
            results = step[1].run([x for x in arrays if x is not None], None)
            return (results[0], flash_lse(results[1])) if return_softmax_lse else results[0]

    if q.requires_grad or k_cache.requires_grad or v_cache.requires_grad:
        q, k_cache, v_cache = q.detach(), k_cache.detach(), v_cache.detach()
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise InvalidError("a paged cache takes neither cache_batch_idx nor cache_leftpad")
    if rotary_cos is not None or rotary_sin is not None:
        _check_rotary(q, k, rotary_cos, rotary_sin)
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    lengths = cache_seqlens
    if lengths is not None and not isinstance(lengths, Tensor):
        capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[1])
        if not 0 <= lengths <= capacity - (0 if k is None else k.shape[1]):
            raise InvalidError(f"cache_seqlens is {lengths}, but it and any new keys must fit a cache of {capacity}")
        lengths = torch.full((len(q),), lengths, dtype=torch.int32, device=q.device)

    if k is not None or v is not None:
        k, v, lengths = _checked_new_tokens(q, k, v, lengths)
        rotary = (None, None, None) if rotary_cos is None else (q, rotary_cos, rotary_sin)
        # Without a mask that orders them, all queries stand at the first new position.
        ordered = bool(causal) or max(window) >= 0
        appended = (k_cache, v_cache, k, v, lengths, table, *rotary, bool(rotary_interleaved), ordered)
        results = append(*appended)
        lengths, q = results[0], q if rotary_cos is None else results[1]

    if cache_leftpad is not None:
        lengths = (k_cache.shape[1] if lengths is None else lengths) - cache_leftpad
        (k_cache, v_cache), table = _past_left_padding([k_cache, v_cache], cache_batch_idx, cache_leftpad)
    elif table is None and k_cache.shape[0] > q.shape[0]:
        k_cache, v_cache, key = k_cache[: len(q)], v_cache[: len(q)], None
    arrays = (q, k_cache, v_cache, alibi_slopes, lengths, table)
    results = _CACHED.attend(arrays, settings)
    if key and (first := known_append(*appended)) and (second := _CACHED.known_route(arrays, settings)):
        remember(_steps, key, (first, second))
    return (results[0], flash_lse(results[1])) if return_softmax_lse else results
