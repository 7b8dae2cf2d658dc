"""Every job tokenizes about one context of a text, however long the text is."""

import numpy as np
import pytest

from inferloom.chat import ChatTemplate
from inferloom.errors import ContextOverflow, InvalidInput
from support.tiny_models import BOS, EOS, tiny_bert, tiny_llama, tiny_t5

LONG = "tea " * 250_000
JOBS = {
    "generate": lambda model: model.generate(LONG),
    "chat": lambda model: model.chat([{"role": "user", "content": LONG}]),
    "embed": lambda model: model.embed(LONG),
    "score-context": lambda model: model.score(LONG, "tea"),
    "score-continuation": lambda model: model.score("tea", LONG),
    "logits": lambda model: model.logits(
        LONG, source="a" if model.info.is_encoder_decoder else None
    ),
}


@pytest.fixture
def counted(load, monkeypatch):
    """Loads a model that fails the test if much of `LONG` is tokenized at once."""

    def load_counted(checkpoint):
        model = load(checkpoint)

        def encode(text, *, leading_space, encode=model.tokenizer.encode_plain):
            assert len(text) < len(LONG) / 20
            return encode(text, leading_space=leading_space)

        monkeypatch.setattr(model.tokenizer, "encode_plain", encode)
        return model

    return load_counted


@pytest.mark.parametrize("make", [tiny_llama, tiny_t5])
@pytest.mark.parametrize("job", JOBS)
def test_a_decoder_refuses_from_the_start(counted, make, job):
    with pytest.raises(ContextOverflow, match="exceed the context"):
        JOBS[job](counted(make(vocabulary=True)))


def test_a_chat_of_very_many_messages_is_refused_before_its_end_is_rendered(model):
    source = "{% for m in messages %}{{ m.content }}{% endfor %}{{ raise_exception('the end') }}"
    template = ChatTemplate(source, model.tokenizer)
    messages = [{"role": "user", "content": "some tea "}] * 5000

    with pytest.raises(ContextOverflow, match="exceed the context of 256"):
        template.encode(messages, limit=256)
    with pytest.raises(InvalidInput, match="the end"):
        template.encode(messages, limit=45_000)


@pytest.mark.parametrize("job", ["embed", "token_states"])
def test_an_encoder_refuses_or_truncates_from_the_start(counted, job):
    run = getattr(counted(tiny_bert(vocabulary=True, context=32)), job)

    with pytest.raises(ContextOverflow, match="exceed the context"):
        run(LONG)
    np.testing.assert_array_equal(run(LONG, truncate=True), run([BOS, *LONG[:30].encode(), EOS]))


@pytest.mark.parametrize(
    ("query_length", "document_length", "kept"),
    [
        (3, len(LONG), (3, 26)),
        (len(LONG), 3, (26, 3)),
        (len(LONG), 900, (15, 14)),
        (900, len(LONG), (14, 15)),
        (900, 900, (14, 15)),
        (901, 900, (15, 14)),
    ],
)
def test_rerank_gives_an_odd_token_to_the_longer_text(counted, query_length, document_length, kept):
    model = counted(tiny_bert(vocabulary=True, reranker=True, context=32))
    query, document = LONG[:query_length], LONG[::-1][:document_length]

    ranked = model.rerank(query, [document], truncate=True)

    assert ranked == model.rerank(query[: kept[0]], [document[: kept[1]]])
    assert ranked[0].prompt_tokens == 32
