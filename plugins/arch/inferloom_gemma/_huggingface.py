"""A Gemma folder under GGUF's keys and names. Gemma 3's vision tower is left out."""

import re
from typing import Any

import attrs

import inferloom_llama
from inferloom import Checkpoint, Config, Tensor
from inferloom_gemma._model import GEMMA2, GEMMA3, Generation
from inferloom_llama import LAYER
from inferloom_settings import positive, unsupported

_NAMES = {
    LAYER + "post_attention_layernorm": r"blk.\1.post_attention_norm",
    LAYER + "pre_feedforward_layernorm": r"blk.\1.ffn_norm",
    LAYER + "post_feedforward_layernorm": r"blk.\1.post_ffw_norm",
}
# Folders leave out whatever equals transformers' defaults.
_SHARED_DEFAULTS = {
    "head_dim": 256,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_DEFAULTS = {
    GEMMA2: {
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": GEMMA2.score_cap,
        "final_logit_softcapping": GEMMA2.logit_cap,
    },
    GEMMA3: {"max_position_embeddings": 131072, "rope_theta": 1e6},
}


def from_huggingface(checkpoint: Checkpoint, *, generation: Generation) -> Checkpoint:
    text = _text_model(checkpoint, generation)
    c = text.config
    c.choice("hidden_activation", ["gelu_pytorch_tanh"], "gelu_pytorch_tanh")
    c.choice("use_bidirectional_attention", [False], False)
    settings: dict[str, Any] = {
        "attention.scale": positive(c, "query_pre_attn_scalar") ** -0.5,
        "attention.sliding_window": c.integer("sliding_window", 0, minimum=0),
        "attention.sliding_window_pattern": _period(c, generation),
        "attn_logit_softcapping": c.number("attn_logit_softcapping", 0.0),
        "final_logit_softcapping": c.number("final_logit_softcapping", 0.0),
    }
    config = {**text.metadata, "hidden_act": None}  # which Gemma does not read
    if generation.local_rope_base is not None:
        c.choice("attn_logit_softcapping", [None])
        local = c.section("rope_parameters").section("sliding_attention")
        local.choice("rope_type", ["default"], "default")
        base = positive(c, "rope_local_base_freq", generation.local_rope_base)
        settings["rope.freq_base_swa"] = positive(local, "rope_theta", base)
        config["rope_parameters"] = c.section("rope_parameters").get("full_attention")

    view = inferloom_llama.from_huggingface(
        attrs.evolve(text, metadata=config),
        architecture=generation.name,
        pairing="halves",
        tied_by_default=True,
        settings=settings,
        names=_NAMES,
    )
    # The folder stores each norm's weight less one.
    norms = (tensor for name, tensor in view.tensors.items() if name.endswith("norm.weight"))
    return view.with_tensors({t.name: Tensor.from_array(t.name, t.to_numpy() + 1) for t in norms})


def _text_model(checkpoint: Checkpoint, generation: Generation) -> Checkpoint:
    c = checkpoint.config
    c.section("text_config")  # which checks that it is an object
    config = {**_SHARED_DEFAULTS, **_DEFAULTS[generation], **c.get("text_config", c.values)}
    tensors = {
        name.replace("language_model.", ""): tensor
        for name, tensor in checkpoint.tensors.items()
        if not re.match(r"(model\.)?(vision_tower|multi_modal_projector)\.", name)
    }
    return attrs.evolve(checkpoint, metadata=config, tensors=tensors)


def _period(c: Config, generation: Generation) -> int:
    if "layer_types" not in c:
        return c.integer("sliding_window_pattern", generation.period)
    windowed = inferloom_llama.windowed_layers(c)
    count = len(c.get("layer_types"))
    period = 1 + next((layer for layer in range(count) if layer not in windowed), count)
    if windowed != [layer for layer in range(count) if (layer + 1) % period]:
        raise unsupported(c, "layer_types", "full attention must come at regular intervals")
    return period
