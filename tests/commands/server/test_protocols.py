"""The three protocols for conversations, against their official clients and their types."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent

from support import serving
from support.replies import THINKING_TEMPLATE, model_with, script, tool
from support.serving import HELLO, error_of
from support.waiting import wait_for

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
ADD = tool("add", a={"type": "integer"})["function"]
REQUESTS = {
    CHAT: {
        "messages": HELLO,
        "tools": [{"type": "function", "function": ADD}],
        "reasoning_format": "deepseek",
    },
    RESPONSES: {"input": "Hello", "tools": [{"type": "function"} | ADD]},
    MESSAGES: {
        "messages": HELLO,
        "tools": [{"name": "add", "description": "Does add.", "input_schema": ADD["parameters"]}],
    },
}
CALL = '<tool_call>\n{{"name": "add", "arguments": {{"a": {}}}}}\n</tool_call>'.format
SAID = f"<think>Hm.</think>Sure.\n{CALL(1)}\n{CALL(2)}"
TYPES = {
    CHAT: (ChatCompletion, ChatCompletionChunk),
    RESPONSES: (Response, ResponseStreamEvent),
    MESSAGES: (Message, RawMessageStreamEvent),
}


@pytest.fixture(scope="module")
def model():
    with model_with(THINKING_TEMPLATE, control=False, context=2048) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def server(model):
    with serving.serve({"m": model}) as client:
        yield client


@pytest.fixture
def prompts(model, monkeypatch):
    """The prompts that the model is given from now on."""
    seen, stream = [], model.astream

    def noting(requests):
        seen.append(model.tokenizer.decode(requests[0].tokens, show_special=True))
        return stream(requests)

    monkeypatch.setattr(model, "astream", noting)
    return seen


@pytest.mark.parametrize("max_tokens", [500, 70, 9], ids=["whole", "cut call", "cut thought"])
@pytest.mark.parametrize("path", REQUESTS)
def test_answers_and_events_are_of_the_clients_types(server, model, path, max_tokens):
    body = REQUESTS[path] | {"script": script(model, SAID), "max_tokens": max_tokens}
    whole, event = map(pydantic.TypeAdapter, TYPES[path])

    whole.validate_python(server.ok(path, **body), strict=True)
    events = server.events(path, **body)

    assert len([event.validate_python(each, strict=True) for each in events]) >= 4
    if path == RESPONSES:
        assert [each["sequence_number"] for each in events] == list(range(len(events)))
        assert (
            events[-1]["type"] == f"response.{'completed' if max_tokens == 500 else 'incomplete'}"
        )


def test_a_responses_client_gets_items_and_sends_them_back(server, model, prompts):
    request = REQUESTS[RESPONSES] | {"model": "m", "instructions": "Be brief."}
    extra = {"extra_body": {"script": script(model, SAID)}}
    with server.openai() as client:
        whole = client.responses.create(**request, **extra)
        with client.responses.stream(**request, **extra) as stream:
            streamed = stream.get_final_response()
        calls = whole.output[2:]
        results = [
            {"type": "function_call_output", "call_id": each.call_id, "output": "ok"}
            for each in calls
        ]
        client.responses.create(
            **request | {"input": [*HELLO, *whole.output, *results]}, max_output_tokens=1
        )

    for answer in (whole, streamed):
        thought, _, *calls = answer.output
        assert (thought.content[0].text, answer.output_text) == ("Hm.", "Sure.")
        assert [(each.name, json.loads(each.arguments)) for each in calls] == [
            ("add", {"a": 1}),
            ("add", {"a": 2}),
        ]
        assert answer.usage.output_tokens_details.reasoning_tokens == len("Hm.</think>")
    assert prompts[2].startswith(
        prompts[0] + f"<think>Hm.</think>Sure.{CALL(1)}\n{CALL(2)}<|im_end|>"
    )
    assert prompts[2].count("<tool_response>\nok") == 2 and "system\nBe brief." in prompts[2]


def test_an_anthropic_client_gets_blocks_and_sends_them_back(server, model, prompts):
    request = REQUESTS[MESSAGES] | {"model": "m", "max_tokens": 500, "system": "Be brief."}
    extra = {"extra_body": {"script": script(model, SAID)}}
    with server.anthropic() as client:
        whole = client.messages.create(**request, **extra)
        with client.messages.stream(**request, **extra) as stream:
            streamed = stream.get_final_message()
        results = [
            {
                "type": "tool_result",
                "tool_use_id": each.id,
                "content": "ok",
                "is_error": bool(index),
            }
            for index, each in enumerate(whole.content[2:])
        ]
        messages = [
            *HELLO,
            {"role": "assistant", "content": whole.content},
            {"role": "user", "content": results},
        ]
        client.messages.create(**request | {"messages": messages, "max_tokens": 1})
        del request["max_tokens"]
        counted = client.messages.count_tokens(**request)

    for answer in (whole, streamed):
        thought, text, *calls = answer.content
        assert (thought.thinking, text.text, answer.stop_reason) == ("Hm.", "Sure.", "tool_use")
        assert [(each.name, each.input) for each in calls] == [("add", {"a": 1}), ("add", {"a": 2})]
        assert (
            answer.usage.input_tokens + answer.usage.cache_read_input_tokens == counted.input_tokens
        )
    assert streamed.usage.cache_read_input_tokens > 0
    assert prompts[2].startswith(
        prompts[0] + f"<think>Hm.</think>Sure.{CALL(1)}\n{CALL(2)}<|im_end|>"
    )
    assert "<tool_response>\nok" in prompts[2] and "<tool_response>\nError:\nok" in prompts[2]


def test_the_three_protocols_give_the_model_one_prompt(server, prompts):
    for path, body in REQUESTS.items():
        server.ok(path, **body, max_tokens=1)
    assert len(prompts) == 3 and len(set(prompts)) == 1


def test_anthropics_own_fields(server, model, prompts):
    def answer(said, **fields):
        return server.ok(MESSAGES, **{"messages": HELLO, "script": script(model, said)} | fields)

    stopped = answer("one. two", stop_sequences=["."])
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", ".")
    answer("B", messages=[*HELLO, {"role": "assistant", "content": "It is"}])
    assert prompts[-1].endswith("assistant\nIt is")
    answer("B", thinking={"type": "disabled"})
    assert prompts[-1].endswith("<think></think>")
    for key in ("a1", "b2"):
        answer(
            "B", system=[{"type": "text", "text": f"x-anthropic-billing-header: cch={key};Rule."}]
        )
    assert prompts[-1] == prompts[-2] and "system\nRule." in prompts[-1]
    held = answer(
        "<think>Hm.</think>4",
        thinking={"type": "enabled", "budget_tokens": 1024},
        output_config={"format": {"type": "json_schema", "schema": {"type": "integer"}}},
    )
    assert [block["type"] for block in held["content"]] == ["thinking", "text"]
    body = REQUESTS[MESSAGES] | {"script": script(model, f"{CALL(1)}\n{CALL(2)}")}
    one = {"type": "any", "disable_parallel_tool_use": True}
    assert "No token is left" in server.refusal(MESSAGES, **body, tool_choice=one)


def test_errors_on_anthropics_route_are_in_its_shape(server):
    with server.anthropic() as client, pytest.raises(anthropic.BadRequestError) as caught:
        client.messages.create(
            model="m", max_tokens=1, messages=[{"role": "user", "content": "x" * 3000}]
        )
    assert caught.value.body["type"] == "error"
    assert caught.value.body["error"]["message"].startswith("prompt is too long")


@pytest.mark.parametrize(("path", "kind"), [(RESPONSES, "response.failed"), (MESSAGES, "error")])
def test_a_stream_that_fails_says_so_in_its_protocol(server, model, path, kind):
    *_, last = server.events(path, **REQUESTS[path], script=script(model, CALL('"x"')))
    assert last["type"] == kind and "No token is left" in json.dumps(last)


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "1"}]}, "'item_reference'"),
        (
            RESPONSES,
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "'input_image'",
        ),
        (RESPONSES, {"tools": [{"type": "function"}]}, "The name of the tool"),
        (RESPONSES, {"n": 2}, "n must be 1"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "'image'"),
        (CHAT, {"structured_outputs": {"structural_tag": "x"}}, "structural_tag is not supported"),
        (CHAT, {"tools": [], "guided_regex": "a", "regex": "b"}, "not both"),
        (CHAT, {"grammar_lazy": True}, "grammar_lazy is not supported"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, path, fields, words):
    assert words in server.refusal(path, **REQUESTS[path] | fields)


def test_a_hosted_tool_is_left_out_with_a_notice(server, caplog):
    server.ok(RESPONSES, input="Hello", tools=[{"type": "web_search"}], max_output_tokens=1)
    assert "Leaving out tools of the type 'web_search'" in caplog.text


def test_chat_completions_keep_the_thought_in_the_content_unless_asked(server, model):
    def message(said="<think>Hm.</think>\n4", client=server, **fields):
        return client.ok(CHAT, messages=HELLO, script=script(model, said), **fields)["choices"][0][
            "message"
        ]

    apart = {"role": "assistant", "content": "4", "reasoning_content": "Hm."}
    assert message() == {"role": "assistant", "content": "<think>Hm.</think>\n4"}
    assert message(reasoning_format="deepseek") == apart
    assert message(json_schema={"type": "integer"}, reasoning_effort="low") == apart
    with serving.serve({"m": model}, defaults={"reasoning_format": "deepseek"}) as flagged:
        assert message(client=flagged) == apart
        assert flagged.ok("/completion", prompt="x", n_predict=1, reasoning_format="auto")


@pytest.mark.parametrize(
    ("defaults", "fields", "thinks"),
    [
        (
            {"template_variables": {"enable_thinking": False}},
            {"chat_template_kwargs": {"x": 1}},
            False,
        ),
        ({"template_variables": {"enable_thinking": False}}, {"reasoning_effort": "low"}, True),
        ({"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": True}}, True),
        ({"reasoning_effort": "high"}, {"chat_template_kwargs": {"enable_thinking": False}}, False),
    ],
)
def test_a_request_adds_to_the_servers_variables_and_decides_about_thinking(
    model, defaults, fields, thinks
):
    with serving.serve({"m": model}, defaults=defaults) as server:
        prompt = server.ok("/apply-template", messages=HELLO, **fields)["prompt"]
    assert prompt.endswith("<think></think>") != thinks


def test_a_last_answer_is_continued_if_the_request_or_the_server_says_so(server, model):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    asked = {"continue_final_message": True, "add_generation_prompt": False}
    assert server.ok("/apply-template", messages=messages)["prompt"].endswith("assistant\n")
    assert server.ok("/apply-template", messages=messages, **asked)["prompt"].endswith("It is")
    with serving.serve({"m": model}, prefills=True) as prefilling:
        assert prefilling.ok("/apply-template", messages=messages)["prompt"].endswith("It is")


@pytest.mark.parametrize(
    "fields",
    [
        {"guided_choice": ["4"]},
        {"guided_regex": "4"},
        {"guided_json": {"const": 4}},
        {"guided_grammar": 'root ::= "4"'},
        {"structured_outputs": {"choice": ["4"], "json": None}},
        {"structured_outputs": {"json": {"const": 4}}},
    ],
    ids=str,
)
def test_another_servers_constraint_is_enforced(server, fields):
    assert server.ok(CHAT, messages=HELLO, **fields)["choices"][0]["message"]["content"] == "4"


@pytest.mark.parametrize(
    "samplers",
    [
        ["penalties", "top-k", "typical_p", "Temp", "infill", "adaptive_p"],
        "ekytia",
        "penalties;topk;typ;temperature",
    ],
    ids=str,
)
def test_samplers_have_llama_servers_names(server, samplers):
    answer = server.ok("/completion", prompt="x", n_predict=1, samplers=samplers)
    assert answer["generation_settings"]["samplers"] == [
        "penalties",
        "top_k",
        "typ_p",
        "temperature",
    ]


def test_an_unknown_route_is_named_beside_those_that_exist(server):
    message = error_of(server.post("/v1/response", json={}), 404)
    assert "no route POST /v1/response. Did you mean '/v1/responses'?" in message
    assert all(each in message for each in ("POST /v1/messages", "POST /infill", "GET /health"))


@pytest.mark.parametrize(
    ("path", "sign"), [(CHAT, ":"), (RESPONSES, ":"), (MESSAGES, "event: ping")]
)
def test_a_stream_is_kept_alive_during_a_long_prompt(path, sign):
    body = {"messages": HELLO, "input": "Hello", "max_tokens": 2, "stream": True, "temperature": 0}
    with serving.serve_watched(keep_alive_seconds=0.02) as server:
        server.watch.gate.clear()
        with server.stream("POST", path, json=body) as response:
            lines = response.iter_lines()
            for _ in range(2):
                wait_for(lambda: next(lines) == sign)
            server.watch.gate.set()
            assert any(each in line for line in lines for each in ("length", "max_"))
