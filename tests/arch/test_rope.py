"""Rope from a `config.json` in each spelling, beside transformers' reading of the same file."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose

from inferloom import Attention, Checkpoint, Graph, Weights
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom_layers import read_layers, read_rope, translate_rope

HEAD_SIZE, CONTEXT = 16, 512
SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "head_dim": HEAD_SIZE,
    "max_position_embeddings": CONTEXT,
}
SCALED = {"factor": 8.0, "original_max_position_embeddings": 64}
SCHEMES = {
    "default": ("default", {}),
    "linear": ("linear", {"factor": 4.0}),
    "dynamic": ("dynamic", {"factor": 4.0}),
    "llama3": ("llama3", SCALED | {"low_freq_factor": 1.5, "high_freq_factor": 5.0}),
    "yarn": ("yarn", SCALED),
    "yarn betas": ("yarn", SCALED | {"beta_fast": 4.0, "beta_slow": 2.0}),
    "yarn magnitude": ("yarn", SCALED | {"attention_factor": 1.4}),
    "yarn mscale": ("yarn", SCALED | {"mscale": 2.0, "mscale_all_dim": 0.5}),
    "longrope": (
        "longrope",
        SCALED
        | {
            "short_factor": np.linspace(1, 2, 8).tolist(),
            "long_factor": np.linspace(1.5, 9, 8).tolist(),
        },
    ),
}


def ours(config, *, window=None, **options):
    folder = Checkpoint(source="folder", metadata=SIZES | config, tensors={})
    settings, tensors = translate_rope(folder.config, HEAD_SIZE, **options)
    settings |= {"context_length": CONTEXT}
    view = folder.translate("mine", settings=settings, names={}).with_tensors(tensors)
    (layer,) = read_layers(Weights(view), view.config, count=1)
    attention = Attention(heads=4, kv_heads=4, head_size=HEAD_SIZE, window=window)
    return read_rope(Graph(), layer, attention, "halves")


def assert_same_as_transformers(rope, family, config, layer_type=None):
    """Compare frequencies and magnitude once transformers has seen the last position."""
    import torch
    import transformers

    config_class = getattr(transformers, f"{family}ForCausalLM").config_class
    parsed = config_class(**copy.deepcopy(SIZES | config))
    module = getattr(transformers.models, family.lower())
    rotary = getattr(getattr(module, f"modeling_{family.lower()}"), f"{family}RotaryEmbedding")
    embedding = rotary(parsed)
    embedding(torch.zeros(1), torch.tensor([[CONTEXT - 1]]), *([layer_type] if layer_type else []))
    prefix = f"{layer_type}_" if layer_type else ""
    assert_allclose(rope.frequencies, getattr(embedding, f"{prefix}inv_freq"), rtol=2e-6)
    assert_allclose(rope.magnitude, getattr(embedding, f"{prefix}attention_scaling"), rtol=1e-6)


@pytest.mark.reference
@pytest.mark.parametrize("name", SCHEMES)
def test_both_spellings_give_the_frequencies_of_transformers(name):
    scheme, settings = SCHEMES[name]
    for config in (
        {"rope_theta": 500.0, "rope_scaling": {"type": scheme, **settings}},
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": scheme, **settings}},
        {"rope_parameters": {"rope_theta": 500.0, "rope_type": scheme, **settings}},
    ):
        assert_same_as_transformers(ours(config), "Llama", config)


@pytest.mark.reference
@pytest.mark.parametrize("name", SCHEMES)
def test_both_spellings_give_each_layer_type_the_frequencies_of_transformers(name):
    scheme, settings = SCHEMES[name]
    scaling = {"rope_type": scheme, **settings}
    windowed = {"sliding_attention": {"rope_type": "default", "rope_theta": 50.0}}
    unscaled = {"full_attention": {"rope_type": "default", "rope_theta": 900.0}}
    old = {"rope_theta": 900.0, "rope_scaling": scaling, "rope_local_base_freq": 50.0}
    new = {"rope_parameters": windowed | {"full_attention": {"rope_theta": 900.0, **scaling}}}
    mixed = {"rope_parameters": windowed | unscaled, "rope_scaling": scaling}
    stray = {"rope_parameters": new["rope_parameters"] | {"rope_type": "default"}}
    for config, window_base in ((old, 50.0), (new, 1e4), (new, None), (mixed, None), (stray, 1e4)):
        for layer_type, window in (("full_attention", None), ("sliding_attention", 9)):
            rope = ours(config, window=window, window_base=window_base)
            assert_same_as_transformers(rope, "Gemma3", config, layer_type)


@pytest.mark.reference
@pytest.mark.parametrize(
    "config",
    [
        {},
        {"partial_rotary_factor": 0.75},
        {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5}},
    ],
    ids=str,
)
def test_partial_rotation_gives_the_frequencies_of_transformers(config):
    assert_same_as_transformers(ours(config, partial_rotary=True), "Phi3", config)


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        (
            {"sliding_attention": {"rope_type": "linear", "factor": 2}},
            "sliding_attention.rope_type",
        ),
        ({"sliding_attention": {"type": "linear", "factor": 2}}, "sliding_attention.type"),
        ({"sliding_attention": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"chunked_attention": {"rope_theta": 50}}, "chunked_attention"),
    ],
    ids=str,
)
def test_layer_type_setting_that_cannot_be_stored_is_refused(parameters, named):
    with pytest.raises(UnsupportedModel, match=named):
        ours({"rope_parameters": parameters}, partial_rotary=True)


def test_more_than_the_whole_head_cannot_be_rotated():
    with pytest.raises(ModelFileError, match=r"'partial_rotary_factor' is 1\.5"):
        ours({"partial_rotary_factor": 1.5}, partial_rotary=True)
