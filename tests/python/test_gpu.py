"""Full-size models on a GPU. Run with -s to see the measured errors."""

import copy
import itertools
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sentence_transformers as st
import torch
import transformers

import godwit
import tiny_models as tiny

pytestmark = pytest.mark.skipif(len(godwit.devices()) == 1, reason="no GPU")

VOCABULARY_SIZE = 28996
TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
BATCHES = {
    **{f"{count}x{length}": [length] * count for count in (1, 8) for length in (8, 31, 128, 257, 512)},
    "ragged": [1, 512, 7, 64, 65, 300, 2, 129, 511, 33],
    "many short": list(range(3, 43)),
}


@pytest.fixture(scope="module")
def bert_base(tmp_path_factory):
    """The folder of a random model with bert-base-cased's config, and the model."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = tiny.roughen(transformers.BertModel(transformers.BertConfig(vocab_size=VOCABULARY_SIZE)))
    folder = tmp_path_factory.mktemp("bert-base")
    model.save_pretrained(folder)
    return folder, model


@torch.no_grad()
def pytorch_states(model, id_lists):
    lengths = torch.tensor([len(ids) for ids in id_lists])
    padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(ids) for ids in id_lists], batch_first=True)
    live = (torch.arange(padded.shape[1]) < lengths[:, None]).to(model.device)
    # cuDNN's attention would compile a kernel for every shape.
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION, backends.MATH]):
        states = model(padded.to(model.device), attention_mask=live).last_hidden_state
    return states[live].double().cpu().numpy()


def errors(found, wanted):
    return np.array([np.abs(found - wanted).max(), np.sqrt(np.mean((found - wanted) ** 2))])


@pytest.mark.parametrize(("dtype", "allowance"), [("fp16", 2), ("bf16", 2), ("fp32", 4)])
def test_as_accurate_as_pytorch(bert_base, dtype, allowance):
    folder, reference = bert_base
    assert torch.get_float32_matmul_precision() == "highest"
    exact = copy.deepcopy(reference).double() if dtype == "fp32" else reference
    peer = copy.deepcopy(reference).to(TYPES[dtype])
    model = godwit.load(folder, device="cuda", dtype=dtype)
    too_far = []
    for name, lengths in BATCHES.items():
        id_lists = tiny.random_ids(lengths, VOCABULARY_SIZE)
        wanted = pytorch_states(exact, id_lists)
        ours = errors(np.concatenate(model.hidden_states(id_lists)), wanted)
        theirs = errors(pytorch_states(peer, id_lists), wanted)
        print(
            f"{dtype} {name:>10}: worst {ours[0]:.2e}, PyTorch's {theirs[0]:.2e};"
            f" rms {ours[1]:.2e}, PyTorch's {theirs[1]:.2e}"
        )
        if not (ours <= allowance * theirs).all():
            too_far.append(name)
    assert not too_far


@pytest.mark.parametrize("dtype", TYPES)
def test_same_bits_every_way(bert_base, monkeypatch, dtype):
    batches = {name: tiny.random_ids(lengths, VOCABULARY_SIZE) for name, lengths in BATCHES.items()}
    first = {}
    for switched_off, repeats in [(None, 4), ("GODWIT_PDL", 1), ("GODWIT_GRAPHS", 2)]:
        for variable in ("GODWIT_PDL", "GODWIT_GRAPHS"):
            monkeypatch.setenv(variable, "0" if variable == switched_off else "1")
        with godwit.load(bert_base[0], device="cuda", dtype=dtype) as model:
            # Batches alternate, so that a kernel that reads too early finds another batch's values.
            for _, (name, id_lists) in itertools.product(range(repeats), batches.items()):
                bits = np.concatenate([*model.hidden_states(id_lists), model.embed(id_lists)]).view(np.uint32)
                assert np.array_equal(bits, first.setdefault(name, bits)), (name, switched_off)


@pytest.fixture
def sentences(request):
    try:
        rows = (request.getfixturevalue("shared_data") / "text" / "stsb_test_open.tsv").read_text().splitlines()
        return [row.split("\t")[4] for row in rows[1::2]][:400]
    except (pytest.skip.Exception, FileNotFoundError):
        who = ["The godwit", "A tired engineer", "My neighbour's cat", "Nobody", "The committee", "Her brother"]
        did = ["crossed the ocean", "refused to answer", "slept", "found a cheaper route", "read the report twice"]
        when = [".", " before dawn.", " in 1987, against all advice.", " while it rained!", " on Tuesday?", " again."]
        return [f"{a} {b}{c}" for a, b, c in itertools.product(who, did, when)] + [tiny.LONG_TEXT]


def test_trained_weights(checkpoint, sentences):
    folder = checkpoint("sentence-transformers/all-MiniLM-L6-v2")
    wanted = st.SentenceTransformer(str(folder)).encode(sentences).astype(np.float64)
    for dtype in ("auto", "fp32"):
        model = godwit.load(folder, device="cuda", dtype=dtype)
        for how, found in [
            ("together", model.embed(sentences)),
            ("alone", np.concatenate([model.embed(text) for text in sentences])),
        ]:
            cosines = (found * wanted).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(wanted, axis=1)
            print(f"{model.dtype}, {len(sentences)} sentences {how}: lowest cosine {cosines.min():.7f}")
            assert cosines.min() >= 0.9999


@pytest.mark.full
@pytest.mark.parametrize("capability", ["7.5", "8.0", "8.6"])
def test_models_on_the_portable_kernels(capability):
    """In a process of its own, since a device's description is read once."""
    files = [Path(__file__).with_name(f"test_{name}.py") for name in ("models", "generate", "whisper")]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", "cuda and not real", *files]
    subprocess.run(command, env=os.environ | {"GODWIT_GPU": capability}, check=True)
