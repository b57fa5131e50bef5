"""A decoder step in tuned PyTorch: compiled layers with one QKV product and a static cache, replayed as a CUDA graph.

It ends with the log-softmax, and leaves out the search and the reordering of the cache.
"""

import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from peers import INDUCTOR_OPTIONS

HEAD_SIZE = 64
REPLAYS, ROUNDS = 30, 15


def attend(qkv: Tensor, cache: Tensor, position: Tensor, mask: Tensor, scale: float) -> Tensor:
    """`cache` is [2, beams, heads, capacity, head size]."""
    parts = qkv.view(len(qkv), 3, -1, 1, HEAD_SIZE).transpose(0, 1)
    cache.index_copy_(3, position, parts[1:])
    return functional.scaled_dot_product_attention(parts[0], cache[0], cache[1], mask, scale=scale).flatten(1)


def gpt2_layer(x: Tensor, w: list[Tensor], cache: Tensor, position: Tensor, mask: Tensor) -> Tensor:
    h = torch.addmm(w[3], functional.layer_norm(x, x.shape[1:], w[0], w[1]), w[2])
    x = x + torch.addmm(w[5], attend(h, cache, position, mask, HEAD_SIZE**-0.5), w[4])
    h = torch.addmm(w[9], functional.layer_norm(x, x.shape[1:], w[6], w[7]), w[8])
    return x + torch.addmm(w[11], functional.gelu(h, approximate="tanh"), w[10])


def t5_layer(x: Tensor, w: list[Tensor], cache: Tensor, position: Tensor, mask: Tensor) -> Tensor:
    """The last of `w` is the source's K and V, on which the beams are the queries of one input."""
    h = functional.linear(functional.rms_norm(x, x.shape[1:], w[0], 1e-6), w[1])
    x = x + functional.linear(attend(h, cache, position, mask, 1), w[2])
    h = functional.linear(functional.rms_norm(x, x.shape[1:], w[3], 1e-6), w[4])
    h = h.view(1, len(x), -1, HEAD_SIZE).transpose(1, 2)
    h = functional.scaled_dot_product_attention(h, w[9][0], w[9][1], scale=1)
    x = x + functional.linear(h.transpose(1, 2).reshape(len(x), -1), w[5])
    h = functional.linear(functional.rms_norm(x, x.shape[1:], w[6], 1e-6), w[7])
    return x + functional.linear(h.relu(), w[8])


def t5_weights(block: Any, source_tokens: int) -> list[Tensor]:
    first, second, third = block.layer
    own, cross, dense = first.SelfAttention, second.EncDecAttention, third.DenseReluDense
    qkv = torch.cat([own.q.weight, own.k.weight, own.v.weight])
    rest = [own.o, second.layer_norm, cross.q, cross.o, third.layer_norm, dense.wi, dense.wo]
    source = qkv.new_empty(2, 1, cross.n_heads, source_tokens, HEAD_SIZE).normal_()
    return [first.layer_norm.weight, qkv, *(part.weight for part in rest), source]


def replay_milliseconds(step: Callable[[], object]) -> float:
    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    times = []
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(REPLAYS):
            graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / REPLAYS)
    return float(statistics.median(times))


def milliseconds(model: Any, beams: int, prompt_tokens: int, new_tokens: int) -> float:
    """GPU time alone."""
    words = model.get_input_embeddings().weight
    if model.config.is_encoder_decoder:
        layer, capacity, heads = t5_layer, new_tokens, model.config.num_heads
        weights = [t5_weights(block, prompt_tokens) for block in model.decoder.block]
        positions, final_norm = None, model.decoder.final_layer_norm
    else:
        layer, capacity, heads = gpt2_layer, prompt_tokens + new_tokens, model.config.n_head
        weights = [list(block.parameters()) for block in model.transformer.h]
        positions, final_norm = model.transformer.wpe.weight, model.transformer.ln_f
    # A vocabulary that is not a multiple of 8 would keep cuBLAS from its fast kernels.
    table = functional.pad(words, (0, 0, 0, -len(words) % 64))

    def head(x: Tensor) -> Tensor:
        return functional.linear(final_norm(x), table)[:, : len(words)].float().log_softmax(-1)

    compiled, compiled_head = (torch.compile(part, dynamic=False, options=INDUCTOR_OPTIONS) for part in (layer, head))
    caches = [words.new_zeros(2, beams, heads, capacity, HEAD_SIZE) for _ in weights]
    tokens = torch.arange(beams, device=words.device)
    position = torch.tensor([capacity - new_tokens // 2], device=words.device)
    mask = words.new_zeros(1, heads, 1, capacity)
    mask[..., capacity - new_tokens // 2 + 1 :] = -torch.inf

    def step() -> object:
        x = words[tokens] if positions is None else words[tokens] + positions[position]
        for own, cache in zip(weights, caches, strict=True):
            x = compiled(x, own, cache, position, mask)
        return compiled_head(x)

    return replay_milliseconds(step)
