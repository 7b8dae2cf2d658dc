"""BERT (Devlin et al., 2019), (XLM-)RoBERTa and DistilBERT, which GGUF does not tell apart."""

from collections.abc import Mapping

from inferloom import Checkpoint, Config, Graph, Outputs, Weights
from inferloom_layers import encoder, translate_activation, translate_encoder

_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
}
_DISTILBERT_NAMES = {
    **{f"attention.{letter}_lin": f"attn_{letter}" for letter in "qkv"},
    "attention.out_lin": "attn_output",
    "sa_layer_norm": "attn_output_norm",
    "ffn.lin1": "ffn_up",
    "ffn.lin2": "ffn_down",
    "output_layer_norm": "layer_output_norm",
}


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    if "token_types" not in w:  # only DistilBERT has none
        c = c.with_defaults({"classifier.activation": "relu"})
    return encoder(g, w, c)


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    if c.get("model_type") == "distilbert":
        return translate_encoder(
            checkpoint,
            "bert",
            defaults={usual: c.get(own) for usual, own in _DISTILBERT_KEYS.items()},
            settings=translate_activation(c, "activation", "gelu"),
            layer_names=_DISTILBERT_NAMES,
            ignore=[r"vocab_(?:transform|layer_norm|projector)"],
        )
    c.choice("position_embedding_type", ["absolute"], "absolute")
    # RoBERTa counts positions from just after its padding token's id.
    first = 0 if c.get("model_type") == "bert" else c.integer("pad_token_id", 1, minimum=0) + 1
    return translate_from_position(checkpoint, "bert", first)


def translate_from_position(
    checkpoint: Checkpoint,
    architecture: str,
    first: int,
    names: Mapping[str, str] = {},
    layer_names: Mapping[str, str] = {},
) -> Checkpoint:
    """For a model that never reads the rows before `first` of its position table."""
    c = checkpoint.config
    settings = {
        "context_length": c.integer("max_position_embeddings", minimum=first + 1) - first,
        **translate_activation(c, "hidden_act", "gelu"),
    }
    view = translate_encoder(
        checkpoint, architecture, settings=settings, names=names, layer_names=layer_names
    )
    table = view.tensors.get("position_embd.weight")
    if table is None or not first:
        return view
    return view.with_tensors({table.name: table.slice_rows(first, table.row_count)})
