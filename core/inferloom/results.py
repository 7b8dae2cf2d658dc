"""What a model returns."""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import attrs

from inferloom.errors import InferloomError

__all__ = ["Chunk", "Completion", "ModelInfo", "Ranked", "Score", "Stats", "TokenLogprob", "Usage"]

FinishReason: TypeAlias = Literal["stop", "length", "error"]


@attrs.frozen(kw_only=True)
class TokenLogprob:
    """A token's log-probability under the model itself, before any sampler."""

    token: int
    logprob: float

    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens at this place with their log-probabilities, best first."""


@attrs.frozen(kw_only=True)
class Usage:
    prompt_tokens: int = 0

    cached_tokens: int = 0
    """Those of the prompt that were not computed again."""

    prompt_seconds: float = 0.0
    """From submission to the first token, waiting included."""

    generation_seconds: float = 0.0
    """From the first token to the last."""

    decode_steps: int = 0
    """The tokens that were chosen in that time, an end token included."""


@attrs.frozen(kw_only=True)
class Completion:
    text: str

    tokens: list[int]
    """What was generated, less the end token."""

    finish_reason: FinishReason

    stop_string: str | None = None
    """The one of `stop` that ended the text, and is no part of it."""

    logprobs: list[TokenLogprob] | None = None

    prompt_logprobs: list[TokenLogprob] | None = None
    """For each prompt token but the first."""

    score: float | None = None
    """A beam's score."""

    alternatives: list["Completion"] = attrs.field(factory=list)
    """The other results of `n` or `beams`."""

    usage: Usage = attrs.field(factory=Usage, eq=False)

    error: InferloomError | None = None
    """With `errors="return"`, why this prompt failed."""

    _parser: Callable[[str], Any] | None = attrs.field(default=None, eq=False, repr=False)

    @property
    def parsed(self) -> Any:
        """The value that the text spells under `json_schema`. A cut text is never mended."""
        if self.error is not None:
            raise self.error
        if self._parser is None:
            raise InferloomError("There is no parsed value, because no json_schema was given.")
        if self.finish_reason == "length" or self.stop_string is not None:
            raise InferloomError(
                f"The text was cut after {len(self.tokens)} tokens, so it is no whole document. "
                "Raise max_tokens, drop stop, or set finish_json=True."
            )
        return self._parser(self.text)


@attrs.frozen(kw_only=True)
class Chunk:
    """A piece of a streamed answer. The pieces' texts, tokens and logprobs join to the whole."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob] | None = None

    index: int = 0
    """Which of `n` answers it belongs to."""

    completion: Completion | None = None
    """On an answer's last chunk, the whole answer."""

    @property
    def finish_reason(self) -> FinishReason | None:
        return None if self.completion is None else self.completion.finish_reason


@attrs.frozen(kw_only=True)
class Score:
    """How likely a continuation is after its context."""

    tokens: list[int]
    token_logprobs: list[float]

    is_greedy: bool
    """Whether greedy decoding would have produced it."""

    @property
    def logprob(self) -> float:
        return sum(self.token_logprobs)


@attrs.frozen(kw_only=True)
class Ranked:
    index: int
    """The document's place in the input."""

    score: float

    prompt_tokens: int = attrs.field(default=0, eq=False)
    """The length of the query and the document together, as the model ran them."""


@attrs.frozen(kw_only=True)
class ModelInfo:
    source: str
    architecture: str
    backend: str
    device: str

    jobs: tuple[str, ...]
    """Those of `generate`, `score`, `embed` and `rerank` that the model can do."""

    context: int
    parallel: int
    vocabulary_size: int
    embedding_width: int | None
    is_encoder_decoder: bool
    parameters: int
    weight_bytes: int
    cache_type_k: str
    cache_type_v: str

    cache_bytes_per_token: int
    """For the layers that keep every position."""

    cache_bytes_per_sequence: int = 0
    """For the others: a full window, and recurrent state."""


@attrs.frozen(kw_only=True)
class Stats:
    """The engine's state now, and its totals since the model was loaded."""

    running: int
    waiting: int
    cache_tokens_used: int
    cache_tokens_limit: int
    steps: int

    sequence_steps: int
    """The number of sequences in each step, summed."""

    computed_tokens: int
    cached_tokens: int
    preemptions: int
