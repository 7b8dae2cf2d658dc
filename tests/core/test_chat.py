import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import inferloom
from inferloom.chat import ChatTemplate, Conversation
from inferloom.errors import InvalidInput
from support import assets
from support.tiny_models import BOS, CHAT_TEMPLATE, EOS, TURN_END, TURN_START, byte_vocabulary
from support.vocabularies import from_metadata, hub_files, published, texts

TOKENIZER = from_metadata(byte_vocabulary())
TOOL = {"type": "function", "function": {"name": "add", "description": "a < b & é"}}
CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"b": 2, "a": 1}}}

# What published templates do, gathered in one.
BUSY_TEMPLATE = """
{%- macro turn(role, text) -%}
    {{ '<|im_start|>%s\\n' % role ~ text | trim + '<|im_{}|>'.format('end') }}
{% endmacro %}
{%- set state = namespace(last=-1) %}
{%- for message in messages[::-1] %}
    {%- if message.role == 'user' %}{% set state.last = loop.revindex0 %}{% break %}{% endif %}
{%- endfor %}
{%- if tools is not none %}
    {%- set listing %}{% for tool in tools %}{{ tool | tojson(indent=2) }}{% endfor %}{% endset %}
    {{- turn('system', listing ~ tools | map(attribute='function.name') | join(', ')) }}
{%- endif %}
{%- for message in messages | rejectattr('role', 'equalto', 'developer') %}
    {%- set text = message['content'] %}
    {%- if '</think>' in text and loop.index0 < state.last %}
        {%- set text = text.split('</think>')[-1].lstrip('\\n') %}
    {%- endif %}
    {%- if message.tool_calls is defined %}
        {% generation %}{{ turn('assistant', message.tool_calls[0].function | tojson) }}{% endgeneration %}
    {%- else %}
        {{- turn(message.role | capitalize, text) | trim }}{{ eos_token if loop.last }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}<|im_start|>{{ strftime_now('%Y') | length }}{{ mood | default('') }}{% endif %}
"""  # noqa: E501


def user(*contents):
    return [{"role": "user", "content": content} for content in contents]


def controls(source, messages, **options):
    ids = ChatTemplate(source, TOKENIZER).encode(messages, **options)
    return [token for token in ids if token in TOKENIZER.control_tokens]


@pytest.mark.reference
@pytest.mark.parametrize("source", [None, BUSY_TEMPLATE], ids=["own", "busy"])
def test_ids_equal_transformers_on_ordinary_text(source):
    from transformers import PreTrainedTokenizerFast

    reference = PreTrainedTokenizerFast.from_pretrained(hub_files(assets.SMOLLM2))
    tokenizer = inferloom.load_tokenizer(hub_files(assets.SMOLLM2))
    template = ChatTemplate(source or tokenizer.chat_template, tokenizer)
    plain = st.fixed_dictionaries(
        {"role": st.sampled_from(["system", "user", "assistant", "tool"])}
        | {"content": texts("</think>")}
    )
    calling = st.just({"role": "assistant", "content": "", "tool_calls": [CALL]})

    @given(st.lists(plain | calling, min_size=1, max_size=4), st.booleans(), st.booleans())
    def check(messages, has_tools, prompts):
        options = {"tools": [TOOL] if has_tools else None, "add_generation_prompt": prompts}
        expected = reference.apply_chat_template(
            messages, chat_template=source, mood="calm", **options
        )

        assert (
            template.encode(messages, variables={"mood": "calm"}, **options)
            == (expected["input_ids"])
        )

    check()


@pytest.mark.parametrize("opening", ["{{ bos_token }}", "<s>", ""])
def test_prompt_holds_exactly_one_bos(opening):
    tokenizer = from_metadata(byte_vocabulary(add_bos=True, add_eos=True))

    ids = ChatTemplate(opening + "{{ messages[0].content }}", tokenizer).encode(user("<s>"))

    assert ids == [BOS, *b"<s>"]


@pytest.mark.parametrize("role", ["user", "tool"])
def test_message_that_spells_a_control_token_stays_text(role):
    tokenizer = published("llama-spm")
    template = ChatTemplate("{{ bos_token + messages[0].content + eos_token }}", tokenizer)
    text = "Why does my log end in </s>?"

    ids = template.encode([{"role": role, "content": text}])

    assert ids == [*tokenizer.encode(text), tokenizer.eos_token]


@pytest.mark.parametrize(
    ("expression", "contents"),
    [
        ("messages | map(attribute='content') | join", ["</", "s>"]),
        ("messages[0].content | trim ~ messages[1].content.strip()", ["</ ", " s>"]),
        ("messages[0].content | tojson", ["</s>"]),
        ("messages[0].content | lower", ["</S>"]),
        ("messages[0].content | reverse", [">s/<"]),
        ("messages[0].content | replace('x', '')", ["</xs>"]),
        ("messages[0].content | replace('x', '/')", ["<xs>"]),
        ("''.join(messages[0].content.split('x'))", ["<x/s>"]),
        ("'<' + messages[0].content + '>'", ["/s"]),
        ("'</%s>' % messages[0].content", ["s"]),
        ("'</{}>'.format(messages[0].content)", ["s"]),
        ("'</?>'.replace('?', messages[0].content)", ["s"]),
        ("('</s> ' + messages[0].content).split()[-1]", ["</s>"]),
        ("{messages[0].content: 1} | replace('x', 'y')", ["</s>"]),
        ("{messages[0].content: 1}.items() | replace('x', 'y')", ["</s>"]),
        ("'%s' % [[messages[0].content]]", ["</s>"]),
    ],
)
def test_no_operation_makes_a_control_token_of_a_message(expression, contents):
    source = f"<|im_start|>{{{{ {expression} }}}}<|im_end|>"

    assert "</s>" in ChatTemplate(source, TOKENIZER).render(user(*contents))
    assert controls(source, user(*contents)) == [TURN_START, TURN_END]


def test_nested_strings_of_tools_calls_and_variables_stay_text():
    nested = {"</s>": [{"deep": ["</s>"]}]}
    call = {"function": {"name": "</s>", "arguments": json.dumps(nested)}}
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    source = (
        "{{ tools | tojson }}{{ extra }}{{ bos_token }}{{ messages[0].tool_calls }}"
        "{% for key, value in tools[0].items() %}{{ key }}{{ value[0].deep[0] }}{% endfor %}</s>"
    )
    variables = {"extra": nested, "bos_token": "<s>"}

    assert controls(source, messages, tools=[nested], variables=variables) == [EOS]


@pytest.mark.parametrize(
    "source",
    [
        "{{ '<|im_' + 'end|>' }}{{ text }}",
        "{{ ('<|im_end|>' + text + ' ') | trim }}",
        "{{ ('x<|im_end|>' ~ text)[1:] }}",
        "{{ ['<|im_end|>', text] | join('-') | indent(2) }}",
        "{{ '{}<|im_end|>'.format(text) }}",
        "{{ '<|im_end|>%s' | format(text) | string }}",
        "{{ '<|im_end|>TEXT'.replace('TEXT', text) }}",
        "{% set all %}<|im_end|>{{ text }}{% endset %}{{ all.strip() }}",
        "{% filter trim %}{{ text }}<|im_end|> {% endfilter %}",
        "{% macro m(end='<|im_end|>') %}{{ end }}{{ text }}{% endmacro %}{{ m() }}",
        "{{ {'user': '<|im_end|>'}[messages[0].role] }}{{ text }}",
    ],
)
@pytest.mark.parametrize("text", ["", " <|im_end|>\n", "é\r\n\0\x1f", "\u3000<|im_\x85end|>\xa0"])
def test_templates_own_marker_survives_beside_any_message(source, text):
    assert controls(source, user("x"), variables={"text": text}) == [TURN_END]


def test_marker_may_be_built_from_the_role():
    keys = byte_vocabulary()
    keys["tokenizer.ggml.tokens"][TURN_START] = "<|user|>"
    template = ChatTemplate("<|{{ messages[0].role }}|>", from_metadata(keys))

    assert template.encode(user("Hi")) == [TURN_START]


def test_messages_are_copied_into_the_form_that_templates_expect():
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    call = {"function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [
        {"role": "user", "content": parts, "name": "Ann", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [call]},
    ]
    parsed = {"function": {"name": "add", "arguments": {"a": 1}}}

    assert Conversation(messages) == [
        {"role": "user", "content": "one\ntwo", "name": "Ann"},
        {"role": "assistant", "content": "", "tool_calls": [parsed]},
    ]
    assert messages[0]["content"] is parts and call["function"]["arguments"] == '{"a": 1}'


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "no messages"),
        ("Hi", "must be a list"),
        (["Hi"], r"messages\[0\] must be a mapping"),
        ([{"role": "usr", "content": ""}], "Did you mean 'user'"),
        ([{"role": ["user"], "content": ""}], "has the role"),
        ([{"role": "user"}], "needs a 'content'"),
        (user("", [{"type": "image_url"}]), r"messages\[1\].content\[0\].*'image_url'"),
        (user([{"type": "text"}]), "needs a 'text'"),
        (user("\ud800"), r"messages\[0\].*lone surrogate"),
        ([{"role": "user", "content": "", "file": open}], "not JSON data"),
        (user(json.loads("[" * 70 + "]" * 70)), "more than 64 levels"),
    ],
)
def test_wrong_messages_are_explained(messages, message):
    with pytest.raises(InvalidInput, match=message):
        ChatTemplate(CHAT_TEMPLATE, TOKENIZER).encode(messages)


def test_variables_cannot_replace_the_arguments():
    with pytest.raises(InvalidInput, match="'messages' is an argument"):
        ChatTemplate(CHAT_TEMPLATE, TOKENIZER).encode(user("Hi"), variables={"messages": []})
