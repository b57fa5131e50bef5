"""BERT's peers in PyTorch: plain transformers, and a tuned, compiled layer replayed as a CUDA graph."""

import copy
import functools
import os
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

# Shapes are compiled in parallel already; Inductor's own pool would only add its start-up.
os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"

import numpy as np
import torch
import torch._dynamo
import torch._inductor
from numpy.typing import NDArray
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from timing import Burst, on_host_clock
from workload import Cell

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
BACKENDS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Only the token count could be padded, which cuBLAS does not need, and Inductor would decide by timing both ways
# while other processes use the GPU.
INDUCTOR_OPTIONS = {"shape_padding": False}

torch.set_grad_enabled(False)
torch.set_float32_matmul_precision("highest")  # no TF32
# Past its limits, Dynamo would quietly run the layer uncompiled.
torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 4096
torch._dynamo.config.fail_on_recompile_limit_hit = True


class Affine(NamedTuple):
    weight: torch.Tensor
    bias: torch.Tensor


class Layer(NamedTuple):
    qkv: Affine
    attention_out: Affine
    attention_norm: Affine
    up: Affine
    down: Affine
    final_norm: Affine


def split_heads(qkv: torch.Tensor, batch: int, heads: int) -> Any:
    return qkv.view(batch, qkv.shape[0] // batch, 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()


def bert_layer(x: torch.Tensor, layer: Layer, batch: int, heads: int, epsilon: float) -> torch.Tensor:
    """x is [tokens, width]."""
    q, k, v = split_heads(functional.linear(x, *layer.qkv), batch, heads)
    h = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape)
    h = functional.linear(h, *layer.attention_out)
    x = functional.layer_norm(x + h, x.shape[1:], *layer.attention_norm, epsilon)
    h = functional.linear(functional.gelu(functional.linear(x, *layer.up)), *layer.down)
    return functional.layer_norm(x + h, x.shape[1:], *layer.final_norm, epsilon)


def attention_backend(x: torch.Tensor, batch: int, heads: int) -> SDPBackend:
    """The first of BACKENDS that takes the problem."""
    with sdpa_kernel(BACKENDS, set_priority=True):
        return SDPBackend(torch._fused_sdp_choice(*split_heads(x.new_empty(len(x), 3 * x.shape[1]), batch, heads)))


def _compile_only(graph: Any, inputs: list[Any]) -> Callable[..., Any]:
    torch._inductor.compile(graph, inputs, INDUCTOR_OPTIONS)
    return lambda *_inputs: (None,)


def fill_cache(cell: Cell, config: dict[str, Any], device: str) -> None:
    """Compiles the layer into Inductor's cache on disk. It is not run: the first run times the candidates for each
    Triton kernel, and must have the GPU to itself."""
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    x = torch.empty(cell.batch * cell.length, width, dtype=DTYPES[cell.dtype], device=device)
    shapes = [(3 * width, width), (width, width), (width,), (inner, width), (width, inner), (width,)]
    layer = Layer(*(Affine(x.new_empty(shape), x.new_empty(shape[0])) for shape in shapes))
    compiled = torch.compile(bert_layer, backend=_compile_only, fullgraph=True, dynamic=False)
    with sdpa_kernel(attention_backend(x, cell.batch, heads)):
        compiled(x, layer, cell.batch, heads, config["layer_norm_eps"])


def _tuned_weights(layer: Any) -> Layer:
    def joined(*modules: Any) -> Affine:
        return Affine(torch.cat([module.weight for module in modules]), torch.cat([module.bias for module in modules]))

    attention = layer.attention
    return Layer(
        joined(attention.self.query, attention.self.key, attention.self.value),
        joined(attention.output.dense),
        joined(attention.output.LayerNorm),
        joined(layer.intermediate.dense),
        joined(layer.output.dense),
        joined(layer.output.LayerNorm),
    )


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _as_graph(forward: Callable[[], torch.Tensor]) -> tuple[Burst, torch.Tensor]:
    """Times replays of `forward` on the GPU's clock; also returns what a replay computes.

    The graphs share their stream's cuBLAS workspace, so keep them all until the last has been timed.
    """
    torch.cuda.synchronize()
    with torch.cuda.stream(_capture_stream()):
        forward()  # compiles, tunes and allocates workspaces, none of which belongs in a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=_capture_stream()):
        out = forward()

    def burst(calls: int, _keep_alive: object = (forward, out)) -> list[float]:
        # Queued behind the untimed replay, so that no launch waits for the host.
        events = [torch.cuda.Event(enable_timing=True) for _ in range(calls + 1)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return [start.elapsed_time(end) for start, end in pairwise(events)]

    graph.replay()
    return burst, out


def load_bert(folder: str, attention: str) -> Any:
    import transformers  # here, since the processes that only compile have no use for it

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    options = {"attn_implementation": attention, "add_pooling_layer": False, "dtype": torch.float32}
    return transformers.BertModel.from_pretrained(folder, **options).eval()


def relative_error(states: "torch.Tensor | NDArray[np.float32]", reference: torch.Tensor) -> float:
    difference = torch.as_tensor(states).to(reference).reshape(reference.shape) - reference
    return float(difference.norm() / reference.norm())


class Tuned(NamedTuple):
    burst: Burst
    error: float
    attention: str


class Peers:
    def __init__(self, folder: str, device: str, dtypes: list[str]) -> None:
        self._device = torch.device(device)
        if self._device.index is not None:
            torch.cuda.set_device(self._device)
        exact = load_bert(folder, "eager").to(device)
        self._models = {dtype: copy.deepcopy(exact).to(DTYPES[dtype]) for dtype in set(dtypes) - {"fp32"}}
        self._models["fp32"] = exact
        self._layers = {dtype: list(map(_tuned_weights, self._models[dtype].encoder.layer)) for dtype in dtypes}
        self._compiled = torch.compile(bert_layer, fullgraph=True, dynamic=False, options=INDUCTOR_OPTIONS)

    def versions(self) -> dict[str, str]:
        import transformers

        return {"torch": str(torch.__version__), "transformers": transformers.__version__}

    def states(self, id_lists: list[list[int]], dtype: str = "fp32") -> torch.Tensor:
        """transformers' last layer, [all tokens, width]."""
        batches = [id_lists] if len(set(map(len, id_lists))) == 1 else [[ids] for ids in id_lists]
        outputs = (self._models[dtype](torch.tensor(batch, device=self._device)) for batch in batches)
        return torch.cat([output.last_hidden_state.flatten(0, 1) for output in outputs])

    def plain(self, id_lists: list[list[int]], dtype: str) -> Burst:
        """Unfused transformers, on the same clock as Godwit."""
        ids = torch.tensor(id_lists)

        def call() -> None:
            self._models[dtype](ids.to(self._device))
            if self._device.type == "cuda":
                torch.cuda.synchronize()

        return on_host_clock(call)

    def tuned(self, id_lists: list[list[int]], dtype: str) -> Tuned:
        """The layers alone: the embeddings are computed beforehand."""
        model, batch = self._models[dtype], len(id_lists)
        heads, epsilon = model.config.num_attention_heads, model.config.layer_norm_eps
        embedded = model.embeddings(torch.tensor(id_lists, device=self._device)).flatten(0, 1).clone()
        backend = attention_backend(embedded, batch, heads)

        def forward() -> torch.Tensor:
            x = embedded
            with sdpa_kernel(backend):
                for layer in self._layers[dtype]:
                    x = self._compiled(x, layer, batch, heads, epsilon)
            return x

        burst, out = _as_graph(forward) if self._device.type == "cuda" else (on_host_clock(forward), forward())
        return Tuned(burst, relative_error(out, self.states(id_lists)), backend.name.lower())
