"""Gemma 2, and the text model of Gemma 3."""

from functools import partial

from inferloom import Architecture, hookimpl
from inferloom_gemma._huggingface import from_huggingface
from inferloom_gemma._model import build


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name=name,
            model_types=(name, f"{name}_text"),
            build=partial(build, architecture=name),
            from_huggingface=partial(from_huggingface, architecture=name),
        )
        for name in ("gemma2", "gemma3")
    ]
