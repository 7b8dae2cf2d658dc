"""Requests' fields. Generation options are not among them: the model declares those."""

from typing import Annotated, Any, ClassVar, Literal

import pydantic
from pydantic import Field, StrictInt

MAX_INPUTS = 2048
MAX_TOP_LOGPROBS = 100


def described(expected: str) -> pydantic.WrapValidator:
    """One plain message for a union, in place of one for each of its members."""

    def validate(value: Any, check: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(value)
        except pydantic.ValidationError:
            raise ValueError(f"it must be {expected}") from None

    return pydantic.WrapValidator(validate)


# Without fail_fast, a long list of wrong items would make as long a list of errors.
FailFast = Field(fail_fast=True)
Mixed = Annotated[list[StrictInt | str], FailFast]
Texts = Annotated[
    str | Mixed | Annotated[list[str | Mixed], FailFast],
    described("a text, a list of token ids, or a list of those"),
]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
JsonObject = dict[str, Any]


class Fields(pydantic.BaseModel):
    """Null stands for a field that was not given."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name: value for name, value in given.items() if value is not None}


class Body(Fields, extra="allow"):
    model: str | None = None

    @property
    def others(self) -> JsonObject:
        return self.model_extra or {}


class StreamOptions(Fields):
    include_usage: bool = False


class GenerationBody(Body):
    CALL: ClassVar[str] = "generate"
    """The library's call that answers it."""

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: JsonObject | None = None
    n_probs: TopCount = 0

    @property
    def top_count(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no log-probabilities."""
        return self.n_probs or None


class NativeCompletionBody(GenerationBody):
    prompt: Texts
    return_tokens: bool = False


class OtherFile(Fields):
    text: str
    filename: str = "tmp"


class InfillBody(GenerationBody):
    input_prefix: str
    input_suffix: str
    input_extra: Annotated[list[OtherFile], FailFast] = Field([], max_length=MAX_INPUTS)
    prompt: str = ""
    return_tokens: bool = False


class CompletionBody(GenerationBody):
    prompt: Texts
    echo: bool = False
    logprobs: TopCount | None = None

    @property
    def top_count(self) -> int | None:
        return super().top_count if self.logprobs is None else self.logprobs


class TokenizeBody(Body):
    content: Annotated[str | Mixed, described("a text, or a list of texts and token ids")] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: Annotated[list[StrictInt], FailFast] = []


class EncodingBody(Body):
    """A request that runs texts once, and generates nothing."""

    truncate: bool | None = None
    adapter: str | None = None


class EmbeddingBody(EncodingBody):
    input: Texts = Field(validation_alias=pydantic.AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    embd_normalize: int | None = Field(None, ge=-1, le=100)
    prompt: str | None = None
    prompt_name: str | None = None
    parse_special: bool = False


class Document(Fields):
    text: str


class RerankBody(EncodingBody):
    query: str
    documents: Annotated[
        list[Annotated[str | Document, described('a text or {"text": ...}')]], FailFast
    ] = Field(
        min_length=1,
        max_length=MAX_INPUTS,
        validation_alias=pydantic.AliasChoices("documents", "texts"),
    )
    top_n: int | None = Field(None, ge=0)
    prompt: str | None = Field(
        None, validation_alias=pydantic.AliasChoices("prompt", "instruction")
    )


class ClassifyBody(EncodingBody):
    input: Annotated[
        str
        | Annotated[
            list[str | tuple[str, str]], FailFast, Field(min_length=1, max_length=MAX_INPUTS)
        ],
        described(f"a text, or a list of 1 to {MAX_INPUTS} texts or pairs of texts"),
    ] = Field(validation_alias=pydantic.AliasChoices("input", "inputs"))
    top_n: int | None = Field(None, ge=0)
