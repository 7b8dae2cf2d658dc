"""The rope settings of a `config.json`, as GGUF's keys and tensors.

transformers 4 wrote `rope_theta` and `rope_scaling`. transformers 5 writes `rope_parameters`,
either as one object or as one for each layer type.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from inferloom import Config, Tensor
from inferloom_layers._rope import UNROTATED_DIVISOR, rope_frequencies, yarn_magnitude

_SCHEMES = ("default", "linear", "dynamic", "llama3", "yarn", "longrope", "proportional")
_FULL, _WINDOWED = "full_attention", "sliding_attention"
_SHARE_KEY = "partial_rotary_factor"


def translate_rope(
    c: Config, head_size: int, *, partial_rotary: bool = False, window_base: float | None = None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The settings and the tensors from which `read_rope` makes the model's rope.

    `partial_rotary` allows a `partial_rotary_factor` below 1. `window_base` says that layers with
    a window have a rope of their own, and is its base unless `rope_parameters` gives one.
    """
    rope = _full_attention_rope(c, window_base is not None)
    usual_base = c.positive("rope_theta", 10000.0)
    # Proportional rope pairs the values of the whole head, and leaves its share to the divisors.
    is_proportional = rope.get(_scheme_key(rope)) == "proportional"
    share = 1.0 if is_proportional else _rotated_share(c, rope, partial_rotary)
    base, size = rope.positive("rope_theta", usual_base), int(head_size * share)
    settings, tensors = _translate_scheme(c, rope, base, size)

    parameters = c.section("rope_parameters")
    if window_base is not None or _WINDOWED in parameters:
        # GGUF gives these layers a base of their own, and nothing else.
        windowed = parameters.section(_WINDOWED)
        windowed.choice(_scheme_key(windowed), ["default"], "default")
        windowed.choice(_SHARE_KEY, [share], c.get(_SHARE_KEY, 1.0))
        settings["rope.freq_base_swa"] = windowed.positive("rope_theta", window_base or usual_base)
    return settings, tensors


def _full_attention_rope(c: Config, is_per_layer_type: bool) -> Config:
    """The object that describes the rope of layers without a window."""
    parameters = c.section("rope_parameters")
    entries = c.get("rope_parameters", {})
    layer_types = {key for key, value in entries.items() if isinstance(value, Mapping)}
    if layer_types - {_FULL, _WINDOWED}:
        why = f"only {_FULL} and {_WINDOWED} may have settings of their own"
        raise c.unsupported("rope_parameters", why)
    # As in transformers, `rope_scaling` replaces a single object but is merged into a layer type's.
    if not (layer_types or is_per_layer_type):
        return c.section("rope_scaling") if c.get("rope_scaling") else parameters
    full = parameters.section(_FULL)
    if not c.get("rope_scaling"):
        return full
    kept = {key: full.get(key) for key in ("rope_theta", _SHARE_KEY)}
    return c.section("rope_scaling").with_defaults(kept)


def _rotated_share(c: Config, rope: Config, partial_rotary: bool) -> float:
    if not partial_rotary:
        for place in (c, rope):
            place.choice(_SHARE_KEY, [1.0], 1.0)
    place = rope if _SHARE_KEY in rope else c
    if (share := place.positive(_SHARE_KEY, 1.0)) > 1:
        raise place.wrong(_SHARE_KEY, "at most 1")
    return share


def _scheme_key(rope: Config) -> str:
    return "rope_type" if "rope_type" in rope else "type"


def _translate_scheme(
    c: Config, rope: Config, base: float, size: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    length = c.integer("max_position_embeddings")
    original_key = "original_max_position_embeddings"
    original_length = c.integer(original_key, rope.integer(original_key, length), minimum=2)

    settings: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": size}
    divisors: dict[str, Any] = {}
    scheme = rope.choice(_scheme_key(rope), _SCHEMES, "default")
    match scheme:
        case "dynamic":  # which changes nothing within the trained length
            settings["inferloom.dynamic_rope"] = True
        case "linear":
            settings["rope.scaling.factor"] = rope.positive("factor")
        case "llama3":
            rotations = original_length * rope_frequencies(c, base, size) / (2 * math.pi)
            divisors["rope_freqs.weight"] = _llama3_divisors(rope, rotations)
        case "proportional":
            pairs = np.arange(len(rope_frequencies(c, base, size)))
            is_rotated = pairs < _rotated_share(c, rope, True) * size // 2
            factor = rope.positive("factor", 1.0)
            divisors["rope_freqs.weight"] = np.where(is_rotated, factor, UNROTATED_DIVISOR)
        case "yarn":
            settings |= _yarn(rope, rope.positive("factor", length / original_length))
        case "longrope":
            factor = max(1.0, rope.positive("factor", length / original_length))
            magnitude = math.sqrt(1 + math.log(factor) / math.log(original_length))
            settings["rope.scaling.attn_factor"] = rope.number("attention_factor", magnitude)
            for name in ("long", "short"):
                rope.choice(f"{name}_mscale", [None], None)
                divisors[f"rope_factors_{name}.weight"] = rope.numbers(f"{name}_factor")
    if scheme in ("linear", "yarn", "longrope"):
        settings["rope.scaling.type"] = scheme
        settings["rope.scaling.original_context_length"] = original_length
    return settings, {name: Tensor.from_array(name, values) for name, values in divisors.items()}


def _llama3_divisors(rope: Config, rotations: Any) -> Any:
    """Pairs with few rotations within the original length slow down; fast ones are kept."""
    low, high = rope.number("low_freq_factor", 1.0), rope.number("high_freq_factor", 4.0)
    if high <= low:
        raise rope.unsupported("high_freq_factor", "it must be above low_freq_factor")
    kept = np.clip((rotations - low) / (high - low), 0, 1)
    return 1 / (kept + (1 - kept) / rope.positive("factor"))


def _yarn(rope: Config, factor: float) -> dict[str, Any]:
    magnitude = yarn_magnitude(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (rope.positive(key) for key in ("mscale", "mscale_all_dim"))
        magnitude = yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
    return {
        "rope.scaling.factor": factor,
        # Readers of GGUF multiply this by YaRN's usual magnitude, so divide that out.
        "rope.scaling.attn_factor": (
            rope.number("attention_factor", magnitude) / yarn_magnitude(factor)
        ),
        "rope.scaling.yarn_beta_fast": rope.number("beta_fast", 0.0) or None,
        "rope.scaling.yarn_beta_slow": rope.number("beta_slow", 0.0) or None,
        "rope.scaling.yarn_truncate": rope.flag("truncate", True),
    }
