"""BERT (Devlin et al., 2019) and (XLM-)RoBERTa, as sentence encoders and as cross-encoders."""

from inferloom import Architecture, Checkpoint, hookimpl
from inferloom_layers import encoder, translate_activation, translate_encoder


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    c.choice("position_embedding_type", ["absolute"], "absolute")
    # RoBERTa counts positions from just after its padding token's id.
    first = 0 if c.get("model_type") == "bert" else c.integer("pad_token_id", 1, minimum=0) + 1
    settings = {
        "context_length": c.integer("max_position_embeddings", minimum=first + 1) - first,
        **translate_activation(c, "hidden_act", "gelu"),
    }
    view = translate_encoder(checkpoint, "bert", settings=settings)
    table = view.tensors.get("position_embd.weight")
    if table is None or not first:
        return view
    return view.with_tensors({table.name: table.slice_rows(first, table.row_count)})


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="bert",
            model_types=("bert", "roberta", "xlm-roberta"),
            build=encoder,
            from_huggingface=from_huggingface,
        )
    ]
