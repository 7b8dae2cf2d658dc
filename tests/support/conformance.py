"""The conformance suite as pytest parameters, with a tiny model of each architecture."""

from functools import partial

import numpy as np
import pytest

import inferloom.testing
from inferloom import Graph, Route, Tensor
from inferloom.registry import discover
from support import tiny_encoders
from support.tiny_models import tiny_bert, tiny_gemma, tiny_gpt_oss, tiny_llama, tiny_t5
from support.tiny_variants import (
    tiny_gemma4,
    tiny_granite_hybrid,
    tiny_latent,
    tiny_lfm2,
    tiny_qwen35,
)


def tiny_phi3():
    checkpoint = tiny_llama(architecture="phi3", settings={"rope.dimension_count": 12})
    for block in ("blk.0", "blk.1"):
        for fused, parts in (("attn_qkv", "attn_q attn_k attn_v"), ("ffn_up", "ffn_gate ffn_up")):
            names = [f"{block}.{part}.weight" for part in parts.split()]
            rows = np.vstack([checkpoint.tensors[name].to_numpy() for name in names])
            joined = {f"{block}.{fused}.weight": Tensor.from_array(fused, rows)}
            checkpoint = checkpoint.with_tensors(dict.fromkeys(names) | joined)
    return checkpoint


GRANITE_SCALES = {
    "embedding_scale": 3.0,
    "attention.scale": 0.1,
    "residual_scale": 0.4,
    "logit_scale": 2.0,
}
SOFT_CAPS = {"attn_logit_softcapping": 2, "final_logit_softcapping": 3}
GROWING_QUERIES = {"attention.temperature_scale": 0.5, "rope.scaling.original_context_length": 7}
CASES = {case.name: case for case in inferloom.testing.cases()}
# These run on a backend that declares no features.
BASIC_MODELS = {
    "llama": tiny_llama,
    "qwen2": partial(tiny_llama, architecture="qwen2", tied=True),
    "qwen3": partial(tiny_llama, architecture="qwen3", head_size=32),
    "qwen3vl": partial(tiny_llama, architecture="qwen3vl", head_size=32),
    "granite": partial(tiny_llama, architecture="granite", settings=GRANITE_SCALES),
    "smollm3": partial(tiny_llama, architecture="smollm3", layers=4),
    "mistral3": partial(tiny_llama, architecture="mistral3", settings=GROWING_QUERIES),
    "minicpm": partial(tiny_llama, architecture="minicpm", kv_heads=4, tied=True),
    "gemma2": partial(tiny_gemma, "gemma2", SOFT_CAPS),
    "gemma3": tiny_gemma,
    "phi3": tiny_phi3,
    "t5": partial(tiny_t5, gated=False, tied=True),
    "t5-gated": tiny_t5,
    "t5encoder": partial(tiny_t5, decoder_layers=0),
    "bert": tiny_bert,
    "bert-reranker": partial(tiny_bert, reranker=True),
    "jina-en": partial(tiny_bert, jina="en"),
    "jina-code": partial(tiny_bert, jina="code"),
    "bert-classifier": tiny_encoders.tiny_classifier,
    "mpnet": tiny_encoders.tiny_mpnet,
    "nomic-bert": tiny_encoders.tiny_nomic,
    "jina-v3": tiny_encoders.tiny_jina_v3,
    "eurobert": tiny_encoders.tiny_eurobert,
    "modern-bert": tiny_encoders.tiny_modernbert,
    "modern-bert-classifier": partial(tiny_encoders.tiny_modernbert, labels=3),
    "gemma-embedding": tiny_encoders.tiny_embedding_gemma,
    "t5gemma": tiny_encoders.tiny_t5gemma,
    "bart": tiny_encoders.tiny_bart,
    "bart-classifier": partial(tiny_encoders.tiny_bart, labels=3),
}
MODELS = BASIC_MODELS | {
    "granitemoe": partial(
        tiny_llama, architecture="granitemoe", experts=7, settings=GRANITE_SCALES
    ),
    "qwen3moe": partial(tiny_llama, architecture="qwen3moe", experts=11, feed_forward=38),
    "qwen3vlmoe": partial(tiny_llama, architecture="qwen3vlmoe", experts=3, head_size=32),
    "gpt-oss": tiny_gpt_oss,
    "qwen35": tiny_qwen35,
    "qwen35moe": partial(tiny_qwen35, "qwen35moe", experts=5),
    "qwen3next": partial(tiny_qwen35, "qwen3next", experts=7),
    "lfm2": tiny_lfm2,
    "lfm2moe": partial(tiny_lfm2, "lfm2moe", experts=5),
    "granitehybrid": tiny_granite_hybrid,
    "gemma4": tiny_gemma4,
    "gemma4-moe": partial(tiny_gemma4, experts=5),
    "deepseek2": partial(tiny_latent, "deepseek2"),
    "minicpm3": partial(tiny_latent, "minicpm3"),
}
QUANTIZED_MODELS = {"llama": "Q4_0", "t5-gated": "Q8_0", "jina-code": "F16", "gpt-oss": "MXFP4_MOE"}


def each_of(models):
    quantized = [(name, recipe) for name, recipe in QUANTIZED_MODELS.items() if name in models]
    return pytest.mark.parametrize(
        ("make_model", "quantize"),
        [
            pytest.param(models[name], quantize, id=f"{name}-{quantize or 'F32'}")
            for name, quantize in [*dict.fromkeys(models).items(), *quantized]
        ],
    )


every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
every_model, every_basic_model = each_of(MODELS), each_of(BASIC_MODELS)
WEIGHT_TYPES = dict(discover().weight_types)
every_weight_type = pytest.mark.parametrize("weight_type", WEIGHT_TYPES.values(), ids=WEIGHT_TYPES)


def every_use_of(weight_type, *, rows=8, columns=256):
    """A value made by a lookup, a product and four experts, and the bytes of those weights."""

    def zeros(*shape):
        def read(start, stop):
            return np.zeros((stop - start, weight_type.row_bytes(columns)), np.uint8)

        return Tensor(name="zeros", shape=(*shape, columns), type=weight_type, read=read)

    table, router, stack = tensors = zeros(rows), zeros(4), zeros(4, rows)
    g = Graph()
    x = g.lookup(g.tokens, table)
    routing = g.route(g.linear(x, router), Route(used=2))
    return g.expert_linear(x, stack, routing), sum(tensor.nbytes for tensor in tensors)
