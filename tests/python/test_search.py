"""The search step of <godwit/search.h>, driven by tiny transformers models and compared with their generate()."""

import ctypes
import json
import random
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p

import pytest

import godwit
from godwit import _abi, _library
from tiny_generators import random_options

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:transformers")

VOCABULARY = 24
EOS, LENGTH = 0, 1


class Desc(ctypes.Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device", c_char_p),
        ("stream", c_void_p),
        ("options", c_void_p),
        ("model_dir", c_char_p),
        ("prompt_ids", POINTER(c_int32)),
        ("prompt_lengths", POINTER(c_int32)),
        ("count", c_int32),
        ("vocabulary_size", c_int32),
    )


@pytest.fixture(scope="module")
def library():
    return ctypes.CDLL(str(_library.find("libgodwit.so")))


def call(function, *arguments):
    _library.call(lambda *given: function(*given[:-1], byref(given[-1])), *arguments)


class Search:
    def __init__(self, library, device, prompts, options, folder=None, vocabulary=VOCABULARY):
        self.library, self.device, self.prompts, self.handle = library, device, prompts, c_void_p()
        ids = [token for prompt in prompts for token in prompt]
        desc, passed = Desc(), c_void_p()
        library.gw_search_desc_init(byref(desc), c_size_t(ctypes.sizeof(desc)))
        call(library.gw_generation_options_create, byref(passed))
        desc.device, desc.options, desc.model_dir = device.encode(), passed, folder and bytes(folder)
        desc.stream = torch.cuda.current_stream().cuda_stream if device == "cuda" else None
        desc.prompt_ids = (c_int32 * len(ids))(*ids)
        desc.prompt_lengths = (c_int32 * len(prompts))(*map(len, prompts))
        desc.count, desc.vocabulary_size = len(prompts), vocabulary
        try:
            for name, value in options.items():
                text = value if isinstance(value, str) else json.dumps(value)
                call(library.gw_generation_options_set, passed, name.encode(), text.encode())
            call(library.gw_search_create, byref(desc), byref(self.handle))
        finally:
            library.gw_generation_options_destroy(passed)
        self.rows = library.gw_search_rows(self.handle)
        self.tokens, self.parents = torch.full((2, self.rows), -1, dtype=torch.int32, device=device)

    def __del__(self):
        self.library.gw_search_destroy(self.handle)

    def step(self, logits):
        logits = logits.to(self.device)
        data, tokens, parents = (c_void_p(tensor.data_ptr()) for tensor in (logits, self.tokens, self.parents))
        call(self.library.gw_search_next, self.handle, data, len(logits), c_int64(logits.stride(0)), tokens, parents)

    def is_open(self):
        count = c_int32()
        call(self.library.gw_search_open_inputs, self.handle, byref(count))
        return count.value > 0

    def hypotheses(self, index):
        """(ids, score, finish reason) for each."""
        found, result = [], _abi.Hypothesis(size=ctypes.sizeof(_abi.Hypothesis))
        while True:
            call(self.library.gw_search_result, self.handle, index, len(found), byref(result))
            if result.id_count == 0:
                return found
            found.append((result.ids[: result.id_count], result.score, result.finish_reason))

    def run(self, logits_of, row_per_prompt=True):
        """logits_of(prompt's index, histories) gives a row for each history."""
        beams = self.rows // len(self.prompts)
        histories = [prompt for prompt in self.prompts for _ in range(beams)]
        self.steps = 0
        while self.is_open():
            used = 1 if row_per_prompt and self.steps == 0 else beams
            self.step(torch.cat([logits_of(i, histories[i * beams :][:used]) for i in range(len(self.prompts))]))
            moves = zip(self.parents.tolist(), self.tokens.tolist(), strict=True)
            histories = [[*histories[parent], token] for parent, token in moves]
            self.steps += 1
        return [self.hypotheses(index) for index in range(len(self.prompts))]


@pytest.fixture(scope="module")
def gpt2():
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    config = transformers.GPT2Config(
        **sizes, initializer_range=0.5, bos_token_id=1, eos_token_id=2, tie_word_embeddings=False
    )
    return transformers.GPT2LMHeadModel(config).eval()


@pytest.fixture(scope="module")
def bart():
    torch.manual_seed(1)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(vocab_size=VOCABULARY, d_model=16, init_std=0.5, **sizes)
    return transformers.BartForConditionalGeneration(config).eval()


@torch.no_grad()
def next_logits(model, source, histories):
    ids = torch.tensor(histories)
    if model.config.is_encoder_decoder:
        return model(torch.tensor([source] * len(ids)), decoder_input_ids=ids).logits[:, -1]
    return model(ids).logits[:, -1]


def prompt_of(model, source):
    return [model.config.decoder_start_token_id] if model.config.is_encoder_decoder else source


def reference(model, source, options):
    """transformers' (ids, score) for one input alone, and the steps that it took. Greedy search has no score."""
    ids = torch.tensor([source])
    out = model.generate(
        ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, output_scores=True, **options
    )
    rows = out.sequences[:, len(prompt_of(model, source)) :].tolist()
    if "sequences_scores" not in out:
        return [(rows[0], None)], len(out.scores)
    lengths = (out.beam_indices >= 0).sum(dim=1).tolist()
    hypotheses = zip(rows, lengths, out.sequences_scores.tolist(), strict=True)
    return [(row[:length], score) for row, length, score in hypotheses if score > -1e5], len(out.scores)


def assert_same(found, wanted):
    assert [ids for ids, *_ in found] == [ids for ids, _ in wanted]
    for (_, score, _), (_, wanted_score) in zip(found, wanted, strict=True):
        assert wanted_score is None or score == pytest.approx(wanted_score, rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("seed", [*range(40), *(pytest.param(s, marks=pytest.mark.full) for s in range(40, 300))])
def test_each_input_of_a_batch_gets_what_transformers_gives_it_alone(library, device, gpt2, bart, seed, tmp_path):
    rng = random.Random(seed)
    model, options = bart if seed % 3 == 0 else gpt2, random_options(rng, range(3, VOCABULARY))
    sources = [rng.choices(range(3, VOCABULARY), k=length) for length in (rng.randint(2, 7), 1, rng.randint(1, 7))]
    model.generation_config.save_pretrained(tmp_path)
    search = Search(library, device, [prompt_of(model, source) for source in sources], options, tmp_path)
    found = search.run(lambda index, histories: next_logits(model, sources[index], histories), seed % 2 == 0)

    wanted, steps = zip(*(reference(model, source, options) for source in sources), strict=True)
    for hypotheses, wanted_hypotheses in zip(found, wanted, strict=True):
        assert_same(hypotheses, wanted_hypotheses)
        for ids, _, reason in hypotheses:
            assert reason == (EOS if ids[-1] in options.get("eos_token_id", [2]) else LENGTH)
    assert search.steps == max(steps)


def test_a_greedy_score_is_the_log_probability_over_the_length_penalty(library, device, gpt2):
    search = Search(library, device, [[5, 6]], {"max_new_tokens": 6, "length_penalty": 0.5, "repetition_penalty": 2})
    [[(ids, score, _)]] = search.run(lambda _, histories: next_logits(gpt2, None, histories))
    terms = [next_logits(gpt2, None, [[5, 6, *ids[:i]]]).log_softmax(-1)[0, token] for i, token in enumerate(ids)]
    assert score == pytest.approx(float(sum(terms)) / 6**0.5, abs=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 0},
        {"top_k": 7, "temperature": 2.0},
        {"top_k": 0, "top_p": 0.8, "temperature": 0.7},
        {"top_k": 20, "top_p": 0.6, "temperature": 3.0, "repetition_penalty": 1.5, "suppress_tokens": [3, 4]},
        {"top_p": 0.0},
    ],
)
def test_samples_follow_the_distribution_of_transformers(library, device, options):
    torch.manual_seed(2)
    config = transformers.GPT2Config(vocab_size=100, n_embd=16, n_layer=1, n_head=2, initializer_range=0.4)
    model, prompt = transformers.GPT2LMHeadModel(config).eval(), [7, 8, 9]
    options = options | {"do_sample": True, "max_new_tokens": 1}
    processed = model.generate(torch.tensor([prompt]), return_dict_in_generate=True, output_scores=True, **options)
    logits, counts = next_logits(model, None, [prompt]), torch.zeros(100)
    for seed in range(250):
        search = Search(library, device, [prompt], options | {"seed": seed, "num_return_sequences": 32}, None, 100)
        search.step(logits)
        counts += torch.bincount(torch.tensor([ids[0] for ids, *_ in search.hypotheses(0)]), minlength=100)

    expected = processed.scores[0][0].softmax(-1) * counts.sum()
    assert counts.sum() == 8000
    assert counts[expected == 0].sum() == 0
    assert ((counts - expected).abs() <= 4 * expected.sqrt() + 2).all()
    common = expected >= 5
    chi_square, terms = ((counts - expected) ** 2 / expected)[common].sum(), common.sum()
    assert chi_square <= terms + 4 * (2 * terms).sqrt()


def test_draws_depend_on_the_seed_and_the_input_alone(library, device):
    def sample(prompts, **seed):
        search = Search(library, device, prompts, {"do_sample": True, "num_return_sequences": 2, **seed})
        found = search.run(lambda _, histories: torch.zeros(len(histories), VOCABULARY))
        return [[ids for ids, *_ in hypotheses] for hypotheses in found]

    [alone], batch = sample([[4, 5]], seed=3), sample([[9], [4, 6], [4, 5]], seed=3)
    assert batch[2] == alone != batch[1]
    assert alone[0] != alone[1]
    assert len(set(alone[0])) > 5
    assert sample([[4, 5]], seed=2**64 - 1) != [alone]
    assert sample([[4, 5]]) != sample([[4, 5]])


@pytest.mark.parametrize("has_own_file", [False, True])
def test_stored_options_are_read_as_transformers_reads_them(library, device, gpt2, tmp_path, has_own_file):
    gpt2.save_pretrained(tmp_path)
    legacy = {"num_beams": 3, "num_return_sequences": 2, "max_length": 20, "no_repeat_ngram_size": 2, "top_p": 0.5}
    config = json.loads((tmp_path / "config.json").read_text()) | legacy | {"force_bos_token_to_be_generated": True}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "generation_config.json").unlink()
    if has_own_file:
        own = {"max_length": 20, "repetition_penalty": 1.5, "num_beams": 2, "typical_p": 0.5, "a_note": "unknown"}
        (tmp_path / "generation_config.json").write_text(json.dumps(own))
    loaded = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    for options in ({}, {"max_new_tokens": 25, "num_beams": 4, "no_repeat_ngram_size": None}):
        search = Search(library, device, [[5]], options, tmp_path)
        [found] = search.run(lambda _, histories: next_logits(gpt2, None, histories))
        assert_same(found, reference(loaded, [5], options)[0])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"beams": 4}, "beams is not an option"),
        ({"num_beams": 33}, "num_beams is 33, but must be a whole number from 1 to 32"),
        ({"num_beams": 2.5}, "num_beams"),
        ({"num_beams": "2, 3"}, "num_beams"),
        ({"num_beams": ""}, "num_beams"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": 10**9}, "max_new_tokens"),
        ({"max_length": 3}, "3 tokens, and max_length"),
        ({"early_stopping": "always"}, "early_stopping"),
        ({"length_penalty": float("nan")}, "length_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"do_sample": 1}, "do_sample"),
        ({"seed": -1}, "seed"),
        ({"seed": 2**64}, "seed"),
        ({"top_p": 1.5}, "top_p"),
        ({"temperature": 0.5}, "temperature applies only to sampling"),
        ({"temperature": 0, "do_sample": True}, "temperature must be above 0"),
        ({"num_return_sequences": 2}, "num_return_sequences is 2, but num_beams is 1"),
        ({"do_sample": True, "num_beams": 2}, "do_sample is not supported with num_beams"),
        ({"bad_words_ids": [3, 4]}, "list of lists"),
        ({"bad_words_ids": [[]]}, "bad_words_ids"),
        ({"bad_words_ids": [[VOCABULARY]]}, "bad_words_ids holds the id 24"),
        ({"bad_words_ids": [[3]] * 200_000}, "bad_words_ids.*the limit is"),
        ({"suppress_tokens": [-1]}, "suppress_tokens"),
        ({"eos_token_id": list(range(17))}, "eos_token_id has 17 ids"),
        ({"min_p": 0.1}, "min_p is not supported"),
        ({"stop_strings": ["."]}, "stop_strings is not supported"),
        ({"output_attentions": True}, "output_attentions is not supported"),
    ],
)
def test_a_wrong_or_missing_option_is_refused_by_name(library, options, reason):
    with pytest.raises(godwit.Error, match=reason):
        Search(library, "cpu", [[3, 4, 5]], options)


def test_every_option_of_transformers_is_known(library):
    # These only tune assisted generation, which the options that turn it on refuse.
    tuning = ("assistant", "target_lookbehind", "max_matching_ngram_size", "speculation_type", "continuous_batching")
    defaults = transformers.GenerationConfig._get_default_generation_params()
    names = [name for name in vars(transformers.GenerationConfig()) if name[0] != "_" and "version" not in name]
    known = {name: defaults.get(name) for name in names if not any(word in name for word in tuning)}
    assert Search(library, "cpu", [[3]], known).rows == 1


@pytest.mark.parametrize(
    ("stored", "reason"),
    [
        ({"num_beam_groups": 2}, "generation_config.json sets num_beam_groups"),
        ({"typical_p": 0.5, "do_sample": True}, "generation_config.json sets typical_p"),
        ({"num_beams": 100}, "generation_config.json: num_beams is 100"),
    ],
)
def test_a_stored_option_is_refused_until_it_is_overridden(library, tmp_path, stored, reason):
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    with pytest.raises(godwit.Error, match=reason):
        Search(library, "cpu", [[3]], {}, tmp_path)
    assert Search(library, "cpu", [[3]], {next(iter(stored)): None}, tmp_path).rows == 1


@pytest.mark.parametrize(
    ("prompts", "reason"), [([], "at least one prompt"), ([[3], []], "prompt 1: .*no tokens"), ([[24]], "the id 24")]
)
def test_wrong_prompts_are_refused(library, prompts, reason):
    with pytest.raises(godwit.Error, match=reason):
        Search(library, "cpu", prompts, {})


def test_wrong_calls_leave_the_search_usable(library, device):
    search = Search(library, device, [[3]], {"num_beams": 2, "max_new_tokens": 2})
    with pytest.raises(godwit.Error, match="stride"):
        search.step(torch.zeros(1, VOCABULARY - 1))
    search.step(torch.zeros(1, VOCABULARY))
    with pytest.raises(godwit.Error, match="1 rows, but must have 2"):
        search.step(torch.zeros(1, VOCABULARY))
    with pytest.raises(godwit.Error, match="has not ended"):
        search.hypotheses(0)
    search.step(torch.zeros(2, VOCABULARY))
    with pytest.raises(godwit.Error, match="prompt 1"):
        search.hypotheses(1)
    assert len(search.hypotheses(0)) == 1


@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}, {"do_sample": True, "top_p": 0.5}])
def test_a_search_with_no_token_left_fails(library, device, mode):
    search = Search(library, device, [[3]], {"no_repeat_ngram_size": 1, "max_new_tokens": 30, **mode})
    with pytest.raises(godwit.Error, match="prompt 0: every token is banned"):
        search.run(lambda _, histories: torch.zeros(len(histories), VOCABULARY))
    assert search.steps == VOCABULARY


def test_the_caller_may_ban_tokens_and_leave_too_few_hypotheses(library, device):
    logits = torch.full((1, VOCABULARY), -torch.inf)
    logits[0, [4, 20]] = torch.tensor([0.0, 1.0])
    search = Search(library, device, [[3]], {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 1})
    assert [ids for ids, *_ in search.run(lambda *_: logits)[0]] == [[20], [4]]


def test_a_step_can_be_captured(library, device):
    if device != "cuda":
        pytest.skip("only a GPU has graphs")
    table = torch.randn(VOCABULARY, VOCABULARY, generator=torch.Generator().manual_seed(0))
    options = {"num_beams": 3, "num_return_sequences": 3, "eos_token_id": 2}
    wanted = Search(library, device, [[5]], options).run(lambda _, histories: table[[h[-1] for h in histories]])
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        search, table = Search(library, device, [[5]], options), table.cuda()
        search.step(table[[5]])
        with torch.cuda.graph(graph, stream=stream):
            search.step(table.index_select(0, search.tokens))
        for _ in range(30):
            graph.replay()
        assert [search.hypotheses(0)] == wanted
