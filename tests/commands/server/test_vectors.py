import numpy as np
import pytest

from support import serving

TEXTS = ["pear", "pear", "plum tart"]


@pytest.mark.parametrize("encoding", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_are_the_librarys_in_order(client, models, encoding):
    texts = [*TEXTS, *(f"text {number}" for number in range(497))]
    answer = client.embeddings.create(model="bert", input=texts, **encoding)

    assert [item.index for item in answer.data] == list(range(500))
    expected = models["bert"].embed(texts, normalize=True)
    np.testing.assert_allclose([item.embedding for item in answer.data], expected, atol=1e-5)
    assert answer.usage.prompt_tokens == sum(len(text) + 2 for text in texts)


def test_one_text_and_token_ids(server, models):
    ids = models["bert"].tokenizer.encode("pear")
    answers = [server.ok("/v1/embeddings", model="bert", input=x) for x in ("pear", ids, [ids])]
    assert answers[0] == answers[1] == answers[2]
    assert len(answers[0]["data"]) == 1


@pytest.mark.parametrize("norm", [-1, 1, 2])
def test_native_route_gives_a_list_of_vectors_for_each_input(server, models, norm):
    answer = server.ok("/embedding", model="bert", content=TEXTS, embd_normalize=norm)
    expected = models["bert"].embed(TEXTS, normalize=False)
    if norm > 0:
        expected /= np.linalg.norm(expected, norm, axis=1, keepdims=True)
    np.testing.assert_allclose([each["embedding"] for each in answer], expected[:, None], atol=1e-5)


def test_pooling_is_the_servers_choice(models):
    bert = models["bert"]
    with serving.serve({"m": bert}, pooling="none") as server:
        (answer,) = server.ok("/embedding", content="pear")
        assert "/embedding" in server.refusal("/v1/embeddings", input="pear")
    with serving.serve({"m": bert}, pooling="cls", embd_normalize=-1) as server:
        (first,) = server.ok("/v1/embeddings", input="pear")["data"]
    np.testing.assert_allclose(answer["embedding"], bert.token_states("pear"), atol=1e-5)
    np.testing.assert_allclose(first["embedding"], answer["embedding"][0], atol=1e-5)


def test_a_long_text_is_cut_only_when_asked(server, models):
    body = {"model": "bert", "input": ["short", "x" * 300]}
    message = server.refusal("/v1/embeddings", **body)
    answer = server.ok("/v1/embeddings", **body, truncate=True)

    assert "index 1" in message and "302" in message and "256" in message
    expected = models["bert"].embed("x" * 254, normalize=True)
    np.testing.assert_allclose(answer["data"][1]["embedding"], expected, atol=1e-5)
    assert answer["usage"]["prompt_tokens"] == 7 + 256


def test_rerank_is_the_librarys_best_first(server, models):
    documents = ["a pear", "plums", "tea", "a tart"]
    expected = models["reranker"].rerank("fruit", documents)[:3]
    given = [{"text": documents[0]}, *documents[1:]]

    results = server.ok("/rerank", query="fruit", documents=given, top_n=3)["results"]

    assert [each["index"] for each in results] == [each.index for each in expected]
    scores = [each["relevance_score"] for each in results]
    assert scores == pytest.approx([each.score for each in expected], abs=1e-5)


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/v1/embeddings", {"input": []}, "1 to 2048 inputs"),
        ("/v1/embeddings", {"input": ["x"] * 2049}, "not 2049"),
        ("/v1/embeddings", {"input": "x", "dimensions": 65}, "64 dimensions"),
        ("/v1/embeddings", {"input": "x", "encoding_format": "hex"}, "encoding_format"),
        ("/v1/rerank", {"query": "q", "documents": []}, "documents"),
        ("/v1/rerank", {"query": "q" * 300, "documents": ["d"], "truncate": True}, "query's 300"),
        ("/v1/rerank", {"query": "q", "documents": ["d"], "model": "bert"}, "relevance head"),
    ],
)
def test_bad_requests(server, path, body, words):
    assert words in server.refusal(path, **body)
