"""Input past a limit of docs/limits.md is refused at once, in little memory, with the limit in the message."""

import json
import os
import resource
import struct

import numpy as np
import pytest
from safetensors.numpy import save_file

import godwit as library
from audio_support import wav_bytes
from command_support import Command, write_bert, write_json

MEMORY_CAP = 2 * 10**9
WEIGHTS = "model.safetensors"
EMPTY_TENSOR = '{"dtype":"F32","shape":[0],"data_offsets":[0,0]}'


@pytest.fixture
def refusal(godwit_command, tmp_path):
    """The command's error. Its time is the processor's, which a busy machine does not stretch."""

    def cap_memory():
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY_CAP, MEMORY_CAP))

    def run(*arguments):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        device = [] if arguments[0] == "tokenize" else ["--device", "cpu", "--threads", "2"]
        message = Command(godwit_command, tmp_path).error(*arguments, *device, preexec_fn=cap_memory)
        seconds = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        print(f"refused in {seconds:.2f} s")
        assert seconds < 1
        return message

    return run


@pytest.fixture
def folder(tmp_path):
    return write_bert(tmp_path / "model")


def repeated(item, count):
    return (item + ",") * (count - 1) + item


def weights_with(header):
    return struct.pack("<Q", len(header)) + header.encode()


def empty_tensors(count):
    return weights_with("{" + ",".join(f'"{i}":{EMPTY_TENSOR}' for i in range(count)) + "}")


@pytest.mark.parametrize(
    ("name", "content", "limit"),
    [
        pytest.param("config.json", lambda: "[" * 10**6, "64 deep", id="depth"),
        pytest.param("config.json", lambda: f'{{"a":[{repeated("{}", 10**7)}]}}', "262144 objects", id="objects"),
        pytest.param("config.json", lambda: f'{{"a":[{repeated("[]", 10**7)}]}}', "2097152 values", id="values"),
        pytest.param("config.json", lambda: f'{{"é":/*"*/[{repeated("{}", 10**6)}]}}', "262144 objects", id="comment"),
        pytest.param("tokenizer.json", lambda: f'{{"a":[{repeated("0", 2**21)}]}}', "2097152 values", id="tokenizer"),
        pytest.param("modules.json", lambda: f"[{repeated('{}', 33)}]", "32 modules", id="modules"),
        pytest.param("vocab.txt", lambda: "\n" * 10**7, "4194304 tokens", id="tokens"),
        pytest.param("vocab.txt", lambda: "a" * 4097, "4096", id="token"),
        pytest.param(
            "tokenizer.json",
            lambda: '{"model":{"merges":[' + repeated('"a b"', 2**22 + 1) + "]}}",
            "4194304 merges",
            id="merges",
        ),
        pytest.param(WEIGHTS, lambda: struct.pack("<Q", 10**8 + 1) + b"{}", "100000000", id="header"),
        pytest.param(WEIGHTS, lambda: empty_tensors(2**17 + 1), "131072 tensors", id="tensors"),
        pytest.param(
            WEIGHTS, lambda: weights_with(f'{{"a":{{"dtype":"F32","shape":{[1] * 9}}}}}'), "than 8", id="rank"
        ),
    ],
)
def test_what_a_file_holds(refusal, folder, name, content, limit):
    data = content()
    (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    message = refusal("embed", folder, "--text", "bird")
    assert name in message or name == "vocab.txt"
    assert limit in message


@pytest.mark.parametrize(("name", "limit"), [("config.json", 2**26), ("vocab.txt", 2**29)])
def test_the_size_of_a_file(refusal, folder, name, limit):
    os.truncate(folder / name, limit + 1)
    assert f"{name}: has {limit + 1} bytes, and the limit for such a file is {limit}" in refusal("embed", folder)


def test_shards(refusal, folder):
    (folder / WEIGHTS).unlink()
    write_json(folder / f"{WEIGHTS}.index.json", {"weight_map": {i: str(i) for i in range(1025)}})
    assert "1024 shards" in refusal("embed", folder)


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ({"num_hidden_layers": 10**9}, 1024),
        ({"num_attention_heads": 2048, "hidden_size": 2048}, 1024),
        ({"hidden_size": 2**40}, 2**20),
        ({"intermediate_size": 2**20 + 1}, 2**20),
        ({"max_position_embeddings": 2**31}, 2**20),
        ({"vocab_size": 2**28 + 1}, 2**28),
        ({"num_labels": 2**30}, 2**20),
        ({"model_type": "t5", "num_attention_heads": 1024, "relative_attention_max_distance": 2**16}, 2**20),
        ({"model_type": "whisper", "d_model": 2**20, "decoder_attention_heads": 2**20, "decoder_layers": 1024}, 1024),
    ],
    ids=str,
)
def test_the_sizes_of_a_model(refusal, tmp_path, config, limit):
    message = refusal("embed", write_bert(tmp_path / "model", **config))
    assert "config.json" in message and message.endswith(f" {limit}\n")


def test_sizes_at_their_limits_cost_nothing_until_the_weights_bear_them_out(refusal, tmp_path):
    sizes = {"num_hidden_layers": 1024, "hidden_size": 2**20, "vocab_size": 2**28, "max_position_embeddings": 2**20}
    assert "config.json implies [268435456, 1048576]" in refusal("embed", write_bert(tmp_path / "model", **sizes))


def replacing(pattern, content):
    return {"type": "Replace", "pattern": pattern, "content": content}


def steps(key, *items):
    return {"type": "Sequence", key: items}


TEXT_A = {"Sequence": {"id": "A", "type_id": 0}}
BPE = {"type": "BPE", "vocab": {"a": 0}, "merges": []}


@pytest.mark.parametrize(
    ("stages", "limit"),
    [
        ({"normalizer": replacing({"String": "a"}, "b" * 4096)}, "64 times"),
        ({"normalizer": steps("normalizers", *[replacing({"String": "a" * 16}, "a" * 256)] * 32)}, "64 times"),
        ({"normalizer": steps("normalizers", *[{"type": "NFD"}] * 33)}, "32 steps"),
        ({"normalizer": replacing({"Regex": "(?=a*$)a"}, "")}, "steps a byte"),
        ({"normalizer": replacing({"Regex": "(a|aa){1,30}$"}, "")}, "steps a byte"),
        ({"pre_tokenizer": steps("pretokenizers", *[{"type": "Metaspace", "replacement": "_"}] * 3)}, "only two"),
        ({"post_processor": {"type": "TemplateProcessing", "single": [TEXT_A] * 2}}, "only once"),
        ({"model": BPE | {"continuing_subword_prefix": "#" * 33}}, "32 bytes"),
    ],
    ids=["one step", "many steps", "steps", "quadratic", "exponential", "metaspace", "template", "prefix"],
)
def test_what_a_tokenizer_may_make_of_a_text(refusal, tmp_path, stages, limit):
    write_json(tmp_path / "tokenizer.json", {"model": BPE} | stages)
    (tmp_path / "text").write_text("a" * (20_000 if "byte" in limit else 10**6) + "!")
    assert limit in refusal("tokenize", tmp_path, tmp_path / "text")


def test_a_refused_text_leaves_the_next_its_whole_budget(tmp_path):
    write_json(tmp_path / "tokenizer.json", {"model": BPE, "normalizer": replacing({"Regex": "(?=a*$)a"}, "")})
    tokenizer = library.Tokenizer(tmp_path)
    with pytest.raises(library.UnsupportedError, match="backtracks"):
        tokenizer.encode("a" * 20_000 + "!")
    assert tokenizer.encode("a" * 2000 + "!").ids == [0] * 2000


@pytest.mark.parametrize(
    ("name", "content", "limit"),
    [
        ("a.txt", lambda: "a" * (2**26 + 1), "64 MiB"),
        ("a.jsonl", lambda: f'{{"a":[{repeated("{}", 10**6)}]}}', "262144 objects"),
        ("a.csv", lambda: "id,text\n" + "," * 2**20, "1048576"),
    ],
    ids=["line", "objects", "cells"],
)
def test_records(refusal, folder, tmp_path, name, content, limit):
    (tmp_path / name).write_text(content())
    assert limit in refusal("tokenize", folder, tmp_path / name)


@pytest.fixture
def generator(tmp_path):
    """A GPT-2 of width 4 that never ends."""
    shapes = {"wte": (4, 4), "wpe": (16, 4), "ln_f": (4,), "h.0.ln_1": (4,), "h.0.ln_2": (4,)}
    shapes |= {"h.0.attn.c_attn": (4, 12), "h.0.attn.c_proj": (4, 4), "h.0.mlp.c_fc": (4, 4), "h.0.mlp.c_proj": (4, 4)}
    tensors = {f"{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    tensors |= {f"{name}.bias": np.ones(shape[-1], np.float32) for name, shape in shapes.items()}
    sizes = {"vocab_size": 4, "n_embd": 4, "n_inner": 4, "n_layer": 1, "n_head": 1, "n_positions": 16}
    write_json(tmp_path / "gpt2" / "config.json", {"model_type": "gpt2"} | sizes)
    write_json(tmp_path / "gpt2" / "tokenizer.json", {"model": BPE})
    save_file(tensors, tmp_path / "gpt2" / WEIGHTS)
    return tmp_path / "gpt2"


@pytest.mark.parametrize(
    ("options", "limit"),
    [
        ({"num_beams": 10**6}, "to 32"),
        ({"do_sample": True, "num_return_sequences": 33}, "to 32"),
        ({"max_new_tokens": 2**31}, "to 2147483647"),
        ({"eos_token_id": [1] * 17}, "16"),
        ({"suppress_tokens": [1] * (2**18 + 1)}, "262144"),
        ({"length_penalty": float("nan")}, "to 100"),
        ({"do_sample": True, "temperature": float("inf")}, "to 1e+30"),
    ],
    ids=["beams", "samples", "new tokens", "ends", "lists", "nan", "infinity"],
)
def test_options_of_generation(refusal, generator, options, limit):
    write_json(generator / "generation_config.json", options)
    assert limit in refusal("generate", generator, "--text", "a")


def test_the_model_bounds_any_number_of_new_tokens(generator):
    [[found]] = library.load(generator, "cpu").generate([[0]], max_new_tokens=2**31 - 1, num_beams=32)
    assert (found.finish_reason, len(found.ids)) == ("model_limit", 15)


def test_the_size_of_a_batch(refusal, folder):
    assert "16777216" in refusal("embed", folder, "--text", "bird", "--batch-tokens", str(2**24 + 1))


@pytest.mark.parametrize(
    ("channels", "rate", "words"),
    [(1, 1, "1000 and 10000000"), (1, 10**7 + 1, "1000 and 10000000"), (1025, 8000, "channels|install ffmpeg")],
)
def test_recordings(tmp_path, channels, rate, words):
    (tmp_path / "a.wav").write_bytes(wav_bytes(np.zeros((100, channels)), rate))
    with pytest.raises(library.Error, match=words):
        library.read_audio(tmp_path / "a.wav")


@pytest.mark.parametrize("name", ["config.json", "modules.json", "tokenizer.json", "tokenizer_config.json", WEIGHTS])
@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("/dev/zero")], ids=["pipe", "device"])
def test_what_is_not_a_file_is_not_opened(refusal, folder, name, make):
    (folder / name).unlink(missing_ok=True)
    make(folder / name)
    assert f"{name}: is not a regular file" in refusal("embed", folder)


def test_copied_weights_outlive_their_file(folder):
    model = library.load(folder, "cpu", copy_weights=True)
    wanted = library.load(folder, "cpu").embed(["the bird"])
    with (folder / WEIGHTS).open("r+b") as file:
        file.write(bytes((folder / WEIGHTS).stat().st_size))
    np.testing.assert_array_equal(model.embed(["the bird"]), wanted)
    os.truncate(folder / WEIGHTS, 0)
    np.testing.assert_array_equal(model.embed(["the bird"]), wanted)


def test_text_that_looks_like_json_counts_for_nothing(folder):
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"note": '\\"{' * 10**6})
    assert library.load(folder, "cpu").layers == 1
