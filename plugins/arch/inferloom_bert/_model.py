"""The encoder of "BERT: Pre-training of Deep Bidirectional Transformers" (Devlin et al., 2019)."""

from inferloom import Attention, Config, Graph, Outputs, Value, Weights
from inferloom.errors import UnsupportedModel
from inferloom_settings import activation, project_qkv, with_embedding_settings


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    eps = c.number("attention.layer_norm_epsilon")
    attention = read_attention(c)
    gelu = activation(g, c, "gelu_erf")

    x = embed(g, w) + g.lookup(g.positions, w["position_embd"])
    x = g.layer_norm(x, w["token_embd_norm"], eps)
    for layer in range(c.integer("block_count")):
        block = w[f"blk.{layer}"]
        q, k, v = project_qkv(g, x, block, attention)
        h = g.linear(g.attention(q, k, v, attention), block["attn_output"])
        x = g.layer_norm(x + h, block["attn_output_norm"], eps)
        h = g.linear(gelu(g.linear(x, block["ffn_up"])), block["ffn_down"])
        x = g.layer_norm(x + h, block["layer_output_norm"], eps)
    return encoder_outputs(g, x, w, c)


def embed(g: Graph, w: Weights) -> Value:
    """Each token's embedding plus its segment's."""
    x = g.lookup(g.tokens, w["token_embd"])
    if "token_types" not in w:
        return x
    segments = w["token_types"].weight
    # RoBERTa's one row serves both texts of a pair.
    return x + (segments.to_numpy() if segments.row_count == 1 else g.lookup(g.segments, segments))


def read_attention(c: Config) -> Attention:
    heads = c.integer("attention.head_count")
    head_size = c.integer("attention.key_length", c.integer("embedding_length") // heads)
    return Attention(
        heads=heads,
        kv_heads=heads,
        head_size=head_size,
        kind="causal" if c.flag("attention.causal", False) else "bidirectional",
    )


def encoder_outputs(g: Graph, states: Value, w: Weights, c: Config) -> Outputs:
    """Offer the states for embeddings, or a relevance score if there is a head for it."""
    length = c.integer("context_length")
    if "cls" in w or "cls.output" in w:
        outputs = Outputs(context_length=length, relevance=_relevance(g, states, w, c))
    else:
        outputs = Outputs(context_length=length, states=states)
    return with_embedding_settings(outputs, c)


def _relevance(g: Graph, states: Value, w: Weights, c: Config) -> Value:
    if "cls" not in w or "cls.output" not in w:
        raise UnsupportedModel(
            f"{c.source} is a reranker whose pooler was dropped when it was converted, so its "
            "scores would be wrong. Load the original folder, or use `inferloom convert` on it."
        )
    score = g.linear(g.tanh(g.linear(states, w["cls"])), w["cls.output"])
    if score.width != 1:
        raise UnsupportedModel(
            f"{c.source} is a classifier with {score.width} labels. Only a reranker, which has "
            "one, is supported."
        )
    if c.choice("inferloom.score_activation", ("identity", "sigmoid"), "identity") == "sigmoid":
        return g.tanh(score * 0.5) * 0.5 + 0.5
    return score
