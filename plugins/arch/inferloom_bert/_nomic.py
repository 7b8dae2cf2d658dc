"""nomic-bert (Nussbaum et al., 2024): BERT with rope and a gated feed-forward."""

from functools import partial

from inferloom import Checkpoint
from inferloom_layers import (
    encoder,
    gated_feed_forward,
    self_attention,
    translate_activation,
    translate_encoder,
    translate_rope,
)

# Nomic's own folders name their settings as GPT-2 does.
_OWN_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
    "max_position_embeddings": "max_trained_positions",
}
_DEFAULTS = {"rope_theta": 1000.0, "max_position_embeddings": 2048}
_AS_PUBLISHED = {
    "moe_every_n_layers": 0,
    "activation_function": "swiglu",
    "prenorm": False,
    "causal": False,
    "use_rms_norm": False,
    "rotary_emb_fraction": 1.0,
    "rotary_emb_interleaved": False,
    "rotary_emb_scale_base": None,
}
_LAYER_NAMES = {
    "attn.Wqkv": "attn_qkv",
    "attn.out_proj": "attn_output",
    "norm1": "attn_output_norm",
    "mlp.fc11": "ffn_up",
    "mlp.fc12": "ffn_gate",
    "mlp.fc2": "ffn_down",
    "norm2": "layer_output_norm",
}

build = partial(
    encoder,
    mixer=partial(self_attention, rope="halves"),
    feed_forward=gated_feed_forward,
    position_table=False,
)


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    for key, value in _AS_PUBLISHED.items():
        c.choice(key, [value], value)
    defaults = _DEFAULTS | {usual: c.get(own) for usual, own in _OWN_KEYS.items() if own in c}
    c = c.with_defaults(defaults)
    head_size = c.integer("hidden_size") // c.integer("num_attention_heads")
    rope, rope_tensors = translate_rope(c, c.choice("head_dim", [head_size], head_size))
    if c.get("rotary_scaling_factor"):
        rope["inferloom.dynamic_rope"] = True
    view = translate_encoder(
        checkpoint,
        "nomic-bert",
        defaults=defaults,
        settings=rope | translate_activation(c, "hidden_act", "silu"),
        names={"emb_ln": "token_embd_norm"},
        layer_names=_LAYER_NAMES,
    )
    return view.with_tensors(rope_tensors)
