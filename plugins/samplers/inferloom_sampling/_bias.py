"""Logit bias: a fixed amount added to chosen tokens."""

import math
import numbers
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from inferloom import Logits, Option, Sampler, SamplerContext, SamplerKind
from inferloom.errors import InvalidInput
from inferloom_sampling._shared import LARGEST_SHIFT, ShallowSampler


class LogitBias(ShallowSampler):
    def __init__(self, biases: Mapping[int, float]):
        self._tokens = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        if max(biases.values()) <= 0:
            self.lowers_at_most = len(biases)

    def apply(self, logits: Logits) -> None:
        indices, present = logits.locate(self._tokens)
        logits.values[indices] += self._biases[present]


def _by_token(given: Any) -> dict[int, float]:
    """Read a mapping or pairs. The biases of a token that is named twice add up."""
    pairs = list(given.items()) if isinstance(given, Mapping) else given
    if not isinstance(pairs, list | tuple) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    ):
        raise ValueError("it must map token ids to biases, or be a list of such pairs")
    biases: dict[int, float] = {}
    for key, bias in pairs:
        token = _token(key)
        biases[token] = biases.get(token, 0.0) + _bias(bias)
    return biases


def _token(key: Any) -> int:
    # The keys of a JSON object are strings.
    if isinstance(key, str) and key.isdecimal():
        return int(key)
    if isinstance(key, bool) or not isinstance(key, numbers.Integral) or key < 0:
        raise ValueError(f"{key!r:.40} is not a token id")
    return int(key)


def _bias(value: Any) -> float:
    if value is False:
        return -math.inf
    if value is True or not isinstance(value, numbers.Real) or not float(value) <= LARGEST_SHIFT:
        raise ValueError(
            f"a bias is a number up to {LARGEST_SHIFT:g}, or -inf or false to ban the token, "
            f"not {value!r:.40}"
        )
    return float(value) if float(value) >= -LARGEST_SHIFT else -math.inf


def _pair_from_text(text: str) -> tuple[int, float]:
    match = re.fullmatch(r"(\d+)([+-].+)", text)
    if match is None:
        raise ValueError("write a token id, a sign and a bias, such as 15043+1 or 15043-inf")
    return int(match[1]), float(match[2])


def _create(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    biases = options["logit_bias"]
    if not biases:
        return None
    if max(biases) >= context.vocabulary_size:
        raise InvalidInput(
            f"logit_bias names the token {max(biases):,}, but this model's token ids end at "
            f"{context.vocabulary_size - 1:,}."
        )
    return LogitBias(biases)


KIND = SamplerKind(
    name="logit_bias",
    order=-50,
    create=_create,
    options=(
        Option(
            name="logit_bias",
            help="Add to a token's logit, as in 15043+1; 15043-inf bans the token.",
            type=list,
            convert=_by_token,
            flags=("-l",),
            from_text=_pair_from_text,
        ),
    ),
)
