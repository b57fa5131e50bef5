"""Tiny models whose FP8 weights are known exactly, so that transformers can run the same ones."""

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

import tiny_generators as generators
import tiny_models as tiny
import tiny_whispers as whispers

E4M3 = torch.float8_e4m3fn
NAMES = ["bert", "distilbert", "roberta", *generators.CONFIGS, "whisper"]


def build(name):
    if name in generators.CONFIGS:
        return generators.build(name)
    if name == "whisper":
        return whispers.build("v2")
    torch.manual_seed(0)
    return tiny.roughen(transformers.AutoModel.from_config(tiny.config_for(name)))


def inputs(model):
    """Lengths on both sides of the limits between kernels for few rows and for many."""
    return tiny.random_ids([1, 5, 19, 90], model.config.vocab_size)


def listens(model):
    return model.config.model_type == "whisper"


def reference_results(model):
    if listens(model):
        [window] = whispers.random_features(model, 1)
        return np.concatenate([whispers.logits(model, window, ids) for ids in inputs(model)])
    if not model.can_generate():
        return np.concatenate(tiny.hidden_states(model, inputs(model)))
    crosses = model.config.is_encoder_decoder
    return np.concatenate([generators.logits(model, ids, ids[::-1] if crosses else None) for ids in inputs(model)])


def results(loaded, model):
    if listens(model):
        [window] = whispers.random_features(model, 1)
        return np.concatenate([loaded.logits(ids, input_features=window) for ids in inputs(model)])
    if not model.can_generate():
        return np.concatenate([loaded.hidden_states([ids])[0] for ids in inputs(model)])
    crosses = model.config.is_encoder_decoder
    return np.concatenate([loaded.logits(ids, ids[::-1] if crosses else None) for ids in inputs(model)])


def _rows_on_grid(rows, columns):
    """Rows of e4m3 values that sum to zero. They remain so when neighbours share a gain of 1/2, 1 or 2."""
    values = (torch.randn(rows, columns // 2) * 40).clamp(-112, 112).round().to(E4M3).float()
    values[torch.arange(rows), torch.randint(columns // 2, (rows,))] = 448
    paired = torch.stack([values, -values], 2).flatten(1)
    return torch.nn.functional.pad(paired, (0, columns % 2)) * torch.empty(rows, 1).uniform_(0.5, 1.5)


def _table_on_grid(rows, columns):
    half = _rows_on_grid(rows // 2, columns)
    return torch.cat([half, -half, torch.zeros(rows % 2, columns)])


@torch.no_grad()
def put_on_grid(model):
    """Gives the model weights that rounding at load does not change, whether or not it folds norms into them.

    The vocabulary's rows get a large common part, as GPT-2's have, which is on no grid.
    """
    for module in model.modules():
        weight = getattr(module, "weight", None)
        if weight is not None and weight.ndim == 1:
            weight.copy_(2.0 ** torch.randint(-1, 2, (len(weight),)).repeat_interleave(2)[: len(weight)])
        elif isinstance(module, torch.nn.Linear | Conv1D | torch.nn.Embedding):
            rows = weight.T if isinstance(module, Conv1D) else weight
            is_vocabulary = len(rows) == model.config.vocab_size
            values = (_table_on_grid if is_vocabulary else _rows_on_grid)(*rows.shape)
            values *= 0.75 * rows.std() / values.std()
            rows.copy_(values + (torch.randn(rows.shape[1]) * values.std() if is_vocabulary else 0))
    return model


def _channel_maxima(weight, transposed):
    return weight.abs().amax(0 if transposed else 1, keepdim=True)


# For each way of saving: the scales' name, the largest magnitudes that they stand for, and "quantization_config".
CONVENTIONS = {
    "compressed-tensors": (
        "weight_scale",
        lambda weight, transposed: _channel_maxima(weight, transposed).bfloat16(),
        {"quant_method": "compressed-tensors", "format": "float-quantized", "transform_config": {}},
    ),
    "fbgemm": ("weight_scale", _channel_maxima, {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
    "scalar": ("weight_scale", lambda weight, _: weight.abs().max(), {"quant_method": "fp8"}),
    "inverse": (
        "weight_scale_inv",
        lambda weight, _: weight.abs().max().reshape(1, 1),
        {"quant_method": "fp8", "weight_block_size": None},
    ),
    "list": (
        "weight_scale",
        lambda weight, transposed: _channel_maxima(weight, transposed).flatten(),
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"},
    ),
    "input channels": ("weight_scale", lambda weight, transposed: _channel_maxima(weight, not transposed), None),
}


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    # The old file is mapped, and must not be written over.
    save_file(tensors, folder / "new.safetensors", {"format": "pt"})
    (folder / "new.safetensors").replace(folder / "model.safetensors")


def save_rounded(model, folder, convention, tables=True):
    """Saves the model in folder/fp8, and the same rounded weights as FP32 in folder/wide. Returns the latter model."""
    scale_name, maxima_of, config = CONVENTIONS[convention]
    widened = {}

    def round_matrices(tensors):
        for name, weight in list(tensors.items()):
            if (
                weight.ndim != 2
                or not name.endswith("weight")
                or (not tables and len(weight) == model.config.vocab_size)
            ):
                continue
            transposed = ".c_" in name
            scales = tensors[name.removesuffix("weight") + scale_name] = maxima_of(weight, transposed) / 448 + 1e-20
            broadcast = scales[:, None].float() if scales.ndim == 1 and not transposed else scales.float()
            tensors[name] = (weight / broadcast).clamp(-448, 448).to(E4M3)
            tensors[name.removesuffix("weight") + "input_scale"] = torch.ones(1)
            widened[name] = tensors[name].float() * broadcast

    for form, change in [("fp8", round_matrices), ("wide", lambda tensors: tensors.update(widened))]:
        model.save_pretrained(folder / form)
        edit_tensors(folder / form, change)
    tiny.edit_json(folder / "fp8" / "config.json", quantization_config=config)
    return type(model).from_pretrained(folder / "wide").eval()
