"""Phi-3 (Abdin et al., 2024): LLaMA with fused matrices, and rope over a part of each head."""

from functools import partial

import attrs

from inferloom import Architecture, Checkpoint, hookimpl
from inferloom_layers import decoder, self_attention, translate_decoder


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    # The first folders had other names for LongRoPE.
    if c.section("rope_scaling").get("type") in ("su", "yarn"):
        renamed = {"rope_scaling": {**c.get("rope_scaling"), "rope_type": "longrope"}}
        checkpoint = attrs.evolve(checkpoint, metadata={**checkpoint.metadata, **renamed})
    return translate_decoder(
        checkpoint,
        "phi3",
        defaults={"rms_norm_eps": 1e-5},
        # llama.cpp needs the key, with 0 for no window.
        settings={"attention.sliding_window": c.integer("sliding_window", 0, minimum=0)},
        layer_names={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
        interleave=False,
        partial_rotary=True,
    )


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="phi3",
            model_types=("phi3",),
            build=partial(decoder, mixer=partial(self_attention, rope="halves")),
            from_huggingface=from_huggingface,
        )
    ]
