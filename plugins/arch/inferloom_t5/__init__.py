"""T5 and its descendants (flan-T5, mT5, umT5, MADLAD-400), whole or as an encoder alone."""

from inferloom import Architecture, hookimpl
from inferloom_t5._huggingface import from_huggingface
from inferloom_t5._model import build, build_encoder


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="t5",
            model_types=("t5", "mt5", "umt5"),
            build=build,
            from_huggingface=from_huggingface,
        ),
        Architecture(name="t5encoder", build=build_encoder),
    ]
