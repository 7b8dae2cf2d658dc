"""M-RoPE's sections: the pairs that each axis rotates. Text has the same position on all axes."""

from typing import Any

import numpy as np

from inferloom import Config


def translate_sections(c: Config, default: list[int]) -> dict[str, Any]:
    """Only llama.cpp needs the key, and with a fourth axis."""
    rope = c.section("rope_scaling" if c.get("rope_scaling") else "rope_parameters")
    sections = rope.with_defaults({"mrope_section": default}).numbers("mrope_section")
    if len(sections) != 3 or not all(0 <= pairs < 1 << 16 for pairs in sections):
        raise rope.wrong("mrope_section", "three counts of pairs")
    return {"rope.dimension_sections": np.array([*sections, 0], np.int32)}
