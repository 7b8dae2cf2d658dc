"""Models with recurrent layers, beside transformers and llama.cpp."""

import contextlib
import itertools
from functools import partial

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose

from inferloom import InferloomError, Tensor
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom.registry import discover
from inferloom.sources import build_graph, open_checkpoint, open_untranslated
from support import cli, hybrids, llama_cpp, references
from support.gguf_files import opened, tensor_types
from support.hybrids import IN_LLAMA_CPP, LONG_IDS, VARIANTS, WIDE
from support.references import (
    ALL_BACKENDS,
    BACKENDS,
    BYTE_IDS,
    edit_json,
    edit_weights,
    load,
    load_exact,
    typical_error,
)
from support.tiny_models import write_gguf

pytestmark = pytest.mark.reference

# Of weights or activations. Random models magnify it tenfold; a misplaced row costs about 1.
EIGHT_BIT_ERROR = 0.1


@pytest.fixture(scope="module")
def save_variant():
    return hybrids.save


@pytest.fixture(scope="module")
def llama_cpps(saved):
    variants = [*IN_LLAMA_CPP, *WIDE]
    return llama_cpp.convert_tiny({variant: saved(variant)[0] for variant in variants})


def with_keys(checkpoint, keys):
    own = {checkpoint.config.prefix + key: value for key, value in keys.items()}
    metadata = {key: v for key, v in {**checkpoint.metadata, **own}.items() if v is not None}
    return attrs.evolve(checkpoint, metadata=metadata)


assert_logits = partial(references.assert_logits, ids=LONG_IDS, step_tokens=37)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_folder_matches_transformers(variant, saved, gpu):
    for backend in ALL_BACKENDS:
        assert_logits(*saved(variant), backend)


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
    c = open_checkpoint(path, discover()).config
    if variant.startswith("qwen"):  # llama.cpp wants a flag for each block, draft blocks included
        assert len(c.numbers("attention.recurrent_layers")) == c.integer("block_count")
    if variant in IN_LLAMA_CPP:
        # Packaged builds of llama.cpp may not know these families' prediction heads.
        cli.run("convert", path, path := tmp_path / "headless.gguf", "--no-mtp", "-t", 1)
        assert_allclose(references.llama_cpp_logits(path), expected[: len(BYTE_IDS)], atol=1e-3)


@pytest.mark.parametrize("variant", ["qwen3.5", "lfm2", "granite"])
def test_prompts_that_share_uneven_steps_go_on_as_in_transformers(variant, saved, gpu):
    folder, _ = saved(variant)
    reference = references.pretrained(VARIANTS[variant][0], folder)
    prompts = [LONG_IDS[:1], LONG_IDS[5:7], LONG_IDS[:40], LONG_IDS[:33]]
    expected = [references.continuation(reference, ids, max_new_tokens=5) for ids in prompts]

    for backend in ALL_BACKENDS:
        with load_exact(folder, backend, step_tokens=13) as model:
            done = model.generate(prompts, max_tokens=5, temperature=0)
        assert [each.tokens for each in done] == expected


@pytest.mark.parametrize("variant", WIDE)
def test_quantizing_chooses_llama_quantizes_types(variant, llama_cpps, tmp_path):
    llama_cpp.run("llama-quantize", llama_cpps[variant], tmp_path / "theirs.gguf", "Q4_K_M", 1)
    ours = tensor_types(opened(llama_cpps[variant], quantize="Q4_K_M"))
    theirs = tensor_types(opened(tmp_path / "theirs.gguf"))

    assert ours == theirs
    assert {"Q4_K", "Q6_K"} <= set(ours.values())


@pytest.mark.parametrize("variant", WIDE)
def test_a_quantized_folder_runs_alike_here_and_in_llama_cpp(variant, saved, tmp_path):
    folder, exact = saved(variant)
    path = tmp_path / "model.gguf"
    cli.run("convert", folder, path, "--quantize", "Q4_K_M", "--no-mtp", "-t", 1)
    with load(path) as model:
        expected = model.logits(BYTE_IDS)
    with load(folder, quantize="Q8_0") as model:
        assert typical_error(model.logits(LONG_IDS), exact) < EIGHT_BIT_ERROR

    errors = [typical_error(references.llama_cpp_logits(path), expected)]
    for backend in BACKENDS:
        with load(folder, backend, quantize="Q4_K_M") as model:
            errors.append(typical_error(model.logits(BYTE_IDS), expected))

    assert max(errors) < EIGHT_BIT_ERROR


@pytest.mark.parametrize("variant", ["qwen3.5 moe", "lfm2", "granite"])
def test_a_bf16_folder_matches_transformers_and_converts_for_llama_cpp(variant, copied, tmp_path):
    reference = references.pretrained(VARIANTS[variant][0], folder := copied(variant))
    reference.set_experts_implementation("eager")
    for parameter in reference.parameters():
        parameter.data = parameter.data.bfloat16()
    reference.save_pretrained(folder)
    expected = references.forward(reference.float(), LONG_IDS)

    cli.run("convert", folder, path := tmp_path / "model.gguf", "-t", 1)

    assert opened(path).tensors["token_embd.weight"].type.name == "BF16"
    assert_logits(path, expected)
    assert typical_error(references.llama_cpp_logits(path), expected[: len(BYTE_IDS)]) < 0.02


def test_ollamas_qwen35_matches_transformers(saved, tmp_path):
    folder, expected = saved("qwen3.5 moe")
    usual = opened(folder)
    keys = {
        "attention.head_count_kv": [0, 2, 0],
        "attention.recurrent_layers": None,
        "full_attention_interval": None,
        "rope.dimension_sections": [2, 1, 1],
        "ssm.v_head_reordered": True,
    }
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): t for name, t in usual.tensors.items()}
    others = ["v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight"]
    tensors |= dict.fromkeys(others, Tensor.from_array("", [1.0]))
    theirs = attrs.evolve(with_keys(usual, keys), tensors=tensors, vocabulary=None)

    path = write_gguf(theirs, tmp_path / "ollama.gguf")

    assert_logits(path, expected)
    c = opened(path).config
    assert (c.get("attention.head_count_kv"), len(c.get("rope.dimension_sections"))) == (2, 4)


def test_an_early_file_of_qwen3_next_matches_transformers(saved):
    folder, expected = saved("qwen3-next odd")
    own = open_untranslated(folder, discover()).tensors
    changes = {}
    for layer in (0, 2):
        fused = own[f"model.layers.{layer}.linear_attn.in_proj_qkvz.weight"]
        parts = {"ssm_in": fused, "attn_qkv": None, "attn_gate": None}
        changes |= {f"blk.{layer}.{name}.weight": tensor for name, tensor in parts.items()}

    assert_logits(opened(folder).with_tensors(changes), expected)


def test_a_fused_and_scaled_matrix_matches_transformers(saved):
    folder, expected = saved("qwen3.5 odd")
    view = opened(folder)
    changes = {"blk.1.attn_qkv.scale": [4.0], "blk.0.ssm_alpha.scale": [0.5]}
    changes["blk.0.ssm_alpha.weight"] = 2 * view.tensors["blk.0.ssm_alpha.weight"].to_numpy()
    for suffix, divisor in (("weight", 4), ("bias", 1)):
        parts = [view.tensors[f"blk.1.attn_{part}.{suffix}"] for part in "qkv"]
        changes[f"blk.1.attn_qkv.{suffix}"] = (
            np.concatenate([t.to_numpy() for t in parts]) / divisor
        )
        view = view.with_tensors({part.name: None for part in parts})

    view = view.with_tensors({name: Tensor.from_array(name, a) for name, a in changes.items()})

    assert_logits(view, expected)


def test_lfm2s_first_spelling_of_its_settings_matches_transformers(saved, copied):
    newer = ["layer_types", "intermediate_size", "tie_word_embeddings", "rope_parameters"]
    older = {"full_attn_idxs": [1], "block_ff_dim": 50, "rope_theta": 500.0}
    edit_json((folder := copied("lfm2")) / "config.json", remove=newer, **older)

    assert_logits(folder, saved("lfm2")[1])


def test_only_the_declared_draft_blocks_may_go_unused(saved, llama_cpps):
    checkpoint = opened(llama_cpps["qwen3.5"])
    draft = checkpoint.tensors["blk.3.nextn.eh_proj.weight"]

    without = {name: None for name in checkpoint.tensors if name.startswith("blk.3.")}
    assert_logits(checkpoint.with_tensors(without), saved("qwen3.5")[1])
    for stray in ("blk.2.nextn.eh_proj.weight", "blk.30.nextn.eh_proj.weight"):
        with pytest.raises(UnsupportedModel, match=f"does not use: '{stray}'. Running"):
            load(checkpoint.with_tensors({stray: draft}))


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("qwen3.5 odd", {"attn_output_gate": False}, "'attn_output_gate' is False"),
        ("qwen3.5 odd", {"output_gate_type": "sigmoid"}, "'output_gate_type' is 'sigmoid'"),
        ("qwen3.5 odd", {"hidden_act": "gelu"}, "'hidden_act' is 'gelu'"),
        ("qwen3.5 odd", {"layer_types": ["linear_attention"]}, "an entry for each layer"),
        ("qwen3.5 odd", {"linear_num_key_heads": 4}, "a divisor of the 6 value heads"),
        ("qwen3.5 odd", {"linear_conv_kernel_dim": 4}, r"ssm_conv1d.* call for \[124, 1, 4\]"),
        ("qwen3-next", {"layer_types": ["sliding_attention"] * 3}, "sets 'layer_types'"),
        ("lfm2", {"layer_types": ["conv"] * 3}, "lacks the tensor 'blk.1.shortconv.in_proj"),
        ("lfm2", {"architectures": ["Lfm2BidirectionalModel"]}, "only look back"),
        ("lfm2", {"is_causal": False}, "only look back"),
        ("lfm2", {"tie_embedding": False}, "lacks the tensor 'lm_head.weight'"),
        ("granite", {"time_step_limit": [0.0, 0.1]}, "sets 'time_step_limit'"),
        ("granite", {"position_embedding_type": "alibi"}, "'position_embedding_type' is 'alibi'"),
    ],
)
def test_a_folders_wrong_setting_is_named(variant, changes, message, copied):
    edit_json((folder := copied(variant)) / "config.json", **changes)
    with pytest.raises((ModelFileError, UnsupportedModel), match=message):
        load(folder)


@pytest.mark.parametrize("variant", ["qwen3.5", "qwen3-next", "lfm2", "granite"])
def test_a_folders_unknown_tensor_is_named(variant, copied):
    edit_weights(folder := copied(variant), lambda a: a.update({"model.extra": np.ones(3, "f4")}))
    with pytest.raises(UnsupportedModel, match=r"'model\.extra'"):
        load(folder)


WRONG_VALUES = [None, True, 0, -1, 1, 2**62, 0.5, "x", [], [1, "x"], [0], {}]


@pytest.mark.parametrize("variant", ["qwen3.5 odd", "qwen3-next", "lfm2", "granite moe"])
def test_no_setting_however_wrong_causes_a_crash(variant, saved):
    registry = discover()
    folder = open_untranslated(saved(variant)[0], registry)
    view = open_checkpoint(folder, registry)
    ours = ("linear_", "mamba_", "conv_", "layer_types", "ssm.", "attention.", "full_", "shortconv")

    for checkpoint in (folder, view):
        keys = [key.removeprefix(checkpoint.config.prefix) for key in checkpoint.metadata]
        keys = [key for key in keys if key.startswith(ours)]
        assert keys
        for key, value in itertools.product(keys, WRONG_VALUES):
            with contextlib.suppress(InferloomError):
                build_graph(
                    open_checkpoint(with_keys(checkpoint, {key: value}), registry), registry
                )


@pytest.mark.parametrize("variant", ["qwen3.5 odd", "qwen3-next", "lfm2", "granite moe"])
def test_a_missing_or_misshapen_tensor_of_a_mixer_is_an_error(variant, saved):
    registry = discover()
    folder = open_untranslated(saved(variant)[0], registry)
    mixers = ("linear_attn.", "conv.", "mamba.")
    names = [name for name in folder.tensors if name.partition("layers.0.")[2].startswith(mixers)]
    assert names

    for name in names:
        values = folder.tensors[name].to_numpy()
        wrong = [Tensor.from_array(name, each) for each in (values[1:], values[..., 1:])]
        for tensor in wrong if name.endswith("conv1d.bias") else [None, *wrong]:
            with pytest.raises(ModelFileError):
                build_graph(
                    open_checkpoint(folder.with_tensors({name: tensor}), registry), registry
                )
