"""Recordings, word error rates, and openai-whisper as the reference for transcription."""

import csv
import functools
import hashlib
import json
import math
import os
import re
import shutil
from pathlib import Path

import numpy as np

RATE = 16000
END_OF_TEXT = 50257

OPENAI_NAMES = {
    "model.": "",
    "layers": "blocks",
    "embed_tokens": "token_embedding",
    "embed_positions.weight": "positional_embedding",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "final_layer_norm": "mlp_ln",
    "encoder_attn": "cross_attn",
    "self_attn": "attn",
    "attn_layer_norm": "attn_ln",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def recordings(shared_data):
    """The rows of transcripts.tsv, by file."""
    with open(shared_data / "audio" / "transcripts.tsv", encoding="utf-8") as table:
        return {row["file"]: row for row in csv.DictReader(table, delimiter="\t", quoting=csv.QUOTE_NONE)}


@functools.cache
def samples_of(path):
    """Both sides get these same samples, so the resampler only has to be sound."""
    import soundfile

    channels, rate = soundfile.read(path, always_2d=True)
    mono = channels.mean(axis=1)
    if rate != RATE:
        seconds = len(mono) // rate + 1
        spectrum = np.fft.rfft(mono, seconds * rate)
        mono = np.fft.irfft(spectrum, seconds * RATE)[: len(mono) * RATE // rate] * RATE / rate
    return mono.astype(np.float32)


def tensor_shapes(width, bins, vocabulary):
    matrices = {"encoder.conv1": (width, bins, 3), "encoder.conv2": (width, width, 3)}
    norms = ["encoder.layer_norm", "decoder.layer_norm"]
    for layer in ("encoder.layers.0", "decoder.layers.0", "decoder.layers.1"):
        matrices |= {f"{layer}.fc1": (4 * width, width), f"{layer}.fc2": (width, 4 * width)}
        norms.append(f"{layer}.final_layer_norm")
        for attention in ("self_attn", "encoder_attn")[: 1 + layer.startswith("decoder")]:
            matrices |= {f"{layer}.{attention}.{part}_proj": (width, width) for part in ("q", "k", "v", "out")}
            norms.append(f"{layer}.{attention}_layer_norm")
    layers = matrices | dict.fromkeys(norms, (width,))
    shapes = {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items() if not name.endswith("k_proj")}
    tables = {"encoder.embed_positions": 1500, "decoder.embed_positions": 448, "decoder.embed_tokens": vocabulary}
    return shapes | {f"{name}.weight": (rows, width) for name, rows in tables.items()}


def write_random_whisper(folder, tokenizer, vocabulary=51865, bins=80):
    """One dimension of its output is constant, and makes EOT, early timestamps and lone bytes likely enough."""
    from safetensors.numpy import save_file

    rng = np.random.default_rng(0)
    weights = {}
    for name, shape in tensor_shapes(32, bins, vocabulary).items():
        deviation = 0.1 if len(shape) == 1 else 0.4 if "embed" in name else 2 * math.prod(shape[1:]) ** -0.5
        weights[name] = rng.normal(name.endswith("norm.weight"), deviation, shape).astype(np.float32)
    weights["encoder.layers.0.self_attn.q_proj.weight"] /= 16  # or PyTorch crawls through subnormal weights
    weights["decoder.layer_norm.weight"][0], weights["decoder.layer_norm.bias"][0] = 0, 4
    favour = weights["decoder.embed_tokens.weight"][:, 0]
    favour[:], favour[:256], favour[-1501:] = 0, 0.8, np.linspace(0, -0.3, 1501)
    favour[END_OF_TEXT - (vocabulary == 51864)] = 1.5
    save_file({f"model.{name}": weight for name, weight in weights.items()}, folder / "model.safetensors")

    config = {"model_type": "whisper", "d_model": 32, "vocab_size": vocabulary, "num_mel_bins": bins}
    config |= {"max_source_positions": 1500, "max_target_positions": 448}
    for stack, count in (("encoder", 1), ("decoder", 2)):
        config |= {f"{stack}_layers": count, f"{stack}_attention_heads": count, f"{stack}_ffn_dim": 128}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text(json.dumps({"alignment_heads": [[0, 1], [1, 0], [1, 1]]}))
    shutil.copyfile(tokenizer / "tokenizer.json", folder / "tokenizer.json")
    return folder


def noise(seconds, seed=0):
    """Its loudness wanders, and it has no high notes, so that the features' floor matters."""
    rng = np.random.default_rng(seed)
    count = int(seconds * RATE)
    loudness = np.interp(
        np.arange(count), np.arange(0, count + 1600, 1600), rng.uniform(0.02, 1, -(-count // 1600) + 1)
    )
    return (np.convolve(rng.normal(size=count), np.hanning(9) / 20, "same") * loudness).astype(np.float32)


def words_of(text):
    return re.findall(r"[\w']+", text.lower())


def word_errors(truth, text):
    heard = words_of(text)
    costs = list(range(len(heard) + 1))
    for row, word in enumerate(words_of(truth), 1):
        diagonal, costs[0] = costs[0], row
        for i, other in enumerate(heard, 1):
            diagonal, costs[i] = costs[i], min(diagonal + (word != other), costs[i] + 1, costs[i - 1] + 1)
    return costs[-1]


def word_error_rate(truths, texts):
    """In percent."""
    errors = sum(word_errors(truth, text) for truth, text in zip(truths, texts, strict=True))
    return 100 * errors / sum(len(words_of(truth)) for truth in truths)


def assert_orderly(transcript):
    """What every transcript promises."""
    time = 0
    for number, segment in enumerate(transcript.segments):
        assert segment.id == number and segment.text.strip()
        assert time <= segment.start < segment.end <= transcript.duration
        times = [segment.start, *(time for word in segment.words for time in (word.start, word.end)), segment.end]
        assert times == sorted(times)
        time = segment.end


@functools.cache
def openai_model(folder):
    os.environ["NUMBA_THREADING_LAYER"] = "workqueue"  # its OpenMP layer changes PyTorch's number of threads
    import torch
    from safetensors.torch import load_file
    from whisper.model import ModelDimensions, Whisper

    config = json.loads((folder / "config.json").read_text())
    sizes = "num_mel_bins max_source_positions d_model encoder_attention_heads encoder_layers"
    sizes += " vocab_size max_target_positions d_model decoder_attention_heads decoder_layers"
    model = Whisper(ModelDimensions(*(config[name] for name in sizes.split())))
    weights = load_file(folder / "model.safetensors")
    weights.pop("proj_out.weight", None)
    for old, new in OPENAI_NAMES.items():
        weights = {name.replace(old, new): tensor for name, tensor in weights.items()}
    model.load_state_dict(weights)
    heads = torch.zeros(config["decoder_layers"], config["decoder_attention_heads"], dtype=torch.bool)
    for layer, head in json.loads((folder / "generation_config.json").read_text())["alignment_heads"]:
        heads[layer, head] = True
    model.alignment_heads = heads.to_sparse()
    return model.eval()


def openai_transcript(folder, samples, cache, **options):
    """The result of openai-whisper's transcribe(), without its emptied segments. `cache` is a folder, or None."""
    key = json.dumps([str(folder), options], sort_keys=True).encode() + samples.tobytes()
    path = cache and Path(cache) / f"{hashlib.sha256(key).hexdigest()[:32]}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    result = openai_model(folder).transcribe(samples, fp16=False, **options)
    result["segments"] = [segment for segment in result["segments"] if segment["text"]]
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(result))
    return result
