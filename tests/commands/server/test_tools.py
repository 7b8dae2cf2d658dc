import json

import jsonschema
import pytest

import inferloom
from support import serving
from support.counting import counting_preparation
from support.replies import tool
from support.scripted import ScriptPlugin
from support.serving import HELLO, saying
from support.tiny_models import CONTROL_TOKENS, PAD, byte_vocabulary, tiny_llama

CHAT = "/v1/chat/completions"

DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}
TOOLS = [tool("add", a=DIGIT, b=DIGIT), tool("neg", a=DIGIT)]
AWKWARD = tool("f", x={"type": "array", "uniqueItems": True})
ADD = '{"name": "add", "arguments": {"a":1,"b":2}}'
NEG = '{"name": "neg", "arguments": {"a":3}}'
BOTH = [("add", {"a": 1, "b": 2}), ("neg", {"a": 3})]


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{call}\n</tool_call>" for call in calls)


def calls_of(answer):
    calls = answer["choices"][0]["message"].get("tool_calls", ())
    return [(each["function"]["name"], json.loads(each["function"]["arguments"])) for each in calls]


def test_the_official_client_rebuilds_streamed_calls(client, server):
    request = {"model": "llama", "messages": HELLO, "tools": TOOLS}
    script = saying("a < b <tool>", tagged(ADD, NEG))

    whole = server.ok(CHAT, **request, script=script)
    with client.chat.completions.stream(**request, extra_body={"script": script}) as stream:
        deltas = [event.chunk.choices[0].delta for event in stream if event.type == "chunk"]
        rebuilt = stream.get_final_completion().model_dump()

    indices = [call.index for delta in deltas for call in delta.tool_calls or ()]
    assert indices == sorted(indices) and set(indices) == {0, 1}
    assert len(indices) > 10  # the arguments come as they are made
    for answer in (whole, rebuilt):
        (choice,) = answer["choices"]
        assert calls_of(answer) == BOTH
        assert choice["finish_reason"] == "tool_calls"
        assert choice["message"]["content"] == "a < b <tool>"
        assert len({call["id"] for call in choice["message"]["tool_calls"]}) == 2


@pytest.mark.parametrize("seed", range(4))
def test_required_calls_of_a_random_model_obey_their_schemas(server, seed):
    nested = tool("move", to={"$ref": "#/$defs/Side"})
    nested["function"]["parameters"]["$defs"] = {"Side": {"enum": ["left", 'ri}"ght']}}
    tools = {each["function"]["name"]: each for each in [*TOOLS, nested]}
    body = {"messages": HELLO, "tools": list(tools.values()), "parallel_tool_calls": False}
    choice = {"type": "function", "function": {"name": "move"}} if seed % 2 else "required"

    answer = server.ok(CHAT, **body, tool_choice=choice, seed=seed)

    ((name, arguments),) = calls_of(answer)
    jsonschema.validate(arguments, tools[name]["function"]["parameters"])
    assert name == "move" or choice == "required"
    assert answer["choices"][0]["message"]["content"] is None


@pytest.mark.parametrize(
    ("said", "fields"),
    [
        (tagged('{"name": "mul", "arguments": {"a":3}}'), {}),
        (tagged('{"name": "neg", "arguments": {"a":"3"}}'), {}),
        (tagged('{"name": "neg", "arguments": {"a":3,"z":1}}'), {}),
        (tagged(ADD, NEG), {"parallel_tool_calls": False}),
        (tagged(ADD), {"tool_choice": {"type": "function", "function": {"name": "neg"}}}),
        ("No call.", {"tool_choice": "required"}),
    ],
)
def test_a_wrong_call_cannot_be_made(server, said, fields):
    body = {"messages": HELLO, "tools": TOOLS, "script": saying(said), **fields}
    assert "No token is left" in server.refusal(CHAT, **body)


@pytest.mark.parametrize(("said", "choice"), [("It is <tool_", "auto"), (tagged(NEG), "none")])
def test_an_answer_without_calls_is_content(server, said, choice):
    answer = server.ok(CHAT, messages=HELLO, tools=TOOLS, tool_choice=choice, script=saying(said))
    assert answer["choices"][0]["message"] == {"role": "assistant", "content": said}
    assert answer["choices"][0]["finish_reason"] == "stop"


def test_a_call_cut_by_the_limit_says_so(server):
    body = {"messages": HELLO, "tools": TOOLS, "script": saying(tagged(ADD)), "max_tokens": 45}
    (choice,) = server.ok(CHAT, **body)["choices"]
    assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"a"'
    assert choice["finish_reason"] == "length"


def test_with_a_response_format_the_answer_is_calls_or_that_json(server):
    body = {"messages": HELLO, "tools": TOOLS, "response_format": {"type": "json_object"}}
    document = '{"a":"<tool_call>"}'
    answer = server.ok(CHAT, **body, script=saying(document))
    assert answer["choices"][0]["message"]["content"] == document
    assert calls_of(server.ok(CHAT, **body, script=saying(tagged(ADD, NEG)))) == BOTH
    assert "No token is left" in server.refusal(CHAT, **body, script=saying("Plain."))


def test_a_template_without_tools_is_shown_tools_calls_and_results(server):
    call = {"id": "1", "type": "function", "function": {"name": "neg", "arguments": '{"a": 3}'}}
    messages = [
        *HELLO,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "-3"},
    ]
    prompt = server.ok("/apply-template", messages=messages, tools=TOOLS)["prompt"]
    assert json.dumps(TOOLS[0]["function"]["parameters"]) in prompt
    assert "assistant\n" + tagged('{"name": "neg", "arguments": {"a": 3}}') in prompt
    assert "user\n<tool_response>\n-3\n</tool_response>" in prompt


def template(before, key, after):
    return (
        "Tools: {{ tools | tojson }}{% for m in messages %}{{ m.content }}"
        "{% for c in m.tool_calls %}" + before + '{"name": "{{ c.function.name }}", '
        f'"{key}": ' + "{{ c.function.arguments | tojson }}}" + after + "{% endfor %}{% endfor %}"
    )


@pytest.mark.parametrize(
    ("source", "said", "calls"),
    [
        (template("<tool_call>\n", "arguments", "\n</tool_call>"), [tagged(ADD, NEG)], BOTH),
        (template("[TOOL_CALLS][", "arguments", "]"), [PAD, f"[{ADD}, {NEG}]"], BOTH),
        (
            template("<|end_header_id|>\n\n", "parameters", ""),
            [ADD.replace("arguments", "parameters")],
            BOTH[:1],
        ),
    ],
    ids=["qwen", "mistral", "llama-3"],
)
def test_a_template_with_tools_gets_calls_in_its_own_format(source, said, calls):
    tokens = byte_vocabulary()["tokenizer.ggml.tokens"]
    tokens[tokens.index(CONTROL_TOKENS[2])] = "[TOOL_CALLS]"
    with (
        inferloom.load(
            tiny_llama(vocabulary=True, chat_template=source, context=1024),
            threads=1,
            overrides={"tokenizer.ggml.tokens": tokens},
            plugins=[ScriptPlugin()],
        ) as model,
        serving.serve({"m": model}) as server,
    ):
        body = {"messages": HELLO, "tools": TOOLS}
        prompt = server.ok("/apply-template", **body)["prompt"]
        called = server.ok(CHAT, **body, script=saying(*said))
        plain = server.ok(CHAT, **body, script=saying('Use {"name": 1}'))

    assert prompt.startswith('Tools: [{"type": "function"') and prompt.endswith("]Hello")
    assert calls_of(called) == calls
    assert plain["choices"][0]["message"]["content"] == 'Use {"name": 1}'


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tools": [{"function": AWKWARD["function"] | {"strict": True}}]}, "uniqueItems"),
        ({"tools": [tool('say "hi"')]}, "tools.0.function.name"),
        ({"tools": [tool("f"), tool("f")]}, "same name"),
        ({"tools": [{"function": {"name": "f", "parameters": {"type": "null"}}}]}, "an object"),
        ({"tool_choice": {"function": {"name": "mul"}}}, "no tool has that name"),
        ({"tools": [], "tool_choice": "required"}, "no tools"),
        ({"grammar": 'root ::= "a"'}, "not both"),
        ({"model": "t5"}, "chat template"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "lacks its function"),
    ],
)
def test_bad_requests(server, fields, words):
    assert words in server.refusal(CHAT, **{"messages": HELLO, "tools": TOOLS} | fields)


@pytest.mark.parametrize(
    "fields",
    [{"max_tokens": 2}, {"max_tokens": 10**6}, {"max_tokens": 2, "tools": TOOLS}],
    ids=["plain", "more tokens than fit", "tools"],
)
def test_a_chat_is_checked_rendered_and_tokenized_once(server, llama, monkeypatch, fields):
    body = {"messages": HELLO, "script": saying("ok"), **fields}
    server.ok(CHAT, **body)  # finds the template's format for calls, which is kept
    counts = counting_preparation(llama, monkeypatch, size=lambda text: HELLO[0]["content"] in text)

    assert server.ok(CHAT, **body)["choices"][0]["message"]["content"] == "ok"

    assert counts == {"checked": 1, "rendered": 1, "tokenized": 1}
