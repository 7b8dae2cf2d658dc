"""A chat template comes from a model file, and is trusted with nothing."""

import concurrent.futures
import itertools
import tracemalloc
import types

import pytest

from inferloom.chat import ChatTemplate
from inferloom.chat import _limits as limits
from inferloom.errors import InvalidInput
from support.tiny_models import CHAT_TEMPLATE, byte_vocabulary
from support.vocabularies import from_metadata

TOKENIZER = from_metadata(byte_vocabulary())
BIG = "{% set big = 'x' * 1000000 %}"


def render(source, content="Hi"):
    return ChatTemplate(source, TOKENIZER).render([{"role": "user", "content": content}])


@pytest.mark.parametrize(
    "statement", ["include '%s'", "import '%s' as m", "from '%s' import m", "extends '%s'"]
)
def test_template_reads_no_file(statement, tmp_path):
    (tmp_path / "other.jinja").write_text("text")

    with pytest.raises(InvalidInput, match="may not read other files"):
        render("{% " + statement % (tmp_path / "other.jinja").as_posix() + " %}")


@pytest.mark.parametrize(
    "expression",
    [
        "''.__class__.__mro__",
        "raise_exception.__globals__.keys()",
        "namespace.__init__.__globals__",
        "'{0.__class__}'.format(messages)",
        "'{m.__class__}'.format_map({'m': messages})",
        "(messages | map(attribute='__class__') | first).__mro__",
        "(messages | select).gi_frame.f_globals",
        "messages.append(1)",
        "lipsum(1)",
    ],
)
def test_template_reaches_nothing_of_python(expression):
    with pytest.raises(InvalidInput, match="chat template"):
        render(f"{{{{ {expression} }}}}")


@pytest.mark.parametrize(
    "source",
    [
        "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}",
        "{% set r = range(99999) %}{% for a in r %}{% for b in r if 0 %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{{ range(99999) | select('in', range(99999) | list) | list | length }}",
        "{{ range(99999) | sort(attribute='real.' * 50000 + 'real') }}",
    ],
)
def test_template_cannot_run_for_ever(source, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SECONDS", 0.1)

    with pytest.raises(InvalidInput, match=r"ran for more than 0\.1 seconds"):
        render(source)


@pytest.mark.parametrize(
    "expression", ["messages" + " == messages" * 200, "dict(messages[0].content.split())"]
)
def test_the_clock_is_read_within_one_long_expression(expression, monkeypatch):
    clock = types.SimpleNamespace(thread_time=itertools.count().__next__)
    monkeypatch.setattr(limits, "time", clock)
    monkeypatch.setattr(limits, "MAX_SECONDS", 100)
    assert render("{{ messages == messages }}") == "True"

    with pytest.raises(InvalidInput, match="ran for more than"):
        render(f"{{{{ {expression} }}}}", "ab " * 200)


def doubling(start, step):
    return (
        f"{{% set n = namespace(x={start}) %}}"
        f"{{% for i in range(40) %}}{{% set n.x = {step} %}}{{% endfor %}}{{{{ n.x }}}}"
    )


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'x' * 300000000 }}",
        "{{ 30000000 * [1] }}",
        "{{ 9 ** (9 ** 7) }}",
        "{{ '%300000000d' % 1 }}",
        "{{ '%*d' | format(300000000, 1) }}",
        "{{ '{:300000000}'.format(1) }}",
        "{{ '{:{}}'.format(1, 300000000) }}",
        "{{ '%300000000d' is odd }}",
        "{{ 'x'.ljust(300000000) }}",
        "{{ 'x' | center(300000000) }}",
        "{{ 'x\ny' | indent(300000000) }}",
        "{{ [1] | tojson(indent=300000000) }}",
        "{{ range(300000000) | list }}",
        "{{ strftime_now('%999c' * 300000) }}",
        BIG + "{{ ('{0}' * 300).format(big) }}",
        BIG + "{{ big.replace('x', 'y' * 300) }}",
        BIG + "{{ big | replace('', new='y' * 300) }}",
        BIG + "{{ range(300) | join(big) }}",
        BIG + "{{ range(300) | list | tojson(separators=(big, big)) }}",
        BIG + "{{ big | list }}",
        BIG + "{{ range(300) | groupby('x', default=big) | length }}",
        BIG + "{{ ([{'x': big}.items().mapping] * 300) | string }}",
        BIG + "{{ big.strip('y' * 1000000 + 'x') }}",
        BIG + "{% for i in range(300) %}{{ big }}{% endfor %}",
        "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
        doubling("'x'", "n.x + n.x"),
        doubling("'x'", "n.x ~ n.x"),
        doubling("1", "[n.x, n.x]"),
        doubling("1", "{'a': n.x, 'b': n.x}"),
        doubling("1", "dict(a=n.x, b=n.x)"),
        doubling("3", "n.x * n.x"),
    ],
)
def test_template_cannot_allocate_without_bound(source):
    render("{{ 1 }}")  # so that importing Jinja is not counted
    tracemalloc.start()
    try:
        with pytest.raises(InvalidInput, match="chat template"):
            render(source)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 50e6


def test_values_that_are_each_small_enough_are_limited_in_all():
    hoard = "{% for i in range(999) %}{% set n.x = namespace(x=n.x, y=big[1:]) %}{% endfor %}"

    with pytest.raises(InvalidInput, match="characters in all"):
        render("{% set n = namespace() %}{% set big = messages[0].content %}" + hoard, "x" * 10**6)


def test_keys_to_sort_by_count_towards_that_limit():
    with pytest.raises(InvalidInput, match="characters in all"):
        render(BIG + "{{ ([namespace(x=big)] * 300) | sort(attribute='x') | length }}")


def test_long_conversation_is_within_the_limits():
    roles = ["user", "assistant"] * 500
    turns = [(role, f"{n} <|im_end|> " + "word " * 200) for n, role in enumerate(roles)]
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = "".join(f"<|im_start|>{role}\n{content}<|im_end|>\n" for role, content in turns)
    expected += "<|im_start|>assistant\n"
    (end,) = TOKENIZER.encode("<|im_end|>", add_special=False, parse_special=True)
    template = ChatTemplate(CHAT_TEMPLATE, TOKENIZER)

    # As lists of lines, since pytest would take minutes to show how two such texts differ.
    assert template.render(messages).split("\n") == expected.split("\n")
    assert template.encode(messages).count(end) == len(turns)  # the messages' own stay text


def test_threads_share_one_template():
    template = ChatTemplate(CHAT_TEMPLATE, TOKENIZER)
    chats = [[{"role": "user", "content": f"{number} </s>"}] * 20 for number in range(40)]

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(template.encode, chats)) == list(map(template.encode, chats))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "is Jinja source"),
        ("x" * 200_000, "limit is 131,072"),
        ("{{a.b.c.d.e.f.g.h.i.j}}" * 3300, "over 32,768 parts"),
        ("{{ [" + "a,1," * 17_000 + "] }}{% never parsed %}", "over 32,768 parts"),
        ("".join(f"{{{{ v{number} }}}}" for number in range(513)), "over 512 names"),
        ("{% block a scoped %}{% endblock %}", "may not be scoped"),
        ("{{ range(9) - {}.keys() }}", "makes a set"),
        ("a\n{% if %}", "cannot be compiled at line 2.*chat_template="),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "cannot be compiled"),
        ("{{ raise_exception('Roles must alternate') }}", "refuses.*: Roles must alternate"),
        ("{{ messages[0].content + 1 }}", "failed on these messages.*TypeError"),
    ],
    ids=lambda value: value[:20],
)
def test_faulty_template_is_explained(source, message):
    with pytest.raises(InvalidInput, match=message):
        render(source)
