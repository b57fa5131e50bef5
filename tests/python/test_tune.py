"""godwit tune, and what later runs make of its file."""

import json
import os
import pty

import numpy as np
import pytest

import godwit as library
import tiny_generators
from command_support import Command, write_bert

IDS = [[5, 6, 7, 8, 9], [10, 11]]


@pytest.fixture
def godwit(godwit_command, tmp_path):
    command = Command(godwit_command, tmp_path)
    del command.environment["GODWIT_TACTICS"]
    return command


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_bert(tmp_path_factory.mktemp("encoder"), layers=2)


def gemms(godwit, *arguments, **options):
    """Whether each GEMM that `info` shows is tuned, and the warnings."""
    result = godwit("info", *arguments, **options)
    steps = result.stdout.decode().split(" x gemm: ")[1:]
    chosen = [next(line for line in step.splitlines() if " runs " in line) for step in steps]
    return [line.endswith("tuned") for line in chosen], result.stderr


def tactics_in(path):
    (device,) = json.loads(path.read_text())["devices"]
    return device["tactics"]


def test_later_runs_pick_the_tactics_up(godwit, encoder, device, tmp_path):
    size = [encoder, "--device", device, "--length", "7"]
    assert set(gemms(godwit, *size)[0]) == {False}
    printed = godwit("tune", *size).stdout.decode()
    (file,) = (tmp_path / ".cache" / "godwit").iterdir()
    count = len(tactics_in(file))
    assert f"Saved {count} tactics in {file}" in printed
    assert gemms(godwit, *size) == ([True] * count, "")
    assert set(gemms(godwit, *size, "--tactics", "")[0]) == {False}
    assert set(gemms(godwit, encoder, "--device", device, "--length", "40")[0]) == {False}

    rows = godwit.rows("tune", encoder, "--device", device, "--batch", "2", "--length", "20")
    assert all(row["problem"].startswith("48 x ") and row["microseconds"] > 0 for row in rows)
    assert len(tactics_in(file)) == count + len(rows)
    tuned, untuned = (library.load(encoder, device, tactic_file=name).embed(IDS) for name in (file, ""))
    np.testing.assert_allclose(tuned, untuned, atol=1e-5 if device == "cpu" else 1e-2)


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "fp8"), ("t5", "auto")])
def test_a_search_is_tuned(godwit, device, tmp_path, name, dtype):
    tiny_generators.build(name).save_pretrained(tmp_path)
    file, model = tmp_path / "tactics.json", [tmp_path, "--device", device, "--dtype", dtype, "--length", "9"]
    godwit("tune", *model, "--num-beams", "1,3", "-o", file)
    assert {tactic["problem"]["m"] for tactic in tactics_in(file)} >= {1, 4}
    assert set(gemms(godwit, *model, env={"GODWIT_TACTICS": file})[0]) == {True}
    tuned, untuned = (library.load(tmp_path, device, dtype, tactic_file=name) for name in (file, ""))
    scores = [[found[0].score for found in each.generate(IDS[:1], max_new_tokens=3)] for each in (tuned, untuned)]
    np.testing.assert_allclose(*scores, atol=0.05)


def test_the_usual_sizes_with_a_progress_bar(godwit, encoder, tmp_path):
    screen, terminal = pty.openpty()
    godwit("tune", encoder, "--device", "cpu", "--tactics", tmp_path / "all.json", stderr=terminal)
    assert b" GEMMs" in os.read(screen, 1 << 16)
    os.close(screen), os.close(terminal)
    assert {tactic["problem"]["m"] for tactic in tactics_in(tmp_path / "all.json")} == {8, 16, 32, 48, 64}


def test_stale_tactics_are_a_notice(godwit, encoder, device, tmp_path):
    file, run = tmp_path / "tactics.json", [encoder, "--device", device]
    godwit("tune", *run, "--length", "8", "-o", file)
    sound, wanted = file.read_text(), godwit("embed", *run, "--text", "the bird").stdout
    for stale in (
        sound[: len(sound) // 2],
        sound.replace('"name": "', '"name": "Old '),
        sound.replace('"0.1.0-', '"0.0-'),
    ):
        file.write_text(stale)
        result = godwit("embed", *run, "--text", "the bird", "--tactics", file)
        assert f"{file}: its tactics are dropped" in result.stderr
        assert result.stdout == wanted
        with pytest.warns(library.GodwitWarning, match="dropped"):
            library.load(encoder, device, tactic_file=file)


def test_refusals(godwit, encoder, tmp_path):
    config = (encoder / "config.json").read_text()
    assert "is left as it is" in godwit.error("tune", encoder, "-o", encoder / "config.json")
    assert (encoder / "config.json").read_text() == config
    assert "1 unless the model generates" in godwit.error("tune", encoder, "--num-beams", "4")
    assert "GODWIT_TACTICS is empty" in godwit.error("tune", encoder, env={"GODWIT_TACTICS": ""})
    assert "not both" in godwit.error("tune", encoder, "-o", tmp_path / "a", "--tactics", tmp_path / "b", status=2)


def test_models_take_the_ratios_of_the_environment(godwit, encoder, device):
    run = [encoder, "--device", device]
    wanted = godwit("embed", *run, "--text", "the bird flies").stdout
    for overlap, prefetch, words in (("-1", "0", "no overlap"), ("0.75", "0.5", "overlap 0.75, prefetch 0.5")):
        ratios = {"TRTLLM_PDL_OVERLAP_RATIO": overlap, "GODWIT_PREFETCH_RATIO": prefetch, "TRTLLM_PREFETCH_RATIO": "7"}
        assert godwit("embed", *run, "--text", "the bird flies", env=ratios).stdout == wanted
        assert (words in godwit("info", *run, env=ratios).stdout.decode()) == (device == "cuda")
    assert 'GODWIT_PDL_OVERLAP_RATIO is "2"' in godwit.error("info", *run, env={"GODWIT_PDL_OVERLAP_RATIO": "2"})


def test_python_saves_its_tactics(tmp_path):
    x, w = np.ones((3, 40), np.float32), np.ones((24, 40), np.float32)
    tuning = library.tune_gemm(x, w, activation="silu", save=tmp_path / "tactics.json")
    saved = [tactic for tactic in tactics_in(tmp_path / "tactics.json") if tactic["problem"]["n"] == 24]
    assert [(tactic["problem"]["m"], tactic["kernel"]) for tactic in saved] == [(4, tuning.tuned.kernel)]
