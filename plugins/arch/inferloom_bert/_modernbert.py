"""ModernBERT (Warner et al., 2024): a pre-norm encoder with rope, and windows in most layers."""

import attrs

from inferloom import Checkpoint, Config, Graph, Outputs, Weights
from inferloom_layers import (
    gated_feed_forward,
    read_layers,
    self_attention,
    translate_encoder,
    translate_rope,
    with_embedding_settings,
    with_head,
)

_DEFAULTS = {
    "attention.causal": False,
    "attention.sliding_window_pattern": 3,
    "rope.freq_base_swa": 10_000.0,
    "inferloom.window_spans_both_sides": True,
    "inferloom.period_starts_full": True,
}
_NAMES = {
    r"embeddings\.tok_embeddings": "token_embd",
    r"embeddings\.norm": "token_embd_norm",
    "final_norm": "output_norm",
    r"head\.dense": "cls",
    r"head\.norm": "cls.norm",
}
_LAYER_NAMES = {
    "attn_norm": "attn_norm",
    "attn.Wqkv": "attn_qkv",
    "attn.Wo": "attn_output",
    "mlp_norm": "ffn_norm",
    "mlp.Wi": "ffn_up",
    "mlp.Wo": "ffn_down",
}
_ACTIVATIONS = {"gelu": "gelu_erf", "gelu_pytorch_tanh": "gelu_tanh", "silu": "silu"}
_POOLING_TYPES = {"mean": 1, "cls": 2}


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    activation = c.choice("hidden_activation", _ACTIVATIONS, "gelu")
    c = c.with_defaults({**_DEFAULTS, "inferloom.activation": activation})
    eps = c.number("attention.layer_norm_epsilon")
    x = g.layer_norm(g.lookup(g.tokens, w["token_embd"]), w["token_embd_norm"], eps)
    for layer in read_layers(w, c, norm="layer"):
        h = layer.norm(x, "attn_norm") if layer.index else x
        x = x + self_attention(g, h, layer, rope="halves")
        x = x + gated_feed_forward(g, layer.norm(x, "ffn_norm"), layer)
    states = g.layer_norm(x, w["output_norm"], eps)
    outputs = Outputs(context_length=c.integer("context_length"), states=states)
    if "cls.output" in w or "inferloom.pooled_scores" in c:
        outputs = with_head(outputs, w, c, pooling="mean", activation="gelu")
    else:  # llama.cpp's converter keeps the start of the head that predicts masked tokens
        outputs = attrs.evolve(outputs, ignorable=(r"cls\..*",))
    return with_embedding_settings(outputs, w, c)


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    c.choice("rope_scaling", [None])
    rope, rope_tensors = translate_rope(
        c.with_defaults({"rope_theta": c.positive("global_rope_theta", 160_000.0)}),
        c.integer("hidden_size") // c.integer("num_attention_heads"),
        window_base=c.positive("local_rope_theta", 10_000.0),
    )
    settings = {
        **rope,
        "attention.layer_norm_epsilon": c.number("norm_eps", 1e-5),
        "attention.sliding_window": c.integer("local_attention", 128),
        "attention.sliding_window_pattern": _period(c),
        "hidden_activation": c.choice("hidden_activation", list(_ACTIVATIONS), "gelu"),
    }
    if is_classifier := "Classification" in str(c.get("architectures")):
        settings["classifier.pooling_type"] = c.choice("classifier_pooling", _POOLING_TYPES, "cls")
        settings["classifier.activation"] = c.text("classifier_activation", "gelu")
    view = translate_encoder(
        checkpoint,
        "modern-bert",
        settings=settings,
        names=_NAMES,
        layer_names=_LAYER_NAMES,
        ignore=[] if is_classifier else [r"head\..*", "decoder"],
    )
    return view.with_tensors(rope_tensors)


def _period(c: Config) -> int:
    if not (kinds := c.texts("layer_types")):
        return c.integer("global_attn_every_n_layers", 3)
    period = [*kinds, "full_attention"].index("full_attention", 1)
    if kinds != [
        "sliding_attention" if i % period else "full_attention" for i in range(len(kinds))
    ]:
        raise c.unsupported("layer_types", "full attention must come first, and then regularly")
    return period
