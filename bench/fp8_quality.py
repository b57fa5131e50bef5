"""What FP8 weights cost on real checkpoints: GPT-2's perplexity, and MiniLM's correlation with similarity scores."""

import argparse
import csv
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from engine import godwit

WINDOW_TOKENS = 512


class Pair(NamedTuple):
    first: str
    second: str
    score: float


def python_manual() -> str:
    """English prose that every Python installation has."""
    chapters = ("objects", "execmodel", "exceptions", "types", "attribute-access", "customization", "formatstrings")
    return " ".join(" ".join(topics[chapter] for chapter in chapters).split())


def perplexity(model: godwit.Model, ids: list[int]) -> float:
    """Over windows that do not overlap."""
    losses = []
    for start in range(0, len(ids) - 1, WINDOW_TOKENS):
        window = ids[start : start + WINDOW_TOKENS + 1]
        logits = model.logits(window[:-1])
        logits -= logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), window[1:]])
    return math.exp(np.concatenate(losses).mean(dtype=np.float64))


def read_pairs(path: Path) -> list[Pair]:
    with path.open(newline="", encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [Pair(row["sentence1"], row["sentence2"], float(row["score"])) for row in rows]


def _ranks(values: ArrayLike) -> NDArray[np.float64]:
    """Ties share their mean rank."""
    _, groups, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((counts.cumsum() - counts / 2)[groups], np.float64)


def correlation(model: godwit.Model, pairs: list[Pair]) -> float:
    """Spearman's, between the embeddings' cosines and the scores."""
    first, second = model.embed([pair.first for pair in pairs]), model.embed([pair.second for pair in pairs])
    cosines = (first * second).sum(axis=1) / np.linalg.norm(first, axis=1) / np.linalg.norm(second, axis=1)
    return float(np.corrcoef(_ranks(cosines), _ranks([pair.score for pair in pairs]))[0, 1])


def report(model: godwit.Model, figure: str) -> None:
    print(f"{model.family}, {model.dtype} on {model.device}, {model.weight_bytes / 1e6:.1f} MB: {figure}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--generator", default="openai-community/gpt2", help="a folder or hub name")
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2", help="a folder or hub name")
    parser.add_argument("--text", type=Path, help="for perplexity (default: chapters of Python's manual)")
    parser.add_argument("--tokens", type=int, default=8192, help="of the text, at most; 0 leaves perplexity out")
    parser.add_argument("--pairs", type=Path, help="a .tsv file with the columns sentence1, sentence2 and score")
    options = parser.parse_args()

    text = options.text.read_text(encoding="utf-8") if options.text else python_manual()
    for dtype in ("auto", "fp8") if options.tokens else ():
        model = godwit.load(options.generator, options.device, dtype)
        ids = model.tokenize(text)[: options.tokens]
        report(model, f"perplexity {perplexity(model, ids):.3f} on {len(ids)} tokens")
    if not options.pairs:
        print("The correlation is left out: it needs --pairs.")
        return
    pairs = read_pairs(options.pairs)
    for dtype in ("auto", "fp8"):
        model = godwit.load(options.encoder, options.device, dtype)
        report(model, f"correlation {correlation(model, pairs):.4f} on {len(pairs)} pairs")


if __name__ == "__main__":
    main()
