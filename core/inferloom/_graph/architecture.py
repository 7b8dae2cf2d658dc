"""What an architecture plugin registers, and what its `build` function returns."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import attrs

from inferloom._checkpoint.checkpoint import Checkpoint
from inferloom._checkpoint.config import Config
from inferloom._checkpoint.weights import Weights
from inferloom._fields import is_listed, strings
from inferloom._graph.builder import Graph, Value

Pooling: TypeAlias = Literal["mean", "cls", "last", "max"]


@attrs.frozen(kw_only=True)
class Outputs:
    """The values that a model can give, which decide the jobs that it can do."""

    context_length: int
    """The length that the model was made for; the default `context`."""

    logits: Value | None = None
    """Next-token logits, for generating and scoring."""

    states: Value | None = None
    """One vector per token, for embeddings. Of an encoder-decoder, the encoder's."""

    relevance: Value | None = None
    """A reranker's score, one column, which is read at the first token."""

    decoder_start_token: int | None = None
    """Needed where `logits` depend on cross attention."""

    pooling: Pooling = attrs.field(default="mean", validator=is_listed)

    normalize: bool = True
    """Whether `embed` gives unit vectors unless told otherwise."""

    defaults: Mapping[str, Any] = attrs.field(factory=dict)
    """Generation options whose default differs for this model."""

    ignorable: tuple[str, ...] = attrs.field(default=(), converter=strings)
    """Regular expressions for the tensors that may go unused."""

    @property
    def jobs(self) -> tuple[str, ...]:
        needs = {
            "generate": self.logits,
            "score": self.logits,
            "embed": self.states,
            "rerank": self.relevance,
        }
        return tuple(job for job, value in needs.items() if value is not None)


@attrs.frozen(kw_only=True)
class Architecture:
    name: str
    """GGUF's `general.architecture`."""

    build: Callable[[Graph, Weights, Config], Outputs]

    model_types: tuple[str, ...] = attrs.field(default=(), converter=strings)
    """The values of `model_type` in `config.json` that this architecture serves."""

    from_huggingface: Callable[[Checkpoint], Checkpoint] | None = None
    """A lazy view of a folder's checkpoint under GGUF's keys and names."""

    recognizes: Callable[[Mapping[str, Any]], bool] | None = None
    """Claims a `config.json` that `model_type` alone cannot place; asked before `model_types`."""
