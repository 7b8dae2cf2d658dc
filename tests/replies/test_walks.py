"""Whatever a model writes under a format's grammar is a valid call."""

import jsonschema
import pytest

from support import grammars, replies
from support.replies import QUESTION, model_with, tool

pytestmark = pytest.mark.reference

# What could end a value early, or pass for another type, and tokens that span two parts.
WORDS = (
    *("null", "None", "true", "True", "3", "-0", "1e5", "]]>", "<![CDATA[", "\n</parameter>"),
    *("</parameter>", "</param", '",', '"}', "',", "')", "\\'", "\\u00e9", "\\x07", ">\n", ", "),
    *("<parameter=", '{"name": "', "</think", "[{", "}]", "é"),
)
TEXT = {"type": "string"}
TOOLS = [
    tool(
        "mixed",
        word={"anyOf": [TEXT, {"type": "integer", "minimum": 5}]},
        maybe={"type": ["string", "null"], "minLength": 2},
        some={"anyOf": [{"type": "string", "pattern": "^[\\[a-c]"}, {"$ref": "#/$defs/Texts"}]},
    ),
    tool("mixed more", ["a b"], **{"a b": {"enum": ["3", 4, None, "it's", [1, "x"]]}}, free={}),
    tool(
        "short", text={"type": "string", "maxLength": 3}, day={"type": "string", "format": "date"}
    ),
    tool(
        "nested",
        tree={"$ref": "#/$defs/Tree"},
        pairs={"type": "object", "additionalProperties": TEXT},
    ),
    tool("odd", value={"not": {"type": ["integer", "object"]}}),
    tool("none"),
]
for each in TOOLS:
    each["function"]["strict"] = True
    each["function"]["parameters"]["$defs"] = {
        "Texts": {"type": "array", "items": TEXT},
        "Tree": {
            "type": "object",
            "properties": {"a:b": {"type": "boolean"}, "left": {"$ref": "#/$defs/Tree"}},
            "required": ["a:b"],
            "additionalProperties": False,
        },
    }


def walks(model, tools, count, **options):
    favoured = [*range(256 + 6, len(model.tokenizer)), *b"\"'<>\n,)}]\\"]
    bias = dict.fromkeys(favoured, 3.0) | dict.fromkeys(model.tokenizer.end_tokens, 0.0)
    sampling = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "logit_bias": bias, "seed": 0}
    done = model.chat(QUESTION, tools=tools, n=count, finish_json=True, **sampling, **options)
    return [done, *done.alternatives]


def check(done, tools):
    schemas = {each["function"]["name"]: each["function"]["parameters"] for each in tools}
    assert done.finish_reason == "stop"
    for call in done.tool_calls:
        jsonschema.validate(call.arguments, schemas[call.name])


@pytest.mark.parametrize("control", [True, False], ids=["control tokens", "spelled"])
@pytest.mark.parametrize("name", replies.ONE_OF_EACH_FORMAT.values())
def test_random_required_calls_parse_and_validate(name, control, caplog):
    called = set()
    with model_with(name, control=control, words=WORDS) as model:
        for each in TOOLS:
            options = {"tool_choice": each, "reasoning_budget": 5, "max_tokens": 320}
            for done in walks(model, TOOLS, 4, **options):
                check(done, TOOLS)
                assert len(done.tool_calls) == 1 and not done.content
                called.add(done.tool_calls[0].name)

    assert len(called) == len(TOOLS) and not caplog.records


@pytest.mark.parametrize("name", replies.ONE_OF_EACH_FORMAT.values())
def test_under_auto_every_call_that_begins_is_whole_and_valid(name, caplog):
    with model_with(name, words=WORDS) as model:
        form = model.prepare(QUESTION, tools=TOOLS, tool_choice="auto")._prepared.chat.reply.format
        head = (
            (form.openings[0] + form.calls[0]).partition("$ARGUMENTS")[0].replace("$NAME", "short")
        )
        wish = replies.script(model, head)[:-1]
        options = {"tool_choice": "auto", "reasoning_effort": "none", "max_tokens": 240}
        answers = walks(model, TOOLS, 8, wish=wish, **options)

    for done in answers:
        check(done, TOOLS)
    assert any(done.tool_calls for done in answers) and not caplog.records


@pytest.mark.parametrize("name", [replies.QWEN3, replies.QWEN35, replies.GEMMA4, replies.LFM2])
def test_random_calls_of_real_schemas_validate(name, caplog):
    schemas = [case["schema"] for case in grammars.shared_cases("maskbench-second-sample")]
    small = [each for each in schemas if each.get("type") == "object" and len(str(each)) < 900]
    checked = 0
    with model_with(name, words=WORDS) as model:
        for schema in small[:24]:
            tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
            options = {"tool_choice": "f", "reasoning_effort": "none", "max_tokens": 450}
            caplog.clear()
            (done,) = walks(model, tools, 1, **options)
            assert len(done.tool_calls) == 1
            if "not enforced" not in caplog.text:
                check(done, tools)
                checked += 1

    assert checked >= 20
