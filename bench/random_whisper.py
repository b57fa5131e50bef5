"""Writes Whisper folders of the published sizes with random weights, in seconds."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

# Width, the encoder's layers, the decoder's, mel bins.
SIZES = {
    "tiny": (384, 4, 4, 80),
    "base": (512, 6, 6, 80),
    "small": (768, 12, 12, 80),
    "medium": (1024, 24, 24, 80),
    "large": (1280, 32, 32, 128),
    "turbo": (1280, 32, 4, 128),
}
HEAD_SIZE, FRAMES, POSITIONS = 64, 3000, 448
EOS = 50257
PROMPT = [50258, 50259, 50359, 50363]
BLOCK = 1_000_003  # weights repeat after this many; a prime, so that no two rows are alike


def config_of(size: str) -> dict[str, object]:
    width, encoder_layers, decoder_layers, bins = SIZES[size]
    config: dict[str, object] = {
        "architectures": ["WhisperForConditionalGeneration"],
        "model_type": "whisper",
        "d_model": width,
        "encoder_layers": encoder_layers,
        "decoder_layers": decoder_layers,
        "num_mel_bins": bins,
        "vocab_size": 51866 if bins == 128 else 51865,
        "decoder_start_token_id": PROMPT[0],
        "suppress_tokens": list(range(1, 50000, 570)),
        "begin_suppress_tokens": [220, EOS],
    }
    for stack in ("encoder", "decoder"):
        config |= {f"{stack}_attention_heads": width // HEAD_SIZE, f"{stack}_ffn_dim": 4 * width}
    return config | dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), EOS)


def _modules(size: str) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, encoder_layers, decoder_layers, bins = SIZES[size]
    yield "decoder.embed_tokens", (51866 if bins == 128 else 51865, width)
    yield "decoder.embed_positions", (POSITIONS, width)
    yield "encoder.embed_positions", (FRAMES // 2, width)
    yield "encoder.conv1", (width, bins, 3)
    yield "encoder.conv2", (width, width, 3)
    for stack, layers in (("encoder", encoder_layers), ("decoder", decoder_layers)):
        yield f"{stack}.layer_norm", (width,)
        for layer in (f"{stack}.layers.{index}" for index in range(layers)):
            for attention in ("self_attn", "encoder_attn")[: 1 + (stack == "decoder")]:
                yield f"{layer}.{attention}_layer_norm", (width,)
                yield from ((f"{layer}.{attention}.{part}_proj", (width, width)) for part in ("q", "k", "v", "out"))
            yield f"{layer}.final_layer_norm", (width,)
            yield f"{layer}.fc1", (4 * width, width)
            yield f"{layer}.fc2", (width, 4 * width)


def write_random_whisper(folder: Path, size: str, ending: int) -> None:
    """After PROMPT, its token number `ending` is EOS: a large multiple of that embedding is added to one position's."""
    shapes = {}
    for name, shape in _modules(size):
        shapes[f"model.{name}.weight"] = shape
        if "embed" not in name and "k_proj" not in name:
            shapes[f"model.{name}.bias"] = shape[:1]
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, shape in shapes.items():
        starts[name], end = end, end + math.prod(shape)
        header[name] = {"dtype": "F16", "shape": shape, "data_offsets": [2 * starts[name], 2 * end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)

    path, block = folder / "model.safetensors", np.random.default_rng(0).normal(0, 0.02, BLOCK).astype(np.float16)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for start in range(0, end, BLOCK):
            file.write(block[: end - start].data)
    stored = np.memmap(path, np.float16, "r+", offset=8 + len(text))
    tensors = {name: stored[starts[name] :][: math.prod(shape)].reshape(shape) for name, shape in shapes.items()}
    for name in (name for name in tensors if name.endswith("layer_norm.weight")):
        tensors[name] += 1
    words, positions = (tensors[f"model.decoder.embed_{table}.weight"] for table in ("tokens", "positions"))
    positions[len(PROMPT) + ending - 2] += 2000 * words[EOS]
    (folder / "config.json").write_text(json.dumps(config_of(size)))
