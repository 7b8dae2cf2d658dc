"""What real templates write is what the grammars admit and the parser reads."""

import itertools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferloom.chat import ChatTemplate
from inferloom.chat._prompter import Prompter
from inferloom.errors import InvalidInput
from inferloom.replies._parser import ReplyParser
from support import replies
from support.replies import QUESTION, model_with, parts, script, tool

pytestmark = pytest.mark.reference

FAMILIES = {
    "hermes": [
        *("Qwen-Qwen2.5-7B-Instruct", "Qwen-Qwen3-0.6B", "Qwen-QwQ-32B", "MiMo-VL", "Reka-Edge"),
        *("ibm-granite-granite-4.0", "ibm-granite-granite-4.1", "Bielik-11B-v3.0-Instruct"),
        "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use",
        "NousResearch-Hermes-3-Llama-3.1-8B-tool_use",
    ],
    "qwen-xml": [
        *("Qwen3.5-4B", "Qwen3-Coder", "LFM3", "StepFun3.5-Flash"),
        "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    ],
    "llama3": [f"meta-llama-Llama-{each}-Instruct" for each in ("3.1-8B", "3.2-3B", "3.3-70B")],
    "mistral-nemo": [replies.NEMO],
    "mistral": [
        *(replies.MINISTRAL, "Mistral-Small-3.2-24B-Instruct-2506"),
        "unsloth-mistral-Devstral-Small-2507",
    ],
    "granite3": [replies.GRANITE3],
    "gemma4": [replies.GEMMA4],
    "harmony": [replies.GPT_OSS, "llm-jp-llm-jp-4.1-8b-thinking"],
    "glm": ["GLM-4.6", "GLM-4.7-Flash", "Spark2.5", "inclusionai-ling-3.0-flash"]
    + [f"poolside-Laguna-{each}" for each in ("S-2.1", "XS-2.1", "XS.2")],
    "lfm2": ["LFM2-8B-A1B", "LFM2.5-8B-A1B", "LFM2.5-Instruct", "LFM2.5-VL"],
    "minicpm5": ["openbmb-MiniCPM5-1B"],
    "deepseek": ["deepseek-ai-DeepSeek-V3.1"],
    "deepseek-r1": [f"deepseek-ai-DeepSeek-R1-Distill-{each}" for each in ("Llama-8B", "Qwen-32B")],
}
FORMAT_OF = {name: form for form, names in FAMILIES.items() for name in names}
TAUGHT = [replies.GEMMA2, "microsoft-Phi-3.5-mini-instruct", "HuggingFaceTB-SmolLM3-3B"]
# The turn's end, where the test vocabulary has no token for it.
OTHER_ENDS = ("<sep>", "<|role_end|>", "</assistant>")

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
TOOLS = [
    tool("get"),
    tool(
        "get_all",
        ["text"],
        text=TEXT,
        digits=TEXT,
        count=NUMBER,
        share={"type": "number"},
        flag={"type": "boolean"},
        nothing={"type": ["string", "null"]},
        maybe={"anyOf": [TEXT, {"type": "null"}]},
        side={"enum": ["left", "7"]},
        items={"type": "array"},
        place={"type": "object", "properties": {"z": NUMBER, "a": TEXT}},
        free={"description": "Anything."},
    ),
]
ARGUMENTS = {
    "flag": True,
    "digits": "3",
    "text": 'It\'s <b>&é 🚀\n\n  "so" {a: [1]} \n',
    "side": "7",
    "count": -12,
    "nothing": None,
    "maybe": "no",
    "share": 0.25,
    "items": ["x y", 1.5, False, None, {"k": ["it's"]}],
    "place": {"a": "", "z": 0},
    "free": "[not json",
}
CALLS = [("get_all", ARGUMENTS), ("get", {})]


def answer(calls=(), content="", thought=""):
    listed = [
        {"id": f"abcdefgh{index}", "function": {"name": name, "arguments": arguments}}
        for index, (name, arguments) in enumerate(calls)
    ]
    return {
        "role": "assistant",
        "content": content,
        "reasoning_content": thought,
        "tool_calls": listed,
    }


def written(model, message, **options):
    """The text that the template adds to the prompt for this message."""
    prompt = model.chat_text(QUESTION, tools=TOOLS, **options)
    whole = model.chat_text(
        [*QUESTION, message], tools=TOOLS, add_generation_prompt=False, **options
    )
    question = prompt.rindex("Go.")
    opening, reply = prompt[question:], whole[whole.rindex("Go.") :]
    shared = len(
        list(
            itertools.takewhile(lambda pair: pair[0] == pair[1], zip(opening, reply, strict=False))
        )
    )
    # Where the two part inside a marker, the marker is the reply's.
    if reply.rfind("<", 0, shared) > reply.rfind(">", 0, shared):
        shared = reply.rfind("<", 0, shared)
    if "<think>" in opening[shared:]:  # the prompt opens a thought that the template leaves out
        reply = reply[:shared] + "</think>" + reply[shared:].removeprefix("<think></think>")
    for end in OTHER_ENDS:
        reply = reply[:shared] + reply[shared:].partition(end)[0]
    return reply[shared:]


def reply_of(model, **options):
    return model.prepare(QUESTION, tools=TOOLS, **options)._prepared.chat.reply


def without_last_gap(model, text):
    """Some templates put a line end between the last call and the end of the turn."""
    tokens = script(model, text)
    while model.tokenizer.token_bytes(tokens[-2]).isspace():
        del tokens[-2]
    return tokens


@pytest.mark.parametrize("control", [True, False], ids=["control tokens", "spelled"])
@pytest.mark.parametrize("name", FORMAT_OF)
def test_calls_and_thoughts_of_the_template_parse_back(name, control):
    options = {"reasoning_effort": "high"}
    with model_with(name, control=control) as model:
        form = reply_of(model).format
        calls = CALLS[: 1 if form.separator is None else 2]
        text = written(model, answer(calls, thought="Is <tool_call> due?\nYes."), **options)
        expected = ("Is <tool_call> due?\nYes." if "due?" in text else "", "", calls)
        head, due, tail = text.partition("<tool_call> due?")
        tokens = without_last_gap(model, tail if due else head)
        tokens = script(model, head)[:-1] + list(due.encode()) + tokens if due else tokens

        for choice in ("auto", "required"):
            request = model.prepare(QUESTION, tools=TOOLS, tool_choice=choice, **options)
            chunks = list(model.stream(request, script=tokens))
            done = chunks[-1].completion
            assert parts(done) == expected and done.finish_reason == "stop"
            assert "".join(chunk.reasoning for chunk in chunks) == done.reasoning
            assert [call for chunk in chunks for call in chunk.tool_calls] == done.tool_calls
            pieces = (each.arguments for c in chunks for each in c.call_deltas if not each.index)
            assert json.loads("".join(pieces)) == ARGUMENTS

    assert form.name == FORMAT_OF[name]


@pytest.mark.parametrize("name", FORMAT_OF)
def test_an_answer_of_the_template_parses_back_whether_or_not_tools_are_offered(name):
    options = {"reasoning_effort": "high"}
    with model_with(name) as model:
        text = written(model, answer(content="It is {4} < 5.", thought="Hm."), **options)
        for tools in (TOOLS, None):
            done = model.chat(
                QUESTION, tools=tools, script=without_last_gap(model, text), **options
            )
            assert (done.reasoning, done.content.strip()) == (
                "Hm." * ("Hm." in text),
                "It is {4} < 5.",
            )


STRINGS = st.lists(
    st.sampled_from([*"ab3 \n'\"<>&{}[]:=é🚀", "null", "]]", "</", "<|"]), max_size=6
).map("".join)
VALUES = st.recursive(
    STRINGS | st.integers(-99, 99) | st.sampled_from([None, True, 1.5e-7]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["k", "a b"]), inner)
    ),
    max_leaves=5,
)


@pytest.mark.parametrize("name", replies.ONE_OF_EACH_FORMAT.values())
def test_any_values_are_read_alike_however_the_text_is_cut(name):
    with model_with(name, control=False) as model:
        reply = reply_of(model, reasoning_effort="high")

        @given(STRINGS, st.lists(VALUES, max_size=3), st.data())
        def check(text, items, data):
            # MiniCPM5's template has no way to write the end of its own quoting.
            arguments = {"items": items, "text": text.replace("]]>", "")}
            message = answer([("get_all", arguments)], thought="Hm.")
            whole = written(model, message, reasoning_effort="high")
            cuts = sorted(data.draw(st.lists(st.integers(0, len(whole)), max_size=40)))
            parser = ReplyParser(reply)
            for start, stop in itertools.pairwise([0, *cuts, len(whole)]):
                parser.feed(whole[start:stop])
            parser.finish()

            assert [(each.name, each.arguments) for each in parser.calls] == [
                ("get_all", arguments)
            ]
            assert (parser.reasoning, parser.content) == ("Hm." * ("Hm." in whole), "")

        check()


AGENT = [
    {"role": "system", "content": "first-rule"},
    {"role": "developer", "content": "second-rule"},
    {"role": "user", "content": "some-context"},
    {"role": "user", "content": "the-task"},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": "a-thought",
        "tool_calls": [
            {
                "id": f"toolu_01{each}_long",
                "function": {"name": "get_all", "arguments": f'{{"text": "{each}-call"}}'},
            }
            for each in ("one", "other")
        ],
    },
    {"role": "tool", "tool_call_id": "toolu_01one_long", "content": "one-result"},
    {"role": "tool", "tool_call_id": "toolu_01other_long", "content": None},
    {"role": "user", "content": "an-interruption"},
    {"role": "assistant", "content": None, "reasoning_content": "only-a-thought"},
    {"role": "system", "content": "late-rule"},
    {"role": "user", "content": "go-on"},
    {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "get_all", "arguments": {"text": "last-call"}}}],
    },
    {"role": "tool", "content": "last-result"},
]
SAID = (
    "first-rule second-rule some-context the-task one-call other-call one-result an-interruption "
    "late-rule go-on last-call last-result get_all."
)


@pytest.mark.parametrize("name", [*FORMAT_OF, *TAUGHT])
def test_nothing_of_an_agents_conversation_is_refused_or_dropped(name):
    with model_with(name) as model:
        prompt = model.chat_text(AGENT, tools=TOOLS, tool_choice="auto")

    assert [word for word in SAID.split() if word not in prompt] == []
    assert prompt.count("one-call") == prompt.count("first-rule") == 1


def test_no_other_template_is_taken_for_a_known_format():
    others = {name for name in replies.template_files() if name not in FORMAT_OF}
    found = {}
    with model_with(None) as model:
        for name in others:
            try:
                template = ChatTemplate(replies.template(name), model.tokenizer)
            except InvalidInput:
                continue
            found[name] = Prompter(
                template, model.tokenizer, model._setup.reply_formats, print
            ).format.name

    assert len(found) > 30 and {name for name in found if found[name] != "taught"} == set()
