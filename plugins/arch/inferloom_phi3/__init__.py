"""Phi-3 (Abdin et al., 2024): LLaMA with fused matrices, and rope over a part of each head."""

from functools import partial

import attrs

import inferloom_llama
from inferloom import Architecture, Checkpoint, hookimpl
from inferloom_llama import LAYER
from inferloom_settings import positive

_NAMES = {
    LAYER + r"self_attn\.qkv_proj": r"blk.\1.attn_qkv",
    LAYER + r"mlp\.gate_up_proj": r"blk.\1.ffn_up",
}


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    config = {"rms_norm_eps": 1e-5, **checkpoint.metadata}
    # The first folders had other names for LongRoPE.
    if c.section("rope_scaling").get("type") in ("su", "yarn"):
        config["rope_scaling"] = {**config["rope_scaling"], "rope_type": "longrope"}
    share = positive(c, "partial_rotary_factor", 1.0)
    return inferloom_llama.from_huggingface(
        attrs.evolve(checkpoint, metadata=config),
        architecture="phi3",
        pairing="halves",
        rotated_share=positive(c.section("rope_parameters"), "partial_rotary_factor", share),
        # llama.cpp needs the key, with 0 for no window.
        settings={"attention.sliding_window": c.integer("sliding_window", 0, minimum=0)},
        names=_NAMES,
    )


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="phi3",
            model_types=("phi3",),
            build=partial(inferloom_llama.build, pairing="halves"),
            from_huggingface=from_huggingface,
        )
    ]
