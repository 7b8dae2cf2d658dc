"""SmolLM2's answers do not depend on how the work is arranged."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inferloom
from support import assets, llama_cpp

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def source():
    """This recipe mixes Q5_0, Q8_0, Q4_K and Q6_K."""
    return llama_cpp.gguf(assets.SMOLLM2, "Q4_K_M")


@pytest.fixture(scope="module")
def prompts():
    rng = np.random.default_rng(0)
    return [rng.integers(20, 40_000, size).tolist() for size in (270, 1, 33, 12)]


def answer(model, prompts, **options):
    """Each prompt's next tokens, with the likeliest others and every log-probability."""
    settings = {"max_tokens": 4, "temperature": 0, "logprobs": 5, "ignore_eos": True}
    return [(done.tokens, done.logprobs) for done in model.generate(prompts, **settings, **options)]


def test_logits_are_the_same_bits_in_any_batch_chunks_prefix_and_threads(source, prompts):
    with inferloom.load(source, backend="cpu", threads=1) as model:
        logits = model.logits(prompts[0])
        alone = [answer(model, [prompt], reuse_prefix=False)[0] for prompt in prompts]
    with inferloom.load(source, backend="cpu", threads=2, step_tokens=37) as model:
        np.testing.assert_array_equal(model.logits(prompts[0]), logits)
        assert answer(model, prompts) == alone
        reused = model.stats.cached_tokens
        assert answer(model, prompts) == alone
        assert model.stats.cached_tokens >= reused + 256


def test_four_threads_get_the_answers_that_they_get_in_turn(source):
    with inferloom.load(source, backend="cpu", threads=2) as model:

        def story(seed):
            return model.generate(f"Story {seed}: once", max_tokens=24, seed=seed).tokens

        in_turn = [story(seed) for seed in range(4)]
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(story, range(4))) == in_turn
    assert len(set(map(tuple, in_turn))) == 4
