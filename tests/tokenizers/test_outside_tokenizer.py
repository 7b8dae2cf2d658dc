"""The example package, and with it what the `Tokenizer` base class gives any subclass."""

import pytest
from hypothesis import given

import inferloom
from inferloom.chat import ChatTemplate
from support.vocabularies import texts


@pytest.mark.reference
def test_gives_transformers_ids(byt5):
    from transformers import ByT5Tokenizer

    reference = ByT5Tokenizer()

    @given(texts("<extra_id_7>"))
    def check(text):
        assert byt5.encode(text, parse_special=True) == reference.encode(text)

    assert len(byt5) == len(reference)
    check()


def test_three_methods_are_enough_for_the_rest(byt5):
    chat = ChatTemplate("{{ messages[0].content }}{{ eos_token }}", byt5)

    assert byt5.decode(byt5.encode("é</s>"), show_special=True) == "é</s></s>"
    assert byt5.encode_pair([5], [6]) == ([5, 1, 6, 1], 2)
    assert byt5.split("one two six", max_tokens=8) == ["one two", " six"]
    assert chat.encode([{"role": "user", "content": "</s>"}]) == [63, 50, 118, 65, 1]
    with pytest.raises(inferloom.UnsupportedModel, match="GGUF has no way"):
        byt5.gguf_metadata()
