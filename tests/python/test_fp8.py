"""Models with FP8 weights, rounded at load or stored so. Run with -s to see the measured figures."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import fp8_models as fp8
import godwit
import tiny_generators as generators
import tiny_models as tiny

ON_HOPPER = any(device.compute_capability == 90 for device in godwit.devices())


def error(found, wanted):
    return np.sqrt(np.mean((found - wanted) ** 2)) / wanted.std()


def allowance(folder, device, model, dtype="auto"):
    """Twice the error that the same weights give without FP8, which comes from the activations' type."""
    loaded = godwit.load(folder, device, dtype)
    return 2 * error(fp8.results(loaded, model), fp8.reference_results(model)) + 1e-5


def assert_right(loaded, model, allowed):
    found = error(fp8.results(loaded, model), fp8.reference_results(model))
    print(f"{loaded.family}, {loaded.dtype} on {loaded.device}: error {found:.1e}, allowed {allowed:.1e}")
    assert found <= allowed


@pytest.fixture(scope="module", params=fp8.NAMES)
def on_grid(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = fp8.put_on_grid(fp8.build(request.param))
    model.save_pretrained(folder)
    return folder, model


@pytest.fixture(scope="module", params=fp8.NAMES)
def ordinary(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = fp8.build(request.param)
    model.save_pretrained(folder)
    return folder, model


# ---- Rounded at load ----


def test_weights_on_the_grid_lose_nothing(on_grid, device):
    folder, model = on_grid
    loaded = godwit.load(folder, device, "fp8")
    assert loaded.dtype == "fp8"
    assert_right(loaded, model, allowance(folder, device, model))


@pytest.mark.parametrize("level", ["plain", "avx2"])
def test_every_cpu_level(on_grid, monkeypatch, level):
    monkeypatch.setenv("GODWIT_CPU", level)
    assert_right(godwit.load(on_grid[0], "cpu", "fp8"), on_grid[1], 2e-5)


@pytest.mark.parametrize("beams", [1, 4])
def test_searches_see_whole_logits(on_grid, device, beams):
    """The repetition penalty depends on a logit's sign, so it notices if the vocabulary's common part is lost."""
    folder, model = on_grid
    if not model.can_generate() or fp8.listens(model):
        pytest.skip("it does not generate from text")
    options = {"num_beams": beams, "max_new_tokens": 12, "repetition_penalty": 1.3 if device == "cpu" else 1.0}
    prompts = fp8.inputs(model)
    found = godwit.load(folder, device, "fp8").generate(prompts, **options)
    for prompt, hypotheses in zip(prompts, found, strict=True):
        if device == "cpu":
            generators.assert_same(hypotheses, generators.generate(model, prompt, **options))
            continue
        # In 16 bits a near tie may go either way, so the reference scores whatever was chosen.
        ids, start = hypotheses[0].ids, generators.start_of(model)
        sequences = (prompt, start + ids[:-1]) if start else (prompt + ids[:-1],)
        logits = torch.tensor(generators.logits(model, *sequences)[-len(ids) :])
        score = logits.log_softmax(1)[range(len(ids)), ids].mean().item()
        assert abs(hypotheses[0].score - score) <= 0.03 * logits.std()


def test_rounds_as_well_as_pytorch(ordinary, device, tmp_path):
    folder, model = ordinary
    wanted = fp8.reference_results(model)
    theirs = error(fp8.reference_results(fp8.save_rounded(model, tmp_path, "fbgemm")), wanted)
    assert theirs / 2 <= error(fp8.results(godwit.load(folder, device, "fp8"), model), wanted) <= 1.5 * theirs


@pytest.mark.skipif(not ON_HOPPER, reason="no Hopper GPU")
def test_hopper_and_the_cpu_round_alike(ordinary):
    folder, model = ordinary
    if model.config.hidden_size % 16:
        pytest.skip("Hopper folds no norms at this width")
    on_gpu, on_cpu = (fp8.results(godwit.load(folder, device, "fp8"), model) for device in ("cuda", "cpu"))
    assert error(on_gpu, on_cpu) <= allowance(folder, "cuda", model)


def test_same_bits_every_way(ordinary, device, monkeypatch):
    folder, model = ordinary
    writes = model.can_generate() and not fp8.listens(model)
    outcomes = []
    for threads, switched_off in [(1, None), (3, "GODWIT_PDL"), (2, "GODWIT_GRAPHS")]:
        for variable in ("GODWIT_PDL", "GODWIT_GRAPHS"):
            monkeypatch.setenv(variable, "0" if variable == switched_off else "1")
        loaded = godwit.load(folder, device, "fp8", threads)
        for _ in range(2):
            found = loaded.generate(fp8.inputs(model), num_beams=3, max_new_tokens=8) if writes else None
            outcomes.append((fp8.results(loaded, model).tobytes(), found))
    assert all(outcome == outcomes[0] for outcome in outcomes)


def test_folded_rows_still_cancel_the_mean(tmp_path, device):
    """A layer norm does not see a constant that is added to its input, and rounding its readers must not reveal it."""
    model = fp8.build("gpt2")
    outcomes = []
    for offset in (0, 8):
        with torch.no_grad():
            model.transformer.wpe.weight += offset
        model.save_pretrained(tmp_path / str(offset))
        outcomes.append(fp8.results(godwit.load(tmp_path / str(offset), device, "fp8"), model))
    assert error(*outcomes) <= 0.01 + allowance(tmp_path / "8", device, model)


def test_unusual_rows(tmp_path, device):
    model = fp8.put_on_grid(fp8.build("bert"))
    with torch.no_grad():
        model.encoder.layer[0].intermediate.dense.weight[:3] *= torch.tensor([[0], [1e-38], [100]])
        model.save_pretrained(tmp_path / "sound")
        model.embeddings.word_embeddings.weight[7, 0] = torch.inf
        model.save_pretrained(tmp_path / "damaged")
        model.embeddings.word_embeddings.weight[7, 0] = 0
    damaged = godwit.load(tmp_path / "damaged", device, "fp8")
    assert np.isfinite(damaged.embed([[5, 6]])).all()
    with pytest.raises(godwit.Error, match="not finite"):
        damaged.embed([[5, 7]])
    model = type(model).from_pretrained(tmp_path / "sound").eval()
    assert_right(godwit.load(tmp_path / "sound", device, "fp8"), model, allowance(tmp_path / "sound", device, model))


def test_the_command(godwit_command, tmp_path):
    tiny.save(tmp_path)
    command = [godwit_command, "embed", tmp_path, "--text", "a godwit", "--device", "cpu", "--dtype", "fp8"]
    printed = subprocess.run([*command, "--format", "jsonl"], capture_output=True, check=True).stdout
    wanted = godwit.load(tmp_path, "cpu", "fp8").embed(["a godwit"])[0]
    assert np.array_equal(np.float32(json.loads(printed)["embedding"]), wanted)


# ---- Stored as F8_E4M3 ----


@pytest.mark.parametrize(
    ("name", "convention", "tables"),
    [(name, "compressed-tensors", tables) for name in fp8.NAMES for tables in (True, False)]
    + [(name, convention, True) for name in ("gpt2", "bart") for convention in list(fp8.CONVENTIONS)[1:]],
)
def test_stored_weights_are_not_rounded_again(tmp_path, device, name, convention, tables):
    model = fp8.save_rounded(fp8.build(name), tmp_path, convention, tables)
    for dtype in ["auto", "fp8", "fp32"] + (["fp16", "bf16"] if device == "cuda" else []):
        loaded = godwit.load(tmp_path / "fp8", device, dtype)
        assert loaded.dtype == dtype.replace("auto", "fp8")
        assert_right(loaded, model, allowance(tmp_path / "wide", device, model, dtype.replace("fp8", "auto")))
    held, wide = (godwit.load(tmp_path / form, device) for form in ("fp8", "wide"))
    assert held.parameters == wide.parameters
    assert held.weight_bytes < wide.weight_bytes or convention == "input channels"


LAYER = "encoder.layer.1.output.dense.weight"


def changed(name, change):
    return lambda tensors: tensors.update({name: change(tensors.get(name))})


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        (lambda tensors: tensors.pop(LAYER + "_scale"), godwit.FileError, "is F8_E4M3, but has no .*weight_scale"),
        (changed(LAYER + "_scale", lambda _: torch.ones(2, 4)), godwit.UnsupportedError, r"\[2, 4\].*no block"),
        (changed(LAYER + "_scale", lambda _: torch.ones(64, 4)), godwit.UnsupportedError, "no block or group"),
        (changed(LAYER + "_scale", lambda _: torch.ones(0)), godwit.UnsupportedError, r"shape \[0\]"),
        (changed(LAYER + "_scale", lambda old: old * torch.nan), godwit.FileError, "must be finite"),
        (changed(LAYER + "_scale", lambda old: old.to(torch.uint8)), godwit.UnsupportedError, "is U8"),
        (changed(LAYER + "_zero_point", lambda _: torch.ones(1)), godwit.UnsupportedError, "symmetric"),
        (changed(LAYER, lambda old: old.to(torch.float8_e5m2)), godwit.UnsupportedError, "is F8_E5M2"),
        (changed("embeddings.LayerNorm.bias", lambda old: old.to(fp8.E4M3)), godwit.UnsupportedError, "is F8_E4M3"),
    ],
)
def test_refused_tensors(tmp_path, change, kind, message):
    fp8.save_rounded(fp8.build("bert"), tmp_path, "fbgemm")
    fp8.edit_tensors(tmp_path / "fp8", change)
    with pytest.raises(kind, match=message):
        godwit.load(tmp_path / "fp8", "cpu")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"load_in_8bit": True}, "quant_method"),
        ({"quant_method": "gptq"}, "gptq"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "pack-quantized"),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "transform_config"),
        ({"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
    ],
)
def test_refused_methods(tmp_path, config, message):
    tiny.save(tmp_path)
    tiny.edit_json(tmp_path / "config.json", quantization_config=config)
    with pytest.raises(godwit.UnsupportedError, match=f"quantization_config.*{message}"):
        godwit.load(tmp_path, "cpu")


# ---- Real checkpoints ----


@pytest.fixture
def quality(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).resolve().parents[2] / "bench")
    import fp8_quality

    return fp8_quality


def assert_halved(rounded, wide):
    """Beside 16 bits. Scales, biases and positions are not rounded."""
    assert wide.dtype != "fp8"
    assert rounded.weight_bytes <= 0.52 * 2 * wide.parameters


@pytest.mark.parametrize(
    ("name", "tokens"),
    [("distilbert/distilgpt2", 1024), pytest.param("openai-community/gpt2", 8192, marks=pytest.mark.full)],
)
def test_gpt2_keeps_its_perplexity(checkpoint, quality, device, name, tokens):
    rounded, wide = (godwit.load(checkpoint(name), device, dtype) for dtype in ("fp8", "auto"))
    ids = wide.tokenize(quality.python_manual())[:tokens]
    found, wanted = quality.perplexity(rounded, ids), quality.perplexity(wide, ids)
    print(f"perplexity {found:.3f} in fp8, {wanted:.3f} in {wide.dtype}")
    assert 10 < wanted < 150
    assert abs(found / wanted - 1) <= 0.02
    assert_halved(rounded, wide)


def test_minilm_keeps_its_correlation(checkpoint, shared_data, quality, device):
    folder = checkpoint("sentence-transformers/all-MiniLM-L6-v2")
    rounded, wide = (godwit.load(folder, device, dtype) for dtype in ("fp8", "auto"))
    pairs = quality.read_pairs(shared_data / "text" / "stsb_test_open.tsv")
    found, wanted = quality.correlation(rounded, pairs), quality.correlation(wide, pairs)
    print(f"Spearman's correlation {found:.4f} in fp8, {wanted:.4f} in {wide.dtype}")
    assert wanted > 0.8
    assert abs(found - wanted) <= 0.005
    assert_halved(rounded, wide)
