"""Classifying, embedding prompts, truncation and adapters over HTTP."""

import contextlib

import attrs
import pytest
from numpy.testing import assert_allclose

from support import serving
from support.adapters import random_adapter
from support.references import load
from support.tiny_encoders import tiny_classifier
from support.tiny_models import CHAT_TEMPLATE, tiny_bert, tiny_llama, write_gguf

PROMPTS = {
    "inferloom.prompt_names": ["query"],
    "inferloom.prompts": ["Q: "],
    "inferloom.default_prompt": "D: ",
    "inferloom.pools_prompt": False,
}
LONG = "x" * 300


@pytest.fixture(scope="module")
def models():
    made = {
        "bert": tiny_bert(vocabulary=True, settings=PROMPTS),
        "classifier": tiny_classifier(vocabulary=True),
        "tagger": tiny_classifier(["S-X", "S-Y"], tags=True, vocabulary=True),
        "reranker": tiny_bert(vocabulary=True, reranker=True),
    }
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(load(each, "cpu")) for name, each in made.items()}


@pytest.fixture(scope="module")
def client(models):
    with serving.serve(models) as client:
        yield client


def test_classify(client, models):
    inputs = ["tea", ["tea", "plum"]]
    answer = client.ok("/v1/classify", input=inputs, top_n=2)
    expected = [list(map(attrs.asdict, own[:2])) for own in models["classifier"].classify(inputs)]
    assert (answer["model"], [each["labels"] for each in answer["data"]]) == (
        "classifier",
        expected,
    )
    (found,) = client.ok("/classify", model="tagger", inputs="plum tart")["data"]
    assert found["entities"] == list(map(attrs.asdict, models["tagger"].tag("plum tart")))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": []}, "1 to 2048"),
        ({"input": [["a", "b", "c"]]}, "pairs"),
        ({"input": LONG}, "exceed the context"),
        ({"input": [["a", "b"]], "model": "tagger"}, "spans of a text"),
        ({"input": "a", "model": "bert"}, "cannot classify"),
        ({"input": "a", "adapter": "x"}, "No adapter is named"),
    ],
)
def test_what_cannot_be_classified(client, body, message):
    assert message in client.refusal("/v1/classify", **body)


@pytest.mark.parametrize(
    "options",
    [{}, {"prompt": "So "}, {"prompt_name": "query"}, {"dimensions": 8}, {"parse_special": True}],
    ids=str,
)
def test_embedding_options(client, models, options):
    text, model = "a </s> b", models["bert"]
    answer = client.ok("/v1/embeddings", input=text, **options)
    assert_allclose(answer["data"][0]["embedding"], model.embed(text, **options), atol=1e-6)
    assert answer["usage"]["prompt_tokens"] == len(model.embed_tokens(text, **options))


def test_truncate_is_a_default_that_a_request_can_undo(models):
    bodies = {
        "/v1/embeddings": {"input": LONG},
        "/v1/classify": {"input": LONG},
        "/v1/rerank": {"query": "a", "texts": [LONG]},
    }
    with serving.serve(models, truncate=True) as client:
        for path, body in bodies.items():
            client.ok(path, **body)
            assert "exceed the context" in client.refusal(path, truncate=False, **body)


def test_each_adapter_is_a_model_name(tmp_path):
    base = tiny_llama(vocabulary=True, chat_template=CHAT_TEMPLATE)
    path = write_gguf(base, tmp_path / "base.gguf")
    adapters = {
        name: write_gguf(random_adapter(base, seed=seed)[0], tmp_path / f"{name}.gguf")
        for seed, name in enumerate(["first", "second"])
    }
    options = {"max_tokens": 6, "temperature": 0}
    with load(path, "cpu", adapters=adapters) as model:
        texts = {n: model.chat(serving.HELLO, adapter=n, **options).text for n in (None, *adapters)}
        vector = model.embed("tea", adapter="second")
    assert len(set(texts.values())) == 3

    flags = [part for each in adapters.values() for part in ("--lora", each)]
    with serving.launch("-m", path, "-a", "base", "-t", 1, *flags) as client:

        def answer(**fields):
            done = client.ok("/v1/chat/completions", messages=serving.HELLO, **options, **fields)
            return done["choices"][0]["message"]["content"]

        assert [each.id for each in client.openai().models.list()] == ["base", "first", "second"]
        assert [answer(model=name) for name in ("base", *adapters)] == list(texts.values())
        assert (answer(), answer(adapter="first")) == (texts[None], texts["first"])
        assert answer(lora=[{"id": 0, "scale": 0.0}, {"id": 1, "scale": 1.0}]) == texts["second"]
        assert answer(model="first", lora=[]) == texts[None]
        embedded = client.ok("/v1/embeddings", model="second", input="tea")
        assert_allclose(embedded["data"][0]["embedding"], vector, atol=1e-6)
        assert "scale of 1" in client.refusal(
            "/completion", prompt="a", lora=[{"id": 0, "scale": 0.5}]
        )
        assert "first, second" in client.refusal("/completion", 404, prompt="a", model="third")
