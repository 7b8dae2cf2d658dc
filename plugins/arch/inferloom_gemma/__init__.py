"""Gemma 2, and the text model of Gemma 3."""

from functools import partial

from inferloom import Architecture, hookimpl
from inferloom_gemma._huggingface import from_huggingface
from inferloom_gemma._model import GEMMA2, GEMMA3, build


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name=generation.name,
            model_types=(generation.name, f"{generation.name}_text"),
            build=partial(build, generation=generation),
            from_huggingface=partial(from_huggingface, generation=generation),
        )
        for generation in (GEMMA2, GEMMA3)
    ]
