"""Tiny random models of the LLaMA family, beside transformers and llama.cpp."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from inferloom.errors import InvalidInput, ModelFileError, UnsupportedJob, UnsupportedModel
from support import references
from support.references import BYTE_IDS, edit_json, forward, load, load_exact
from support.tiny_models import BYTE_VOCABULARY_SIZE

pytestmark = pytest.mark.reference

GEOMETRY = {
    "vocab_size": BYTE_VOCABULARY_SIZE,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


def stretched(kind, **settings):
    return rope(kind, original_max_position_embeddings=64, **settings)


LONGROPE = stretched(
    "longrope",
    short_factor=np.linspace(1, 2, 8).tolist(),
    long_factor=np.linspace(1.5, 9, 8).tolist(),
)
WINDOWED = {"use_sliding_window": True, "sliding_window": 9}
PHI3 = {"pad_token_id": 0, "eos_token_id": 1, "original_max_position_embeddings": 64}
IN_GGUF = {
    "8 heads on 2": ("Llama", {}),
    "8 heads on 1": ("Llama", {"num_key_value_heads": 1}),
    "8 heads on 8": ("Llama", {"num_key_value_heads": 8}),
    "tied": ("Llama", {"tie_word_embeddings": True}),
    "biases": ("Llama", {"attention_bias": True, "mlp_bias": True}),
    "wide heads": ("Llama", {"head_dim": 32, "rms_norm_eps": 0.01}),
    "linear": ("Llama", rope("linear", factor=4.0)),
    "dynamic": ("Llama", rope("dynamic", factor=4.0)),
    "llama3": ("Llama", stretched("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)),
    "yarn": ("Llama", stretched("yarn", factor=8.0)),
    "yarn magnitude": ("Llama", stretched("yarn", factor=8.0, attention_factor=1.4)),
    "yarn mscale": ("Llama", stretched("yarn", factor=8.0, mscale=2.0, mscale_all_dim=0.5)),
    "longrope": ("Llama", LONGROPE),
    "mistral": ("Mistral", {"sliding_window": None}),
    "qwen2": ("Qwen2", {}),
    "qwen2 unused window": ("Qwen2", {"sliding_window": 9, "max_window_layers": 0}),
    "qwen2 yarn": ("Qwen2", stretched("yarn", factor=8.0)),
    "qwen3": ("Qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
    "phi3": ("Phi3", PHI3),
    "phi3 partial rope": ("Phi3", PHI3 | {"partial_rotary_factor": 0.75}),
    "phi3 longrope": ("Phi3", PHI3 | LONGROPE),
}
BEYOND_LLAMA_CPP = {
    "yarn betas": ("Llama", stretched("yarn", factor=8.0, beta_fast=4.0, beta_slow=2.0)),
    "yarn untruncated": ("Llama", stretched("yarn", factor=8.0, truncate=False)),
    "mistral window": ("Mistral", {"sliding_window": 9}),
    "phi3 window": ("Phi3", PHI3 | {"sliding_window": 9}),
    "qwen2 window": ("Qwen2", {**WINDOWED, "max_window_layers": 1}),
    "qwen3 window": (
        "Qwen3",
        {**WINDOWED, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}
VARIANTS = IN_GGUF | BEYOND_LLAMA_CPP


def random_decoder(folder, family="Llama", head="ForCausalLM", **settings):
    return references.random_model(family + head, folder, **GEOMETRY | settings)


@pytest.mark.parametrize("variant", VARIANTS)
def test_folder_and_its_gguf_match_transformers(variant, tmp_path):
    family, settings = VARIANTS[variant]
    reference = random_decoder(tmp_path, family, **settings)
    gguf, expected = references.check_decoder(reference, tmp_path)
    if variant in IN_GGUF:
        assert_allclose(references.llama_cpp_logits(gguf), expected, atol=1e-3)


def test_longrope_takes_the_short_factors_for_a_short_context(tmp_path):
    expected = forward(random_decoder(tmp_path, **LONGROPE), BYTE_IDS[:60])
    with load_exact(tmp_path, context=64) as model:
        assert_allclose(model.logits(BYTE_IDS[:60]), expected, atol=1e-3)


def test_configs_of_transformers_4_mean_the_same(tmp_path):
    settings = WINDOWED | {"max_window_layers": 1} | stretched("yarn", factor=8.0)
    expected = forward(random_decoder(tmp_path, "Qwen2", **settings), BYTE_IDS)
    edit_json(
        tmp_path / "config.json",
        remove=["rope_parameters", "layer_types"],
        rope_theta=500,
        rope_scaling={"type": "yarn", "factor": 8, "original_max_position_embeddings": 64},
    )
    with load_exact(tmp_path) as model:
        assert_allclose(model.logits(BYTE_IDS), expected, atol=1e-3)


def test_phi3s_first_name_for_longrope_is_understood(tmp_path):
    expected = forward(random_decoder(tmp_path, "Phi3", **PHI3 | LONGROPE), BYTE_IDS)
    factors = {key: LONGROPE["rope_parameters"][key] for key in ("short_factor", "long_factor")}
    old = {"rope_theta": 500.0, "rope_scaling": {"type": "su", **factors}}
    edit_json(tmp_path / "config.json", remove=["rope_parameters"], **old)
    with load_exact(tmp_path) as model:
        assert_allclose(model.logits(BYTE_IDS), expected, atol=1e-3)


def test_dynamic_rope_is_refused_where_it_would_begin_to_act(tmp_path):
    random_decoder(tmp_path, **rope("dynamic", factor=4.0))
    with pytest.raises(InvalidInput, match="context to 512 or less"):
        load(tmp_path, context=513)


def test_model_without_a_head_embeds_its_last_token_and_cannot_generate(tmp_path):
    states = forward(random_decoder(tmp_path, "Mistral", head="Model"), BYTE_IDS)
    for source in (tmp_path, references.converted(tmp_path, tmp_path / "model.gguf")):
        with load(source) as model:
            assert_allclose(model.embed(BYTE_IDS, normalize=False), states[-1], atol=1e-4)
            with pytest.raises(UnsupportedJob, match="It can embed"):
                model.generate(BYTE_IDS)


@references.on_both_backends
def test_gritlm_embeds_both_ways_without_the_instruction_and_still_generates(backend, tmp_path):
    import torch

    reference = random_decoder(tmp_path, "Mistral", sliding_window=None)
    unmasked = torch.zeros(1, 1, len(BYTE_IDS), len(BYTE_IDS))
    with torch.no_grad():
        states = reference.model(torch.tensor([BYTE_IDS]), attention_mask=unmasked)[0][0].numpy()
    instruction, text = references.BYTE_TEXT[:20], references.BYTE_TEXT[20:]

    with load(references.converted(tmp_path, tmp_path / "model.gguf"), backend) as model:
        vector = model.embed(
            text, instruction=instruction, bidirectional=True, pooling="mean", normalize=False
        )
        logits = model.logits(BYTE_IDS)
    assert_allclose(vector, states[20:].mean(axis=0), atol=1e-4)
    references.assert_same_distributions(forward(reference, BYTE_IDS), logits)


def test_untied_head_that_is_missing_is_not_replaced_by_the_embeddings(tmp_path):
    random_decoder(tmp_path, tie_word_embeddings=True)
    edit_json(tmp_path / "config.json", tie_word_embeddings=False)
    with pytest.raises(ModelFileError, match=r"lacks the tensor 'lm_head\.weight'"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (rope("xpos"), "rope_parameters.rope_type"),
        ({"rope_scaling": {"type": "su"}}, "rope_scaling.type"),
        ({"model_type": "mistral", "layer_types": ["chunked_attention"] * 2}, "layer_types"),
    ],
)
def test_setting_that_is_not_implemented_is_refused_by_name(changes, named, tmp_path):
    random_decoder(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UnsupportedModel, match=named):
        load(tmp_path)
