"""The post-norm encoder of "BERT: Pre-training of Deep Bidirectional Transformers" (2019)."""

from functools import partial

import attrs

from inferloom import Config, Graph, Outputs, Value, Weights
from inferloom.errors import UnsupportedModel
from inferloom_layers._attention import self_attention
from inferloom_layers._embedding import with_embedding_settings
from inferloom_layers._feed_forward import plain_feed_forward
from inferloom_layers._head import with_head
from inferloom_layers._layer import Block, apply_norm, read_layers

_attention_without_rope = partial(self_attention, rope=None)


def encoder(
    g: Graph,
    w: Weights,
    c: Config,
    *,
    mixer: Block = _attention_without_rope,
    feed_forward: Block = plain_feed_forward,
    norm_names: tuple[str, str] = ("attn_output_norm", "layer_output_norm"),
    position_table: bool = True,
    needs_pooler: bool = True,
) -> Outputs:
    """Build a whole encoder; with the defaults, BERT. Without a head, it embeds."""
    c = c.with_defaults({"attention.causal": False})
    mixer_norm, feed_forward_norm = norm_names

    x = _embed(g, w)
    if position_table:
        x = x + g.lookup(g.positions, w["position_embd"])
    x = apply_norm("layer", x, w["token_embd_norm"], c)
    for layer in read_layers(w, c, norm="layer"):
        x = layer.norm(x + mixer(g, x, layer), mixer_norm)
        x = layer.norm(x + feed_forward(g, x, layer), feed_forward_norm)

    is_half_a_head = ("cls" in w) != ("cls.output" in w) and "inferloom.tags_tokens" not in c
    if is_half_a_head and (needs_pooler or "cls" not in w):
        raise UnsupportedModel(
            f"{c.source} is a reranker whose pooler was dropped when it was converted, so its "
            "scores would be wrong. Load the original folder, or use `inferloom convert` on it."
        )
    outputs = Outputs(context_length=c.integer("context_length"), states=x)
    return with_embedding_settings(with_head(outputs, w, c), w, c)


def _embed(g: Graph, w: Weights) -> Value:
    """Each token's embedding plus its segment's."""
    x = g.lookup(g.tokens, w["token_embd"])
    if "token_types" not in w:
        return x
    table = w["token_types"].weight
    if table.row_count == 1:  # RoBERTa's one row serves both texts of a pair
        table = attrs.evolve(table, shape=(1, table.columns)).take_rows([0, 0])
    return x + g.lookup(g.segments, table)
