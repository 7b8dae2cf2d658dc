"""LLaMA, and the families that differ from it only in their settings: Mistral, Qwen2 and Qwen3."""

from functools import partial

from inferloom import Architecture, hookimpl
from inferloom_llama._huggingface import LAYER, from_huggingface, windowed_layers
from inferloom_llama._model import Scales, build, read_attention, self_attention
from inferloom_llama._rope import read_rope, rope_frequencies

__all__ = [
    "LAYER",
    "Scales",
    "build",
    "from_huggingface",
    "read_attention",
    "read_rope",
    "rope_frequencies",
    "self_attention",
    "windowed_layers",
]


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    llama = Architecture(
        name="llama",
        model_types=("llama", "mistral"),
        build=build,
        from_huggingface=from_huggingface,
    )
    # GGUF keeps Qwen's query and key rows in transformers' order.
    qwens = [
        Architecture(
            name=name,
            model_types=(name,),
            build=partial(build, pairing="halves"),
            from_huggingface=partial(from_huggingface, architecture=name, pairing="halves"),
        )
        for name in ("qwen2", "qwen3")
    ]
    return [llama, *qwens]
