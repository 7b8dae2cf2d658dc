"""The post-norm encoder of "BERT: Pre-training of Deep Bidirectional Transformers" (2019)."""

from functools import partial

from inferloom import Config, Graph, Outputs, Value, Weights
from inferloom.errors import UnsupportedModel
from inferloom_layers._attention import self_attention
from inferloom_layers._embedding import with_embedding_settings
from inferloom_layers._feed_forward import plain_feed_forward
from inferloom_layers._layer import Block, apply_norm, read_layers

_CLS_POOLING = 2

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
) -> Outputs:
    """Build a whole encoder; with the defaults, BERT. With a head it reranks, else it embeds."""
    c = c.with_defaults({"attention.causal": False})
    mixer_norm, feed_forward_norm = norm_names

    x = _embed(g, w)
    if position_table:
        x = x + g.lookup(g.positions, w["position_embd"])
    x = apply_norm("layer", x, w["token_embd_norm"], c)
    for layer in read_layers(w, c, norm="layer"):
        x = layer.norm(x + mixer(g, x, layer), mixer_norm)
        x = layer.norm(x + feed_forward(g, x, layer), feed_forward_norm)

    length = c.integer("context_length")
    if "cls" in w or "cls.output" in w:
        outputs = Outputs(context_length=length, relevance=_relevance(g, x, w, c))
    else:
        outputs = Outputs(context_length=length, states=x)
    return with_embedding_settings(outputs, c)


def _embed(g: Graph, w: Weights) -> Value:
    """Each token's embedding plus its segment's."""
    x = g.lookup(g.tokens, w["token_embd"])
    if "token_types" not in w:
        return x
    segments = w["token_types"].weight
    # RoBERTa's one row serves both texts of a pair.
    return x + (segments.to_numpy() if segments.row_count == 1 else g.lookup(g.segments, segments))


def _relevance(g: Graph, states: Value, w: Weights, c: Config) -> Value:
    if "cls" not in w or "cls.output" not in w:
        raise UnsupportedModel(
            f"{c.source} is a reranker whose pooler was dropped when it was converted, so its "
            "scores would be wrong. Load the original folder, or use `inferloom convert` on it."
        )
    c.choice("classifier.pooling_type", [_CLS_POOLING], _CLS_POOLING)
    c.choice("classifier.activation", ["tanh"], "tanh")
    score = g.linear(g.tanh(g.linear(states, w["cls"])), w["cls.output"])
    if score.width != 1:
        raise UnsupportedModel(
            f"{c.source} is a classifier with {score.width} labels. Only a reranker, which has "
            "one, is supported."
        )
    if c.choice("inferloom.score_activation", ("identity", "sigmoid"), "identity") == "sigmoid":
        return g.sigmoid(score)
    return score
