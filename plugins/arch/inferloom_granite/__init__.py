"""IBM's Granite: LLaMA or Mixtral with scales on the embeddings, scores, residuals and logits.

In Granite 4's hybrids, most layers have Mamba-2 in place of attention.
"""

import math
from functools import partial
from typing import Any

from inferloom import Architecture, Checkpoint, Config, Graph, Outputs, Tensor, Weights, hookimpl
from inferloom_layers import (
    decoder,
    expert_feed_forward,
    hybrid_mixer,
    mamba2,
    self_attention,
    translate_decoder,
    translate_expert_decoder,
    translate_layer_types,
    translate_mamba2,
)

_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_HAS_ROPE = "rope.scaling.finetuned"  # llama.cpp gives the key this meaning for Granite
_GRANITE_4 = "granitemoehybrid"  # also for its models that have neither experts nor Mamba layers
_MIXTURES = ("granitemoe", "granitemoeshared")
_DEFAULTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_SHARED_SIZE = "shared_intermediate_size"
_HYBRID = "granitehybrid"
_MAMBA_NAMES = {
    "mamba.in_proj": "ssm_in",
    "mamba.conv1d": "ssm_conv1d",
    "mamba.dt_bias": "ssm_dt.bias",
    "mamba.A_log": "ssm_a",
    "mamba.D": "ssm_d",
    "mamba.norm": "ssm_norm",
    "mamba.out_proj": "ssm_out",
}
# JSON has no infinity, so transformers 5 writes an object for it.
_NO_LIMITS = (None, [0, math.inf], [0, {"__float__": "Infinity"}])


def build(g: Graph, w: Weights, c: Config, *, is_hybrid: bool = False) -> Outputs:
    # As in llama.cpp, a scale of 0 stands for the usual one.
    mixer = partial(self_attention, rope="adjacent" if c.flag(_HAS_ROPE, True) else None)
    if c.number("attention.scale", 0.0):
        mixer = partial(mixer, scale=c.positive("attention.scale"))
    return decoder(
        g,
        w,
        c,
        mixer=partial(hybrid_mixer, recurrent=mamba2, attention=mixer) if is_hybrid else mixer,
        feed_forward=expert_feed_forward,
        embedding_scale=c.number("embedding_scale", 0.0) or 1.0,
        residual_scale=c.number("residual_scale", 0.0) or 1.0,
        logit_scale=1 / c.positive("logit_scale"),
    )


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    settings: dict[str, Any] = {key: c.positive(name, 1.0) for key, name in _SCALES.items()}
    has_experts = c.get("model_type") in _MIXTURES
    mamba_settings = {}
    if c.get("model_type") == _GRANITE_4:
        mamba_settings = _mamba_settings(c)
        has_rope = c.choice("position_embedding_type", {"rope": True, "nope": False, None: False})
        settings |= {_HAS_ROPE: has_rope, **mamba_settings}
        has_experts = c.integer("num_local_experts", 8, minimum=0) > 0
        if not has_experts:
            settings["feed_forward_length"] = c.integer(_SHARED_SIZE, 1024)

    # Without experts to stand beside, Granite 4's shared expert is the plain feed-forward.
    suffix = "_shexp" if has_experts else ""
    names = {
        "shared_mlp.input_linear": f"ffn_gate_up{suffix}",
        "shared_mlp.output_linear": f"ffn_down{suffix}",
        **_MAMBA_NAMES,
    }
    name = _HYBRID if mamba_settings else "granitemoe" if has_experts else "granite"
    translate = translate_expert_decoder if has_experts else translate_decoder
    view = translate(checkpoint, name, defaults=_DEFAULTS, settings=settings, layer_names=names)
    view = view.with_tensors(_split_shared_experts(view, c))
    return translate_mamba2(view) if mamba_settings else view


def _mamba_settings(c: Config) -> dict[str, Any]:
    """Empty if every layer has attention."""
    is_mamba = translate_layer_types(c, ["mamba", "linear_attention"])
    if not any(is_mamba):
        return {}
    if c.get("time_step_limit") not in _NO_LIMITS:
        raise c.unsupported("time_step_limit", "the time step is never clamped")
    kv_heads = c.integer("num_key_value_heads", c.integer("num_attention_heads"))
    return {
        "attention.head_count_kv": [0 if each else kv_heads for each in is_mamba],
        "ssm.conv_kernel": c.integer("mamba_d_conv", 4),
        "ssm.state_size": c.integer("mamba_d_state", 256),
        "ssm.group_count": c.integer("mamba_n_groups", 1),
        "ssm.time_step_rank": c.integer("mamba_n_heads", 128),
        "ssm.inner_size": c.integer("mamba_expand", 2) * c.integer("hidden_size"),
    }


def _split_shared_experts(view: Checkpoint, c: Config) -> dict[str, Tensor | None]:
    """One matrix holds the gate's rows and then the others, which llama.cpp needs apart."""
    changes: dict[str, Tensor | None] = {}
    for name, tensor in view.tensors.items():
        if ".ffn_gate_up" in name:
            size = c.integer(_SHARED_SIZE, 1024)
            if tensor.shape[0] != 2 * size:
                raise c.wrong(_SHARED_SIZE, f"half the {tensor.shape[0]} of {name}")
            changes[name] = None
            changes[name.replace("gate_up", "gate")] = tensor.slice_rows(0, size)
            changes[name.replace("gate_up", "up")] = tensor.slice_rows(size, 2 * size)
    return changes


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    model_types = {"granite": ("granite",), "granitemoe": _MIXTURES, _HYBRID: (_GRANITE_4,)}
    return [
        Architecture(
            name=name,
            model_types=types,
            build=partial(build, is_hybrid=name == _HYBRID),
            from_huggingface=from_huggingface,
        )
        for name, types in model_types.items()
    ]
