"""Published embedders, classifiers and a summarizer, beside their own libraries."""

import pytest
from numpy.testing import assert_allclose

import inferloom
from support import assets
from support.references import cosines, forward, pretrained, wikitext_paragraphs

pytestmark = pytest.mark.reference

SENTENCES = [
    "A cat.",
    "Ünïcödé, 鰻 and 🚀",
    "The harbour froze over in January, as it seldom does.",
]


def load(repository, **options):
    return inferloom.load(assets.hub_folder(repository), threads=2, **options)


def sentence_transformer(repository):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(assets.hub_folder(repository)), device="cpu")


def pipeline(task, repository, **options):
    import transformers

    return transformers.pipeline(task, str(assets.hub_folder(repository)), device="cpu", **options)


def long_text(paragraphs):
    return " ".join(wikitext_paragraphs()[:paragraphs])


def test_mpnet_past_the_reach_of_its_relative_bias():
    texts = [*SENTENCES, long_text(4)]
    expected = sentence_transformer(assets.MPNET).encode(texts)
    with load(assets.MPNET) as model:
        assert len(model.embed_tokens(texts[-1], truncate=True)) == 384
        assert cosines(expected, model.embed(texts, truncate=True)).min() > 0.9999


def test_e5_with_its_prefixes():
    reference = sentence_transformer(assets.E5)
    with load(assets.E5) as model:
        for prompt in ("query: ", "passage: "):
            expected = reference.encode(SENTENCES, prompt=prompt)
            assert cosines(expected, model.embed(SENTENCES, prompt=prompt)).min() > 0.9999
            assert cosines(expected, model.embed(SENTENCES)).min() < 0.999


def test_a_spelled_separator_is_one_if_asked():
    text = "River birds [SEP] A survey"
    expected = sentence_transformer(assets.MINILM).encode(text)
    with load(assets.MINILM) as model:
        assert cosines(expected, model.embed(text, parse_special=True)) > 0.9999
        assert cosines(expected, model.embed(text)) < 0.99


def test_modernbert_over_several_windows():
    from transformers import AutoTokenizer

    folder = assets.hub_folder(assets.MODERNBERT)
    reference, tokenizer = (
        pretrained("ModernBertModel", folder),
        AutoTokenizer.from_pretrained(folder),
    )
    with load(assets.MODERNBERT) as model:
        for text in (*SENTENCES, long_text(4)):
            ids = tokenizer.encode(text)
            assert model.embed_tokens(text) == ids
            expected = forward(reference, ids)
            assert cosines(expected, model.token_states(text)).min() > 0.9999
            assert cosines(expected.mean(0), model.embed(text)) > 0.9999
    assert len(ids) > 4 * 128


def assert_same_labels(expected, actual):
    for theirs, ours in zip(expected, actual, strict=True):
        assert [each.label for each in ours] == [each["label"] for each in theirs]
        assert_allclose([x.score for x in ours], [x["score"] for x in theirs], atol=1e-4)


def test_distilbert_gives_the_pipelines_sentiment():
    texts = ["A fine film.", "It is long, but not without charm, I suppose.", *SENTENCES]
    expected = pipeline("text-classification", assets.SENTIMENT, top_k=None)(texts)
    with load(assets.SENTIMENT) as model:
        assert (model.info.jobs, model.info.labels) == (("classify",), ("NEGATIVE", "POSITIVE"))
        assert_same_labels(expected, model.classify(texts))


def test_bert_gives_the_pipelines_entities():
    texts = [
        "Søren Kierkegaard left Copenhagen for Berlin, where the Humboldt-Universität stands.",
        "  🚀 NASA\tand the European Space Agency met in São Paulo.",
        "nothing here",
        *(each[:400] for each in wikitext_paragraphs()[:6]),
    ]
    expected = pipeline("token-classification", assets.NER, aggregation_strategy="first")(texts)
    with load(assets.NER) as model:
        actual = model.tag(texts)
    assert sum(map(len, expected)) > 20
    for text, theirs, ours in zip(texts, expected, actual, strict=True):
        spans = [(x["entity_group"], x["start"], x["end"]) for x in theirs]
        assert [(x.label, x.start, x.end) for x in ours] == spans
        assert all(x.text == text[x.start : x.end] for x in ours)
        assert_allclose([x.score for x in ours], [x["score"] for x in theirs], atol=1e-4)


@pytest.mark.slow
def test_bart_gives_the_pipelines_entailment():
    premise = "The orchestra rehearsed until midnight."
    pairs = [
        (premise, other) for other in ("This is about music.", "Nobody rehearsed.", "It rained.")
    ]
    reference = pipeline("text-classification", assets.BART_MNLI, top_k=None)
    expected = reference([{"text": first, "text_pair": second} for first, second in pairs])
    with load(assets.BART_MNLI, cache_type_k="f32", cache_type_v="f32") as model:
        assert_same_labels(expected, model.classify(pairs))


@pytest.mark.slow
def test_bart_summarizes_with_its_own_defaults():
    from transformers import AutoTokenizer

    folder, text = assets.hub_folder(assets.BART_CNN), long_text(2)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    reference = pretrained("BartForConditionalGeneration", folder)
    expected = reference.generate(
        **tokenizer(text, return_tensors="pt"), return_dict_in_generate=True, output_scores=True
    )
    with load(assets.BART_CNN) as model:
        done = model.generate(text)
    assert done.text == tokenizer.decode(expected.sequences[0], skip_special_tokens=True)
    assert done.score == pytest.approx(expected.sequences_scores[0].item(), rel=1e-2)
