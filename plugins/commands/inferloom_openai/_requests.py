"""The fields of a request that mean something else than the library's options do."""

from collections.abc import Mapping
from typing import Any

from inferloom import Model, Request
from inferloom.errors import InvalidInput


def prepare_to_fit(model: Model, prompt: Any, options: Mapping[str, Any]) -> Request:
    """As in llama.cpp, a max_tokens past the context means "to its end"."""
    asked = options.get("max_tokens")
    if asked is None or model.options["max_tokens"].checked(asked) == 0:
        return model.prepare(prompt, **options)
    request = model.prepare(prompt, **{**options, "max_tokens": None})
    return model.prepare(request, max_tokens=min(asked, request.room))


def response_schema(response_format: Mapping[str, Any] | None) -> Any:
    """The JSON Schema that a `response_format` asks for, or None for free text."""
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object" | "json_schema"}:
            inner = response_format.get("json_schema")
            schema = (inner if isinstance(inner, Mapping) else response_format).get("schema")
            if schema is None and response_format["type"] == "json_schema":
                raise InvalidInput("response_format needs json_schema.schema.")
            return {"type": "object"} if schema is None else schema
    if response_format == {}:
        return None
    raise InvalidInput("response_format.type must be text, json_object or json_schema.")
