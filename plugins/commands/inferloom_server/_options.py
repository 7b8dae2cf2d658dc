"""From a request's fields, in any server's spelling, to generation options."""

from collections.abc import Mapping
from typing import Any

from inferloom import Model, Option
from inferloom_openai import response_schema
from inferloom_server._bodies import GenerationBody, JsonObject
from inferloom_server._errors import Refusal
from inferloom_server._samplers import sampler_names
from inferloom_server._service import Service
from inferloom_server._settings import ROUTE_OPTIONS, Settings

# Where a request has several spellings of one option, the later of these wins.
_SPELLINGS = {
    "max_completion_tokens": "max_tokens",
    "n_predict": "max_tokens",
    "n_cmpl": "n",
    "cache_prompt": "reuse_prefix",
    "chat_template_kwargs": "template_variables",
    "thinking_budget_tokens": "reasoning_budget",
    "reasoning_budget_tokens": "reasoning_budget",
}
# vLLM's and SGLang's. To ignore one of these would give free text to a client that parses it.
_CONSTRAINTS = {"choice": "choices", "regex": "regex", "json": "json_schema", "grammar": "grammar"}
_CONSTRAINT_FIELDS = {f"guided_{key}": name for key, name in _CONSTRAINTS.items()} | {
    "ebnf": "grammar"
}
_UNSUPPORTED_CONSTRAINTS = ("grammar_lazy", "structural_tag")

# What clients of llama-server send for "not set".
_NOT_SET: dict[str, tuple[Any, ...]] = {
    "max_tokens": (-1, -2),
    "seed": (-1, 0xFFFFFFFF),
    "grammar": ("",),
    "suffix": ("",),
    "reasoning_budget": (-1,),
    "reasoning_effort": ("",),
}


def takes_templates(model: Model) -> bool:
    return not model.info.is_encoder_decoder or model.chat_template is not None


def request_options(model: Model, call: str) -> dict[str, Option]:
    calls = (None, call) if call != "chat" or takes_templates(model) else (None,)
    return {
        name: option
        for name, option in model.options.items()
        if name not in ROUTE_OPTIONS and option.only_for in calls
    }


def default_options(settings: Settings, model: Model, call: str) -> JsonObject:
    """Those of the server's flags that apply to a call."""
    declared = request_options(model, call)
    if call != "chat" or not takes_templates(model):
        del declared["template_variables"]
    given = settings.defaults.items()
    return {
        name: _adapted(model, declared[name], value) for name, value in given if name in declared
    }


def generation_options(
    service: Service, model: Model, body: GenerationBody, own_fields: Mapping[str, Any] = {}
) -> JsonObject:
    """Call it off the event loop: the texts of a `logit_bias` are tokenized."""
    declared = request_options(model, body.CALL)
    fields = _respelled(body, declared)
    if "lora" in fields and "lora" not in declared:
        fields["adapter"] = _adapter_of_scales(model, fields.pop("lora"))
    service.report_unknown(name for name in fields if name not in declared)
    fields = {name: value for name, value in fields.items() if value not in _NOT_SET.get(name, ())}
    layers = (fields, {name: value for name, value in own_fields.items() if value is not None})
    options = default_options(service.settings, model, body.CALL)
    if adapter := service.pick(body.model, "generate").adapter:
        options["adapter"] = adapter
    for layer in layers:
        given = {
            name: _adapted(model, declared[name], value)
            for name, value in layer.items()
            if name in declared
        }
        options = _merged(options, given)
    return options | {"logprobs": body.top_count}


def _adapter_of_scales(model: Model, scales: Any) -> str | None:
    """llama-server's field, in which an adapter's id is its place among those loaded."""
    names = model.info.adapters
    if isinstance(scales, list) and all(isinstance(each, dict) for each in scales):
        match [each for each in scales if each.get("scale") != 0]:
            case []:
                return None
            case [{"id": int(place), "scale": 1}] if 0 <= place < len(names):
                return names[place]
    reason = f"lora may give one of the {len(names)} loaded adapters a scale of 1, and others 0."
    raise Refusal(400, reason, param="lora")


def _respelled(body: GenerationBody, declared: Mapping[str, Option]) -> JsonObject:
    fields = dict(body.others)
    for spelling, name in _SPELLINGS.items():
        if spelling in fields and spelling not in declared:
            fields[name] = fields.pop(spelling)
    constraints = [("response_format", "json_schema", response_schema(body.response_format))]
    for spelling, name in _CONSTRAINT_FIELDS.items():
        if spelling not in declared:
            constraints.append((spelling, name, fields.pop(spelling, None)))
    constraints += _structured_outputs(fields.pop("structured_outputs", {}))
    for spelling, name, value in constraints:
        if value is not None and fields.setdefault(name, value) is not value:
            raise Refusal(400, f"Give {spelling} or {name}, not both.")
    for name in _UNSUPPORTED_CONSTRAINTS:
        if name not in declared and fields.pop(name, None):
            raise Refusal(
                400, f"{name} is not supported. Use tools, or a whole grammar.", param=name
            )
    return fields


def _structured_outputs(given: Any) -> list[tuple[str, str, Any]]:
    name = "structured_outputs"
    if not isinstance(given, dict):
        raise Refusal(400, f"{name} must be an object.", param=name)
    used = {key: value for key, value in given.items() if value is not None and value is not False}
    if used.pop("json_object", False):
        used.setdefault("json", {"type": "object"})
    if unknown := sorted(used.keys() - _CONSTRAINTS.keys()):
        known = ", ".join([*_CONSTRAINTS, "json_object"])
        raise Refusal(400, f"{name}.{unknown[0]:.60} is not supported; {known} are.", param=name)
    return [(name, _CONSTRAINTS[key], value) for key, value in used.items()]


def _merged(earlier: JsonObject, later: JsonObject) -> JsonObject:
    """Variables are added to the earlier ones, and whoever comes later decides about thinking."""
    merged = earlier | later
    if isinstance(variables := later.get("template_variables"), dict):
        if isinstance(before := earlier.get("template_variables"), dict):
            merged["template_variables"] = before | variables
        is_off = earlier.get("reasoning_effort") == "none"
        if "reasoning_effort" not in later and variables.get("enable_thinking") is is_off:
            merged.pop("reasoning_effort", None)
    return merged


def settings_in_force(model: Model, options: Mapping[str, Any]) -> JsonObject:
    settings = {**model.defaults, **options}
    reported = {name: settings[name] for name in settings if model.options[name].only_for is None}
    return reported | {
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
    elif option.name == "samplers":
        value = sampler_names(value, model.samplers)
    return value


def _by_token(model: Model, entry: Any) -> list[Any]:
    """A bias on a text is a bias on each of its tokens."""
    match entry:
        case [str(text), bias] if not text.removeprefix("-").isdecimal():
            return [[token, bias] for token in model.tokenizer.encode_continuation(text)]
    return [entry]
