"""Gemma 2, the text models of Gemma 3 and Gemma 4, EmbeddingGemma and T5Gemma."""

from functools import partial

from inferloom import Architecture, hookimpl
from inferloom_gemma import _embedding, _gemma4, _gemma4_huggingface, _t5gemma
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
    embedding = Architecture(
        name=_embedding.NAME,
        recognizes=_embedding.recognizes,
        build=_embedding.build,
        from_huggingface=_embedding.from_huggingface,
    )
    t5gemma = Architecture(
        name=_t5gemma.NAME,
        model_types=("t5gemma",),
        build=_t5gemma.build,
        from_huggingface=_t5gemma.from_huggingface,
    )
    return [*earlier, gemma4, embedding, t5gemma]
