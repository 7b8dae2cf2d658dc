"""An input that is far too long is refused from its start, and one that fits never is."""

import pytest

from inferloom.tokenizer import Marker, Markers
from support import serving
from support.serving import HELLO
from support.tiny_models import TURN_START

LONG = "tea " * 250_000


def said(text):
    return [{"role": "user", "content": text}]


@pytest.fixture
def tokenized(models, monkeypatch):
    """The length of each text that any model's tokenizer is given."""
    lengths = []
    for model in models.values():

        def counting(text, is_control, encode=model.tokenizer.encode_marked):
            lengths.append(len(text))
            return encode(text, is_control)

        monkeypatch.setattr(model.tokenizer, "encode_marked", counting)
    return lengths


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *(("/v1/completions", {"prompt": character * len(LONG)}) for character in "q \n"),
        ("/completion", {"prompt": ["fine", LONG]}),
        ("/completion", {"prompt": [["tea "] * 250_000]}),
        ("/v1/chat/completions", {"messages": said(LONG)}),
        ("/v1/chat/completions", {"messages": said(LONG), "model": "t5"}),
        ("/v1/embeddings", {"input": LONG}),
        ("/v1/rerank", {"query": LONG, "documents": ["tea"], "truncate": True}),
        ("/v1/rerank", {"query": "tea", "documents": [LONG]}),
    ],
)
def test_little_of_a_very_long_input_is_tokenized(server, tokenized, path, body):
    response = server.post(path, json=body)

    assert "exceed the context" in serving.error_of(response, 400)
    assert response.json()["error"]["code"] == "context_length_exceeded"
    assert 0 < sum(tokenized) < len(LONG) / 20


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": LONG}),
        ("/v1/embeddings", {"input": [[LONG, 5, LONG]]}),
        ("/v1/rerank", {"query": "tea", "documents": [LONG]}),
    ],
)
def test_little_of_a_truncated_input_is_tokenized_and_only_once(server, tokenized, path, body):
    assert server.ok(path, **body, truncate=True)["usage"]["prompt_tokens"] == 256

    (start,) = (length for length in tokenized if length > 1000)
    assert start < len(LONG) / 20


def test_a_truncated_text_gets_the_librarys_vector(server, models):
    answer = server.ok("/v1/embeddings", input=LONG, truncate=True)
    expected = models[answer["model"]].embed(LONG, truncate=True, normalize=True)

    assert answer["data"][0]["embedding"] == pytest.approx(expected, abs=1e-6)


def test_whitespace_that_a_later_marker_takes_in_does_not_count(server, llama, monkeypatch):
    markers = Markers([Marker(text="<mask>", token=TURN_START, strips_left=True)])
    monkeypatch.setattr(llama.tokenizer, "markers", markers)
    prompt = "a" * 2046 + " " * 200_000 + "<mask>"

    assert server.ok("/completion", prompt=prompt, n_predict=1)["tokens_evaluated"] == 2047


def test_a_message_that_the_model_never_sees_does_not_count(server):
    body = {"messages": [*said(LONG), *HELLO], "max_tokens": 0}
    with (
        serving.scripted_llama(chat_template="{{ messages[-1].content }}") as model,
        serving.serve({"m": model}) as last_only,
    ):
        assert last_only.ok("/v1/chat/completions", **body)["usage"]["prompt_tokens"] == 5
    assert server.ok("/v1/chat/completions", **body, model="t5")["usage"]["prompt_tokens"] == 6


def test_a_very_long_text_may_still_be_cut_or_tokenized(server):
    text = LONG[:50_000]
    assert server.ok("/v1/embeddings", input=text, truncate=True)["usage"]["prompt_tokens"] == 256
    ranked = server.ok("/v1/rerank", query="tea", documents=[text], truncate=True)
    assert ranked["usage"]["prompt_tokens"] == 256
    assert len(server.ok("/tokenize", content=text)["tokens"]) == len(text)
