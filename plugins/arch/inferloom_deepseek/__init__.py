"""DeepSeek V2 and V3 (2024) and GLM-4.7-Flash: latent attention and a mixture of experts."""

from typing import Any

from inferloom import Architecture, Checkpoint, Config, Graph, Outputs, Value, Weights, hookimpl
from inferloom_layers import (
    PREDICTION_HEAD_NAMES,
    Layer,
    declare_draft_blocks,
    decoder,
    expert_feed_forward,
    latent_attention,
    translate_expert_decoder,
    translate_latent_decoder,
)

_SOFTMAX, _SIGMOID = 1, 2
# Folders leave out whatever equals transformers' defaults.
_V2: dict[str, Any] = {
    "kv_lora_rank": 512,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_V3 = _V2 | {
    "n_group": 8,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "topk_group": 4,
}
_GLM = _V3 | {
    "n_group": 1,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 192,
    "rms_norm_eps": 1e-5,
    "routed_scaling_factor": 1.8,
    "topk_group": 1,
    "v_head_dim": 256,
}
_DEFAULTS = {"deepseek_v2": _V2, "deepseek_v3": _V3, "glm4_moe_lite": _GLM}


def feed_forward(g: Graph, x: Value, layer: Layer) -> Value:
    # Some files do not name their gating function, but only V3's sigmoid has a selection bias.
    if layer.weights["exp_probs_b"].bias is None:
        return expert_feed_forward(g, x, layer, scores="softmax", group_top=1, normalize=False)
    return expert_feed_forward(g, x, layer, scores="sigmoid", group_top=2, normalize=False)


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    c.choice("attention.temperature_scale", [0], 0)  # Mistral Large 3's
    return decoder(g, w, c, mixer=latent_attention, feed_forward=feed_forward)


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    defaults = checkpoint.config.choice("model_type", _DEFAULTS)
    c = checkpoint.config.with_defaults(defaults)
    c.choice("rope_interleave", [True], True)
    c.choice("moe_layer_freq", [1], 1)
    drafts = c.integer("num_nextn_predict_layers", 1, minimum=0)
    view = translate_latent_decoder(
        checkpoint,
        "deepseek2",
        translate=translate_expert_decoder,
        defaults=defaults,
        settings={
            "expert_shared_count": c.integer("n_shared_experts", minimum=0),
            "expert_weights_scale": c.positive("routed_scaling_factor", 1.0),
            **_translate_route(c, is_v2=defaults is _V2),
        },
        layer_names=PREDICTION_HEAD_NAMES if drafts else {},
    )
    return declare_draft_blocks(view, drafts)


def _translate_route(c: Config, *, is_v2: bool) -> dict[str, Any]:
    if is_v2:
        c.choice("scoring_func", ["softmax"], "softmax")
        # DeepSeek's own code and transformers disagree on what true would mean.
        is_normalized = c.choice("norm_topk_prob", [False], False)
        is_grouped = c.choice(
            "topk_method", {"greedy": False, "group_limited_greedy": True}, "greedy"
        )
    else:
        c.choice("scoring_func", ["sigmoid"], "sigmoid")
        is_normalized = c.flag("norm_topk_prob", True)
        is_grouped = c.choice("topk_method", {"noaux_tc": True}, "noaux_tc")
    return {
        "expert_gating_func": _SOFTMAX if is_v2 else _SIGMOID,
        "expert_weights_norm": is_normalized,
        "expert_group_count": c.integer("n_group") if is_grouped else 1,
        "expert_group_used_count": c.integer("topk_group") if is_grouped else 1,
    }


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="deepseek2",
            model_types=tuple(_DEFAULTS),
            build=build,
            from_huggingface=from_huggingface,
        )
    ]
