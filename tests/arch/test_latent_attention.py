"""DeepSeek V2 and V3, GLM-4.7-Flash and MiniCPM3, beside transformers and llama.cpp."""

import pytest
from numpy.testing import assert_allclose

from inferloom import Tensor, ops
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom.registry import discover
from inferloom.sources import build_graph, open_checkpoint
from inferloom.tensor import F32
from support import cli, latent_models, llama_cpp, references
from support.latent_models import IN_LLAMA_CPP, VARIANTS
from support.references import (
    ALL_BACKENDS,
    assert_logits,
    edit_json,
    exact_logits,
    load,
)
from support.tiny_variants import tiny_latent

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def save_variant():
    return latent_models.save


@pytest.fixture(scope="module")
def llama_cpps(saved):
    return llama_cpp.convert_tiny({variant: saved(variant)[0] for variant in IN_LLAMA_CPP})


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_folder_matches_transformers_in_uneven_steps(variant, saved, gpu):
    for backend in ALL_BACKENDS:
        assert_logits(*saved(variant), backend, step_tokens=25)


@pytest.mark.parametrize("variant", IN_LLAMA_CPP)
def test_llama_cpps_file_matches_transformers(variant, saved, llama_cpps, gpu):
    for backend in ALL_BACKENDS:
        assert_logits(llama_cpps[variant], saved(variant)[1], backend)


@pytest.mark.parametrize("variant", VARIANTS)
def test_what_convert_writes_matches_transformers_here_and_in_llama_cpp(variant, saved, tmp_path):
    folder, expected = saved(variant)
    path = tmp_path / "model.gguf"

    cli.run("convert", folder, path, "-t", 1)

    assert_logits(path, expected)
    if variant in IN_LLAMA_CPP:
        # Packaged builds of llama.cpp may not know these families' prediction heads.
        cli.run("convert", path, path := tmp_path / "headless.gguf", "--no-mtp", "-t", 1)
        assert_allclose(references.llama_cpp_logits(path), expected, atol=1e-3)


@pytest.mark.parametrize("architecture", ["deepseek2", "minicpm3"])
def test_a_layer_caches_its_latent_and_its_rotated_values_alone(architecture):
    graph, _ = build_graph(tiny_latent(architecture, rank=48), discover())

    layers = [node.op for node in graph.nodes if isinstance(node.op, ops.Attention)]

    assert [(op.is_latent, op.kv_heads, op.head_size) for op in layers] == [(True, 1, 48 + 8)] * 2
    assert not any(isinstance(node.op, ops.Custom) for node in graph.nodes)


def test_a_whole_matrix_of_keys_and_values_may_be_quantized_and_have_a_scale():
    model = tiny_latent("minicpm3", rank=64, vocabulary=True)
    model = open_checkpoint(model, discover(), quantize="Q4_0")
    whole = model.tensors["blk.1.attn_kv_b.weight"]
    scale = {"blk.1.attn_kv_b.scale": Tensor.from_array("", [3.0])}
    folded = Tensor.from_array("", 3 * whole.converted(F32).to_numpy())

    assert whole.type.name == "Q4_0"
    assert_logits(model.with_tensors(scale), exact_logits(model.with_tensors({whole.name: folded})))


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("v3", {"num_nextn_predict_layers": 0}, "model.layers.2.e"),
        ("v3", {"rope_interleave": False}, "'rope_interleave' is False"),
        ("v3", {"scoring_func": "softmax"}, "'scoring_func' is 'softmax'"),
        ("v3", {"topk_method": "greedy"}, "'topk_method' is 'greedy'"),
        ("v3", {"moe_layer_freq": 2}, "'moe_layer_freq' is 2"),
        ("v3", {"v_head_dim": 11}, "'v_head_dim' is 11"),
        ("v3", {"kv_lora_rank": 20}, r"attn_kv_a_mqa.weight gives 32 .* \[20, 8\]"),
        ("v3", {"qk_rope_head_dim": 6}, r"attn_q_b.weight has shape \[100, 22\]"),
        ("v3", {"rope_parameters": {"mscale_all_dim": 1.0}}, "goes only with YaRN"),
        ("v2 lite", {"norm_topk_prob": True}, "'norm_topk_prob' is True"),
    ],
)
def test_a_folders_wrong_setting_is_named(variant, changes, message, copied):
    edit_json((folder := copied(variant)) / "config.json", **changes)
    with pytest.raises((ModelFileError, UnsupportedModel), match=message):
        load(folder)


@pytest.mark.parametrize(
    ("architecture", "key", "value", "message"),
    [
        ("deepseek2", "attention.temperature_scale", 0.1, "temperature_scale' is 0.1"),
        ("deepseek2", "rope.dimension_count", 40, "below the size of a head, 40"),
        ("deepseek2", "attention.head_count", 4, r"attn_q_b.weight has shape \[80, 32\]"),
        ("minicpm3", "attention.key_length", 72, "cannot hold 64 rows of keys"),
    ],
)
def test_a_files_wrong_setting_is_named(architecture, key, value, message):
    with pytest.raises((ModelFileError, UnsupportedModel), match=message):
        load(tiny_latent(architecture), overrides={f"{architecture}.{key}": value})
