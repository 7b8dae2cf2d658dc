"""`torch` against `numpy` on real weights, through the public API."""

import numpy as np
import pytest

import inferloom
from support import assets, llama_cpp

pytestmark = pytest.mark.reference

TEXT = "The lighthouse keeper climbed the stairs every evening, and lit the lamp at"


def on_both(source, job, **options):
    results = []
    for backend in ("torch", "numpy"):
        exact = {"cache_type_k": "f32", "cache_type_v": "f32"}
        with inferloom.load(source, backend=backend, threads=1, **exact, **options) as model:
            results.append(job(model))
    return results


def assert_same_text_and_logits(source, prompt, score, **options):
    def job(model):
        tokens = model.generate(prompt, max_tokens=4, temperature=0).tokens
        return tokens, score(model, tokens)

    (tokens, logits), (expected_tokens, expected_logits) = on_both(source, job, **options)
    assert len(tokens) == 4
    assert tokens == expected_tokens
    np.testing.assert_allclose(logits, expected_logits, atol=1e-3)


def logits_of_text(model, tokens):
    return model.logits([*model.tokenizer.encode(TEXT), *tokens])


@pytest.mark.parametrize("weight_type", ["F16", "Q4_K_M"])
def test_smollm2(weight_type):
    assert_same_text_and_logits(llama_cpp.gguf(assets.SMOLLM2, weight_type), TEXT, logits_of_text)


def test_the_gpt2_example():
    plugins = [assets.ROOT / "examples" / "gpt2" / "my_gpt2.py"]
    folder = assets.hub_folder(assets.GPT2)
    assert_same_text_and_logits(folder, TEXT, logits_of_text, plugins=plugins)


def test_t5():
    prompt = "translate English to French: The door is open."
    assert_same_text_and_logits(
        assets.hub_folder(assets.T5_SMALL),
        prompt,
        lambda model, tokens: model.logits([0, *tokens], source=prompt),
    )


def test_minilm():
    vectors, expected = on_both(
        assets.hub_folder(assets.MINILM), lambda model: model.embed(["tea", TEXT, "plum tart"])
    )
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
