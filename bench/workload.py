"""The models and inputs that the benchmarks run."""

import argparse
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

POOL_SIZE = 1 << 22  # of random weights, from which tensors are cut: drawing them all takes longer than a benchmark

BERT_BASE_CASED = {
    "architectures": ["BertModel"],
    "model_type": "bert",
    "hidden_act": "gelu",
    "hidden_size": 768,
    "intermediate_size": 3072,
    "layer_norm_eps": 1e-12,
    "max_position_embeddings": 512,
    "num_attention_heads": 12,
    "num_hidden_layers": 12,
    "pad_token_id": 0,
    "type_vocab_size": 2,
    "vocab_size": 28996,
}


class Cell(NamedTuple):
    dtype: str
    batch: int
    length: int


def random_ids(lengths: Sequence[int], vocabulary_size: int) -> list[list[int]]:
    rng = np.random.default_rng(lengths)
    return [rng.integers(1, vocabulary_size, length).tolist() for length in lengths]


def _bert_shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, inner = config["hidden_size"], config["intermediate_size"]
    yield "embeddings.word_embeddings.weight", (config["vocab_size"], width)
    yield "embeddings.position_embeddings.weight", (config["max_position_embeddings"], width)
    yield "embeddings.token_type_embeddings.weight", (config["type_vocab_size"], width)
    layer = {
        **dict.fromkeys((f"attention.self.{name}" for name in ("query", "key", "value")), (width, width)),
        "attention.output.dense": (width, width),
        "attention.output.LayerNorm": (width,),
        "intermediate.dense": (inner, width),
        "output.dense": (width, inner),
        "output.LayerNorm": (width,),
    }
    modules: dict[str, tuple[int, ...]] = {"embeddings.LayerNorm": (width,)}
    for index in range(config["num_hidden_layers"]):
        modules |= {f"encoder.layer.{index}.{name}": shape for name, shape in layer.items()}
    for name, shape in modules.items():
        yield f"{name}.weight", shape
        yield f"{name}.bias", shape[:1]


def _gpt2_shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    width = config["n_embd"]
    yield "wte.weight", (config["vocab_size"], width)
    yield "wpe.weight", (config["n_positions"], width)
    layer = {
        **dict.fromkeys(("ln_1", "ln_2"), (width,)),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    modules = {f"h.{index}.{name}": shape for index in range(config["n_layer"]) for name, shape in layer.items()}
    for name, shape in (modules | {"ln_f": (width,)}).items():
        yield f"{name}.weight", shape
        yield f"{name}.bias", shape[-1:]


def _t5_shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, inner = config["d_model"], config["d_ff"]
    yield "shared.weight", (config["vocab_size"], width)
    feed_forward = {"DenseReluDense.wi": (inner, width), "DenseReluDense.wo": (width, inner)}
    for stack, kinds in [("encoder", ["Self"]), ("decoder", ["Self", "EncDec"])]:
        yield f"{stack}.final_layer_norm.weight", (width,)
        yield f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight", (32, config["num_heads"])
        attentions = [{f"{kind}Attention.{part}": (width, width) for part in "qkvo"} for kind in kinds]
        for block, (index, layer) in product(range(config["num_layers"]), enumerate([*attentions, feed_forward])):
            for name, shape in (layer | {"layer_norm": (width,)}).items():
                yield f"{stack}.block.{block}.layer.{index}.{name}.weight", shape


def write_random_model(folder: Path, config: dict[str, Any]) -> None:
    """Writes a model folder with normal weights, as training would start from."""
    shapes = dict({"bert": _bert_shapes, "gpt2": _gpt2_shapes, "t5": _t5_shapes}[config["model_type"]](config))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in shapes.items():
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    rng = np.random.default_rng(0)
    normal = rng.standard_normal(POOL_SIZE, np.float32) * np.float32(0.02)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in shapes.items():
            is_gain = len(shape) == 1 and name.endswith("weight")
            values = np.resize(normal[rng.integers(POOL_SIZE // 2) :], shape)
            (values + 1 if is_gain else values).tofile(file)
    (folder / "config.json").write_text(json.dumps(config))


def add_model_options(parser: argparse.ArgumentParser) -> None:
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default="google-bert/bert-base-cased", help="a BERT folder or hub name")
    source.add_argument("--random-weights", action="store_true", help="bert-base-cased's shapes, with no download")


@contextmanager
def chosen_model(options: argparse.Namespace) -> Iterator[str]:
    """The folder or name that the options of add_model_options() ask for."""
    if not options.random_weights:
        yield options.model
        return
    with tempfile.TemporaryDirectory(prefix="godwit-bench-") as folder:
        write_random_model(Path(folder), BERT_BASE_CASED)
        yield folder
