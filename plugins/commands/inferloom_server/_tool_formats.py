"""How a model spells tool calls, and the grammar that holds each call to its tool's schema."""

import functools
import json
import re
from collections.abc import Sequence

import attrs

from inferloom import Tokenizer
from inferloom.chat import ChatTemplate
from inferloom.errors import InvalidInput
from inferloom_server._bodies import Function, JsonObject


@attrs.frozen(kw_only=True)
class ToolFormat:
    """The layouts are GBNF, over the rules `opener`, `closer` and `call`."""

    sign: str
    """A pattern for what a template of this format puts before a call's name."""

    opener: str
    """The text that ends the answer's content. Its first character occurs in it only once."""

    closer: str = ""
    one_call: str
    many_calls: str
    arguments_key: str = "arguments"

    only_at_start: bool = False
    """The opener is common in ordinary text, so it counts only where it starts the answer."""


_TAGGED_CALL = r'opener "\n" call "\n" closer'

# Qwen, Hermes and many more. A model whose template knows no tools is taught this one.
TAGGED = ToolFormat(
    sign=r"<tool_call>\s*",
    opener="<tool_call>",
    closer="</tool_call>",
    one_call=_TAGGED_CALL,
    many_calls=rf'{_TAGGED_CALL} ("\n" {_TAGGED_CALL})*',
)
_MISTRAL = ToolFormat(
    sign=r"\[TOOL_CALLS\] ?\[",
    opener="[TOOL_CALLS]",
    one_call='opener " "? "[" call "]"',
    many_calls='opener " "? "[" call (", " call)* "]"',
)
_LLAMA_3 = ToolFormat(
    sign=r"<\|end_header_id\|>\s*",
    opener="{",
    one_call="call",
    many_calls="call",  # its template refuses a turn with several
    arguments_key="parameters",
    only_at_start=True,
)

_PROBE_FUNCTION = {"name": "probe", "description": "Probes.", "parameters": {"properties": {}}}
_PROBE_CALL = {"name": "probe", "arguments": '{"probed": 1}'}
_PROBE_MESSAGES: list[JsonObject] = [
    {"role": "user", "content": "Go."},
    {"role": "assistant", "tool_calls": [{"id": "0" * 9, "function": _PROBE_CALL}]},
]


@functools.lru_cache(maxsize=16)
def native_format(template: ChatTemplate) -> ToolFormat | None:
    """Found by having the template lay out a call. None if it has no format that is known here."""
    tools = [{"type": "function", "function": _PROBE_FUNCTION}]
    try:
        text = template.render(_PROBE_MESSAGES, tools=tools, add_generation_prompt=False)
    except InvalidInput:
        return None
    for form in (TAGGED, _MISTRAL, _LLAMA_3):
        call = re.escape(call_text(form, "probe", {"probed": 1}).removesuffix("}"))
        if re.search(form.sign + call, text) and "Probes." in text:
            return form
    return None


def call_text(form: ToolFormat, name: object, arguments: object) -> str:
    return json.dumps({"name": name, form.arguments_key: arguments}, ensure_ascii=False)


def tool_grammar(
    form: ToolFormat,
    tokenizer: Tokenizer,
    functions: Sequence[Function],
    *,
    required: bool,
    parallel: bool,
    answer_schema: object,
) -> str:
    """Calls, or unless they are `required` an answer: free text, or JSON under a schema."""
    rules = {
        "opener": _marker(tokenizer, form.opener),
        "closer": _marker(tokenizer, form.closer),
        "calls": form.many_calls if parallel else form.one_call,
        "call": " | ".join(f"call-{index}" for index in range(len(functions))),
    }
    for index, function in enumerate(functions):
        opening = call_text(form, function.name, None).removesuffix("null}")
        rules[f"call-{index}"] = f'{json.dumps(opening)} {_rule_name(function, index)} "}}"'
        rules[_rule_name(function, index)] = _schema_rule(_arguments_schema(function))
    if required:
        rules["root"] = "calls"
    elif answer_schema is not None:
        rules |= {"root": "calls | answer", "answer": _schema_rule(answer_schema)}
    elif form.only_at_start:
        rules["root"] = f"calls | ({_none_of(form.opener)} .*)?"
    else:
        rules |= {"root": "text calls?", "text": _text_without(form.opener)}
    return "".join(f"{name} ::= {body}\n" for name, body in rules.items())


def _rule_name(function: Function, index: int) -> str:
    """A refusal of the schema names this rule, and so the tool."""
    return f"tool-{index}-{re.sub('[^A-Za-z0-9]', '-', function.name)}"


def _arguments_schema(function: Function) -> JsonObject:
    schema = {"type": "object"} | function.parameters
    if schema["type"] != "object":
        raise InvalidInput(f"The parameters of the tool {function.name!r} must be an object.")
    # JSON Schema allows any further key, but a function takes only the arguments that it names.
    names_all = "properties" in schema and not schema.keys() & {"allOf", "anyOf", "oneOf", "$ref"}
    if names_all and _lists_all_required(schema):
        return {"additionalProperties": False} | schema
    return schema


def _lists_all_required(schema: JsonObject) -> bool:
    match schema["properties"], schema.get("required", []):
        case dict(properties), list(required):
            return all(isinstance(name, str) and name in properties for name in required)
    return False


def _schema_rule(schema: object) -> str:
    return f"%json {json.dumps(schema)}"


def _marker(tokenizer: Tokenizer, text: str) -> str:
    """A control token matches no characters, so it has to be named by its id as well."""
    match tokenizer.encode(text, add_special=False, parse_special=True):
        case [token] if token in tokenizer.control_tokens:
            return f"<[{token}]> | {json.dumps(text)}"
    return json.dumps(text)


def _text_without(word: str) -> str:
    """Any text in which `word` does not occur. It has no recursion, which keeps masks cheap."""
    first, rest = word[0], word[1:]
    partial, diverging = "", _none_of(first + rest[-1])
    for character in reversed(rest[:-1]):
        partial = f"({json.dumps(character)} {partial})?"
        diverging = f"({_none_of(first + character)} | {json.dumps(character)} {diverging})"
    start = json.dumps(first)
    return f"({_none_of(first)} | ({start} {partial})* {start} {diverging})* ({start} {partial})*"


def _none_of(characters: str) -> str:
    return "[^" + "".join(f"\\x{ord(character):02x}" for character in characters) + "]"
