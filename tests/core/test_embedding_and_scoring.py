import numpy as np
import pytest

from inferloom import Tensor
from inferloom.errors import BackendError, ContextOverflow, InvalidInput, UnsupportedJob
from support.references import log_softmax
from support.tiny_models import BOS, EOS, tiny_bert, tiny_llama, tiny_t5


@pytest.fixture
def encoder(load):
    return load(tiny_bert(vocabulary=True, context=32), step_tokens=24)


@pytest.mark.parametrize(
    ("pooling", "reduce"),
    [
        ("mean", lambda states: states.mean(axis=0)),
        ("max", lambda states: states.max(axis=0)),
        ("cls", lambda states: states[0]),
        ("last", lambda states: states[-1]),
    ],
)
def test_pooling_in_packed_batches_follows_its_formula(encoder, pooling, reduce):
    texts = ["pear", "", "a much longer text than that", "pear"]
    expected = np.array([reduce(encoder.token_states(text)) for text in texts])

    raw = encoder.embed(texts, pooling=pooling, normalize=False)
    unit = encoder.embed(texts, pooling=pooling, normalize=True)

    np.testing.assert_allclose(raw, expected, atol=1e-5)
    np.testing.assert_allclose(unit * np.linalg.norm(raw, axis=1)[:, None], raw, atol=1e-5)


def test_shapes_follow_the_input(encoder, watch):
    shapes = [encoder.embed(texts).shape for texts in ("a", ["a"], [], [1, 2], iter("ab"))]

    assert shapes == [(64,), (1, 64), (0, 64), (64,), (2, 64)]
    assert watch.reserved == 0


def test_a_long_text_is_cut_only_on_request_and_keeps_its_end_token(encoder):
    with pytest.raises(ContextOverflow, match="index 1: 42 tokens exceed the context of 32"):
        encoder.embed(["a", "b" * 40])

    cut = encoder.embed("b" * 40, truncate=True)

    np.testing.assert_array_equal(cut, encoder.embed([BOS, *b"b" * 30, EOS]))


def test_embed_each_yields_failures_in_place(encoder):
    first, second, third = encoder.embed_each(["a", "b" * 40, "a"], errors="return")

    assert isinstance(second, ContextOverflow)
    np.testing.assert_allclose(first, third, atol=1e-6)


def test_an_instruction_is_seen_but_not_pooled(model):
    states = model.token_states("find: pears", bidirectional=True)

    vector = model.embed(
        "pears", instruction="find: ", bidirectional=True, pooling="mean", normalize=False
    )

    np.testing.assert_allclose(vector, states[6:].mean(axis=0), atol=1e-5)


def test_a_decoder_looks_ahead_only_when_bidirectional(model):
    def first_state_changes(**options):
        one, other = (model.token_states(text, **options)[0] for text in ("ab", "ac"))
        return not np.allclose(one, other, atol=1e-4)

    assert first_state_changes(bidirectional=True)
    assert not first_state_changes()


def test_rerank_orders_documents_best_first(load):
    model = load(tiny_bert(vocabulary=True, reranker=True, context=32))

    ranked = model.rerank("q", ["aa", "b", "c" * 50], truncate=True)

    assert sorted(entry.index for entry in ranked) == [0, 1, 2]
    assert [entry.score for entry in ranked] == sorted((e.score for e in ranked), reverse=True)
    with pytest.raises(ContextOverflow, match="index 0"):
        model.rerank("q", ["c" * 50])


def test_an_embedder_says_that_it_cannot_rerank(encoder):
    with pytest.raises(UnsupportedJob, match=r"cannot rerank.*It can embed"):
        encoder.rerank("q", ["a"])


def picked_logprobs(logits, tokens):
    return log_softmax(logits)[np.arange(len(tokens)), tokens]


def test_scores_are_the_log_softmax_of_the_logits(load):
    model = load(tiny_llama(), step_tokens=5)
    pairs = [([3, 4, 5], [6, 7]), ([9], list(range(20))), ([2] * 40, [1])]

    for (context, following), score in zip(pairs, model.score_each(pairs), strict=True):
        logits = model.logits(context + following)[len(context) - 1 : -1]
        expected = picked_logprobs(logits, following)
        np.testing.assert_allclose(score.token_logprobs, expected, atol=1e-4)


def test_an_encoder_decoder_scores_its_answer(load):
    model = load(tiny_t5())
    answer = model.generate([4, 5, 6], max_tokens=4).tokens

    score = model.score([4, 5, 6], answer)

    logits = model.logits([0, *answer[:-1]], source=[4, 5, 6])
    np.testing.assert_allclose(score.token_logprobs, picked_logprobs(logits, answer), atol=1e-4)
    assert score.is_greedy
    assert not model.score([4, 5, 6], [(answer[0] + 1) % 101]).is_greedy
    with pytest.raises(InvalidInput, match="needs source="):
        model.logits([0])


def test_texts_are_scored_with_the_space_on_the_continuation(model):
    assert model.score("a ", "b") == model.score([*b"a"], [*b" b"])
    assert model.score("", "b") == model.score([BOS], [*b"b"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "job",
    [
        lambda model: model.generate([1], temperature=0),
        lambda model: model.generate([1]),
        lambda model: model.generate([1], beams=2),
        lambda model: model.score([1], [2]),
        lambda model: model.embed([1]),
    ],
)
def test_weights_that_give_nan_are_an_error_not_an_answer(load, job):
    broken = Tensor.from_array("output_norm.weight", np.full(64, np.nan))
    model = load(tiny_llama().with_tensors({broken.name: broken}))

    with pytest.raises(BackendError, match="not finite"):
        job(model)


def test_an_embedding_option_that_is_unknown_or_of_the_wrong_type_is_named(model):
    with pytest.raises(InvalidInput, match="Did you mean 'normalize'"):
        model.embed_each(["tea"], normalise=True)
    with pytest.raises(InvalidInput, match="truncate='no' is not valid"):
        model.embed(["tea"], truncate="no")
