"""Fast, pluggable local inference."""

from typing import TYPE_CHECKING

from inferloom.architecture import Architecture, Outputs
from inferloom.checkpoint import Checkpoint, Config, Vocabulary
from inferloom.errors import InferloomError, UnsupportedModel
from inferloom.graph import Graph, Value
from inferloom.hookspecs import hookimpl
from inferloom.ops import Attention, Kernel, Op, Rope
from inferloom.options import Option
from inferloom.results import Chunk, Completion
from inferloom.sampling import Logits, Sampler, SamplerContext, SamplerKind
from inferloom.tensor import Tensor
from inferloom.tokenizer import Tokenizer, TokenizerKind
from inferloom.weights import Weights

if TYPE_CHECKING:
    from inferloom._load import load, load_tokenizer
    from inferloom._model import Model
else:

    def __getattr__(name: str) -> object:
        """The engine is imported on first use: plugins, `--help` and completion need none of it."""
        if name not in ("Model", "load", "load_tokenizer"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from inferloom import _load

        return getattr(_load, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Architecture",
    "Attention",
    "Checkpoint",
    "Chunk",
    "Completion",
    "Config",
    "Graph",
    "InferloomError",
    "Kernel",
    "Logits",
    "Model",
    "Op",
    "Option",
    "Outputs",
    "Rope",
    "Sampler",
    "SamplerContext",
    "SamplerKind",
    "Tensor",
    "Tokenizer",
    "TokenizerKind",
    "UnsupportedModel",
    "Value",
    "Vocabulary",
    "Weights",
    "hookimpl",
    "load",
    "load_tokenizer",
]
