"""JSON Schemas from Pydantic, narrowed to the values that Pydantic will validate again."""

import functools
from typing import Any

from inferloom.errors import InvalidInput

_FOURS = "(0[48]|[2468][048]|[13579][26])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"[1-9][0-9]{{3}}-({_DAY})|([0-9]{{2}}{_FOURS}|{_FOURS}00)-02-29"
# The format "date-time" demands a time zone.
_NAIVE_DATETIME = f"^({_DATE})T([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9]$"
_KEY_PATTERNS = {
    "int": r"^(0|-?[1-9][0-9]{0,17})$",
    "float": r"^-?(0|[1-9][0-9]{0,17})(\.[0-9]{1,17})?$",
    "bool": "^(true|false)$",
}


def pydantic_schema(source: Any) -> dict[str, Any]:
    """The schema of a model class, of a `TypeAdapter`, or of a typed function's arguments."""
    import pydantic

    try:
        if isinstance(source, type) and hasattr(source, "model_json_schema"):
            make = source.model_json_schema
        else:
            is_adapter = hasattr(source, "validate_json")
            make = (source if is_adapter else pydantic.TypeAdapter(source)).json_schema
        schema: dict[str, Any] = make(schema_generator=_generator())
    except (TypeError, RuntimeError, NameError) as error:  # the bases of Pydantic's own
        raise InvalidInput(f"Pydantic gives no schema for {source!r:.80}: {error}") from error
    for model in (schema, *schema.get("$defs", {}).values()):
        if "properties" in model:  # Pydantic would drop other keys, so they only waste tokens
            model.setdefault("additionalProperties", False)
    _require_tags(schema)
    return schema


@functools.cache
def _generator() -> Any:
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        def datetime_schema(self, schema: Any) -> dict[str, Any]:
            if schema.get("tz_constraint") == "naive":
                return {"type": "string", "pattern": _NAIVE_DATETIME}
            return super().datetime_schema(schema)

        def dict_schema(self, schema: Any) -> dict[str, Any]:
            """Keys are strings in JSON, so Pydantic leaves out what they must spell."""
            found, keys = super().dict_schema(schema), schema.get("keys_schema", {})
            if pattern := _KEY_PATTERNS.get(keys.get("type")):
                found["propertyNames"] = {"pattern": pattern}
            return found

    return Generator


def _require_tags(part: Any) -> None:
    """Pydantic needs the tag of a discriminated union even where the tag has a default."""
    if isinstance(part, dict):
        if "oneOf" in part and "propertyName" in part.get("discriminator", ()):
            part["required"] = [part["discriminator"]["propertyName"]]
        part = list(part.values())
    if isinstance(part, list):
        for inner in part:
            _require_tags(inner)
