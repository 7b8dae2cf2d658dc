"""Shortcuts for long texts give the ids of tokenizing all at once. Their sizes are made small."""

import contextlib
import functools
import math
from unittest import mock

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

import inferloom
from inferloom.errors import ContextOverflow, InvalidInput, ModelFileError
from inferloom.tokenizer import _length, refuse_far_too_long
from inferloom_bpe import _merges
from inferloom_sentencepiece import _repeats
from inferloom_tokenizer_kit import MAX_TOKENS, _chunking
from support import assets
from support.vocabularies import (
    ROBERTA,
    XLM_ROBERTA,
    from_metadata,
    hub_files,
    published,
    texts,
)

PUBLISHED = ["llama3", "llama4", "llama-spm", "deepseek-coder", "bert-bge"]
FOLDERS = [assets.SMOLLM2, assets.MINILM, assets.T5_SMALL, ROBERTA, XLM_ROBERTA]
KINDS = [*PUBLISHED, *FOLDERS, "t5.gguf"]

MARKERS = ["<mask>", "</s>", "[SEP]", "<|im_end|>"]
UNITS = [
    *" \n\t\xa0.-=0aqAщ我\0\x04\u0301\u0323\u200b🚀ﬁ",
    *("\r\n", " \n", "ab", "ha", "e\u0301", "\u1100\u1161", "tea ", "亚洲AV"),
]
runs = st.builds(str.__mul__, st.sampled_from(UNITS), st.integers(1, 40) | st.integers(100, 900))
words = st.text("abeinrst", min_size=50, max_size=300)
long_texts = st.lists(runs | words | texts(*MARKERS), min_size=1, max_size=8).map("".join)


@functools.cache
def tokenizer_of(kind):
    if kind == "t5.gguf":
        return from_metadata(tokenizer_of(assets.T5_SMALL).gguf_metadata())
    return published(kind) if kind in PUBLISHED else inferloom.load_tokenizer(hub_files(kind))


@contextlib.contextmanager
def chunks_of(size):
    with (
        mock.patch.object(_chunking, "CHUNK_CHARACTERS", size),
        mock.patch.object(_chunking, "BLOCK_CHARACTERS", size),
        mock.patch.object(_merges, "_CHUNK_SYMBOLS", size),
        mock.patch.object(_repeats, "KEPT_CHARACTERS", 32 * size),
    ):
        yield


def at_once(tokenizer, text, **options):
    with chunks_of(math.inf):
        return tokenizer.encode(text, **options)


@contextlib.contextmanager
def small_windows(tokenizer):
    # WordPiece turns up to 100 tokens into one unknown token when their word goes on.
    doubt = 101 if type(tokenizer).__name__ == "WordPieceTokenizer" else 16
    with (
        mock.patch.object(tokenizer, "tokens_in_doubt", doubt),
        mock.patch.object(_length, "_CHARACTERS_PER_TOKEN", 1),
        mock.patch.object(_length, "_CHARACTERS_AHEAD", 16),
    ):
        yield


@contextlib.contextmanager
def counting(tokenizer):
    """Collects the length of each text that the tokenizer is given."""
    lengths = []

    def encode(text, is_control, encode=tokenizer.encode_marked):
        lengths.append(len(text))
        return encode(text, is_control)

    with mock.patch.object(tokenizer, "encode_marked", encode):
        yield lengths


def check_start(tokenizer, text, count, **options):
    whole = at_once(tokenizer, text, **options)
    with small_windows(tokenizer):
        assert tokenizer.encode_start(text, count, **options) == whole[:count]
        refuse_far_too_long(tokenizer, text, len(whole), **options)


@pytest.mark.parametrize("kind", KINDS)
@seed(1)
@given(text=long_texts, size=st.integers(8, 40))
def test_chunks_give_the_ids_of_the_whole(kind, text, size):
    tokenizer = tokenizer_of(kind)
    expected = at_once(tokenizer, text)

    with chunks_of(size):
        assert tokenizer.encode(text) == expected


@pytest.mark.parametrize("kind", KINDS)
@seed(2)
@given(text=long_texts, count=st.integers(0, 60), parse_special=st.booleans())
def test_start_is_that_of_the_whole_and_what_fits_is_not_refused(kind, text, count, parse_special):
    check_start(tokenizer_of(kind), text, count, parse_special=parse_special)


@pytest.mark.parametrize("kind", [assets.T5_SMALL, XLM_ROBERTA])
@seed(3)
@settings(max_examples=150)
@given(
    unit=st.sampled_from(".-=0a_*!") | st.text("ahn0.-щ我", min_size=1, max_size=5),
    length=st.integers(1500, 4000),
    ends=st.tuples(*[st.text("ahn0.-我", max_size=9)] * 2),
)
def test_unigram_leaves_out_cycles_without_changing_an_id(kind, unit, length, ends):
    tokenizer, text = tokenizer_of(kind), (unit * length)[:length].join(ends)
    expected = at_once(tokenizer, text)

    with chunks_of(16):
        assert tokenizer.encode(text) == expected


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (ROBERTA, "a" + " " * 3000 + "\t" * 3000 + "<mask>"),
        ("llama3", "a\n" + " " * 30_000 + "\n"),
        ("llama4", "亚洲AV" + "Q" * 3000 + "a"),
        *(
            (kind, character * length)
            for kind in (assets.T5_SMALL, "t5.gguf")
            for character in ".-0"
            for length in range(20_000, 20_003)
        ),
    ],
    ids=lambda value: f"{value[:20]}-{len(value)}",
)
def test_an_end_that_changes_the_start_is_seen(kind, text):
    check_start(tokenizer_of(kind), text, 5, parse_special=True)


def test_accents_that_are_sorted_to_the_front_are_seen():
    metadata = published("gpt-2").gguf_metadata() | {"tokenizer.ggml.normalizer.nfc": True}

    check_start(from_metadata(metadata), "q" + "\u0301" * 3000 + "\u0323" * 3000, 5)


@functools.cache
def huge(shape):
    prose = assets.shared_data("wiki.test.raw").read_text(encoding="utf-8")[:100_000]
    word = "".join(filter(str.isalpha, prose))
    units = {"spaces": " ", "lines": "\r\n", "dots": ".", "laughter": "ha", "chinese": "我想要茶水"}
    return {"prose": prose, "word": word}.get(shape, units.get(shape, "") * 100_000) * 30


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        *((kind, "prose") for kind in (assets.MINILM, assets.T5_SMALL, assets.SMOLLM2)),
        *((kind, "word") for kind in (assets.T5_SMALL, assets.SMOLLM2, "llama-spm")),
        *((kind, "spaces") for kind in (assets.SMOLLM2, "llama-spm")),
    ],
)
def test_little_of_a_huge_text_is_tokenized(kind, shape):
    tokenizer, text = tokenizer_of(kind), huge(shape)

    with counting(tokenizer) as lengths:
        assert len(tokenizer.encode_start(text, 256)) == 256
        with pytest.raises(ContextOverflow, match="exceed the context of 256"):
            refuse_far_too_long(tokenizer, text, 256)

    assert sum(lengths) < len(text) / 8


@pytest.mark.parametrize(
    ("kind", "shape"),
    [
        *((assets.MINILM, shape) for shape in ("word", "lines")),
        *((assets.T5_SMALL, shape) for shape in ("dots", "laughter", "chinese")),
        *((kind, "spaces") for kind in (assets.MINILM, assets.T5_SMALL, assets.SMOLLM2)),
    ],
)
def test_the_library_sees_little_of_a_text_that_is_read_to_its_end(kind, shape):
    tokenizer = tokenizer_of(kind)
    stages = {
        name: mock.Mock(wraps=stage)
        for name, stage in vars(tokenizer).items()
        if name in ("_normalizer", "_pre_tokenizer", "_model")
    }
    with mock.patch.multiple(tokenizer, **stages):
        tokenizer.encode(huge(shape))

    lengths = [len(call.args[0]) for stage in stages.values() for call in stage.method_calls]
    assert 0 < max(lengths) < 20_000


def test_text_after_a_huge_gap_is_not_all_tokenized():
    tokenizer, text = tokenizer_of(assets.MINILM), huge("spaces") + huge("prose") * 2

    with counting(tokenizer) as lengths:
        assert tokenizer.encode_start(text, 9) == tokenizer.encode(huge("prose")[:999])[:9]

    assert max(lengths) < len(huge("spaces")) + 50_000


def test_an_outside_tokenizer_gets_it_for_nothing(byt5):
    with counting(byt5) as lengths:
        assert byt5.encode_start(huge("spaces"), 3) == [35, 35, 35]

    assert sum(lengths) < len(huge("spaces")) / 8


@pytest.mark.parametrize(
    ("text", "count", "message"),
    [
        ("tea " * 50_000 + "\ud800", 1, "lone surrogate, U.D800, at index 200000"),
        ("tea", -1, "count must be"),
        ("tea", 1.5, "count must be"),
    ],
    ids=["surrogate", "negative", "fraction"],
)
def test_bad_input_is_refused(text, count, message):
    with pytest.raises(InvalidInput, match=message):
        published("gpt-2").encode_start(text, count)


def test_too_many_lines_are_refused_before_they_are_split(tmp_path):
    (tmp_path / "vocab.txt").write_text("a\n" * (MAX_TOKENS + 1))

    with pytest.raises(ModelFileError, match="more tokens than the limit of 4,194,304"):
        inferloom.load_tokenizer(tmp_path)
