"""Words with their spans, from which entities are made."""

import functools

import pytest
from hypothesis import given
from hypothesis import strategies as st

import inferloom
from inferloom._jobs.tagging import _peeled
from support import assets

pytestmark = pytest.mark.reference

MODELS = [assets.MINILM, assets.MODERNBERT, assets.SMOLLM2, assets.T5_SMALL]
PARTS = [
    "Søren",
    "İstanbul",
    "ﬁ",
    "鰻",
    "🚀",
    "e\u0301",
    "don't",
    ",",
    "12",
    " ",
    "    ",
    "\n",
    "[SEP]",
]


@functools.cache
def tokenizer_of(name):
    return inferloom.load_tokenizer(assets.hub_folder(name))


@pytest.mark.parametrize("name", MODELS)
@given(text=st.lists(st.sampled_from(PARTS), max_size=12).map("".join))
def test_words_are_the_texts_tokens_and_cover_it_in_order(name, text):
    tokenizer = tokenizer_of(name)
    words = list(tokenizer.words(text))
    assert [t for word in words for t in word.tokens] == tokenizer.encode(text, add_special=False)
    assert [word.start for word in words] == sorted(word.start for word in words)
    covered = {at for word in words for at in range(word.start, word.end)}
    assert all(at in covered for at, letter in enumerate(text) if letter.isalnum())


def test_punctuation_is_no_part_of_a_sentencepiece_word():
    tokenizer, text = tokenizer_of(assets.T5_SMALL), "In Paris, at last?!"
    words = [part for word in tokenizer.words(text) for part in _peeled(word, text, tokenizer)]
    assert [text[x.start : x.end] for x in words][:5] == ["In", "Paris", ",", "at", "last"]
