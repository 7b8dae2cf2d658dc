"""Random MiniCPM models beside llama.cpp, and beside a LLaMA with the scales folded in."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from inferloom.errors import UnsupportedModel
from support import references
from support.references import BACKENDS, BYTE_IDS, edit_json, llama_cpp_logits, load_exact
from support.tiny_models import BYTE_VOCABULARY_SIZE, tiny_llama, write_gguf

SCALES = {"embedding_scale": 7.0, "residual_scale": 0.4, "logit_scale": 3.0}
LONGROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 64,
    "short_factor": np.linspace(1, 2, 8).tolist(),
    "long_factor": np.linspace(1.5, 9, 8).tolist(),
}


def tiny_minicpm(**options):
    return tiny_llama(architecture="minicpm", vocabulary=True, width=128, heads=8, **options)


def minicpm_folder(folder, *, tied=True, rope=None):
    """Save a folder as OpenBMB does, and return a LLaMA that computes the same."""
    import torch

    llama = references.random_model(
        "LlamaForCausalLM",
        folder,
        vocab_size=BYTE_VOCABULARY_SIZE,
        hidden_size=128,
        intermediate_size=96,
        num_hidden_layers=3,
        num_attention_heads=8,
        num_key_value_heads=2,
        max_position_embeddings=512,
        tie_word_embeddings=tied,
        rope_scaling=rope and dict(rope),
    )
    edit_json(
        folder / "config.json",
        remove=["model_type", "rope_parameters"] + ["tie_word_embeddings"] * tied,
        architectures=["MiniCPMForCausalLM"],
        rope_scaling=rope,
        scale_emb=5,
        scale_depth=1.1,
        dim_model_base=48,
    )
    llama.lm_head.weight = torch.nn.Parameter(llama.lm_head.weight / (128 / 48))
    llama.model.embed_tokens.weight.data *= 5
    for layer in llama.model.layers:
        for branch_end in (layer.self_attn.o_proj, layer.mlp.down_proj):
            branch_end.weight.data *= 1.1 / math.sqrt(3)
    return llama


@pytest.mark.reference
@pytest.mark.parametrize("tied", [True, False])
def test_gguf_matches_llama_cpp(tied, tmp_path):
    path = write_gguf(tiny_minicpm(tied=tied, settings=SCALES), tmp_path / "model.gguf")
    expected = llama_cpp_logits(path)
    for backend in BACKENDS:
        with load_exact(path, backend) as model:
            assert_allclose(model.logits(BYTE_IDS), expected, atol=1e-3)


@pytest.mark.reference
@pytest.mark.parametrize("options", [{}, {"tied": False}, {"rope": LONGROPE}], ids=str)
def test_folder_matches_transformers_and_converts_for_llama_cpp(options, tmp_path):
    expected = references.forward(minicpm_folder(tmp_path, **options), BYTE_IDS)
    for backend in BACKENDS:
        with load_exact(tmp_path, backend) as model:
            assert_allclose(model.logits(BYTE_IDS), expected, atol=1e-3)
    gguf = references.converted(tmp_path, tmp_path / "model.gguf")
    assert_allclose(llama_cpp_logits(gguf), expected, atol=1e-3)


@pytest.mark.reference
@pytest.mark.parametrize("changes", [{"num_experts": 8}, {"sparse_config": {"topk": 64}}], ids=str)
def test_experts_and_sparse_attention_are_refused(changes, tmp_path):
    minicpm_folder(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UnsupportedModel, match=next(iter(changes))):
        load_exact(tmp_path)


def test_gguf_without_scale_keys_gets_those_of_the_2b_model(caplog):
    usual = {"embedding_scale": 12.0, "residual_scale": 1.4 / math.sqrt(2), "logit_scale": 0.5}
    with (
        load_exact(tiny_minicpm(kv_heads=8)) as old,
        load_exact(tiny_minicpm(kv_heads=8, settings=usual)) as new,
    ):
        assert_allclose(old.logits(BYTE_IDS), new.logits(BYTE_IDS), atol=1e-5)
    assert not caplog.records


def test_old_gguf_with_grouped_heads_gets_a_warning(caplog):
    load_exact(tiny_minicpm(kv_heads=2)).close()
    assert "convert the model again" in caplog.text
