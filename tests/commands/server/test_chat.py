import json
import logging

import jsonschema
import pytest

from support import serving
from support.serving import HELLO, saying
from support.tiny_models import EOS

CHAT = "/v1/chat/completions"


def content_of(answer):
    return answer["choices"][0]["message"]["content"]


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_chat_gives_the_librarys_answer_streamed_or_not(client, models, name):
    expected = models[name].chat(HELLO, seed=5, max_tokens=12, ignore_eos=True, logprobs=2)
    request = {"model": name, "messages": HELLO, "seed": 5, "max_completion_tokens": 12}
    request |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}

    whole = client.chat.completions.create(**request)
    *events, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )

    (choice,) = whole.choices
    deltas = [event.choices[0] for event in events]
    assert (choice.message.content, choice.finish_reason) == (expected.text, "length")
    assert deltas[0].delta.role == "assistant"
    assert "".join(each.delta.content or "" for each in deltas) == expected.text
    assert [each.finish_reason for each in deltas] == [None] * (len(deltas) - 1) + ["length"]
    assert len({event.id for event in [*events, last]}) == 1
    assert last.choices == []
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (expected.usage.prompt_tokens, 12)
    streamed = [entry for each in deltas if each.logprobs for entry in each.logprobs.content]
    for entries in (choice.logprobs.content, streamed):
        logprobs = [entry.logprob for entry in entries]
        assert logprobs == pytest.approx([each.logprob for each in expected.logprobs], abs=1e-5)
        assert {len(entry.top_logprobs) for entry in entries} == {2}


def test_the_prompt_is_the_templates_with_parts_and_developer_messages(server):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}]
    assert server.ok("/apply-template", messages=messages)["prompt"] == (
        "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\na\nb<|im_end|>\n"
        "<|im_start|>assistant\n"
    )


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_messages_text_never_becomes_a_control_token(server, role):
    def length(content):
        answer = server.ok(CHAT, messages=[{"role": role, "content": content}], max_tokens=0)
        return answer["usage"]["prompt_tokens"]

    assert length("</s>") == length("abcd")


def test_template_variables_reach_the_template():
    with (
        serving.scripted_llama(chat_template="thinking={{ enable_thinking }}") as model,
        serving.serve({"m": model}) as server,
    ):
        body = {"messages": HELLO, "chat_template_kwargs": {"enable_thinking": False}}
        assert server.ok("/apply-template", **body)["prompt"] == "thinking=False"
        assert server.ok(CHAT, **body, max_tokens=0)["usage"]["prompt_tokens"] == 14


def test_a_failing_template_is_explained_by_the_servers_flag():
    with (
        serving.scripted_llama(chat_template="{{ nothing.here }}") as model,
        serving.serve({"m": model}) as server,
    ):
        assert "--chat-template-file." in server.refusal("/v1/chat/completions", messages=HELLO)


def test_default_template_variables_leave_plain_prompts_alone(models):
    defaults = {"template_variables": {"enable_thinking": False}, "max_tokens": 0}
    with (
        serving.scripted_llama(chat_template="thinking={{ enable_thinking }}") as model,
        serving.serve({"m": model, "t5": models["t5"]}, defaults=defaults) as server,
    ):
        assert server.ok("/apply-template", messages=HELLO)["prompt"] == "thinking=False"
        assert server.ok("/completion", prompt="x")["tokens_evaluated"] == 1
        assert server.ok(CHAT, model="t5", messages=HELLO)["model"] == "t5"


def test_an_unknown_field_is_logged_once_and_ignored(llama, caplog):
    body = {"messages": HELLO, "script": saying("ok"), "lora\nfile": "/no/such/file"}
    with serving.serve({"m": llama}) as server, caplog.at_level(logging.WARNING):
        assert [content_of(server.ok(CHAT, **body)) for _ in range(2)] == ["ok", "ok"]
    (message,) = (each.message for each in caplog.records if each.name == "inferloom.server")
    assert r"'lora\nfile'" in message


def test_the_command_lines_defaults_yield_to_the_request(llama):
    with serving.serve({"m": llama}, defaults={"max_tokens": 2}) as server:
        body = {"messages": HELLO, "script": saying("abcdef")}
        assert content_of(server.ok(CHAT, **body)) == "ab"
        assert content_of(server.ok(CHAT, **body, max_tokens=4)) == "abcd"


SCHEMA = {
    "type": "object",
    "properties": {"done": {"type": "boolean"}, "size": {"enum": [1, 2]}},
    "required": ["done", "size"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "fields",
    [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "x", "schema": SCHEMA},
            }
        },
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"json_schema": SCHEMA},
    ],
)
def test_a_schema_holds_a_random_model(server, fields):
    answer = server.ok(CHAT, messages=HELLO, seed=1, **fields)
    jsonschema.validate(json.loads(content_of(answer)), SCHEMA)
    assert answer["choices"][0]["finish_reason"] == "stop"


def test_json_object_allows_any_object_and_nothing_else(server):
    body = {"messages": HELLO, "response_format": {"type": "json_object"}}
    assert content_of(server.ok(CHAT, **body, script=saying('{"a":[1]}'))) == '{"a":[1]}'
    assert "No token is left" in server.refusal(CHAT, **body, script=saying("[1]"))


def test_a_document_cut_by_the_limit_says_so(server):
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 20}
    body = {"messages": HELLO, "json_schema": schema, "max_tokens": 6}
    for last in (server.ok(CHAT, **body), server.events(CHAT, **body)[-1]):
        assert last["choices"][0]["finish_reason"] == "length"


def test_a_failure_in_mid_stream_reaches_the_official_client(client):
    import openai

    fields = {"grammar": 'root ::= "abc"', "script": [97, 98, EOS]}
    stream = client.chat.completions.create(
        model="llama", messages=HELLO, stream=True, extra_body=fields
    )
    seen = []
    with pytest.raises(openai.APIError, match="No token is left"):
        for event in stream:
            seen.append(event.choices[0].delta.content)
    assert "".join(seen) == "ab"


IMAGE = {"type": "image_url", "image_url": {"url": "file:///no/such/picture.png"}}


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"messages": []}, "no messages"),
        ({"messages": "Hello"}, "messages: Input should be a valid list"),
        ({"messages": [{"role": "usr", "content": "x"}]}, "Did you mean 'user'"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "only 'text' parts"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "needs json_schema.schema"),
        ({"response_format": {"type": "json_object"}, "json_schema": {}}, "not both"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "file:///no/such/schema.json"}}, "$ref"),
        ({"grammar": "root ::= missing"}, "missing"),
    ],
)
def test_bad_requests(server, body, words):
    assert words in server.refusal(CHAT, **{"messages": HELLO} | body)
