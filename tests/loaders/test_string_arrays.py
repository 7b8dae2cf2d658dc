"""Long arrays of strings are read many at a time, which must give what reading in turn would."""

import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from inferloom_gguf._strings import leading_strings
from support.gguf_files import opened, write_gguf_parts
from support.tiny_models import tiny_llama

PLAIN = st.binary(min_size=1, max_size=12).map(lambda text: text.replace(b"\0", b"x"))
AWKWARD = st.sampled_from(
    [
        b"",
        b"\0",
        b"a\0",
        b"\0\0a",
        b"a" * 256,
        b"a" * 65536,
        struct.pack("<Q", 1) + b"a",
        b"\xe2\x82",
    ]
)


def stored(texts):
    return b"".join(struct.pack("<Q", len(text)) + text for text in texts)


def decoded(texts):
    return [text.decode(errors="surrogateescape") for text in texts]


@settings(max_examples=300)
@given(st.lists(PLAIN | AWKWARD), st.binary(), st.integers(0, 20))
def test_what_is_read_at_once_is_a_true_start_of_the_array(texts, after, cut):
    data = stored(texts) + after

    strings, size = leading_strings(data[: max(0, len(data) - cut)], len(texts))

    assert strings == decoded(texts[: len(strings)])
    assert size == len(stored(texts[: len(strings)])) <= max(0, len(data) - cut)


@given(st.lists(PLAIN | st.just(b"a" * 256)))
def test_ordinary_strings_are_all_read_at_once(texts):
    assert leading_strings(stored(texts) * 2, len(texts)) == (decoded(texts), len(stored(texts)))


@pytest.mark.parametrize("odd_one", ["é" * 128, "", "a\0b"])
def test_an_array_longer_than_a_window(tmp_path, odd_one):
    words = [f"{number}ĠéĊ" for number in range(20_000)]
    words[17_000] = odd_one

    def extend(writer):
        writer.add_array("words", words)
        writer.add_string("after", "them")

    (path,) = write_gguf_parts(tiny_llama(), tmp_path / "tiny.gguf", extend=extend)

    metadata = opened(path).metadata
    assert (metadata["words"], metadata["after"]) == (words, "them")
