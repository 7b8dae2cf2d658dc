"""Liquid AI's LFM2 and LFM2.5: Qwen3's attention in a few layers, and convolutions in the rest."""

from functools import partial
from typing import Any

import attrs

from inferloom import Architecture, Checkpoint, Config, Graph, Outputs, Weights, hookimpl
from inferloom_layers import (
    decoder,
    expert_feed_forward,
    hybrid_mixer,
    self_attention,
    short_convolution,
    translate_decoder,
    translate_expert_decoder,
    translate_layer_types,
    translate_short_convolution,
)

_FINAL_NORM = "token_embd_norm"  # despite its name
_SIGMOID_SCORES = 2
_MAX_LAYERS = 1 << 16  # so that a damaged layer count cannot make a huge list
_DEFAULTS = {
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
    "norm_eps": 1e-5,
    "conv_L_cache": 3,
    "intermediate_size": 12288,
    "num_experts": 32,
    "num_experts_per_tok": 4,
}
_LAYER_NAMES = {
    "operator_norm": "attn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
}


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    attention = partial(self_attention, rope="halves")
    mixer = partial(hybrid_mixer, recurrent=short_convolution, attention=attention)
    return decoder(g, w, c, mixer=mixer, feed_forward=expert_feed_forward, final_norm=_FINAL_NORM)


def from_huggingface(checkpoint: Checkpoint, architecture: str) -> Checkpoint:
    own = checkpoint.config
    if "Bidirectional" in str(own.get("architectures")):
        raise own.unsupported("architectures", "the convolutions only look back")
    tied = {"tie_word_embeddings": own.flag("tie_embedding", own.flag("tie_word_embeddings", True))}
    checkpoint = attrs.evolve(checkpoint, metadata={**checkpoint.metadata, **tied})
    c = own.with_defaults(_DEFAULTS)

    kv_heads = c.integer("num_key_value_heads")
    settings: dict[str, Any] = {
        "attention.head_count_kv": [0 if is_conv else kv_heads for is_conv in _convolutions(c)],
        "attention.layer_norm_rms_epsilon": c.number("norm_eps"),
        "shortconv.l_cache": c.integer("conv_L_cache"),
    }
    is_dense = architecture == "lfm2"
    view = (translate_decoder if is_dense else translate_expert_decoder)(
        checkpoint,
        architecture,
        defaults=_DEFAULTS,
        settings=settings if is_dense else settings | _routing(c),
        names={r"(?:model\.)?embedding_norm": _FINAL_NORM},
        layer_names=_LAYER_NAMES,
        activations=None,
        interleave=False,
    )
    # `intermediate_size` is only what the dense layers' size was worked out from.
    if down := view.tensors.get("blk.0.ffn_down.weight"):
        size = {f"{architecture}.feed_forward_length": down.columns}
        view = attrs.evolve(view, metadata={**view.metadata, **size})
    return translate_short_convolution(view)


def _convolutions(c: Config) -> list[bool]:
    """The first folders list the layers with attention in place of `layer_types`."""
    if "layer_types" in c or "full_attn_idxs" not in c:
        return translate_layer_types(c, ["conv"])
    full, count = c.numbers("full_attn_idxs"), c.integer("num_hidden_layers")
    if count > _MAX_LAYERS:
        raise c.wrong("num_hidden_layers", f"at most {_MAX_LAYERS:,}")
    return [index not in full for index in range(count)]


def _routing(c: Config) -> dict[str, Any]:
    return {
        "expert_gating_func": _SIGMOID_SCORES,
        "expert_weights_norm": c.flag("norm_topk_prob", True),
        "expert_weights_scale": c.positive("routed_scaling_factor", 1.0),
    }


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name=name,
            model_types=(model_type,),
            build=build,
            from_huggingface=partial(from_huggingface, architecture=name),
        )
        for name, model_type in (("lfm2", "lfm2"), ("lfm2moe", "lfm2_moe"))
    ]
