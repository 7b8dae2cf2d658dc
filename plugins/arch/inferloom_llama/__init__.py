"""LLaMA, and the families that differ from it only in their settings: Mistral, Qwen2, Qwen3."""

from functools import partial

from inferloom import Architecture, hookimpl
from inferloom_llama._model import build

__all__ = ["build"]


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(name="llama", build=build),
        Architecture(name="qwen2", build=partial(build, pairing="halves")),
    ]
