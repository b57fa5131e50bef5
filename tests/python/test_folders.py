"""Model folders as they are found: old, odd, incomplete or damaged."""

import json
import shutil
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import godwit
import tiny_models as tiny
from tiny_models import TEXTS, WIDTH, edit_json

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 90868376\n"
A_TENSOR = "bert.encoder.layer.1.output.dense.weight"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    tiny.save(root / "whole", head="ForSequenceClassification")
    tiny.save(root / "sharded", head="ForSequenceClassification", shard_size="100KB")
    return root


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals / "whole", tmp_path / "model")


@pytest.fixture
def sharded(originals, tmp_path):
    return shutil.copytree(originals / "sharded", tmp_path / "model")


def load(folder):
    return godwit.load(folder, device="cpu")


def assert_refused(folder, kind, *words):
    with pytest.raises(kind) as caught:
        load(folder)
    for word in (str(folder), *words):
        assert word in str(caught.value)


def assert_unchanged(folder, originals, device="cpu"):
    found, wanted = (godwit.load(path, device=device).classify(TEXTS) for path in (folder, originals / "whole"))
    assert np.array_equal(found, wanted)


def edit_tensors(path, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(edit(tensors), path)


def without(name):
    return lambda tensors: {key: tensor for key, tensor in tensors.items() if key != name}


def add_modules(folder, *modules):
    """Each module is its class, its folder and its config."""
    modules = [("Transformer", "", None), *modules]
    for _, path, config in modules:
        if config is not None:
            (folder / path).mkdir()
            edit_json(folder / path / "config.json", **config)
    prefix = "sentence_transformers.models."
    entries = [{"path": path, "type": kind if "." in kind else prefix + kind} for kind, path, _ in modules]
    (folder / "modules.json").write_text(json.dumps(entries))


POOLING = ("Pooling", "1_Pooling", {"pooling_mode_mean_tokens": True})


def test_old_names_and_unused_tensors(folder, originals):
    def age(tensors):
        renamed = {
            name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
            for name, tensor in tensors.items()
        }
        return renamed | {"bert.embeddings.position_ids": torch.arange(96)[None], "nothing": torch.zeros(0, 3)}

    edit_tensors(folder / WEIGHTS, age)
    assert_unchanged(folder, originals)


def test_no_prefix_and_no_class_name(folder, originals):
    edit_tensors(folder / WEIGHTS, lambda tensors: {k.removeprefix("bert."): v for k, v in tensors.items()})
    edit_json(folder / "config.json", architectures=None)
    assert_unchanged(folder, originals)


@pytest.mark.parametrize("shift", [1, 2, 3])
def test_unaligned_data(folder, originals, device, shift):
    data = (folder / WEIGHTS).read_bytes()
    (size,) = struct.unpack_from("<Q", data)
    (folder / WEIGHTS).write_bytes(
        struct.pack("<Q", size + shift) + data[8 : 8 + size] + b" " * shift + data[8 + size :]
    )
    assert_unchanged(folder, originals, device)


def test_config_saved_on_windows(folder, originals):
    config = folder / "config.json"
    text = config.read_text().replace("\n", "\r\n")
    config.write_bytes(text.encode("utf-8-sig"))
    assert_unchanged(folder, originals)
    config.write_bytes(text.encode("utf-16"))
    assert_refused(folder, godwit.FileError, "config.json", "UTF-16")


@pytest.mark.parametrize("name", [WEIGHTS, "config.json", "tokenizer.json"])
def test_lfs_pointer(folder, name):
    (folder / name).write_text(LFS_POINTER)
    assert_refused(folder, godwit.FileError, name, "Git LFS pointer", "git lfs pull")


@pytest.mark.parametrize("kept", [0, 5, 100, 100_000, -1])
def test_cut_off_download(folder, kept):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:kept])
    assert_refused(folder, godwit.FileError, WEIGHTS, "cut off", "download it again")


def test_error_page_as_weights(folder):
    (folder / WEIGHTS).write_text("<!DOCTYPE html><title>403 Forbidden</title>")
    assert_refused(folder, godwit.FileError, WEIGHTS, "does not begin as a safetensors file", "download it again")


def test_only_a_pickle(folder):
    torch.save(load_file(folder / WEIGHTS), folder / "pytorch_model.bin")
    (folder / WEIGHTS).unlink()
    assert_refused(folder, godwit.FileError, "pytorch_model.bin", "only safetensors", "save_pretrained")
    (folder / "pytorch_model.bin").rename(folder / WEIGHTS)
    assert_refused(folder, godwit.FileError, WEIGHTS, "PyTorch", "convert")


@pytest.mark.parametrize("name", [WEIGHTS, "config.json"])
def test_missing_file(folder, name):
    (folder / name).unlink()
    assert_refused(folder, godwit.FileError, name)
    (folder / name).symlink_to("a blob that was deleted")
    assert_refused(folder, godwit.FileError, name, "link", "download it again")


@pytest.mark.parametrize("name", [A_TENSOR, "bert.embeddings.word_embeddings.weight", "bert.pooler.dense.bias"])
def test_missing_tensor(folder, name):
    edit_tensors(folder / WEIGHTS, without(name))
    assert_refused(folder, godwit.FileError, WEIGHTS, f'"{name}" is missing')


def test_missing_head(folder):
    edit_tensors(folder / WEIGHTS, without("classifier.weight"))
    model = load(folder)
    assert model.embed(TEXTS).shape == (len(TEXTS), WIDTH)
    with pytest.raises(godwit.InvalidError, match=r"classifier\.weight"):
        model.classify(TEXTS)


def test_integer_weights(folder):
    edit_tensors(folder / WEIGHTS, lambda tensors: tensors | {A_TENSOR: tensors[A_TENSOR].to(torch.int8)})
    assert_refused(folder, godwit.UnsupportedError, A_TENSOR, "I8")


def test_weights_that_are_not_finite(folder, device):
    def damage(tensors):
        tensors["bert.embeddings.word_embeddings.weight"][9, 0] = torch.nan
        return tensors

    edit_tensors(folder / WEIGHTS, damage)
    model = godwit.load(folder, device=device)
    for call in (model.embed, model.classify, model.hidden_states):
        with pytest.raises(godwit.Error, match=r"input 1: .*not finite"):
            call([[2, 8, 3], [2, 9, 3]])
        assert np.isfinite(call([[2, 8, 3]])).all()


def test_missing_shard(sharded):
    shard = sorted(sharded.glob("model-*"))[1]
    shard.unlink()
    assert_refused(sharded, godwit.FileError, shard.name, "missing", "download")


def test_tensor_missing_from_its_shard(sharded):
    shard = json.loads((sharded / INDEX).read_text())["weight_map"][A_TENSOR]
    edit_tensors(sharded / shard, without(A_TENSOR))
    assert_refused(sharded, godwit.FileError, f'"{A_TENSOR}" is missing')


@pytest.mark.parametrize("absolute", [False, True])
def test_shard_outside_the_folder(sharded, originals, absolute):
    outside = shutil.copy(originals / "whole" / WEIGHTS, sharded.parent)
    edit_json(sharded / INDEX, weight_map={A_TENSOR: str(outside) if absolute else f"../{WEIGHTS}"})
    assert_refused(sharded, godwit.FileError, INDEX, "outside")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "mpnet"),
        ("position_embedding_type", "relative_key"),
        ("hidden_act", "quick_gelu"),
        ("is_decoder", True),
        ("add_cross_attention", True),
        ("quantization_config", {"quant_method": "bitsandbytes"}),
        ("pruned_heads", {"0": [1]}),
    ],
    ids=str,
)
def test_unsupported_options(folder, key, value):
    edit_json(folder / "config.json", **{key: value})
    assert_refused(folder, godwit.UnsupportedError, "config.json", key, value if isinstance(value, str) else "")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("model_type", None, '"model_type" is missing'),
        ("hidden_size", "64", '"hidden_size" is a string'),
        ("hidden_size", 128, "[300, 64], and config.json implies [300, 128]"),
        ("num_attention_heads", 0, '"num_attention_heads" is 0'),
        ("num_attention_heads", 5, "not a multiple"),
        ("num_hidden_layers", 3, '"bert.encoder.layer.2.attention.self.query.weight" is missing'),
        ("vocab_size", 2**70, '"vocab_size"'),
        ("layer_norm_eps", float("nan"), '"layer_norm_eps"'),
        ("id2label", {"0": "one"}, '"classifier.weight" has shape [2, 64]'),
    ],
    ids=str,
)
def test_wrong_config(folder, key, value, words):
    edit_json(folder / "config.json", **{key: value})
    assert_refused(folder, godwit.FileError, "config.json", words)


def test_adapter(folder):
    edit_json(folder / "adapter_config.json", peft_type="LORA")
    assert_refused(folder, godwit.UnsupportedError, "adapter_config.json", "merge")


def test_no_tokenizer(folder, originals):
    for file in folder.glob("tokenizer*"):
        file.unlink()
    model, whole = load(folder), load(originals / "whole")
    assert np.array_equal(model.embed([whole.tokenize(text) for text in TEXTS]), whole.embed(TEXTS))
    with pytest.raises(godwit.FileError, match=r"tokenizer\.json"):
        model.embed(TEXTS)


def test_tokenizer_larger_than_the_model(tmp_path):
    tiny.save(tmp_path, vocab_size=50)
    with pytest.raises(godwit.FileError, match=r"input 1: the tokenizer .* does not fit"):
        load(tmp_path).embed(["a", "a flight"])


DENSE = {"in_features": WIDTH, "out_features": 8}


@pytest.mark.parametrize(
    ("modules", "kind", "words"),
    [
        ([POOLING, ("CNN", "2_CNN", {})], godwit.UnsupportedError, "models.CNN is not supported"),
        ([("custom_st.Pooling", "1_Pooling", {})], godwit.UnsupportedError, "custom_st.Pooling is not supported"),
        ([("Dense", "1_Dense", DENSE), POOLING], godwit.UnsupportedError, "Dense cannot run at this place"),
        ([("Pooling", "1", {"pooling_mode": "median"})], godwit.UnsupportedError, "median"),
        ([("Pooling", "1_Pooling", None)], godwit.FileError, "1_Pooling/config.json: is missing"),
        ([("Pooling", "../other", None)], godwit.FileError, "outside"),
        ([], godwit.FileError, "Pooling"),
        ([POOLING, ("Dense", "2_Dense", DENSE)], godwit.FileError, "2_Dense: has neither model.safetensors"),
        (
            [POOLING, ("Dense", "2", DENSE | {"activation_function": "torch.nn.modules.activation.Mish"})],
            godwit.UnsupportedError,
            "Mish",
        ),
        (
            [POOLING, ("Normalize", "2", {"module_input_name": "token_embeddings"})],
            godwit.UnsupportedError,
            "token_embeddings",
        ),
    ],
)
def test_modules_that_are_refused(folder, modules, kind, words):
    add_modules(folder, *modules)
    assert_refused(folder, kind, words)


def test_dense_of_the_wrong_width(folder):
    add_modules(folder, POOLING, ("Dense", "2_Dense", {"in_features": 32, "out_features": 8, "bias": False}))
    save_file({"linear.weight": torch.zeros(8, 32)}, folder / "2_Dense" / WEIGHTS)
    assert_refused(folder, godwit.FileError, "2_Dense/config.json", "32", str(WIDTH))


@pytest.mark.parametrize(
    ("file", "key", "value"),
    [
        ("sentence_bert_config.json", "transformer_task", "fill-mask"),
        ("sentence_bert_config.json", "config_args", {"num_hidden_layers": 1}),
        ("config_sentence_transformers.json", "model_type", "SparseEncoder"),
    ],
    ids=str,
)
def test_recipe_options_that_are_refused(folder, file, key, value):
    add_modules(folder, POOLING)
    edit_json(folder / file, **{key: value})
    assert_refused(folder, godwit.UnsupportedError, file, value if isinstance(value, str) else key)
