"""Tiny random Gemma models, beside transformers and llama.cpp."""

import json
import re

import attrs
import pytest
from numpy.testing import assert_allclose

from inferloom.errors import UnsupportedModel
from inferloom.registry import discover
from inferloom.sources import open_checkpoint
from support import references
from support.references import BYTE_IDS, edit_json, forward, load_exact
from support.tiny_models import BYTE_VOCABULARY_SIZE

pytestmark = pytest.mark.reference

GEOMETRY = {
    "vocab_size": BYTE_VOCABULARY_SIZE,
    "hidden_size": 48,
    "intermediate_size": 64,
    "num_hidden_layers": 7,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "query_pre_attn_scalar": 16,
    "sliding_window": 9,
    "max_position_embeddings": 512,
    "attn_implementation": "eager",  # The default leaves out the soft cap.
}
ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 900.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
LOCAL, GLOBAL = "sliding_attention", "full_attention"
VARIANTS = {
    "gemma2": ("Gemma2", {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 5.0}),
    "gemma3": ("Gemma3", {}),
    "gemma3 ropes": ("Gemma3", {"rope_parameters": ROPES, "sliding_window_pattern": 3}),
    "own scale": ("Gemma2", {"query_pre_attn_scalar": 40}),
}


def random_gemma(folder, family="Gemma3", **settings):
    model = references.random_model(f"{family}ForCausalLM", folder, **GEOMETRY | settings)
    for name, parameter in model.named_parameters():
        parameter.data -= name.endswith("norm.weight") * 1.0  # Gemma adds one to them.
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize("variant", VARIANTS)
def test_folder_and_its_gguf_match_transformers(variant, tmp_path):
    family, settings = VARIANTS[variant]
    gguf, expected = references.check_decoder(random_gemma(tmp_path, family, **settings), tmp_path)
    if variant != "own scale":  # llama.cpp goes by the number of layers instead.
        references.assert_same_distributions(expected, references.llama_cpp_logits(gguf))


def test_early_gemma2_gguf_without_the_caps_gets_those_of_the_published_models(tmp_path):
    expected = forward(random_gemma(tmp_path, "Gemma2", sliding_window=4096), BYTE_IDS)
    view = open_checkpoint(tmp_path, discover())
    early = {key: value for key, value in view.metadata.items() if not re.search("cap|slid", key)}
    with load_exact(attrs.evolve(view, metadata=early)) as model:
        assert_allclose(model.logits(BYTE_IDS), expected, atol=1e-3)


def test_text_model_of_a_multimodal_folder_from_transformers_4(tmp_path):
    from safetensors.numpy import load_file, save_file

    reference = random_gemma(tmp_path, rope_parameters=ROPES, sliding_window_pattern=3)
    weights, config = tmp_path / "model.safetensors", tmp_path / "config.json"
    arrays = {f"language_model.{name}": array.copy() for name, array in load_file(weights).items()}
    vision = {"vision_tower.post_layernorm.weight": arrays["language_model.model.norm.weight"] + 1}
    save_file(arrays | vision, weights)
    text_config = GEOMETRY | {
        "rope_theta": 900,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "rope_local_base_freq": 50,
        "sliding_window_pattern": 3,
    }
    config.write_text(json.dumps({"model_type": "gemma3", "text_config": text_config}))
    with load_exact(tmp_path) as model:
        assert_allclose(model.logits(BYTE_IDS), forward(reference, BYTE_IDS), atol=1e-3)


@pytest.mark.parametrize(
    "changes",
    [
        {"hidden_activation": "gelu"},
        {"layer_types": [LOCAL, GLOBAL, GLOBAL, LOCAL, LOCAL, LOCAL, GLOBAL]},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_setting_that_is_not_implemented_is_refused_by_name(changes, tmp_path):
    random_gemma(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UnsupportedModel, match=next(iter(changes))):
        load_exact(tmp_path)
