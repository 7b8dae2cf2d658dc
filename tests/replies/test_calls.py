import itertools
import json
from typing import Annotated, Literal

import pydantic
import pytest

import inferloom
from inferloom.errors import InferloomError, InvalidInput, PluginError
from inferloom.replies import Reply, ReplyFormat, Tool
from inferloom_grammar._compiler import compile_constraint
from support import grammars, replies
from support.replies import QUESTION, THINKING_TEMPLATE, model_with, parts, script, tool

NUMBER, TEXT = {"type": "integer"}, {"type": "string"}
READ = tool("read", ["path"], path=TEXT, offset=NUMBER, limit=NUMBER)


@pytest.fixture(scope="module")
def model():
    with model_with(THINKING_TEMPLATE, control=False) as loaded:
        yield loaded


def tagged(name, arguments):
    written = arguments if isinstance(arguments, str) else json.dumps(arguments)
    return f'<tool_call>\n{{"name": "{name}", "arguments": {written}}}\n</tool_call>'


def chat(model, said, tools=(READ,), **options):
    return model.chat(QUESTION, tools=list(tools), script=script(model, said), **options)


def is_admitted(model, said, *tools, **options):
    try:
        chat(model, said, *tools, **options)
    except InferloomError as error:
        assert "No token is left" in str(error)
        return False
    return True


@pytest.mark.parametrize("engine", grammars.ENGINES)
def test_keys_come_in_any_order_and_each_at_most_once(engine):
    form = ReplyFormat(name="bare", calls="$NAME$ARGUMENTS")
    parameters = tool("f", ["b"], a=NUMBER, b=NUMBER, c=NUMBER, d=NUMBER)["function"]["parameters"]
    called = Tool(name="f", description="", parameters=parameters)
    reply = Reply(format=form, tools=(called,), must_call=True, may_think=False)
    with grammars.using(engine):
        grammar = compile_constraint(grammars.byte_tokenizer(engine), None, reply)

    for keys in itertools.chain(*(itertools.product("abcde", repeat=n) for n in range(5))):
        text = "f{" + ", ".join(f'"{key}": 1' for key in keys) + "}"
        is_right = "b" in keys and "e" not in keys and len(set(keys)) == len(keys)
        assert grammars.accepts(grammar, text) == is_right, text


def test_a_hundred_keys_come_in_any_order(model):
    arguments = {f"k{number * 37 % 100}": number for number in range(100)}
    wide = tool("wide", **{f"k{number}": NUMBER for number in range(100)})
    assert parts(chat(model, tagged("wide", arguments), [wide]))[2] == [("wide", arguments)]


def test_calls_come_apart_from_the_content_and_make_the_next_message(model):
    arguments = {"path": "a", "limit": 5, "offset": 10}
    said = (
        f"<think>Hm.</think>Sure.\n\n{tagged('read', arguments)}\n{tagged('read', {'path': 'b'})}"
    )
    done = chat(model, said)

    assert parts(done) == ("Hm.", "Sure.", [("read", arguments), ("read", {"path": "b"})])
    assert done.text == said and done.finish_reason == "stop"
    assert len({call.id for call in done.tool_calls}) == 2
    result = {"role": "tool", "tool_call_id": done.tool_calls[0].id, "content": "Text."}
    prompt = model.chat_text([*QUESTION, done.message, result], tools=[READ])
    assert "<think>Hm.</think>Sure." + tagged("read", arguments) in prompt


@pytest.mark.parametrize(
    "said", ["Write `<tool_call>` first.", "<tool_call> is a tag", "a <tool_call>\n"]
)
def test_prose_may_mention_the_marker(model, said):
    assert parts(chat(model, said)) == ("", said, [])


@pytest.mark.reference
def test_granite_3_may_spell_its_marker_and_name_the_tool_last():
    calls = '[{"arguments": {"path": "a"}, "name": "read"}, {"arguments": {}, "name": "other"}]'
    tools = [READ, tool("other")]
    with model_with(replies.GRANITE3, control=False) as model:
        done = chat(model, "<tool_call>" + calls, tools)
        assert not is_admitted(model, "<tool_call>" + calls.replace("other", "read"), tools)
    assert parts(done) == ("", "", [("read", {"path": "a"}), ("other", {})])


@pytest.mark.reference
@pytest.mark.parametrize(
    "said",
    ['{"name": "Bob", "age": 3}', '{"name": "read"}', 'See {"name": "read", "parameters": 1}'],
)
def test_llama_3_may_answer_in_json(said):
    with model_with(replies.LLAMA3) as model:
        assert parts(chat(model, said)) == ("", said, [])
        assert not is_admitted(model, ' {"name": "read", "parameters": {}}')


def test_a_cut_call_is_no_call(model):
    said = tagged("read", {"path": "abc"})
    for length in (20, said.index("abc")):
        done = chat(model, "Sure. " + said, max_tokens=6 + length)
        assert parts(done) == ("", "Sure.", []) and done.finish_reason == "length"


@pytest.mark.parametrize("choice", ["read", READ, {"name": "read"}], ids=str)
def test_tool_choice_names_one_tool(model, choice):
    tools, said = [READ, tool("other")], tagged("read", {"path": ""})
    assert is_admitted(model, said, tools, tool_choice=choice)
    for wrong in (tagged("other", {}), "No.", f"{said}\n{said}"):
        assert not is_admitted(model, wrong, tools, tool_choice=choice)


def test_with_a_schema_the_answer_is_calls_or_that_json(model):
    schema = {"type": "string"}
    assert chat(model, '"<tool_call>"', json_schema=schema).parsed == "<tool_call>"
    called = chat(model, tagged("read", {"path": ""}), json_schema=schema)
    with pytest.raises(InferloomError, match="called a tool"):
        _ = called.parsed
    assert len(called.tool_calls) == 1 and not is_admitted(model, "No.", json_schema=schema)


def test_the_callers_own_grammar_holds_the_whole_text(model, caplog):
    assert parts(chat(model, tagged("read", {"x": 1}), regex="[^@]*"))[2] == [("read", {"x": 1})]
    assert not chat(model, tagged("read", "[1]"), regex="[^@]*").tool_calls
    assert "its arguments are no object" in caplog.text
    assert not is_admitted(model, tagged("read", {"path": ""}), choices=["Yes"])


def search(
    query: Annotated[str, pydantic.Field(description="Words.")],
    order: Literal["new", "old"] = "new",
):
    """Search the notes."""


class Booking(pydantic.BaseModel):
    """Book a room."""

    nights: dict[int, str]
    start: pydantic.NaiveDatetime


def test_a_tool_may_be_a_typed_function_or_a_pydantic_model(model):
    prompt = model.chat_text(QUESTION, tools=[search, Booking])
    assert '"name": "search", "description": "Search the notes."' in prompt and "Words." in prompt
    assert '"name": "Booking", "description": "Book a room."' in prompt
    assert is_admitted(model, tagged("search", {"query": "a"}), [search], tool_choice=search)
    assert not is_admitted(model, tagged("search", {"query": "a", "order": "any"}), [search])


def test_pydantic_validates_what_its_schemas_allow(model):
    options = {
        "finish_json": True,
        "max_tokens": 120,
        "n": 8,
        "seed": 0,
        "wish": list(b'{"nights":{"'),
    }
    first = model.chat(QUESTION, json_schema=Booking, **options)
    found = [done.parsed for done in (first, *first.alternatives)]
    assert all(each.start.tzinfo is None for each in found) and any(each.nights for each in found)


@pytest.mark.parametrize(
    ("schema", "keyword", "value"),
    [
        ({"type": "string", "pattern": r"\bword"}, "pattern", "any"),
        ({"type": "array", "items": TEXT, "uniqueItems": True}, "uniqueItems", ["a", "a"]),
        ({"type": "int"}, "type", 1),
    ],
)
def test_one_awkward_keyword_is_left_unenforced_unless_the_tool_is_strict(
    model, caplog, schema, keyword, value
):
    awkward = tool(f"odd_{keyword}", value=schema, count=NUMBER)
    name = awkward["function"]["name"]

    assert is_admitted(model, tagged(name, {"value": value, "count": 1}), [awkward])
    assert not is_admitted(model, tagged(name, {"value": value, "count": "1"}), [awkward, READ])
    assert caplog.text.count(f"{keyword!r} at #/properties/value") == 1
    awkward["function"]["strict"] = True
    with pytest.raises(
        InvalidInput, match=f"strict tool '{name}': '{keyword}' at #/properties/value"
    ):
        model.chat(QUESTION, tools=[awkward])


def test_a_tool_that_nothing_satisfies_is_never_left_out_in_silence(model, caplog):
    impossible = tool("never", n={"type": "integer", "minimum": 2, "maximum": 1})
    assert is_admitted(model, tagged("never", {}), [impossible, READ])
    assert "'never', its schema is not enforced" in caplog.text


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": READ}, "must be a list"),
        ({"tools": ["read"]}, "a mapping, a typed function or a Pydantic model"),
        ({"tools": [{"name": "a<b"}]}, "without quotes or brackets"),
        ({"tools": [{"name": f"t{n}"} for n in range(1025)]}, "the limit is 1,024"),
        ({"tools": [READ], "tool_choice": "reed"}, "Did you mean 'read'"),
        ({"tools": [READ], "tool_choice": 3}, "or a tool or its name"),
        ({"tools": [READ], "tool_choice": "required", "regex": "a"}, "leave out regex"),
    ],
)
def test_wrong_tools_are_explained(model, options, words):
    with pytest.raises(InvalidInput, match=words):
        model.chat(QUESTION, **options)


def test_the_second_turn_reuses_the_first_ones_prompt_and_grammar(model, monkeypatch):
    tools = [tool(f"t{number}", path=TEXT) for number in range(3)]
    first = chat(model, tagged("t1", {"path": "a"}), tools)
    messages = [*QUESTION, first.message, {"role": "tool", "content": "Text."}]
    monkeypatch.delattr("inferloom_grammar._compiler.reply_expression")

    second = model.chat(messages, tools=json.loads(json.dumps(tools)), max_tokens=1)

    assert second.usage.cached_tokens >= first.usage.prompt_tokens


OWN_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
    "@{{ c.function.name }}("
    "{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}</>{% endfor %})"
    "{% endfor %}{% endfor %}"
)


class OwnFormat:
    @inferloom.hookimpl
    def inferloom_reply_formats(self):
        layouts = {"calls": "@$NAME($ARGUMENTS)", "argument": "<$KEY>$VALUE</>"}
        return [ReplyFormat(name="mine", values="raw", thought=("((", "))"), **layouts)]


def test_a_plugins_format_gives_the_grammar_and_the_parser():
    with model_with(OWN_TEMPLATE, plugins=[OwnFormat()]) as model:
        done = chat(model, "((Hm.))At @ 3: @read(<limit>5</><path>5</>)")
        assert not is_admitted(model, "@read(<limit>5</>)")
    assert parts(done) == ("Hm.", "At @ 3:", [("read", {"limit": 5, "path": "5"})])


def test_a_template_of_an_unknown_format_shows_its_tools_until_calls_are_asked_for(caplog):
    with model_with(OWN_TEMPLATE) as model:
        assert model.chat_text(QUESTION, tools=[READ]) == json.dumps([READ]) + "Go."
        assert "<tool_call>" in model.chat_text(QUESTION, tools=[READ], tool_choice="auto")
    assert "No reply format is known" in caplog.text


@pytest.mark.parametrize(
    "fields",
    [
        {"calls": "$ARGUMENTS$NAME"},
        {"values": "raw"},
        {"argument": "$KEY=$VALUE"},
        {"always_wrapped": True},
    ],
    ids=str,
)
def test_a_format_that_cannot_be_read_is_refused(fields):
    with pytest.raises(PluginError, match="In the reply format 'x'"):
        ReplyFormat(**{"name": "x", "calls": "$NAME$ARGUMENTS"} | fields)
