"""Real weights of the BERT family."""

import functools
import random

import pytest
from numpy.testing import assert_allclose

from support import assets, llama_cpp, references
from support.references import cosines, load, on_both_backends
from support.vocabularies import XLM_ROBERTA

pytestmark = [pytest.mark.reference, on_both_backends]

ODD_TEXTS = [
    "",
    "tea",
    "  WHY   is it SO loud?!\n\tNobody knows…",
    "Über die Brücke fährt ein Zug, naïve café.",
    "東京の天気は晴れです。",
    "Где находится вокзал?",
    "for index, row in enumerate(rows):\n    print(f'{index:>4}', row)",
    "🚀🚀 3.14159 × 2 = 6.28318",
    "https://example.org/a?b=c&d=e",
    "q" * 150,
]
sample_sizes = pytest.mark.parametrize("count", [40, pytest.param(500, marks=pytest.mark.slow)])


@functools.cache
def texts_and_vectors(count, repository=assets.MINILM):
    """Texts from one word to beyond the model's 256 tokens, and the reference's vectors."""
    from sentence_transformers import SentenceTransformer

    chance = random.Random(0)
    paragraphs = chance.sample(references.wikitext_paragraphs(), count - len(ODD_TEXTS) - 1)
    lengths = [1, 3, 8, 15, 30, 60, 400]
    texts = [" ".join(text.split()[: chance.choice(lengths)]) for text in paragraphs]
    texts += [*ODD_TEXTS, " ".join(paragraphs[:8])]
    reference = SentenceTransformer(str(assets.hub_folder(repository)), device="cpu")
    return texts, reference.encode(texts, batch_size=4)


@sample_sizes
@pytest.mark.parametrize("source", [assets.hub_folder, llama_cpp.gguf], ids=["folder", "gguf"])
def test_every_vector_matches_sentence_transformers(source, count, backend):
    texts, expected = texts_and_vectors(count)
    # llama.cpp's file does not record the folder's length.
    context = 256 if source is llama_cpp.gguf else None
    with load(source(assets.MINILM), backend, context=context) as model:
        vectors = model.embed(texts, truncate=True)
    worst = cosines(expected, vectors).min()
    print(f"worst cosine {worst:.7f}")
    assert worst > 0.9999
    assert_allclose(vectors, expected, atol=2e-3)


@sample_sizes
def test_quantized_vectors_stay_close(count, backend):
    texts, expected = texts_and_vectors(count)
    with load(assets.hub_folder(assets.MINILM), backend, quantize="Q8_0") as model:
        similarity = cosines(expected, model.embed(texts, truncate=True))
    print(f"mean cosine {similarity.mean():.5f}, worst {similarity.min():.5f}")
    assert similarity.mean() > 0.999
    assert similarity.min() > 0.997


@pytest.mark.slow
@pytest.mark.parametrize("repository", [assets.MULTILINGUAL_MINILM, XLM_ROBERTA])
def test_multilingual_encoder_matches_sentence_transformers(repository, backend):
    texts, expected = texts_and_vectors(40, repository)
    with load(assets.hub_folder(repository), backend) as model:
        vectors = model.embed(texts, truncate=True, normalize=False)
    assert_allclose(vectors, expected, atol=1e-3)


def test_reranker_gives_the_scores_of_sentence_transformers(backend):
    from sentence_transformers import CrossEncoder

    folder = assets.hub_folder(assets.RERANKER)
    query = "How many people live in Berlin?"
    documents = [
        "Berlin is well known for its museums.",
        "Berlin has about 3.7 million registered inhabitants.",
        *ODD_TEXTS[1:5],
        " ".join(references.wikitext_paragraphs()[:6]),
    ]
    reference = CrossEncoder(str(folder), device="cpu")
    expected = reference.predict([(query, document) for document in documents], batch_size=1)
    with load(folder, backend) as model:
        ranked = model.rerank(query, documents, truncate=True)
    assert ranked[0].index == 1
    by_index = sorted(ranked, key=lambda entry: entry.index)
    assert_allclose([entry.score for entry in by_index], expected, atol=1e-3)
