"""Rotary position embedding and its scaling schemes, from GGUF's keys and tensors."""

import logging
import math
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from inferloom import Attention, Config, Graph, Rope, Weights
from inferloom.errors import InvalidInput, ModelFileError
from inferloom_layers._layer import Layer

Pairing: TypeAlias = Literal["adjacent", "halves"]

UNROTATED_DIVISOR = 1e30
"""How `rope_freqs` says that a pair is not rotated."""

_MAX_HEAD_SIZE = 1 << 14

_log = logging.getLogger("inferloom.rope")


def read_rope(g: Graph, layer: Layer, attention: Attention, pairing: Pairing) -> Rope:
    """A layer's rope. If windowed layers have a base of their own, theirs is never scaled."""
    c = layer.config
    size = full_size = c.integer("rope.dimension_count", attention.head_size)
    if attention.window:
        size = c.integer("rope.dimension_count_swa", size)
    if not any(isinstance(node.op, Rope) for node in g.nodes):  # once a model
        _warn_of_stated_yarn_magnitude(c)
    # This checks the scaling settings and claims their tensors, even if every layer has a window.
    has_own_base = attention.window and "rope.freq_base_swa" in c
    scaled_size = full_size if has_own_base else size
    frequencies, magnitude = _scaled_frequencies(g, layer.stack_weights, c, scaled_size)
    if has_own_base:
        frequencies, magnitude = rope_frequencies(c, c.positive("rope.freq_base_swa"), size), 1.0
    return Rope(
        head_size=attention.head_size, frequencies=frequencies, pairing=pairing, magnitude=magnitude
    )


def _scaled_frequencies(g: Graph, w: Weights, c: Config, size: int) -> tuple[NDArray[Any], float]:
    """The frequencies, and the factor on the cos/sin table."""
    trained_length = c.integer("context_length")
    context = g.context or trained_length
    if context > trained_length and c.flag("inferloom.dynamic_rope", False):
        raise InvalidInput(
            f"Past {trained_length:,} tokens {c.source} needs dynamic rope scaling, which is not "
            f"implemented. Set the context to {trained_length:,} or less."
        )
    base = c.positive("rope.freq_base", 10000.0)
    frequencies = rope_frequencies(c, base, size)
    original_length = c.integer("rope.scaling.original_context_length", trained_length)
    # A factor of 0 stands for none.
    factor = c.number("rope.scaling.factor", c.number("rope.scale_linear", 0.0)) or 1.0
    magnitude = c.number("rope.scaling.attn_factor", 1.0)

    match c.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear"):
        case "linear" | "longrope":
            frequencies /= factor
        case "yarn":
            scaled_share = _yarn_ramp(c, len(frequencies), base, original_length)
            frequencies *= 1 - scaled_share + scaled_share / factor
            magnitude *= yarn_magnitude(factor)
    if "rope_factors_long" in w:
        # LongRoPE. Keys in the KV cache are already rotated, so one list serves the whole context.
        short, long = (_divisors(w[f"rope_factors_{n}"], frequencies) for n in ("short", "long"))
        frequencies /= long if context > original_length else short
    elif "rope_freqs" in w:
        frequencies /= _divisors(w["rope_freqs"], frequencies)
    return frequencies, magnitude


def _warn_of_stated_yarn_magnitude(c: Config) -> None:
    """llama.cpp's converter stores both a magnitude and a factor on it under this one key."""
    key = "rope.scaling.yarn_attn_factor"
    usual = yarn_magnitude(c.number("rope.scaling.factor", 1.0))
    if not math.isclose(stated := c.number(key, usual), usual, rel_tol=1e-3):
        _log.warning(
            "%s sets %r to %.4g. As in llama.cpp, it is not applied, since converters give it "
            "two meanings.",
            c.source,
            c.prefix + key,
            stated,
        )


def rope_frequencies(c: Config, base: float, size: int) -> NDArray[Any]:
    """The unscaled angle per position of each pair among `size` values."""
    if size > _MAX_HEAD_SIZE or size % 2:
        raise ModelFileError(
            f"{c.source} gives rope {size:,} values a head, but that must be an even number "
            f"of at most {_MAX_HEAD_SIZE:,}."
        )
    return base ** -(np.arange(0, size, 2) / size)


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn_ramp(c: Config, pairs: int, base: float, original_length: int) -> NDArray[Any]:
    """Each pair's share of the scaling: 0 if it rotated often in training, 1 if under once."""
    if base <= 1:
        raise c.unsupported("rope.freq_base", "YaRN needs a base above 1")

    def pair_with(rotations: float) -> float:
        return pairs * math.log(original_length / (2 * math.pi * rotations)) / math.log(base)

    low = pair_with(c.positive("rope.scaling.yarn_beta_fast", 32.0))
    high = pair_with(c.positive("rope.scaling.yarn_beta_slow", 1.0))
    if c.flag("rope.scaling.yarn_truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    return np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)


def _divisors(weights: Weights, frequencies: NDArray[Any]) -> NDArray[Any]:
    tensor = weights.weight
    if tensor.shape != frequencies.shape or not (tensor.to_numpy() > 0).all():
        raise ModelFileError(
            f"{tensor.name} {list(tensor.shape)} must hold {len(frequencies)} numbers above 0."
        )
    # An angle of exactly 0 keeps denormal numbers, which are slow, out of the rotation.
    return np.where(tensor.to_numpy() < np.float32(UNROTATED_DIVISOR), tensor.to_numpy(), np.inf)
