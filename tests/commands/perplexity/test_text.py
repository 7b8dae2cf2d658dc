import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import inferloom
from inferloom.errors import InvalidInput
from inferloom_perplexity import _text, perplexity
from inferloom_perplexity._protocol import Chunks, Method
from support import assets, cli, vocabularies

VOCABULARIES = ["llama-spm", "gpt-2", "starcoder", "deepseek-coder", "llama3"]


def in_blocks(text, tokenizer):
    return list(_text.encode_in_blocks(io.StringIO(text).read, tokenizer, "the text"))


def at_once(text, tokenizer):
    return [*tokenizer.prefix_tokens, *tokenizer.encode(text.removesuffix("\n"), add_special=False)]


@pytest.mark.parametrize("name", VOCABULARIES)
@settings(max_examples=20)
@given(
    parts=st.lists(
        vocabularies.texts("q" * 150, " " * 150, "\n" * 70, "7" * 100, "=-" * 60, "<s>"),
        min_size=8,
        max_size=30,
    )
)
def test_blocks_give_the_ids_of_the_whole_text(name, parts):
    tokenizer = vocabularies.published(name)
    text = " a few plain words, so that there are some cuts ".join(parts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_text, "BLOCK_CHARACTERS", 90)
        patch.setattr(_text, "MARGIN_CHARACTERS", 24)
        blocks = in_blocks(text, tokenizer)

    assert len(blocks) > 2
    assert [token for block in blocks for token in block] == at_once(text, tokenizer)


def test_wikitext_cuts_into_the_655_chunks_of_the_published_tables():
    path = assets.shared_data("wiki.test.raw")
    tokenizer = vocabularies.published("llama-spm")

    with _text.opened(path) as reader, _text.tokenized(reader, tokenizer) as text:
        chunks = Chunks(text, tokenizer, Method.checked(512, None, None, None, False, None))
        assert chunks.total == 655
        assert text.ids(0, text.count) == at_once(path.read_text("utf-8"), tokenizer)


class Shouting(inferloom.Tokenizer):
    """An exclamation mark changes every token before it, however far away."""

    def __len__(self):
        return 256

    def encode_continuation(self, text):
        return list((text.upper() if "!" in text else text).encode())

    def token_bytes(self, token, *, show_special=False):
        return bytes([token])


def test_a_tokenizer_that_cannot_work_in_blocks_is_found_out():
    with pytest.raises(inferloom.InferloomError, match="cannot be tokenized in blocks"):
        in_blocks("la " * 30_000 + "!", Shouting())


def test_a_text_in_which_no_word_ends_has_a_limit():
    with pytest.raises(InvalidInput, match="4,194,304 characters in which no word ends"):
        in_blocks("q" * 9_000_000, Shouting())


@pytest.mark.parametrize(
    ("encoding", "line_end", "normalized"),
    [
        ("utf-8-sig", "\n", ["byte order mark"]),
        ("utf-8", "\r\n", ["CRLF line ends"]),
        ("utf-16", "\r\n", ["UTF-16", "CRLF line ends"]),
        ("utf-16-be", "\n", ["UTF-16-BE"]),
    ],
)
def test_the_way_a_text_is_saved_changes_only_the_note(
    tiny, saved, story, encoding, line_end, normalized
):
    text = f"{story[:200]} Größe 鰻 🚀\n{story[200:400]}\n"
    data = text.replace("\n", line_end).encode(encoding)
    arguments = ("perplexity", "-m", tiny.llama, "-c", 32, "-t", 1)

    (plain,) = cli.run(*arguments, "-f", saved(text), "--json").records
    (other,) = cli.run(*arguments, "-f", saved(data), "--json").records

    assert plain["normalized"] == []
    assert other == plain | {"normalized": normalized}
    assert cli.run(*arguments, "-f", "-", stdin=data).out.endswith(", ".join(normalized) + "\n")


def test_one_last_newline_is_dropped_and_nothing_is_special(tiny, api):
    report = perplexity(api(tiny.llama), "<s>a\\nb</s>\n\n", context=4)

    assert report.text_tokens == len("<s>a\\nb</s>\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"a" * 63, "it has 63 tokens, and the protocol 'llama.cpp' needs 64 at a context of 32"),
        (b"GGUF" + b"a" * 100 + b"\0" * 100, "is not a text file"),
        (b"\x89PNG\r\n" * 50, "is not UTF-8 or UTF-16 text"),
    ],
)
def test_an_unusable_text_gets_a_clear_error(tiny, saved, content, message):
    assert message in cli.refusal("perplexity", "-m", tiny.llama, "-f", saved(content), "-c", 32)


def test_a_missing_text_is_reported_before_the_model_is_looked_for(tmp_path):
    error = cli.refusal("perplexity", "-m", tmp_path / "no.gguf", "-f", tmp_path / "no.txt")

    assert "no.txt: No such file" in error


def test_a_path_is_not_mistaken_for_the_text(tiny, api, story_file):
    with pytest.raises(InvalidInput, match=r"give Path\("):
        perplexity(api(tiny.llama), str(story_file), context=4)
