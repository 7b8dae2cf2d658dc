"""A Gemma folder under GGUF's keys and names. Gemma 3's vision tower is left out."""

from collections.abc import Mapping

from inferloom import Checkpoint, Tensor
from inferloom_layers import select_text_model, translate_decoder, translate_window

_LAYER_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
# Folders leave out whatever equals transformers' defaults.
_SHARED_DEFAULTS = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_DEFAULTS: dict[str, dict[str, float]] = {
    "gemma2": {
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    "gemma3": {"max_position_embeddings": 131072, "rope_theta": 1e6},
}


def from_huggingface(checkpoint: Checkpoint, *, architecture: str) -> Checkpoint:
    text_config = checkpoint.config.section("text_config")
    for c in (checkpoint.config, text_config):
        c.choice("use_bidirectional_attention", [False], False)
    return translate_stack(checkpoint, architecture, architecture)


def translate_stack(
    checkpoint: Checkpoint, architecture: str, name: str, layer_names: Mapping[str, str] = {}
) -> Checkpoint:
    """Layers like those of `architecture`, for a model that GGUF knows by `name`."""
    text_model = select_text_model(
        checkpoint,
        towers=("vision_tower", "multi_modal_projector"),
        defaults={**_SHARED_DEFAULTS, **_DEFAULTS[architecture]},
    )
    c = text_model.config
    c.choice("hidden_activation", ["gelu_pytorch_tanh"], "gelu_pytorch_tanh")
    if architecture == "gemma2":
        period, window_base = 2, None
    else:
        c.choice("attn_logit_softcapping", [None])
        period, window_base = 6, c.positive("rope_local_base_freq", 10000.0)

    view = translate_decoder(
        text_model,
        name,
        defaults={"tie_word_embeddings": True},
        settings={
            "attention.scale": c.positive("query_pre_attn_scalar") ** -0.5,
            **translate_window(c, period=period),
            "attn_logit_softcapping": c.number("attn_logit_softcapping", 0.0),
            "final_logit_softcapping": c.number("final_logit_softcapping", 0.0),
        },
        layer_names={**_LAYER_NAMES, **layer_names},
        activations=None,  # Gemma reads `hidden_activation`, not `hidden_act`.
        interleave=False,
        window_base=window_base,
    )
    # Gemma's norms multiply by 1 + weight, and GGUF stores that sum.
    norms = (tensor for tensor in view.tensors.values() if tensor.name.endswith("norm.weight"))
    return view.with_tensors({t.name: Tensor.from_array(t.name, t.to_numpy() + 1) for t in norms})
