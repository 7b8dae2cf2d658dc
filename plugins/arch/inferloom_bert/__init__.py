"""BERT and (XLM-)RoBERTa, as sentence encoders and as cross-encoders."""

from inferloom import Architecture, hookimpl
from inferloom_bert._huggingface import LAYER, from_huggingface, translate
from inferloom_bert._model import build, embed, encoder_outputs, read_attention

__all__ = ["LAYER", "embed", "encoder_outputs", "read_attention", "translate"]


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="bert",
            model_types=("bert", "roberta", "xlm-roberta"),
            build=build,
            from_huggingface=from_huggingface,
        )
    ]
