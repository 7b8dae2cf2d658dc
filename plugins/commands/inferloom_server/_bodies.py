"""The fields of each route. Generation options are not among them: the model declares those."""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field, StrictInt

MAX_INPUTS = 2048
MAX_TOP_LOGPROBS = 100
MAX_TOOLS = 128


def _described(expected: str) -> pydantic.WrapValidator:
    """One plain message for a union, in place of one for each of its members."""

    def validate(value: Any, check: pydantic.ValidatorFunctionWrapHandler) -> Any:
        try:
            return check(value)
        except pydantic.ValidationError:
            raise ValueError(f"it must be {expected}") from None

    return pydantic.WrapValidator(validate)


# Without fail_fast, a long list of wrong items would make as long a list of errors.
_FailFast = Field(fail_fast=True)
Mixed = Annotated[list[StrictInt | str], _FailFast]
Texts = Annotated[
    str | Mixed | Annotated[list[str | Mixed], _FailFast],
    _described("a text, a list of token ids, or a list of those"),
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


class NamedSchema(Fields):
    schema_: JsonObject | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StreamOptions(Fields):
    include_usage: bool = False


class GenerationBody(Body):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat | None = None
    n_probs: TopCount = 0

    @property
    def top_count(self) -> int | None:
        """How many of the likeliest tokens to report, or None for no log-probabilities."""
        return self.n_probs or None


class NativeCompletionBody(GenerationBody):
    prompt: Texts
    return_tokens: bool = False


class CompletionBody(GenerationBody):
    prompt: Texts
    echo: bool = False
    logprobs: TopCount | None = None

    @property
    def top_count(self) -> int | None:
        return super().top_count if self.logprobs is None else self.logprobs


class Function(Fields):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")
    description: str = ""
    parameters: JsonObject = {"type": "object", "properties": {}}


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function


class ChatBody(GenerationBody):
    messages: Annotated[list[JsonObject], _FailFast] = Field(
        examples=[[{"role": "user", "content": "Hello"}]]
    )
    tools: Annotated[list[Tool], _FailFast] = Field([], max_length=MAX_TOOLS)
    tool_choice: Annotated[
        Literal["auto", "none", "required"] | Tool,
        _described('"auto", "none", "required" or {"function": {"name": ...}}'),
    ] = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs or self.top_logprobs else super().top_count


class TokenizeBody(Body):
    content: Annotated[str | Mixed, _described("a text, or a list of texts and token ids")] = ""
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: Annotated[list[StrictInt], _FailFast] = []


class EmbeddingBody(Body):
    input: Texts = Field(validation_alias=pydantic.AliasChoices("input", "content"))
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    embd_normalize: int | None = Field(None, ge=-1, le=100)
    truncate: bool = False


class Document(Fields):
    text: str


class RerankBody(Body):
    query: str
    documents: Annotated[
        list[Annotated[str | Document, _described('a text or {"text": ...}')]], _FailFast
    ] = Field(min_length=1, max_length=MAX_INPUTS)
    top_n: int | None = Field(None, ge=0)
    truncate: bool = False
