"""Small Whisper models with random weights, and what transformers computes with any Whisper."""

import numpy as np
import torch
import transformers

VOCABULARY = 203
START, EOS = 5, 2
_COMMON = {"vocab_size": VOCABULARY, "decoder_start_token_id": START, "max_target_positions": 96}
_COMMON |= {"eos_token_id": EOS, "bos_token_id": EOS, "pad_token_id": EOS}
_COMMON |= {"suppress_tokens": None, "begin_suppress_tokens": None}


def _sizes(width, heads, encoder_layers, decoder_layers):
    sizes = {"d_model": width, "encoder_layers": encoder_layers, "decoder_layers": decoder_layers}
    for stack in ("encoder", "decoder"):
        sizes |= {f"{stack}_attention_heads": heads, f"{stack}_ffn_dim": 2 * width}
    return _COMMON | sizes


CONFIGS = {
    "v2": _sizes(128, 2, 2, 2) | {"max_source_positions": 150},
    "turbo": _sizes(192, 3, 3, 1) | {"max_source_positions": 300, "num_mel_bins": 128},
    "odd": _sizes(42, 3, 1, 2)
    | {"max_source_positions": 37, "num_mel_bins": 13, "encoder_attention_heads": 1, "decoder_ffn_dim": 50}
    | {"tie_word_embeddings": False, "activation_function": "relu", "scale_embedding": True},
}


@torch.no_grad()
def build(name):
    """Layers outweigh the embeddings, or a tied model would only repeat its last token."""
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**CONFIGS[name])).eval()
    for key, weight in model.named_parameters():
        if weight.ndim == 1:
            weight.normal_(0 if key.endswith("bias") else 1, 0.1)
        else:
            weight.normal_(0, 0.25 if "embed" in key or "proj_out" in key else 1.3 * weight[0].numel() ** -0.5)
    model.generation_config.suppress_tokens = [7, 11, START]
    model.generation_config.begin_suppress_tokens = [EOS, *range(100, 140)]
    return model


def random_features(model, windows, seed=0):
    shape = (windows, model.config.num_mel_bins, 2 * model.config.max_source_positions)
    rng = np.random.default_rng(seed)
    return (rng.normal(size=shape) + rng.normal(size=(*shape[:2], 1))).astype(np.float32) / 2


def _inputs(model, features, ids):
    return {
        "input_features": torch.tensor(features[None], device=model.device, dtype=model.dtype),
        "decoder_input_ids": torch.tensor([ids], device=model.device),
    }


@torch.no_grad()
def logits(model, features, ids):
    return model(**_inputs(model, features, ids)).logits[0].float().cpu().numpy()


@torch.no_grad()
def generate(model, features, ids, **options):
    """(ids, score) for each hypothesis. Whisper's own generate() repeats the best one, so others come from its base."""
    owner = transformers.GenerationMixin if "num_return_sequences" in options else type(model)
    options |= {"return_dict_in_generate": True, "output_scores": True}
    output = owner.generate(model, **_inputs(model, features, ids), **options)
    ends = torch.tensor(options.get("eos_token_id", model.generation_config.eos_token_id)).flatten().tolist()
    scores = output["sequences_scores"].tolist() if "sequences_scores" in output else [None]
    rows = output["sequences"][:, len(ids) :].tolist()
    lengths = [next((i + 1 for i, token in enumerate(row) if token in ends), len(row)) for row in rows]
    return [(row[:length], score) for row, length, score in zip(rows, lengths, scores, strict=True)]
