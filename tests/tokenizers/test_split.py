import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferloom.errors import InvalidInput
from support import assets
from support.vocabularies import published, texts


@pytest.fixture(scope="module")
def document():
    return assets.shared_data("wiki.test.raw").read_text(encoding="utf-8")[:20_000]


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "bert-bge"])
@given(text=texts(), max_tokens=st.integers(7, 20))
def test_pieces_fit_and_join_to_the_text(name, text, max_tokens):
    pieces = published(name).split(text, max_tokens=max_tokens)

    assert "".join(pieces) == text
    assert all(piece and len(published(name).encode(piece)) <= max_tokens for piece in pieces)


def test_pieces_are_well_filled_and_end_between_words(document):
    tokenizer = published("bert-bge")

    pieces = tokenizer.split(document, max_tokens=128)

    assert len(pieces) < 1.3 * len(tokenizer.encode(document)) / 126
    assert all(a[-1].isspace() or b[0].isspace() for a, b in itertools.pairwise(pieces))


def test_text_that_just_fits_stays_whole(document):
    tokenizer = published("bert-bge")
    for size in range(400, 3000, 130):
        text = document[:size]

        assert tokenizer.split(text, max_tokens=len(tokenizer.encode(text))) == [text]


def test_overlap_repeats_the_end_of_each_piece_and_loses_nothing():
    tokenizer = published("bert-bge")
    words = [str(number) for number in range(300)]  # one token each

    pieces = [p.split() for p in tokenizer.split(" ".join(words), max_tokens=22, overlap=5)]

    assert all(len(piece) <= 20 for piece in pieces)
    assert all(a[-5:] == b[:5] for a, b in itertools.pairwise(pieces))
    assert pieces[0] + [word for piece in pieces[1:] for word in piece[5:]] == words


@given(text=texts(), overlap=st.integers(1, 7))
def test_any_overlap_makes_progress(text, overlap):
    pieces = published("gpt-2").split(text, max_tokens=8, overlap=overlap)

    assert all(piece in text and len(published("gpt-2").encode(piece)) <= 8 for piece in pieces)
    assert not text or (text.startswith(pieces[0]) and text.endswith(pieces[-1]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 1}, "max_tokens must be a whole number of at least 2"),
        ({"max_tokens": 8.0}, "max_tokens must be a whole number"),
        ({"max_tokens": 8, "overlap": -1}, "overlap must be"),
        ({"max_tokens": 8, "overlap": 7}, "no room for new text"),
        ({"max_tokens": 4}, "'🚀' at index 1 alone takes 6 tokens"),
    ],
)
def test_impossible_sizes_are_explained(options, message):
    with pytest.raises(InvalidInput, match=message):
        published("llama-spm").split("a🚀", **options)
