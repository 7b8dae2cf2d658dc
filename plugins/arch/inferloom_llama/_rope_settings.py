"""The rope settings of a `config.json`, as GGUF's keys and tensors."""

import math
from typing import Any

import numpy as np

from inferloom import Config, Tensor
from inferloom_llama._rope import rope_frequencies, yarn_magnitude
from inferloom_settings import numbers, positive, unsupported

_KINDS = ("default", "linear", "dynamic", "llama3", "yarn", "longrope")


def translate_rope(
    c: Config, head_size: int, rotated_share: float
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    rope = c.section("rope_scaling" if c.get("rope_scaling") else "rope_parameters")
    for place in (c, rope):
        place.choice("partial_rotary_factor", [rotated_share], rotated_share)
    size = int(head_size * rotated_share)
    base = positive(rope, "rope_theta", positive(c, "rope_theta", 10000.0))
    length = c.integer("max_position_embeddings")
    original_key = "original_max_position_embeddings"
    original_length = c.integer(original_key, rope.integer(original_key, length), minimum=2)

    settings: dict[str, Any] = {"rope.freq_base": base, "rope.dimension_count": size}
    divisors: dict[str, Any] = {}
    kind = rope.choice("rope_type" if "rope_type" in rope else "type", _KINDS, "default")
    match kind:
        case "dynamic":  # which changes nothing within the trained length
            settings["inferloom.dynamic_rope"] = True
        case "linear":
            settings["rope.scaling.factor"] = positive(rope, "factor")
        case "llama3":
            turns = original_length * rope_frequencies(c, base, size) / (2 * math.pi)
            divisors["rope_freqs.weight"] = _llama3_divisors(rope, turns)
        case "yarn":
            settings |= _yarn(rope, positive(rope, "factor", length / original_length))
        case "longrope":
            stretch = max(1.0, positive(rope, "factor", length / original_length))
            magnitude = math.sqrt(1 + math.log(stretch) / math.log(original_length))
            settings["rope.scaling.attn_factor"] = rope.number("attention_factor", magnitude)
            for name in ("long", "short"):
                rope.choice(f"{name}_mscale", [None], None)
                divisors[f"rope_factors_{name}.weight"] = numbers(rope, f"{name}_factor")
    if kind in ("linear", "yarn", "longrope"):
        settings["rope.scaling.type"] = kind
        settings["rope.scaling.original_context_length"] = original_length
    return settings, {name: Tensor.from_array(name, values) for name, values in divisors.items()}


def _llama3_divisors(rope: Config, turns: Any) -> Any:
    """Pairs that turned seldom within the original length slow down; fast ones are kept."""
    low, high = rope.number("low_freq_factor", 1.0), rope.number("high_freq_factor", 4.0)
    if high <= low:
        raise unsupported(rope, "high_freq_factor", "it must be above low_freq_factor")
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return 1 / (kept + (1 - kept) / positive(rope, "factor"))


def _yarn(rope: Config, factor: float) -> dict[str, Any]:
    magnitude = yarn_magnitude(factor)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        above, below = (positive(rope, key) for key in ("mscale", "mscale_all_dim"))
        magnitude = yarn_magnitude(factor, above) / yarn_magnitude(factor, below)
    return {
        "rope.scaling.factor": factor,
        # GGUF's factor comes on top of YaRN's own.
        "rope.scaling.attn_factor": (
            rope.number("attention_factor", magnitude) / yarn_magnitude(factor)
        ),
        "rope.scaling.yarn_beta_fast": rope.number("beta_fast", 0.0) or None,
        "rope.scaling.yarn_beta_slow": rope.number("beta_slow", 0.0) or None,
        "rope.scaling.yarn_truncate": rope.flag("truncate", True),
    }
