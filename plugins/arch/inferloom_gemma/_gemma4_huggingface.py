"""A Gemma 4 folder under GGUF's keys and names. The vision and audio towers are left out."""

import re
from typing import Any

import attrs

from inferloom import Checkpoint, Config
from inferloom.errors import ModelFileError
from inferloom_layers import select_text_model, translate_decoder, translate_expert_decoder

_TOWERS = ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")
_NAMES = {
    r"(?:model\.)?embed_tokens_per_layer": "per_layer_token_embd",
    r"(?:model\.)?per_layer_model_projection": "per_layer_model_proj",
    r"(?:model\.)?per_layer_projection_norm": "per_layer_proj_norm",
}
_LAYER_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
    "layer_scalar": "layer_output_scale.weight",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    "experts.gate_up_proj": "ffn_gate_up_exps",
    "experts.down_proj": "ffn_down_exps",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    "post_feedforward_layernorm_1": "post_ffw_norm_1",
    "post_feedforward_layernorm_2": "post_ffw_norm_2",
}
_FULL, _WINDOWED = "full_attention", "sliding_attention"
_PERIOD, _MAX_LAYERS = 6, 1 << 16
# Folders leave out whatever equals transformers' defaults.
_DEFAULTS = {
    "head_dim": 256,
    "hidden_size_per_layer_input": 256,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}
_UNIFIED_DEFAULTS = {
    "hidden_size_per_layer_input": 0,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
}
_ROPE = {
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    _WINDOWED: {"rope_type": "default", "rope_theta": 1e4},
}


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    is_unified = "unified" in checkpoint.config.text("model_type", "")
    defaults = _DEFAULTS | (_UNIFIED_DEFAULTS if is_unified else {})
    text_model = select_text_model(checkpoint, towers=_TOWERS, defaults=defaults)
    c = text_model.config
    c.choice("hidden_activation", ["gelu_pytorch_tanh"], "gelu_pytorch_tanh")
    c.choice("use_bidirectional_attention", [None, "vision"])  # which only an image's tokens have
    windowed = _windowed_layers(c)
    full_head_size, full_kv_heads = _full_layers_sizes(c, windowed)
    head_size, kv_heads = c.integer("head_dim"), c.integer("num_key_value_heads")
    sharing = c.integer("num_kv_shared_layers", 0, minimum=0)
    storing = len(windowed) - sharing

    settings: dict[str, Any] = {
        "attention.head_count_kv": [kv_heads if each else full_kv_heads for each in windowed],
        "attention.key_length_swa": head_size,
        "attention.value_length_swa": head_size,
        "attention.shared_kv_layers": sharing,
        "attention.sliding_window": c.integer("sliding_window"),
        "attention.sliding_window_pattern": windowed,
        "embedding_length_per_layer_input": c.integer("hidden_size_per_layer_input", 0, minimum=0),
        "final_logit_softcapping": c.number("final_logit_softcapping", 0.0),
        "rope.dimension_count_swa": head_size,
    }
    if c.flag("use_double_wide_mlp", False):
        size = c.integer("intermediate_size")
        settings["feed_forward_length"] = [
            size * (1 + (i >= storing)) for i in range(len(windowed))
        ]
    # The usual keys describe the full layers.
    usual = {"head_dim": full_head_size, "rope_parameters": c.get("rope_parameters", _ROPE)}
    is_mixture = c.flag("enable_moe_block", False)
    view = (translate_expert_decoder if is_mixture else translate_decoder)(
        attrs.evolve(text_model, metadata={**text_model.metadata, **usual}),
        "gemma4",
        defaults={"num_experts_per_tok": c.integer("top_k_experts")} if is_mixture else {},
        settings=settings,
        names=_NAMES,
        layer_names=_LAYER_NAMES,
        activations=None,  # Gemma reads `hidden_activation`, not `hidden_act`.
        interleave=False,
        window_base=1e4,
    )
    _check_tensors(view, c, windowed, storing)
    return view


def _windowed_layers(c: Config) -> list[bool]:
    count = min(c.integer("num_hidden_layers"), _MAX_LAYERS)
    usual = [_WINDOWED if (index + 1) % _PERIOD else _FULL for index in range(count)]
    kinds = c.get("layer_types", usual)
    if not isinstance(kinds, list) or len(kinds) != count:
        raise c.wrong("layer_types", "a list with an entry for each layer")
    if any(kind not in (_FULL, _WINDOWED) for kind in kinds):
        raise c.unsupported("layer_types", f"each layer must have {_WINDOWED} or {_FULL}")
    # transformers gives the last layer full attention, whatever the list says.
    return [kind == _WINDOWED for kind in kinds[:-1]] + [False]


def _full_layers_sizes(c: Config, windowed: list[bool]) -> tuple[int, int]:
    """Their head size and key/value heads, in either of transformers' two spellings."""
    head_size, kv_heads = c.integer("head_dim"), c.integer("num_key_value_heads")
    if "per_layer_config" not in c:
        if c.flag("attention_k_eq_v", False):
            kv_heads = c.integer("num_global_key_value_heads", kv_heads)
        return c.integer("global_head_dim", 512), kv_heads

    section = c.section("per_layer_config")
    sizes = [(head_size, kv_heads)] * len(windowed)
    for key, changes in c.get("per_layer_config").items():
        layer = section.section(key)
        if not re.fullmatch(r"[0-9]{1,9}", key) or int(key) >= len(sizes):
            raise c.wrong("per_layer_config", "keyed by the layers' numbers")
        for name in set(changes or ()) - {"head_dim", "num_key_value_heads"}:
            raise layer.unsupported(name, "only the heads may differ from layer to layer")
        own_size = layer.integer("head_dim", head_size)
        sizes[int(key)] = own_size, layer.integer("num_key_value_heads", kv_heads)
    if sizes != [(head_size, kv_heads) if each else sizes[-1] for each in windowed]:
        raise c.unsupported(
            "per_layer_config", "it must change all full layers alike, and no other"
        )
    return sizes[-1]


def _check_tensors(view: Checkpoint, c: Config, windowed: list[bool], storing: int) -> None:
    """In GGUF a tensor's absence is a setting, so a folder's must be the one that it states."""
    keys_are_values = c.flag("attention_k_eq_v", False)
    for index, is_windowed in enumerate(windowed):
        if f"blk.{index}.layer_output_scale.weight" not in view.tensors:
            raise ModelFileError(f"{c.source} lacks the layer_scalar of layer {index}.")
        has_values = f"blk.{index}.attn_v.weight" in view.tensors
        if index < storing and not is_windowed and has_values == keys_are_values:
            raise ModelFileError(
                f"{c.source} {'has' if has_values else 'lacks'} the v_proj of layer {index}, "
                f"though 'attention_k_eq_v' is {str(keys_are_values).lower()}."
            )
