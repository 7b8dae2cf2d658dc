"""What an architecture plugin registers, and what its `build` function returns."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeAlias

import attrs
import numpy as np

from inferloom._checkpoint.checkpoint import Checkpoint
from inferloom._checkpoint.config import Config
from inferloom._checkpoint.weights import Weights
from inferloom._fields import is_listed, strings
from inferloom._graph.builder import Graph, Value
from inferloom.arrays import Floats
from inferloom.errors import ModelFileError

Pooling: TypeAlias = Literal["mean", "cls", "last", "max", "weighted_mean", "mean_sqrt_len"]


@attrs.frozen(kw_only=True)
class Classifier:
    """A head with a column of `logits` for each label."""

    logits: Value
    labels: tuple[str, ...] = attrs.field(converter=strings)

    reads: Literal["first", "last", "each"] = attrs.field(default="first", validator=is_listed)
    """The token whose row stands for the text. With "each", the model tags tokens."""

    scores: Literal["softmax", "sigmoid", "identity"] = attrs.field(
        default="softmax", validator=is_listed
    )

    padding_token: int | None = None
    """The last token is the last one that is not this."""

    def __attrs_post_init__(self) -> None:
        if len(self.labels) != self.logits.width:
            raise ModelFileError(
                f"{self.logits.origin} gives {self.logits.width} scores, but the model has "
                f"{len(self.labels)} labels."
            )


@attrs.frozen(kw_only=True)
class PairPrompt:
    """How a decoder is asked whether a document answers a query."""

    template: str
    """Has `{query}` and `{document}`, and may have `{instruction}`. It may spell control tokens."""

    instruction: str = ""

    answers: tuple[str | int, ...] = ("yes", "no")
    """Without a classifier, the score is the sigmoid of the first's logit less the second's."""


@attrs.frozen(kw_only=True)
class SentenceSettings:
    """What a sentence embedder does around its transformer and its first pooling."""

    more_pooling: tuple[Pooling, ...] = ()
    """Their vectors are joined to the first one's."""

    project: Callable[[Floats], Floats] | None = None
    """Applied to a text's pooled vector, before it is normalized."""

    prompts: Mapping[str, str] = attrs.field(factory=dict)
    default_prompt: str = ""
    pools_prompt: bool = True

    dimensions: int | None = None
    """Finished vectors are cut to this width."""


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

    classifier: Classifier | None = None
    """With one label that is read at the last token, it also reranks."""

    pair_prompt: PairPrompt | None = None
    """Lets a decoder rerank."""

    decoder_start_token: int | None = None
    """Needed where `logits` depend on cross attention."""

    decoder_context_length: int | None = None
    """Of an encoder-decoder, if `context_length` holds only for its encoder."""

    encodes_chats: bool = False
    """Whether an encoder-decoder's input is laid out by its chat template."""

    pooling: Pooling = attrs.field(default="mean", validator=is_listed)

    normalize: bool = True
    """Whether `embed` gives unit vectors unless told otherwise."""

    sentences: SentenceSettings = attrs.field(factory=SentenceSettings)

    defaults: Mapping[str, Any] = attrs.field(factory=dict)
    """Generation options whose default differs for this model."""

    ignorable: tuple[str, ...] = attrs.field(default=(), converter=strings)
    """Regular expressions for the tensors that may go unused."""

    prediction_head: Callable[[Value], tuple[Value, Value]] | None = None
    """Builds a multi-token prediction head, if it is asked for. From the `states` of the position
    before each token, it gives states like them and logits for the token after."""

    @property
    def embedding_width(self) -> int | None:
        if self.states is None:
            return None
        settings = self.sentences
        vector = np.zeros(self.states.width * (1 + len(settings.more_pooling)), np.float32)
        return len(
            (settings.project(vector) if settings.project else vector)[: settings.dimensions]
        )

    @property
    def jobs(self) -> tuple[str, ...]:
        head = self.classifier
        scores_pairs = head is not None and head.reads == "last" and len(head.labels) == 1
        can = {
            "generate": self.logits,
            "score": self.logits,
            "embed": self.states,
            "rerank": self.relevance
            or scores_pairs
            or (self.pair_prompt and (head or self.logits)),
            "classify": head and head.reads != "each",
            "tag": head and head.reads == "each",
        }
        return tuple(job for job, is_able in can.items() if is_able)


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
