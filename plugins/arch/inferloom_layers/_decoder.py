"""The pre-norm decoder of "LLaMA: Open and Efficient Foundation Language Models" (2023)."""

import re

import attrs

from inferloom import Config, Graph, Outputs, Value, Weights
from inferloom_layers._attention import is_causal, self_attention
from inferloom_layers._embedding import with_embedding_settings
from inferloom_layers._feed_forward import gated_feed_forward
from inferloom_layers._head import has_head, with_head
from inferloom_layers._layer import (
    Block,
    Layer,
    NormKind,
    apply_norm,
    read_draft_blocks,
    read_layers,
)
from inferloom_layers._prediction_head import read_prediction_head


def decoder(
    g: Graph,
    w: Weights,
    c: Config,
    *,
    mixer: Block = self_attention,
    cross: Block | None = None,
    feed_forward: Block = gated_feed_forward,
    norm: NormKind = "rms",
    norm_names: tuple[str, str] = ("attn_norm", "ffn_norm"),
    final_norm: str = "output_norm",
    embedding_scale: float = 1.0,
    residual_scale: float = 1.0,
    logit_scale: float = 1.0,
    logit_cap: float | None = None,
) -> Outputs:
    """Build a whole decoder; with the defaults, LLaMA. Each scale is a multiplier.

    `cross` is an encoder-decoder's block between the mixer and the feed-forward.
    """
    if feed_forward is gated_feed_forward and c.integer("expert_count", 0, minimum=0):
        raise c.unsupported("expert_count", "this architecture has no experts")
    mixer_norm, feed_forward_norm = norm_names

    def block(x: Value, layer: Layer) -> Value:
        x = x + mixer(g, layer.norm(x, mixer_norm), layer) * residual_scale
        if cross is not None:
            x = x + cross(g, layer.norm(x, "cross_attn_norm"), layer) * residual_scale
        return x + feed_forward(g, layer.norm(x, feed_forward_norm), layer) * residual_scale

    x = g.lookup(g.tokens, w["token_embd"]) * embedding_scale
    for layer in read_layers(w, c, norm=norm):
        x = block(x, layer)
    states = apply_norm(norm, x, w[final_norm], c)
    outputs = decoder_outputs(g, states, w, c, logit_scale=logit_scale, logit_cap=logit_cap)
    head = read_prediction_head(w, c, block, norm, final_norm) if outputs.logits else None
    return attrs.evolve(outputs, prediction_head=head)


def decoder_outputs(
    g: Graph,
    states: Value,
    w: Weights,
    c: Config,
    *,
    logit_scale: float = 1.0,
    logit_cap: float | None = None,
) -> Outputs:
    """Offer the final norm's result for embeddings, and logits or classes if there is a head."""
    logits = None
    if is_causal(c) and c.flag("inferloom.has_head", True) and not has_head(w, c):
        # Scaling the states instead of the logits saves a pass over the vocabulary.
        logits = g.linear(states * logit_scale, w["output" if "output" in w else "token_embd"])
        if logit_cap:
            logits = g.tanh(logits * (1 / logit_cap)) * logit_cap
    outputs = Outputs(
        context_length=c.integer("context_length"),
        logits=logits,
        states=states,
        pooling="last",
        ignorable=(*_draft_tensors(w, c), *(() if logits else [r"output\.weight"])),
    )
    return with_embedding_settings(with_head(outputs, w, c, pooling="last"), w, c)


def _draft_tensors(w: Weights, c: Config) -> list[str]:
    drafts = read_draft_blocks(c) if "nextn_predict_layers" in c else ()
    matches = (re.match(r"blk\.(\d{1,9})\.", name) for name in w.unused())
    return sorted({rf"blk\.{at[1]}\..*" for at in matches if at and int(at[1]) in drafts})
