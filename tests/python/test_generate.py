"""Generation, against transformers."""

import copy
import functools
import json
import random
import shutil
import subprocess

import numpy as np
import pytest
import torch
import transformers

import godwit
import tiny_generators as tiny
from tiny_models import edit_json, random_ids, tokenizer_for

PROMPTS = random_ids([1, 9, 2, 37, 150], tiny.VOCABULARY)
# Enough of them that searches end at many different steps.
ENDS = [tiny.EOS, *range(10, 22)]
OPTIONS = [
    {"max_new_tokens": 24},
    {"max_new_tokens": 24, "eos_token_id": ENDS, "repetition_penalty": 1.4, "min_new_tokens": 3},
    {"max_new_tokens": 20, "num_beams": 2, "length_penalty": 3.0, "eos_token_id": ENDS},
    {"max_new_tokens": 20, "num_beams": 5, "num_return_sequences": 3, "no_repeat_ngram_size": 3, "eos_token_id": ENDS},
    {"max_new_tokens": 9, "num_beams": 32, "num_return_sequences": 2, "early_stopping": True, "forced_eos_token_id": 2},
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """saved(name) is a tiny model's folder, and the model."""

    @functools.cache
    def save(name):
        folder, model = tmp_path_factory.mktemp(name), tiny.build(name)
        model.save_pretrained(folder)
        if name == "gpt2":
            tokenizer_for("roberta").save_pretrained(folder)
        return folder, model

    return save


def lists_for(reference, length=140):
    ids, decoder_ids = random_ids([length, 45], tiny.VOCABULARY)
    return (ids, decoder_ids) if reference.config.is_encoder_decoder else (ids,)


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_logits(saved, device, name):
    folder, reference = saved(name)
    model = godwit.load(folder, device, "fp32")
    for length in (1, 140):
        lists = lists_for(reference, length)
        np.testing.assert_allclose(model.logits(*lists), tiny.logits(reference, *lists), atol=5e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "aliases"),
    [
        ("gpt2", {"num_hidden_layers": 1, "num_attention_heads": 4}),
        ("gpt2", {"n_embd": 64, "hidden_size": 128, "n_positions": 8, "max_position_embeddings": tiny.POSITIONS}),
        ("t5", {"num_hidden_layers": 1, "d_kv": 8, "head_dim": 32}),
        ("bart", {"num_attention_heads": 2}),
    ],
)
def test_berts_names_override_a_configs_own(saved, tmp_path, name, aliases):
    folder = shutil.copytree(saved(name)[0], tmp_path / name)
    edit_json(folder / "config.json", **aliases)
    reference = tiny.auto_class(saved(name)[1].config).from_pretrained(folder)
    lists = lists_for(reference)
    np.testing.assert_allclose(godwit.load(folder, "cpu").logits(*lists), tiny.logits(reference, *lists), atol=5e-4)


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_any_batch_gives_what_transformers_gives_alone(saved, device, name, options):
    folder, reference = saved(name)
    model = godwit.load(folder, device, "fp32")
    for ids, in_batch in zip(PROMPTS, model.generate(PROMPTS, **options), strict=True):
        wanted = tiny.generate(reference, ids, **options)
        tiny.assert_same(in_batch, wanted)
        tiny.assert_same(model.generate([ids], **options)[0], wanted)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_long_searches(saved, device, name):
    folder, reference = saved(name)
    [ids] = random_ids([5 if name == "gpt2" else 900], tiny.VOCABULARY)
    options = {"num_beams": 4, "min_new_tokens": 150, "max_new_tokens": 150, "no_repeat_ngram_size": 2}
    [found] = godwit.load(folder, device, "fp32").generate([ids], **options)
    tiny.assert_same(found, tiny.generate(reference, ids, **options))


def test_many_prompts_run_in_several_batches(saved, device):
    folder, _ = saved("gpt2")
    model = godwit.load(folder, device, "fp32")
    prompts = random_ids([1 + i % 7 for i in range(300)], tiny.VOCABULARY)
    options = {"num_beams": 3, "max_new_tokens": 6, "eos_token_id": ENDS}
    found = model.generate(prompts, **options)
    assert tiny.stats(model).batches == 3
    for i in (0, 127, 128, 299):
        assert found[i][0].ids == model.generate([prompts[i]], **options)[0][0].ids


def log_softmax_at(logits, ids):
    return torch.tensor(logits[-len(ids) :]).log_softmax(-1)[range(len(ids)), ids].numpy()


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_16_bit_error_is_at_most_twice_pytorchs(saved, device, name, dtype):
    if device == "cpu":
        pytest.skip("16 bits need a GPU")
    folder, reference = saved(name)
    model = godwit.load(folder, device, dtype)
    peer = copy.deepcopy(reference).to(device, {"fp16": torch.float16, "bf16": torch.bfloat16}[dtype])
    lists = lists_for(reference)
    exact = tiny.logits(reference, *lists)
    peers_error = np.abs(tiny.logits(peer, *lists) - exact)
    assert np.abs(model.logits(*lists) - exact).max() <= 2 * peers_error.max()

    # The search runs other kernels than logits() does. Its score is a mean of log-probabilities.
    [hypotheses] = model.generate([lists[0]], num_beams=4, num_return_sequences=4, max_new_tokens=12)
    for found in hypotheses:
        start = tiny.start_of(reference)
        forced = (lists[0], start + found.ids[:-1]) if start else (lists[0] + found.ids[:-1],)
        wanted = log_softmax_at(tiny.logits(reference, *forced), found.ids).mean()
        assert abs(found.score - wanted) <= 2 * peers_error.mean()


def test_t5_stays_finite_where_its_stream_passes_the_range_of_fp16(tmp_path, device):
    reference = tiny.build("flan-t5")
    with torch.no_grad():
        for key, weight in reference.named_parameters():
            weight *= 4096 if key.endswith((".o.weight", ".wo.weight")) else 1
    largest = []
    reference.decoder.final_layer_norm.register_forward_pre_hook(lambda _, inputs: largest.append(inputs[0].max()))
    reference.save_pretrained(tmp_path)
    lists = lists_for(reference)
    exact = tiny.logits(reference, *lists)
    assert largest[0] > 65504
    found = godwit.load(tmp_path, device, "fp32" if device == "cpu" else "fp16").logits(*lists)
    assert np.abs(found - exact).max() <= 0.02 * np.abs(exact).max()
    assert godwit.load(tmp_path, device).dtype == ("fp32" if device == "cpu" else "bf16")


@pytest.mark.parametrize("beams", [1, 4])
def test_a_search_stops_when_it_is_done_whatever_the_limit(tmp_path, device, beams):
    reference = tiny.build("gpt2")
    tiny.end_at(reference, 9 + 28)
    reference.save_pretrained(tmp_path)
    model = godwit.load(tmp_path, device)
    options = {"num_beams": beams, "min_new_tokens": 29, "early_stopping": True}
    results = []
    for run, limit in enumerate([40, 64, 128, 256, 10_000], 1):
        results += model.generate([PROMPTS[1]], max_new_tokens=limit, **options)[0]
        assert tiny.stats(model).steps == 30 * run
    assert (len(results[0].ids), results[0].finish_reason) == (30, "eos")
    assert len(results) == results.count(results[0])


@pytest.mark.parametrize("variable", ["GODWIT_PDL", "GODWIT_GRAPHS"])
@pytest.mark.parametrize("name", ["gpt2", "flan-t5", "bart"])
def test_same_bits_without(saved, device, monkeypatch, name, variable):
    if device == "cpu":
        pytest.skip("only a GPU overlaps kernels or records them")

    def results():
        model = godwit.load(saved(name)[0], device)
        return [model.generate(prompts, **options) for prompts in (PROMPTS, PROMPTS[1:2]) for options in OPTIONS * 2]

    usual = results()
    monkeypatch.setenv(variable, "0")
    assert results() == usual


def test_sampling_follows_its_seed_in_any_batch(saved, device):
    model = godwit.load(saved("bart")[0], device, "fp32")
    options = {"do_sample": True, "top_p": 0.9, "num_return_sequences": 3, "max_new_tokens": 12}

    def ids(prompts, seed):
        return [[h.ids for h in hypotheses] for hypotheses in model.generate(prompts, seed=seed, **options)]

    assert ids(PROMPTS, 1)[3] == ids(PROMPTS[3:4], 1)[0] != ids(PROMPTS[3:4], 2)[0]


def test_memory_is_one_cache_and_one_copy_of_each_source(saved, device):
    folder, reference = saved("t5")
    config, source = reference.config, random_ids([2000], tiny.VOCABULARY)
    token_bytes = config.num_decoder_layers * 2 * config.num_heads * config.d_kv * 4

    def activation_bytes(beams, steps):
        model = godwit.load(folder, device, "fp32")
        all_but_eos = [token for token in range(tiny.VOCABULARY) if token != tiny.EOS]
        model.generate(source, num_beams=beams, max_new_tokens=steps, suppress_tokens=all_but_eos)
        return tiny.stats(model).activation_bytes

    # The session's memory grows in steps of up to a half.
    alone = activation_bytes(1, 8)
    assert activation_bytes(32, 8) <= 1.5 * alone < 32 * 2000 * token_bytes
    assert activation_bytes(32, 2048) <= 1.5 * (alone + 32 * 2048 * token_bytes)


def test_a_tied_table_is_held_once(saved, device):
    for name in ("gpt2", "t5", "bart"):
        folder, reference = saved(name)
        model = godwit.load(folder, device, "fp32")
        assert model.parameters == reference.num_parameters()
        assert model.weight_bytes - 4 * model.parameters < 4 * tiny.VOCABULARY * model.hidden_size / 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cpu_holds_weights_in_16_bits_only_where_that_changes_nothing(tmp_path, dtype):
    config = transformers.GPT2Config(vocab_size=tiny.VOCABULARY, n_embd=200, n_layer=1, n_head=2, n_positions=64)
    reference = transformers.GPT2LMHeadModel(config).to(dtype).float().eval()
    [ids] = random_ids([5], tiny.VOCABULARY)

    def load(name):
        reference.save_pretrained(tmp_path / name)
        with godwit.load(tmp_path / name, "cpu", "fp32") as model:
            return model.weight_bytes, model.logits(ids)

    narrow_bytes, narrow = load("exact")
    np.testing.assert_allclose(narrow, tiny.logits(reference, ids), atol=1e-5, rtol=0)
    # No id is the last token's, so its row changes only its own logit.
    assert tiny.VOCABULARY - 1 not in ids
    table = reference.transformer.wte.weight.detach()
    table[-1, -1] = 100.001
    mixed_bytes, mixed = load("one weight needs 32 bits")
    np.testing.assert_array_equal(mixed[:, :-1], narrow[:, :-1])
    np.testing.assert_allclose(mixed[:, -1], tiny.logits(reference, ids)[:, -1], atol=1e-4, rtol=1e-6)
    if "plain" not in godwit.devices()[0].description:
        assert mixed_bytes - narrow_bytes >= 2 * table.numel()
        assert narrow_bytes < 0.6 * 4 * reference.num_parameters()


def test_the_end_of_the_position_table(saved, device):
    model = godwit.load(saved("gpt2")[0], device)
    [[found]] = model.generate([PROMPTS[1]], max_new_tokens=tiny.POSITIONS - 1, eos_token_id=None)
    assert (found.finish_reason, len(found.ids)) == ("model_limit", tiny.POSITIONS - 9)
    for prompt in ([5] * 400, "a" * 398):
        with pytest.raises(godwit.InvalidError, match=f"input 1.*400.*{tiny.POSITIONS}"):
            model.generate([[5], prompt])
    with pytest.warns(godwit.TruncationWarning):
        assert model.generate("a" * 398, max_tokens=10, max_new_tokens=2)[0][0].finish_reason == "length"


def test_options_are_applied_or_refused_by_name(tmp_path):
    tiny.build("gpt2").save_pretrained(tmp_path)
    edit_json(tmp_path / "generation_config.json", max_new_tokens=3, num_beam_groups=2)
    model = godwit.load(tmp_path, "cpu")
    with pytest.raises(godwit.UnsupportedError, match="num_beam_groups"):
        model.generate([[5]])
    with pytest.raises(godwit.UnsupportedError, match="penalty_alpha"):
        model.generate([[5]], penalty_alpha=0.5)
    with pytest.raises(godwit.InvalidError, match="num_beans"):
        model.generate([[5]], num_beans=2)
    with pytest.raises(godwit.InvalidError, match="top_k"):
        model.generate([[5]], top_k=object())
    [[found]] = model.generate(np.array([[5]]), num_beam_groups=None, num_beams=np.int64(2))
    assert (found.text, len(found.ids)) == (None, 3)


def test_wrong_calls(saved):
    gpt2, t5 = (godwit.load(saved(name)[0], "cpu") for name in ("gpt2", "t5"))
    assert gpt2.generate([]) == []
    forced_and_banned = {"num_beams": 32, "max_new_tokens": 2, "forced_bos_token_id": 7, "suppress_tokens": [7]}
    for call, words in [
        (lambda: gpt2.generate([[]]), "empty"),
        (lambda: gpt2.generate([[tiny.VOCABULARY]]), f"id {tiny.VOCABULARY}"),
        (lambda: gpt2.generate([[5, 6]] * 20 + [[5]], **forced_and_banned), "^input 20: every token is banned"),
        (lambda: gpt2.logits([1], [1]), "no decoder_ids"),
        (lambda: gpt2.logits([1] * 321), "321 ids.*320"),
        (lambda: gpt2.embed([[1]]), "generates text"),
        (lambda: gpt2.hidden_states([[1]]), "no encoder"),
        (lambda: t5.logits([1]), "decoder_ids"),
        (lambda: t5.logits([1], [-1]), "decoder_ids.*id -1"),
        (lambda: t5.classify([[1]]), "generates text"),
        (lambda: t5.generate([[1]], decoder_start_token_id=None), "decoder_start_token_id"),
    ]:
        with pytest.raises(godwit.InvalidError, match=words):
            call()


def test_an_encoder_decoder_has_hidden_states(saved, device):
    folder, reference = saved("t5")
    with torch.no_grad():
        wanted = reference.encoder(torch.tensor([PROMPTS[3]])).last_hidden_state[0].numpy()
    np.testing.assert_allclose(godwit.load(folder, device, "fp32").hidden_states(PROMPTS)[3], wanted, atol=1e-4)


@pytest.mark.parametrize("beams", [1, 3])
def test_streamed_pieces_add_up_to_the_text(saved, device, beams):
    """The tokens are random bytes, so many characters are split, and many never end."""
    model = godwit.load(saved("gpt2")[0], device)
    told = [[] for _ in PROMPTS]
    options = {"max_new_tokens": 60, "num_beams": beams, "no_repeat_ngram_size": 2}
    results = model.generate(PROMPTS, on_token=lambda index, *piece: told[index].append(piece), **options)
    assert results == model.generate(PROMPTS, **options)
    for pieces, [found] in zip(told, results, strict=True):
        assert [token for token, _ in pieces if token >= 0] == found.ids
        assert "".join(text for _, text in pieces) == found.text == model.decode(found.ids)


def test_a_callback_can_cancel_a_search(saved, device):
    model = godwit.load(saved("t5")[0], device)

    def stop(*_piece):
        raise KeyError

    with pytest.raises(KeyError):
        model.generate([[5]], on_token=stop, min_new_tokens=60_000, max_new_tokens=60_000)
    assert len(model.generate([[5]], min_new_tokens=4, max_new_tokens=4)[0][0].ids) == 4


def test_the_command(saved, godwit_command):
    folder, _ = saved("gpt2")
    model = godwit.load(folder, "cpu")

    def run(*arguments, status=0):
        line = [godwit_command, arguments[0], folder, "--device", "cpu", *arguments[1:]]
        result = subprocess.run(line, input=b"one\n\nthree\n", capture_output=True, check=False)
        assert result.returncode == status, result.stderr
        return (result.stderr if status else result.stdout).decode()

    flags = ["--num-beams", "3", "--num-return-sequences=2", "--early-stopping", "--suppress-tokens", "7,8"]
    wanted = model.generate(
        ["one", "", "three"], num_beams=3, num_return_sequences=2, early_stopping=True, suppress_tokens=[7, 8]
    )
    assert [json.loads(line) for line in run("generate", *flags, "--format", "jsonl").split("\n")[:-1]] == [
        {"index": index} | vars(found) | {"score": pytest.approx(found.score)}
        for index, hypotheses in enumerate(wanted)
        for found in hypotheses
    ]
    assert run("generate") == "".join(found.text + "\n" for [found] in model.generate(["one", "", "three"]))
    lead_byte = tokenizer_for("roberta").convert_tokens_to_ids("\xc3")
    assert (
        run("generate", "--text", "a", "--max-new-tokens", "1", "--forced-eos-token-id", str(lead_byte)) == "\ufffd\n"
    )
    assert "'--num-beams'" in run("generate", "--num-beans", "2", status=2)
    assert "penalty_alpha" in run("generate", "--penalty-alpha", "0.5", status=2)
    assert "--num-beams" in run("generate", "--num-beams", "0", status=2)
    assert "beam_attention" in run("info")
    assert json.loads(run("bench", "--length", "8", "--runs", "1", "--format", "jsonl"))["tokens_per_second"] > 0


ARTICLE = (
    "The bar-tailed godwit breeds in Alaska and winters in New Zealand. In October 2022 a young bird, fitted with a "
    "satellite tag, flew 13,560 kilometres to Tasmania in eleven days without landing. Before it leaves, a godwit "
    "doubles its weight and shrinks the organs that it will not need on the way."
)
CONTINUED = ["The godwit is a bird that", "1, 2, 3,", "Café", "Q: Where do birds go in winter?\nA:", "def main():"]
TASKS = [
    "translate English to German: The bird flies south.",
    "translate English to French: Where is the nest?",
    "Answer the question. Where do birds go in winter?",
    "summarize: " + ARTICLE,
]
ARTICLES = [ARTICLE, ARTICLE.partition(" Before")[0], "The bird flies south."]


def grid(name, reference, prompts, sets, widths):
    """Yields options and prompts for them: the folder's own options under a short limit, and then random ones."""
    rng, short = random.Random(name), {"max_new_tokens": 16}
    yield short, prompts
    # Bans and endings matter only if they name tokens that the model would write.
    likely = sorted({token for ids in prompts for token in tiny.generate(reference, ids, **short)[0][0]})
    eos = reference.generation_config.eos_token_id
    for _ in range(sets - 1):
        chosen = rng.sample(prompts, 2)
        longest = 1 if reference.config.is_encoder_decoder else max(map(len, chosen))
        options = tiny.random_options(rng, [token for token in likely if token != eos], eos, longest, widths)
        yield options if options.keys() & {"max_length", "max_new_tokens"} else options | short, chosen


@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
@pytest.mark.parametrize(
    ("name", "texts", "sets", "widths"),
    [
        ("distilbert/distilgpt2", CONTINUED[:3], 3, [4]),
        ("google-t5/t5-small", TASKS[::3], 3, [4]),
        pytest.param("openai-community/gpt2", CONTINUED, 12, [1, 2, 3, 4, 7], marks=pytest.mark.full),
        pytest.param("google-t5/t5-small", TASKS, 12, [1, 2, 4, 7, 32], marks=pytest.mark.full),
        pytest.param("google/flan-t5-small", TASKS, 12, [1, 2, 4, 7, 32], marks=pytest.mark.full),
        pytest.param("facebook/bart-large-cnn", ARTICLES, 6, [1, 2, 4], marks=pytest.mark.full),
    ],
    ids=lambda value: str(value) if isinstance(value, str | int) else "",
)
def test_checkpoints(checkpoint, name, texts, sets, widths):
    folder = checkpoint(name)
    reference = tiny.auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = godwit.load(folder, "cpu")
    text_of = {tuple(tokenizer(text).input_ids): text for text in texts}
    errors = []
    for options, prompts in grid(name, reference, list(text_of), sets, widths):
        pieces = [""] * len(prompts)

        def add(index, _token, text, pieces=pieces):
            pieces[index] += text

        results = model.generate([text_of[ids] for ids in prompts], on_token=add, **options)
        assert pieces == [found[0].text for found in results]
        for ids, found in zip(prompts, results, strict=True):
            wanted = tiny.generate(reference, ids, **options)
            errors.append(tiny.assert_same(found, wanted, options.get("length_penalty", 1)))
            assert found[0].text == tokenizer.backend_tokenizer.decode(found[0].ids)
    scores = [error for search in errors for error in search]
    print(f"{name}: {len(errors)} searches, {len(scores)} scores, which differ by {max(scores):.1e} at most")
