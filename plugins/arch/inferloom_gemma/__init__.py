"""Gemma 2, and the text models of Gemma 3 and Gemma 4."""

from functools import partial

from inferloom import Architecture, hookimpl
from inferloom_gemma import _gemma4, _gemma4_huggingface
from inferloom_gemma._huggingface import from_huggingface
from inferloom_gemma._model import build


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    earlier = [
        Architecture(
            name=name,
            model_types=(name, f"{name}_text"),
            build=partial(build, architecture=name),
            from_huggingface=partial(from_huggingface, architecture=name),
        )
        for name in ("gemma2", "gemma3")
    ]
    gemma4 = Architecture(
        name="gemma4",
        model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
        build=_gemma4.build,
        from_huggingface=_gemma4_huggingface.from_huggingface,
    )
    return [*earlier, gemma4]
