"""The models and inputs that the benchmarks run."""

import argparse
import json
import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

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


def write_random_bert(folder: Path, config: dict[str, Any]) -> None:
    """Writes a model folder with normal weights, as training would start from."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, shape in _bert_shapes(config):
        start, end = end, end + 4 * math.prod(shape)
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    rng = np.random.default_rng(0)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape in _bert_shapes(config):
            mean = 1.0 if name.endswith("LayerNorm.weight") else 0.0
            (rng.standard_normal(shape, np.float32) * 0.02 + mean).tofile(file)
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
        write_random_bert(Path(folder), BERT_BASE_CASED)
        yield folder
