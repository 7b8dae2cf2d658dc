"""What a model returns."""

import json
import secrets
import string
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import attrs

from inferloom.errors import InferloomError

__all__ = [
    "CallDelta",
    "Chunk",
    "Completion",
    "Entity",
    "Label",
    "ModelInfo",
    "Ranked",
    "Score",
    "Stats",
    "TokenLogprob",
    "ToolCall",
    "Usage",
]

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

    reasoning_tokens: int = 0


def _call_id() -> str:
    """Mistral's templates take no other kind of id."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


@attrs.frozen(kw_only=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = attrs.field(factory=_call_id, eq=False)


@attrs.frozen(kw_only=True)
class CallDelta:
    """A piece of a call that is being written. A call's first piece has no `arguments`."""

    index: int
    name: str
    id: str = attrs.field(factory=_call_id, eq=False)

    arguments: str = ""
    """A call's pieces join to a JSON object, unless the answer is cut."""


_THE_TEXT: Any = attrs.Factory(lambda self: self.text, takes_self=True)


@attrs.frozen(kw_only=True)
class Completion:
    text: str

    tokens: list[int]
    """What was generated, less the end token."""

    finish_reason: FinishReason

    reasoning: str = ""

    content: str = _THE_TEXT
    """The answer without its thought and its calls."""

    tool_calls: list[ToolCall] = attrs.field(factory=list)
    """Only whole ones."""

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
    def message(self) -> dict[str, Any]:
        """The answer as the next message of its conversation."""
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {
                    "name": call.name,
                    "arguments": json.dumps(call.arguments, ensure_ascii=False),
                },
            }
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        given = {key: value for key, value in optional.items() if value}
        return {"role": "assistant", "content": self.content, **given}

    @property
    def parsed(self) -> Any:
        """The value that the text spells under `json_schema`. A cut text is never mended."""
        if self.error is not None:
            raise self.error
        if self._parser is None:
            raise InferloomError("There is no parsed value, because no json_schema was given.")
        if self.tool_calls:
            raise InferloomError("There is no parsed value, because the model called a tool.")
        if self.finish_reason == "length" or self.stop_string is not None:
            raise InferloomError(
                f"The text was cut after {len(self.tokens)} tokens, so it is no whole document. "
                "Raise max_tokens, drop stop, or set finish_json=True."
            )
        return self._parser(self.text)


@attrs.frozen(kw_only=True)
class Chunk:
    """A piece of a streamed answer. Each field of the pieces joins to that of the whole."""

    text: str
    tokens: list[int]
    logprobs: list[TokenLogprob] | None = None
    reasoning: str = ""
    content: str = _THE_TEXT

    tool_calls: list[ToolCall] = attrs.field(factory=list)
    """Those that this chunk completes."""

    call_deltas: list[CallDelta] = attrs.field(factory=list)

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

    tokens: list[int] = attrs.field(factory=list, eq=False, repr=False)


@attrs.frozen(kw_only=True)
class Label:
    label: str
    score: float


@attrs.frozen(kw_only=True)
class Entity:
    """A run of words with one label. `text` is the input's `[start:end]`."""

    label: str
    start: int
    end: int
    text: str

    score: float
    """The mean over its words."""


@attrs.frozen(kw_only=True)
class ModelInfo:
    source: str
    architecture: str
    backend: str
    device: str

    jobs: tuple[str, ...]
    """Some of `generate`, `score`, `embed`, `rerank`, `classify` and `tag`."""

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

    decoder_context: int | None = None
    """Of an encoder-decoder, whose `context` is its encoder's."""

    labels: tuple[str, ...] = ()
    prompt_names: tuple[str, ...] = ()
    adapters: tuple[str, ...] = ()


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
