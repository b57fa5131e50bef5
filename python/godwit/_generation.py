"""The options and the results of generation."""

import ctypes
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import _abi
from ._errors import InvalidError
from ._inputs import c_string
from ._library import Handle, core, failure

_FINISH_REASONS = ("eos", "length", "model_limit")


@dataclass(frozen=True)
class Hypothesis:
    """One continuation. `ids` are the generated tokens alone, with the closing EOS, and `text` is None without a
    tokenizer. `score` is transformers' sequences_scores. `finish_reason` is "eos", "length" or "model_limit".
    """

    text: str | None
    ids: list[int]
    score: float
    finish_reason: str


def _plain(value: Any) -> Any:
    """NumPy's and PyTorch's numbers and arrays, for JSON."""
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(type(value).__name__)


def options_handle(options: Mapping[str, object]) -> Handle:
    handle = Handle(core.gw_generation_options_create, core.gw_generation_options_destroy)
    reason = _abi.Reason()
    for name, value in options.items():
        try:
            text = json.dumps(value, default=_plain)
        except (TypeError, ValueError):
            raise InvalidError(f"{name} cannot be given as {type(value).__name__}: {value!r}") from None
        if status := core.gw_generation_options_set(handle.address, c_string(name, "an option"), text.encode(), reason):
            raise failure(status, reason)
    return handle


def hypotheses_of(generated: ctypes.c_void_p, index: int) -> list[Hypothesis]:
    found = _abi.Hypothesis(size=ctypes.sizeof(_abi.Hypothesis))
    hypotheses: list[Hypothesis] = []
    while core.gw_generated_get(generated, index, len(hypotheses), found):
        text = ctypes.string_at(found.text, found.text_size).decode() if found.text else None
        ids = found.ids[: found.id_count]
        hypotheses.append(Hypothesis(text, ids, found.score, _FINISH_REASONS[found.finish_reason]))
    return hypotheses
