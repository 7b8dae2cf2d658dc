"""The conformance suite as pytest parameters, with a tiny model of each architecture."""

from functools import partial

import pytest

import inferloom.testing
from support.tiny_models import tiny_bert, tiny_llama, tiny_t5

CASES = {case.name: case for case in inferloom.testing.cases()}
MODELS = {
    "llama": tiny_llama,
    "qwen2": partial(tiny_llama, architecture="qwen2", tied=True),
    "qwen3": partial(tiny_llama, architecture="qwen3", head_size=32),
    "minicpm": partial(tiny_llama, architecture="minicpm", kv_heads=4, tied=True),
    "t5": partial(tiny_t5, gated=False, tied=True),
    "t5-gated": tiny_t5,
    "t5encoder": partial(tiny_t5, decoder_layers=0),
    "bert": tiny_bert,
    "bert-reranker": partial(tiny_bert, reranker=True),
    "jina-en": partial(tiny_bert, jina="en"),
    "jina-code": partial(tiny_bert, jina="code"),
}
QUANTIZED_MODELS = {"llama": "Q4_0", "t5-gated": "Q8_0", "jina-code": "F16"}

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
every_model = pytest.mark.parametrize(
    ("make_model", "quantize"),
    [
        pytest.param(MODELS[name], quantize, id=f"{name}-{quantize or 'F32'}")
        for name, quantize in [*dict.fromkeys(MODELS).items(), *QUANTIZED_MODELS.items()]
    ],
)
