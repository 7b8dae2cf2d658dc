"""BART, mBART, Marian and NLLB: the original Transformer, with its norms and positions varied."""

from inferloom import Architecture, hookimpl
from inferloom_bart._huggingface import VARIANTS, from_huggingface
from inferloom_bart._model import build


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="bart", model_types=tuple(VARIANTS), build=build, from_huggingface=from_huggingface
        )
    ]
