"""Fast, pluggable local inference."""

from typing import TYPE_CHECKING

from inferloom import _former_paths  # noqa: F401
from inferloom._checkpoint.checkpoint import Checkpoint, Vocabulary
from inferloom._checkpoint.config import Config
from inferloom._checkpoint.weights import Weights
from inferloom._graph.architecture import (
    Architecture,
    Classifier,
    Outputs,
    PairPrompt,
    Pooling,
    SentenceSettings,
)
from inferloom._graph.builder import Graph, Routing, Value
from inferloom._options.option import Option
from inferloom.errors import InferloomError, UnsupportedModel
from inferloom.hookspecs import hookimpl
from inferloom.ops import Attention, Kernel, Op, Rope, Route, Scan
from inferloom.results import Chunk, Completion
from inferloom.sampling import Logits, Sampler, SamplerContext, SamplerKind
from inferloom.tensor import Tensor
from inferloom.tokenizer import Tokenizer, TokenizerKind

if TYPE_CHECKING:
    from inferloom._api.load import load, load_tokenizer
    from inferloom._api.model import Model
    from inferloom._jobs.requests import Request
else:

    def __getattr__(name: str) -> object:
        """The engine is imported on first use: plugins, `--help` and completion need none of it."""
        if name not in ("Model", "Request", "load", "load_tokenizer"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from inferloom._api import load, model

        return getattr(load if name.startswith("load") else model, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "Architecture",
    "Attention",
    "Checkpoint",
    "Chunk",
    "Classifier",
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
    "PairPrompt",
    "Pooling",
    "Request",
    "Rope",
    "Route",
    "Routing",
    "Sampler",
    "SamplerContext",
    "SamplerKind",
    "Scan",
    "SentenceSettings",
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
