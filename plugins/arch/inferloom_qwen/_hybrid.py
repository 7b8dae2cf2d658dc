"""Qwen3-Next, and Qwen3.5 with its later releases: three gated delta nets to one attention."""

from functools import partial
from typing import Any

from inferloom import Checkpoint, Config, Graph, Outputs, Tensor, Weights
from inferloom_layers import (
    PREDICTION_HEAD_NAMES,
    declare_draft_blocks,
    decoder,
    expert_feed_forward,
    gated_attention,
    gated_delta,
    hybrid_mixer,
    select_text_model,
    translate_decoder,
    translate_expert_decoder,
    translate_gated_delta,
    translate_layer_types,
)
from inferloom_qwen._sections import translate_sections

_INTERVAL = {"full_attention_interval": 4}
_DEFAULTS = {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    **_INTERVAL,
}
_MOE_DEFAULTS = _DEFAULTS | {
    "num_key_value_heads": 2,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "intermediate_size": 512,  # unused, and so absent from Qwen3.5's mixtures
}
_NEXT_DEFAULTS = _MOE_DEFAULTS | {"num_experts": 512, "num_experts_per_tok": 10}
_SECTIONS = [11, 11, 10]
_MOST_DRAFT_BLOCKS = 8
_DRAFT_NAMES = {
    "fc": "eh_proj",
    "pre_fc_norm_embedding": "enorm",
    "pre_fc_norm_hidden": "hnorm",
    "norm": "shared_head.norm",
}
_NAMES = PREDICTION_HEAD_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
_QWEN35_NAMES = _NAMES | {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.in_proj_a": "ssm_alpha",
}
_NEXT_NAMES = _NAMES | {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}


def build_hybrid(g: Graph, w: Weights, c: Config, *, is_tiled: bool = True) -> Outputs:
    # Ollama's files state the order of their value heads. llama.cpp's follow the architecture.
    recurrent = partial(gated_delta, is_tiled=c.flag("ssm.v_head_reordered", is_tiled))
    return decoder(
        g,
        w,
        c.with_defaults(_INTERVAL),
        mixer=partial(hybrid_mixer, recurrent=recurrent, attention=gated_attention),
        feed_forward=expert_feed_forward,
        norm_names=("attn_norm", "post_attention_norm"),
    )


def translate_qwen35(checkpoint: Checkpoint, architecture: str) -> Checkpoint:
    is_dense = architecture == "qwen35"
    defaults = _DEFAULTS if is_dense else _MOE_DEFAULTS
    text_model = _text_model(checkpoint, defaults)
    c = text_model.config
    view = (translate_decoder if is_dense else translate_expert_decoder)(
        text_model,
        architecture,
        settings=_mixer_settings(c) | translate_sections(c, _SECTIONS),
        layer_names=_QWEN35_NAMES,
        interleave=False,
        partial_rotary=True,
    )
    view = translate_gated_delta(_with_plain_norms(view), is_tiled=True)
    return declare_draft_blocks(view, _MOST_DRAFT_BLOCKS)


def translate_next(checkpoint: Checkpoint, architecture: str) -> Checkpoint:
    text_model = _text_model(checkpoint, _NEXT_DEFAULTS)
    c = text_model.config
    view = translate_expert_decoder(
        text_model,
        architecture,
        settings=_mixer_settings(c) | {"expert_weights_norm": c.flag("norm_topk_prob", True)},
        layer_names=_NEXT_NAMES,
        interleave=False,
        partial_rotary=True,
    )
    return declare_draft_blocks(translate_gated_delta(_with_plain_norms(view)), _MOST_DRAFT_BLOCKS)


def _text_model(checkpoint: Checkpoint, defaults: dict[str, Any]) -> Checkpoint:
    """Without the vision tower, and with the prediction head as further layers."""
    count = select_text_model(checkpoint, towers=[]).config.integer("num_hidden_layers")
    moved = {f"mtp.{old}": f"model.layers.{count}.{new}" for old, new in _DRAFT_NAMES.items()}
    moved |= {f"mtp.layers.{i}": f"model.layers.{count + i}" for i in range(_MOST_DRAFT_BLOCKS)}
    return select_text_model(checkpoint, towers=["visual"], defaults=defaults, moved=moved)


def _mixer_settings(c: Config) -> dict[str, Any]:
    c.choice("attn_output_gate", [True], True)
    c.choice("output_gate_type", ["silu", "swish"], "silu")
    heads = c.integer("linear_num_value_heads")
    settings: dict[str, Any] = {
        "ssm.conv_kernel": c.integer("linear_conv_kernel_dim"),
        "ssm.state_size": c.integer("linear_key_head_dim"),
        "ssm.group_count": c.integer("linear_num_key_heads"),
        "ssm.time_step_rank": heads,
        "ssm.inner_size": heads * c.integer("linear_value_head_dim"),
        "full_attention_interval": c.integer("full_attention_interval"),
    }
    if "layer_types" in c:
        flags = translate_layer_types(c, ["linear_attention"])
        settings["attention.recurrent_layers"] = flags
        # Older builds of llama.cpp read only the interval.
        settings["full_attention_interval"] = [*flags, False].index(False) + 1
    return settings


def _with_plain_norms(view: Checkpoint) -> Checkpoint:
    """transformers multiplies by one plus the weight, in every norm but the delta net's."""
    return view.with_tensors(
        {
            name: Tensor.from_array(name, tensor.to_numpy() + 1)
            for name, tensor in view.tensors.items()
            if name.endswith("norm.weight") and not name.endswith("ssm_norm.weight")
        }
    )
