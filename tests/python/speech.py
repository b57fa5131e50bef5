"""Recordings, word error rates, and openai-whisper as the reference for transcription."""

import csv
import functools
import hashlib
import json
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


def write_random_whisper(folder, tokenizer, vocabulary=51865):
    """Its logits are about as likely to end, to give a timestamp as to go on, for a few tokens in each window."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 2, "vocab_size": vocabulary}
    for stack in ("encoder", "decoder"):
        sizes |= {f"{stack}_attention_heads": 2 if stack == "decoder" else 1, f"{stack}_ffn_dim": 32}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes))
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim == 1:
                weight.normal_(0 if name.endswith("bias") else 1, 0.1)
            elif "encoder.embed" not in name:
                weight.normal_(0, 0.4 if "embed" in name else 2 * weight[0].numel() ** -0.5)
        embeddings = model.model.decoder.embed_tokens.weight
        model.model.decoder.layer_norm.weight[0], model.model.decoder.layer_norm.bias[0] = 0, 4
        embeddings[:, 0] = 0
        embeddings[END_OF_TEXT - (vocabulary == 51864), 0] = 1.3
        embeddings[-1501:, 0] = torch.linspace(0.5, -0.9, 1501)
        embeddings[:256, 0] = 0.8
    model.generation_config.alignment_heads = [[0, 1], [1, 0], [1, 1]]
    model.generation_config._from_model_config = False
    model.save_pretrained(folder)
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
