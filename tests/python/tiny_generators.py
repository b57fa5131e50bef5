"""Small generating models with random weights and peaked logits, and what transformers generates with them."""

import torch
import transformers

from tiny_models import roughen

VOCABULARY = 211
POSITIONS = 320
EOS = 2
_IDS = {"vocab_size": VOCABULARY, "eos_token_id": EOS, "pad_token_id": 1}
_GPT2 = _IDS | {"n_embd": 128, "n_layer": 2, "n_head": 2, "n_positions": POSITIONS, "bos_token_id": 0}
_T5 = _IDS | {"d_model": 96, "d_kv": 32, "num_heads": 4, "d_ff": 128, "num_layers": 2, "num_decoder_layers": 2}
_T5 |= {"decoder_start_token_id": 1}
_BART = _IDS | {"d_model": 128, "encoder_layers": 1, "decoder_layers": 2, "max_position_embeddings": POSITIONS}
_BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2, "encoder_ffn_dim": 96, "decoder_ffn_dim": 160}

CONFIGS = {
    "gpt2": ("gpt2", _GPT2),
    "odd-gpt2": (
        "gpt2",
        _GPT2 | {"n_embd": 39, "n_head": 3, "scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False},
    ),
    "t5": ("t5", _T5 | {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 16}),
    "flan-t5": ("t5", _T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "num_layers": 3}),
    "bart": ("bart", _BART | {"scale_embedding": True, "forced_eos_token_id": None}),
}


def auto_class(config):
    return transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM


@torch.no_grad()
def build(name):
    """Layers outweigh the embeddings, or a tied model would only repeat its last token."""
    torch.manual_seed(0)
    family, options = CONFIGS[name]
    config = transformers.AutoConfig.for_model(family, **options)
    model = roughen(auto_class(config).from_config(config))
    head = model.get_output_embeddings()
    if name == "flan-t5":
        head.weight = torch.nn.Parameter(head.weight.clone())
    for key, weight in model.named_parameters():
        if weight.ndim == 2 and family != "t5":
            weight.normal_(0, 0.25 if "wte" in key or "shared" in key or "lm_head" in key else 0.12)
        elif "relative_attention_bias" in key:
            weight.normal_(0, 1)
        elif family == "t5" and weight.ndim == 1:
            weight.uniform_(0.6, 1.4)
        elif key.endswith((".o.weight", ".wo.weight", ".q.weight")):
            weight *= 2 if ".q." in key else 24
        elif weight.ndim == 1 and key.endswith("bias"):
            weight.normal_(0, 0.1)
    if family == "t5":
        head.weight *= 0.25 if name == "flan-t5" else 2.5
    if family == "bart":
        model.final_logits_bias.normal_(0, 0.5)
        for stack in (model.model.encoder, model.model.decoder):
            stack.embed_positions.weight.normal_(0, 3)
    return model


def start_of(model):
    return [model.generation_config.decoder_start_token_id] if model.config.is_encoder_decoder else []


@torch.no_grad()
def logits(model, ids, decoder_ids=None):
    lists = {"input_ids": ids} | ({"decoder_input_ids": decoder_ids} if decoder_ids else {})
    inputs = {key: torch.tensor([value], device=model.device) for key, value in lists.items()}
    return model(**inputs).logits[0].float().cpu().numpy()


@torch.no_grad()
def generate(model, ids, **options):
    """(ids, score) for each hypothesis of one input alone. A greedy search has no score."""
    tokens = torch.tensor([ids], device=model.device)
    output = model.generate(
        tokens, attention_mask=torch.ones_like(tokens), return_dict_in_generate=True, output_scores=True, **options
    )
    ends = torch.tensor(options.get("eos_token_id", model.generation_config.eos_token_id)).flatten().tolist()
    scores = output.sequences_scores.tolist() if "sequences_scores" in output else [None]
    hypotheses = []
    for row, score in zip(output.sequences[:, len(start_of(model) or ids) :].tolist(), scores, strict=True):
        end = next((i + 1 for i, token in enumerate(row) if token in ends), len(row))
        hypotheses.append((row[:end], score))
    # Where bans leave too few results, transformers fills up with rows that score about -1e9.
    return [(row, score) for row, score in hypotheses if score is None or score > -1e5]


def random_options(rng, ids, eos=2, longest_prompt=7, widths=(1, 1, 2, 3, 4, 4, 7, 32)):
    """Options for a short search, whose lists are drawn from `ids`."""

    def tokens(most):
        return rng.sample(ids, rng.randint(1, most))

    beams = rng.choice(widths)
    options = {"num_beams": beams, "num_return_sequences": rng.randint(1, beams)}
    options |= rng.choice(
        [{"max_new_tokens": rng.randint(2, 14)}, {"max_length": longest_prompt + rng.randint(1, 9)}, {}]
    )
    optional = {
        "length_penalty": rng.choice([0.0, 0.5, 2.0, 3.0, -1.0]),
        "early_stopping": rng.choice([True, "never"]),
        "min_length": rng.randint(0, 10),
        "min_new_tokens": rng.randint(0, 6),
        "eos_token_id": tokens(4),
        "repetition_penalty": rng.choice([0.6, 1.2, 2.5]),
        "no_repeat_ngram_size": rng.randint(2, 3),
        "bad_words_ids": [[eos], tokens(1)] + [[*tokens(2), rng.choice([eos, *ids])] for _ in range(60)],
        "suppress_tokens": tokens(4),
        "begin_suppress_tokens": tokens(8),
        "forced_bos_token_id": 1,
        "forced_eos_token_id": rng.choice([eos, None]),
    }
    return options | {name: value for name, value in optional.items() if rng.random() < 0.4}


def assert_same(found, wanted, length_penalty=1):
    """Returns the scores' errors. PyTorch's FP32 softmax rounds small terms away, which a negative penalty multiplies
    by the length; so under one, the errors are those of the sums of log-probabilities.
    """
    assert [hypothesis.ids for hypothesis in found] == [ids for ids, _ in wanted]
    errors = [
        abs(hypothesis.score - score) * len(ids) ** min(length_penalty, 0)
        for hypothesis, (ids, score) in zip(found, wanted, strict=True)
        if score is not None
    ]
    assert all(error <= 1e-3 for error in errors)
    return errors


@torch.no_grad()
def end_at(model, position):
    """Makes a GPT-2 choose EOS after the token at this position."""
    words = model.transformer.wte.weight
    model.transformer.wpe.weight[position] += 1000 * words[model.config.eos_token_id]


def stats(model):
    """The counters of a godwit.Model's only session."""
    [session] = model._pool._idle
    return session._stats
