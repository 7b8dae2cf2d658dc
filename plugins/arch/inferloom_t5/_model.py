"""The encoder-decoder of "Exploring the Limits of Transfer Learning" (Raffel et al., 2020)."""

import attrs

from inferloom import Config, Graph, Outputs, Value, Weights
from inferloom_layers import (
    Layer,
    cross_attention,
    gated_feed_forward,
    plain_feed_forward,
    project_qkv,
    read_attention,
    read_layers,
    relative_bias,
    with_embedding_settings,
)


def build_encoder(g: Graph, w: Weights, c: Config) -> Outputs:
    states = stack(g, w["token_embd"], w["enc"], c, c.integer("block_count"))
    outputs = Outputs(context_length=c.integer("context_length", 512), states=states)
    return with_embedding_settings(outputs, w, c)


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    encoder = build_encoder(g, w, c)
    if "dec.output_norm" not in w and "dec.blk.0.attn_q" not in w:
        return attrs.evolve(encoder, ignorable=(r"output\.weight",))
    layers = c.integer("decoder_block_count", c.integer("block_count"))
    x = stack(g, w["token_embd"], w["dec"], c, layers, encoded=encoder.states)
    if c.flag("inferloom.scale_decoder_outputs", "output" not in w):
        x = x * x.width**-0.5
    return attrs.evolve(
        encoder,
        logits=g.linear(x, w["output" if "output" in w else "token_embd"]),
        decoder_start_token=c.integer("decoder_start_token_id", 0, minimum=0),
        defaults={"temperature": 0.0},
        # The first checkpoints hold this table, though the model never read it.
        ignorable=(r"dec\.blk\.\d+\.cross_attn_rel_b\.weight",),
    )


def stack(
    g: Graph, embeddings: Weights, w: Weights, c: Config, layers: int, encoded: Value | None = None
) -> Value:
    """The encoder, or with `encoded` the decoder."""
    c = c.with_defaults({"attention.layer_norm_rms_epsilon": 1e-6})
    x = g.lookup(g.tokens, embeddings)
    for layer in read_layers(w, c, count=layers):
        # The first layer's table serves them all, except in umT5, where each has its own.
        if layer.index == 0 or "attn_rel_b" in layer.weights:
            bias = relative_bias(layer.weights["attn_rel_b"].weight, c, two_sided=not encoded)
        own = attrs.evolve(
            read_attention(layer),
            kind="causal" if encoded else "bidirectional",
            scale=1.0,
            relative_bias=bias,
        )
        q, k, v = project_qkv(g, layer.norm(x, "attn_norm"), layer, own)
        x = x + g.linear(g.attention(q, k, v, own), layer.weights["attn_o"])
        if encoded:
            x = x + cross_attention(g, layer.norm(x, "cross_attn_norm"), encoded, layer, scale=1.0)
        x = x + feed_forward(g, layer.norm(x, "ffn_norm"), layer)
    return g.rms_norm(x, w["output_norm"], c.number("attention.layer_norm_rms_epsilon"))


def feed_forward(g: Graph, x: Value, layer: Layer) -> Value:
    if "ffn_gate" in layer.weights:
        return gated_feed_forward(g, x, layer, activation="gelu_tanh")
    return plain_feed_forward(g, x, layer, activation="relu")
