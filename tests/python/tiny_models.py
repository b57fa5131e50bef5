"""Small models with random weights, saved by transformers, and the references' results for them."""

import json
import string

import numpy as np
import torch
import transformers
from tokenizers import pre_tokenizers

FAMILIES = ["bert", "distilbert", "roberta", "xlm-roberta", "camembert"]
MAX_TOKENS = 96
WIDTH = 64
TEXTS = [
    "A godwit flies south.",
    "",
    "  It does not land on the way, or eat, or drink.  ",
    "x",
    "Eleven THOUSAND kilometres in eight days",
    "tabs\tand\nlines",
]
LONG_TEXT = "the bird flies on and on " * 40

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def tokenizer_for(family):
    characters = string.ascii_letters + string.digits + string.punctuation
    if family in ("bert", "distilbert"):
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *("##" + c for c in characters)]
        kind = transformers.BertTokenizer if family == "bert" else transformers.DistilBertTokenizer
        return kind(vocab={piece: i for i, piece in enumerate(pieces)}, do_lower_case=False)
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if family == "roberta":
        pieces = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet())]
        return transformers.RobertaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[])
    kind = transformers.XLMRobertaTokenizer if family == "xlm-roberta" else transformers.CamembertTokenizer
    return kind(vocab=[(piece, 0.0) for piece in specials] + [(piece, -3.0) for piece in "▁" + characters])


def config_for(family, **options):
    if family == "distilbert":
        sizes = {"dim": WIDTH, "n_layers": 2, "n_heads": 2, "hidden_dim": 128}
    else:
        sizes = {"hidden_size": WIDTH, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 128}
    sizes["max_position_embeddings"] = MAX_TOKENS
    if family not in ("bert", "distilbert"):
        sizes |= {"max_position_embeddings": MAX_TOKENS + 2, "type_vocab_size": 1, "layer_norm_eps": 1e-5}
    return transformers.AutoConfig.for_model(family, **sizes | {"vocab_size": 300, "initializer_range": 0.1} | options)


def roughen(model):
    """Gains start as 1, and shifts and biases as 0, which would hide a model that ignored them."""
    with torch.no_grad():
        for module in model.modules():
            if isinstance(module, torch.nn.LayerNorm):
                module.weight.uniform_(0.6, 1.4)
            if isinstance(module, torch.nn.LayerNorm | torch.nn.Linear) and module.bias is not None:
                module.bias.normal_(0, 0.1)
    return model.eval()


def save(folder, family="bert", head="", dtype=torch.float32, shard_size="1GB", **options):
    """Returns the model, in FP32 after rounding to `dtype`, and its tokenizer. `head` is such as "ForMaskedLM"."""
    torch.manual_seed(0)
    model = roughen(getattr(transformers, "AutoModel" + head).from_config(config_for(family, **options)))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tokenizer = tokenizer_for(family)
    tokenizer.model_max_length = MAX_TOKENS
    tokenizer.save_pretrained(folder)
    return model.float(), tokenizer


def random_ids(lengths, vocabulary_size=300):
    random = np.random.default_rng(0)
    return [random.integers(0, vocabulary_size, length).tolist() for length in lengths]


@torch.no_grad()
def hidden_states(model, id_lists):
    return [model.base_model(torch.tensor([ids])).last_hidden_state[0].numpy() for ids in id_lists]


@torch.no_grad()
def logits(model, tokenizer, inputs):
    encoded = (tokenizer([item], truncation=True, return_tensors="pt") for item in inputs)
    return np.concatenate([model(**features).logits.numpy() for features in encoded])


def worst_error(found, wanted):
    """The largest absolute difference between two lists of arrays; NaN if there is one."""
    assert [np.shape(row) for row in found] == [np.shape(row) for row in wanted]
    return np.max([np.abs(a - b).max() for a, b in zip(found, wanted, strict=True)])


def edit_json(path, **changes):
    content = json.loads(path.read_text()) if path.exists() else {}
    path.write_text(json.dumps(content | changes))
