"""What users of embedding models rely on, whatever the weights."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from inferloom.errors import ContextOverflow, UnsupportedJob
from support import assets
from support.references import load, on_both_backends
from support.tiny_models import tiny_bert, tiny_llama, tiny_t5

pytestmark = on_both_backends

# Embeds one text of 8,192 tokens among 31 short ones, and prints by how many megabytes that raises
# the peak beyond a warmed-up model. Linux keeps `ru_maxrss` across exec, so it is of no use here.
PEAK_SCRIPT = """
import json, pathlib, re, sys
from support.references import load
from support.tiny_models import tiny_bert

def megabytes(field):
    status = pathlib.Path("/proc/self/status").read_text()
    return int(re.search(field + r":\\s+(\\d+) kB", status)[1]) * 1024 / 1e6

checkpoint = tiny_bert(jina="code", context=8192, **json.loads(sys.argv[2]))
with load(checkpoint, sys.argv[1]) as model:
    model.embed([1, 2, 3])
    before = megabytes("VmRSS")
    vectors = model.embed([[1, 2, 3]] * 15 + [[n % 100 for n in range(8192)]] + [[4, 5]] * 16)
    assert len(vectors) == 32
    print(megabytes("VmHWM") - before)
"""


@pytest.fixture
def model(backend):
    with load(tiny_bert(jina="en", context=8192, vocabulary=True), backend) as loaded:
        yield loaded


def test_text_past_512_tokens_counts(model):
    first, second = model.embed(["a" * 700 + ending * 100 for ending in "bc"])
    assert first @ second < 0.999


def test_text_past_the_limit_is_an_error_with_both_numbers_and_its_index(model):
    with pytest.raises(ContextOverflow, match=r"index 2: 8,?193 .* 8,?192"):
        model.embed(["tea", "plum", "a" * 8191])


def test_truncation_keeps_the_start_and_the_end_token(backend):
    with load(tiny_bert(context=20, vocabulary=True), backend) as model:
        text = "a rather long text about plums"
        assert_allclose(model.embed(text, truncate=True), model.embed(text[:18]), atol=1e-6)


def test_lists_give_one_vector_a_text_in_order(model):
    pear, again, tart = model.embed(["pear", "pear", "plum tart"])
    assert_allclose(pear, again, atol=1e-6)
    assert pear @ tart < 0.99

    texts = [f"{number} " * (1 + number % 7) for number in range(500)]
    vectors = model.embed(texts)
    assert vectors.shape == (500, 64)
    for index in range(0, 500, 23):
        assert_allclose(vectors[index], model.embed(texts[index]), atol=1e-5)


@pytest.mark.parametrize("pooling", ["mean", "cls", "last", "max"])
def test_vector_is_the_pooled_states_whatever_else_is_in_the_batch(model, pooling):
    states = model.token_states("tea")
    expected = {"mean": states.mean(0), "cls": states[0], "last": states[-1], "max": states.max(0)}
    alone = expected[pooling] / np.linalg.norm(expected[pooling])
    long = "plum " * 60
    assert_allclose(model.embed("tea", pooling=pooling), alone, atol=1e-5)
    assert_allclose(model.embed(["tea", long], pooling=pooling)[0], alone, atol=1e-5)
    assert_allclose(model.embed([long, "tea"], pooling=pooling)[1], alone, atol=1e-5)


@pytest.mark.parametrize(
    ("geometry", "limit"),
    [
        # The scores of even one of these heads would take 268 MB.
        ('{"width": 64, "heads": 2, "layers": 1}', 100),
        pytest.param(
            '{"width": 768, "heads": 12, "layers": 12, "feed_forward": 3072}',
            500,
            marks=pytest.mark.slow,
            id="the size of jina-embeddings-v2-base",
        ),
    ],
)
def test_longest_text_embeds_in_bounded_memory(geometry, limit, backend):
    command = [sys.executable, "-c", PEAK_SCRIPT, backend, geometry]
    peak = float(subprocess.check_output(command, cwd=assets.ROOT / "tests"))
    print(f"{peak:.0f} MB beyond the weights")
    assert peak < limit


@pytest.mark.parametrize(
    ("make", "ask", "offer"),
    [
        (tiny_bert, lambda model: model.generate("tea"), "embed"),
        (tiny_bert, lambda model: model.chat([{"role": "user", "content": "tea"}]), "embed"),
        (tiny_bert, lambda model: model.logits([1, 2]), "embed"),
        (tiny_bert, lambda model: model.rerank("tea", ["plum"]), "embed"),
        (tiny_llama, lambda model: model.rerank("tea", ["plum"]), "generate.*embed"),
        (tiny_t5, lambda model: model.rerank("tea", ["plum"]), "generate.*embed"),
    ],
)
def test_job_that_a_model_lacks_is_refused_with_what_it_can_do(make, ask, offer, backend):
    with (
        load(make(vocabulary=True), backend) as model,
        pytest.raises(UnsupportedJob, match=f"It can .*{offer}"),
    ):
        ask(model)
