"""Conversations as clients send them, and prompts as they write them."""

import pytest

import inferloom
from inferloom.errors import InvalidInput
from support import llama_cpp, replies
from support.replies import QUESTION, THINKING_TEMPLATE, model_with, parts, script, tool
from support.tiny_models import TURN_START

SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {
    "id": "call_0123456789",
    "type": "function",
    "function": {"name": "f", "arguments": '{"a": "<|tool_call|>"}'},
}
CALLED = [
    *QUESTION,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "4"},
]


@pytest.fixture(scope="module")
def model():
    with model_with(THINKING_TEMPLATE, control=False) as loaded:
        yield loaded


def phi_3s_template():
    return inferloom.load_tokenizer(
        llama_cpp.source() / "models/ggml-vocab-phi-3.gguf"
    ).chat_template


@pytest.mark.reference
@pytest.mark.parametrize("name", ["gemma", "phi"])
def test_without_a_system_role_the_message_opens_the_first_user_turn(name):
    source = replies.GEMMA2 if name == "gemma" else phi_3s_template()
    with model_with(source) as model:
        expected = model.chat_text([{"role": "user", "content": "Be brief.\n\nGo."}])
        for role in ("system", "developer"):
            assert model.chat_text([SYSTEM | {"role": role}, *QUESTION]) == expected


@pytest.mark.reference
def test_a_late_system_message_leaves_the_prompt_before_it_alone():
    turn = [SYSTEM, *QUESTION, {"role": "assistant", "content": "Done."}]
    with model_with(replies.QWEN35) as model:
        late = model.chat_text([*turn, {"role": "developer", "content": "Now this."}, *QUESTION])
        assert late == model.chat_text([*turn, {"role": "user", "content": "Now this.\n\nGo."}])


@pytest.mark.reference
def test_a_foreign_id_becomes_one_that_mistral_takes_in_the_call_and_in_its_result():
    with model_with(replies.NEMO) as model:
        prompt = model.chat_text(CALLED)
    short = prompt.partition('"id": "')[2][:10]
    assert short[:9].isalnum() and f'"call_id": "{short}' in prompt


@pytest.mark.reference
def test_a_template_without_calls_gets_them_in_its_familys_format_with_control_tokens():
    with model_with(replies.GRANITE3) as model:
        (marker,) = script(model, "<|tool_call|>")[:-1]
        prompt, tokens = model.chat_text(CALLED), model.chat_tokens(CALLED)
    assert '<|tool_call|>[{"name": "f", "arguments": {"a": "<|tool_call|>"}}]' in prompt
    assert tokens.count(marker) == 1  # the argument stays text


@pytest.mark.reference
def test_a_template_that_fails_on_a_schema_is_told_of_the_tools_in_words(caplog):
    with model_with("NousResearch-Hermes-3-Llama-3.1-8B-tool_use") as model:
        prompt = model.chat_text(QUESTION, tools=[tool("f", a={"type": ["string", "null"]})])
    assert '"null"' in prompt and "fails on the schema of a tool" in caplog.text


@pytest.mark.reference
@pytest.mark.parametrize("name", [replies.QWEN35, replies.GPT_OSS, replies.GEMMA4, replies.NEMO])
def test_a_last_message_is_continued(name):
    messages = [SYSTEM, *QUESTION, {"role": "assistant", "content": "My choice is "}]
    with model_with(name) as model:
        prompt = model.chat_text(messages, continue_final_message=True)
        done = model.chat(messages, continue_final_message=True, script=script(model, "B."))
    assert prompt.endswith("My choice is ") and "Be brief." in prompt
    assert parts(done) == ("", "B.", [])


@pytest.mark.parametrize(
    "last", [{"reasoning_content": "First,"}, {"content": "<think>First,"}], ids=str
)
def test_a_thought_is_continued(model, last):
    messages = [*QUESTION, {"role": "assistant"} | last]
    assert model.chat_text(messages, continue_final_message=True).endswith("<think>First,")
    done = model.chat(messages, continue_final_message=True, script=script(model, " so.</think>B"))
    assert parts(done) == (" so.", "B", [])


def test_only_an_answer_is_continued(model):
    for messages in (QUESTION, CALLED[:2]):
        with pytest.raises(InvalidInput, match="needs a last message from the assistant"):
            model.chat(messages, continue_final_message=True)
    with pytest.raises(InvalidInput, match="reasoning_effort needs messages"):
        model.generate("a", reasoning_effort="low")


def test_a_request_takes_a_budget_but_no_effort(model):
    request = model.prepare(QUESTION, template_variables={"opens": True})
    assert not model.chat(request, reasoning_budget=0, max_tokens=12).reasoning
    with pytest.raises(InvalidInput, match="prompt is fixed"):
        model.chat(request, reasoning_effort="none")


def test_a_model_without_a_template_chats_in_chatml_with_one_notice(caplog):
    with model_with(None) as model:
        prompts = [model.chat_text(QUESTION) for _ in range(2)]
        done = model.chat(QUESTION, script=list(b"Hi<|im_end|>more"))
        assert model.chat_template is None
    assert prompts[0] == "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n"
    assert done.text == "Hi" and caplog.text.count("laid out as ChatML") == 1


@pytest.mark.parametrize("stop", ["<|im_start|>", "i<|im_start|>us"])
def test_a_control_token_can_be_a_stop_or_part_of_one(model, stop):
    said = [*b"Hi", TURN_START, *b"user", *script(model, "")]
    done = model.generate("a", script=said, stop=[stop])
    assert (done.text, done.stop_string) == ("Hi".removesuffix(stop[0]), stop)
    assert model.generate("a", script=said, stop=["<|im_start|>x"]).text == "Hiuser"


def test_a_prompt_that_spells_a_control_token_gets_one_warning(caplog):
    with model_with(None) as model:
        for prompt, options in [("a < b", {}), ("<|im_start|>", {"parse_special": False})]:
            model.generate(prompt, max_tokens=1, **options)
        assert not caplog.records
        model.generate(["<|im_start|>user"] * 2, max_tokens=1)
    assert caplog.text.count("parse_special=True") == 1
