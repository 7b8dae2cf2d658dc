import json

import pytest

import inferloom
from inferloom.errors import InferloomError, InvalidInput
from support import replies
from support.replies import QUESTION, THINKING_TEMPLATE, model_with, parts, script, tool

SCHEMA = {
    "type": "object",
    "properties": {"n": {"const": 4}},
    "required": ["n"],
    "additionalProperties": False,
}
OPENS = {"template_variables": {"opens": True}}
ASKED = {"template_variables": {"enable_thinking": True}}
CONSTRAINTS = [
    {"json_schema": SCHEMA},
    {"regex": r'\{"n": \d\}'},
    {"regex": ".*"},
    {"choices": ['{"n": 4}', "no"]},
    {"grammar": r'root ::= "{\"n\": " [0-9] "}"'},
]


@pytest.fixture(scope="module", params=[True, False], ids=["control tokens", "spelled"])
def model(request):
    with model_with(THINKING_TEMPLATE, control=request.param) as loaded:
        yield loaded


def chat(model, said, **options):
    """The answer, once its chunks are seen to join to it."""
    chunks = list(model.stream(QUESTION, script=script(model, said), **options))
    done = chunks[-1].completion
    for part in ("text", "reasoning", "content"):
        assert "".join(getattr(chunk, part) for chunk in chunks) == getattr(done, part)
    return done


def test_the_thought_comes_apart_and_the_text_keeps_everything(model):
    said = "<think>\nHm,\n\nyes.\n</think>\n\n  Four.\n"
    done = chat(model, said)

    assert parts(done) == ("Hm,\n\nyes.", "  Four.\n", [])
    assert done.text == model.tokenizer.decode(script(model, said))
    assert 0 < done.usage.reasoning_tokens < len(done.tokens) - len("  Four.\n")


@pytest.mark.parametrize("said", ["", " <thin", "\nNo <think>here</think>."])
def test_without_a_thought_the_content_is_the_text(said):
    with model_with(THINKING_TEMPLATE, control=False) as model:
        done = chat(model, said)
    assert done.content == done.text == said and not done.reasoning


def test_a_thought_that_the_prompt_opened_needs_only_its_end(model):
    assert parts(chat(model, "Hm.</think>Four.", **OPENS)) == ("Hm.", "Four.", [])
    assert parts(chat(model, "Hm. </th", **OPENS)) == ("Hm. </th", "", [])


def test_a_message_that_ends_in_the_marker_opens_no_thought():
    with model_with("{{ messages[0].content }}", control=False) as model:
        done = model.chat([{"role": "user", "content": "<think>"}], script=script(model, "Four."))
    assert done.content == "Four."


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        ("none", ("", "<think>Hm.</think>\n4")),
        ("deepseek-legacy", ("Hm.", "<think>Hm.</think>\n4")),
    ],
)
def test_the_content_can_keep_the_thought(model, form, expected):
    assert parts(chat(model, "<think>Hm.</think>\n4", reasoning_format=form))[:2] == expected


@pytest.mark.parametrize("constraint", CONSTRAINTS, ids=str)
@pytest.mark.parametrize(
    ("said", "options"),
    [("<think>", ASKED), ("<think>", {"reasoning_effort": "low"}), ("", OPENS)],
    ids=["variable", "effort", "opened"],
)
def test_a_constraint_begins_after_the_thought(model, constraint, said, options):
    done = chat(
        model,
        said + '{"n": 5}?</think>\n\n{"n": 4}',
        reasoning_format="none",
        **constraint,
        **options,
    )

    assert (done.reasoning, done.content, done.text) == ('{"n": 5}?', '{"n": 4}', '{"n": 4}')
    assert "json_schema" not in constraint or done.parsed == {"n": 4}


def test_under_a_constraint_a_model_thinks_only_if_asked_and_then_need_not(model):
    with pytest.raises(InferloomError, match="No token is left"):
        chat(model, '<think></think>{"n": 4}', json_schema=SCHEMA)
    with pytest.raises(InferloomError, match="No token is left"):
        chat(model, '<think></think>{"n": 5}', json_schema=SCHEMA, **ASKED)
    assert chat(model, '{"n": 4}', json_schema=SCHEMA, **ASKED).parsed == {"n": 4}


def test_a_grammar_that_spells_the_thoughts_end_covers_the_whole_text():
    grammar = 'root ::= [a-z]+ "</think>" [0-9]'
    with model_with(THINKING_TEMPLATE, control=False) as model:
        done = chat(model, "hm</think>4", grammar=grammar, **OPENS)
    assert (done.text, done.reasoning, done.content) == ("hm</think>4", "hm", "4")


def test_no_effort_gives_the_prompt_of_thinking_switched_off(model):
    off = model.chat_tokens(QUESTION, template_variables={"enable_thinking": False})
    assert (
        model.chat_tokens(QUESTION, reasoning_effort="none") == off != model.chat_tokens(QUESTION)
    )
    assert model.chat_tokens(QUESTION, reasoning_effort="none", **ASKED) == off
    with pytest.raises(InvalidInput, match="must be one of none, minimal, low"):
        model.chat(QUESTION, reasoning_effort="some")


def test_an_effort_that_changes_nothing_is_said_to_once(caplog):
    with model_with(replies.THINKING_TEMPLATE.replace("think>", "x>"), control=False) as model:
        for _ in range(2):
            done = model.chat(QUESTION, reasoning_effort="high", choices=["a"], temperature=0)
    assert done.text == "a" and caplog.text.count("does not think") == 1


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"seed": 1, "speculate": True}, {"beams": 2}], ids=str
)
@pytest.mark.parametrize("budget", [0, 7])
def test_a_budget_closes_the_thought(model, budget, options):
    ends = dict.fromkeys(model.tokenizer.control_tokens, False)
    done = model.chat(
        QUESTION, reasoning_budget=budget, max_tokens=40, logit_bias=ends, **OPENS, **options
    )

    closing = script(model, "</think>")[:-1]
    assert done.tokens[budget : budget + len(closing)] == closing
    assert len(done.tokens) == 40 and done.content


def test_a_budget_holds_where_the_backend_chooses_the_token(model):
    done = model.chat(QUESTION, reasoning_budget=0, max_tokens=12, temperature=0, **OPENS)
    assert done.tokens[0] == script(model, "</think>")[0] and not done.reasoning


def test_a_closing_that_the_model_began_is_only_finished():
    with model_with(THINKING_TEMPLATE, control=False) as model:
        done = model.chat(
            QUESTION, reasoning_budget=5, max_tokens=30, seed=0, wish=list(b"Hm</thunk"), **OPENS
        )
    assert done.text.startswith("Hm</think>") and done.reasoning == "Hm"


def test_a_budget_past_max_tokens_leaves_a_quarter_for_the_answer(model):
    ends = dict.fromkeys(model.tokenizer.control_tokens, False)
    done = model.chat(
        QUESTION, reasoning_budget=500, max_tokens=60, logit_bias=ends, seed=0, **OPENS
    )
    assert done.usage.reasoning_tokens == 45


@pytest.mark.parametrize("budget", [None, 3, 1000])
@pytest.mark.parametrize("max_tokens", [18, 21, 50])
def test_with_finish_json_the_answer_always_fits(model, budget, max_tokens):
    options = {
        "json_schema": SCHEMA,
        "finish_json": True,
        "max_tokens": max_tokens,
        "n": 4,
        "seed": 0,
    }
    first = model.chat(QUESTION, reasoning_budget=budget, **options, **OPENS)
    assert [json.loads(done.text) for done in (first, *first.alternatives)] == [{"n": 4}] * 4
    assert first.parsed == {"n": 4}


def test_a_call_that_a_thought_mentions_is_no_call(model):
    said = '<think>I could write <tool_call>\n{"name": "f"} here.</think>Hello.'
    said_as_text = [
        *script(model, "<think>")[:-1],
        *said[7:-14].encode(),
        *script(model, said[-14:]),
    ]
    done = model.chat(QUESTION, tools=[tool("f")], script=said_as_text)
    assert parts(done) == (said[7:-14], "Hello.", [])


@pytest.mark.reference
@pytest.mark.parametrize(
    "options", [{"reasoning_budget": 4}, {"reasoning_effort": "none"}], ids=str
)
def test_gpt_oss_is_led_from_its_thought_into_its_final_channel(options):
    with model_with(replies.GPT_OSS) as model:
        opening = script(model, "<|channel|>analysis<|message|>Hm, hm, hm")[:-1]
        done = model.chat(QUESTION, wish=opening, max_tokens=90, ignore_eos=True, seed=0, **options)
        said = model.tokenizer.decode(done.tokens, show_special=True)
        low = model.chat_text(QUESTION, reasoning_effort="low")

    thought = "Hm, " * ("reasoning_budget" in options)
    assert said.startswith(
        f"<|channel|>analysis<|message|>{thought}<|end|><|start|>assistant<|channel|>final<|message|>"
    )
    assert done.reasoning == thought and "Reasoning: low" in low


@pytest.mark.reference
def test_gpt_oss_thinks_before_a_schema_and_may_announce_a_call():
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    note = "<|channel|>commentary<|message|>One moment.<|end|><|start|>assistant"
    call = "<|channel|>commentary to=functions.f <|constrain|>json<|message|>{}<|call|>"
    with model_with(replies.GPT_OSS) as model:
        final = '<|channel|>final <|constrain|>json<|message|>{"n": 4}'
        held = chat(model, thought + final, json_schema=SCHEMA)
        called = chat(model, thought + note + call, tools=[tool("f")], reasoning_format="none")

    assert (held.reasoning, held.parsed) == ("Hm.", {"n": 4})
    assert parts(called) == ("Hm.", "One moment.", [("f", {})])


@pytest.mark.reference
def test_granites_answer_loses_its_tags():
    with model_with(replies.GRANITE3, control=False) as model:
        done = chat(model, "<think>Hm.</think><response>Four.</response>", reasoning_effort="low")
        assert "<response>" in model.chat_text(QUESTION, reasoning_effort="low")
    assert parts(done) == ("Hm.", "Four.", [])


def test_a_plugins_option_wins_over_a_core_option_of_the_same_name():
    seen = []

    class Plugin:
        @inferloom.hookimpl
        def inferloom_samplers(self):
            option = inferloom.Option(name="reasoning_budget", type=str, help="Its own.")

            def create(options, context):
                seen.append(options["reasoning_budget"])

            return [inferloom.SamplerKind(name="own", order=0, options=(option,), create=create)]

    with model_with(THINKING_TEMPLATE, plugins=[Plugin()]) as model:
        done = chat(model, "Hm.</think>4", reasoning_budget="much", **OPENS)
        model.generate("a", reasoning_budget="some", max_tokens=1)

    assert done.reasoning == "Hm." and seen == ["much", "some"]
