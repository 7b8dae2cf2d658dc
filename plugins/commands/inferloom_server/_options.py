"""From a request's fields, in OpenAI's or llama-server's spelling, to generation options."""

from collections.abc import Mapping
from typing import Any

from inferloom import Model, Option
from inferloom_server._bodies import ChatBody, GenerationBody, JsonObject, ResponseFormat
from inferloom_server._errors import Refusal
from inferloom_server._service import Service
from inferloom_server._settings import ROUTE_OPTIONS

# Where a request has several spellings of one option, the later of these wins.
_SPELLINGS = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "cache_prompt": "reuse_prefix",
    "chat_template_kwargs": "template_variables",
}

# What clients of llama-server send for "not set".
_NOT_SET: dict[str, tuple[Any, ...]] = {
    "max_tokens": (-1, -2),
    "seed": (-1, 0xFFFFFFFF),
    "grammar": ("",),
}


def request_options(model: Model) -> dict[str, Option]:
    return {name: each for name, each in model.options.items() if name not in ROUTE_OPTIONS}


def generation_options(service: Service, model: Model, body: GenerationBody) -> JsonObject:
    """Call it off the event loop: the texts of a `logit_bias` are tokenized."""
    fields = dict(body.others)
    for spelling, name in _SPELLINGS.items():
        if spelling in fields:
            fields[name] = fields.pop(spelling)
    declared = request_options(model)
    service.report_unknown(name for name in fields if name not in declared)
    given = {
        name: _adapted(model, declared[name], value)
        for name, value in fields.items()
        if name in declared and value not in _NOT_SET.get(name, ())
    }
    if (schema := _schema(body.response_format)) is not None:
        if "json_schema" in given:
            raise Refusal(400, "Give response_format or json_schema, not both.")
        given["json_schema"] = schema
    has_template = isinstance(body, ChatBody) and model.chat_template is not None
    defaults = service.settings.defaults_for(has_template=has_template)
    return {**defaults, **given, "logprobs": body.top_count}


def settings_in_force(model: Model, options: Mapping[str, Any]) -> JsonObject:
    settings = {**model.defaults, **options}
    return settings | {
        "n_predict": -1 if settings["max_tokens"] is None else settings["max_tokens"]
    }


def _adapted(model: Model, option: Option, value: Any) -> Any:
    if option.type is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    elif option.name == "stop" and isinstance(value, str | list):
        value = [text for text in ([value] if isinstance(value, str) else value) if text != ""]
    elif option.name == "logit_bias" and isinstance(value, list | dict):
        entries = map(list, value.items()) if isinstance(value, dict) else value
        value = [pair for entry in entries for pair in _by_token(model, entry)]
    return value


def _by_token(model: Model, entry: Any) -> list[Any]:
    """A bias on a text is a bias on each of its tokens."""
    match entry:
        case [str(text), bias] if not text.removeprefix("-").isdecimal():
            return [[token, bias] for token in model.tokenizer.encode_continuation(text)]
    return [entry]


def _schema(form: ResponseFormat | None) -> JsonObject | None:
    if form is None or form.type == "text":
        return None
    schema = (form.json_schema or form).schema_
    if schema is None and form.type == "json_schema":
        raise Refusal(400, "response_format needs json_schema.schema.", param="response_format")
    return {"type": "object"} if schema is None else schema
