"""Mixtures of experts, beside transformers and llama.cpp."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose

from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom.loader import fingerprint, source_files
from inferloom.registry import discover
from inferloom.sources import open_checkpoint
from inferloom.testing._trial import EIGHT_BITS
from support import cli, llama_cpp, mixtures, references
from support.gguf_files import contents
from support.mixtures import CONVERTED_BY_LLAMA_CPP, IN_LLAMA_CPP, PLUGIN, VARIANTS
from support.references import ALL_BACKENDS, edit_json, edit_weights, load

pytestmark = pytest.mark.reference

# GLM's converter insists on the real vocabulary.
WITH_GGUF = [variant for variant in IN_LLAMA_CPP | CONVERTED_BY_LLAMA_CPP if variant != "glm"]


@pytest.fixture(scope="module")
def save_variant():
    return mixtures.save


@pytest.fixture(scope="module")
def llama_cpps(saved):
    return llama_cpp.convert_tiny({variant: saved(variant)[0] for variant in WITH_GGUF})


def opened(source):
    return open_checkpoint(source, discover([PLUGIN]))


logits = partial(references.exact_logits, plugins=[PLUGIN])
assert_logits = partial(references.assert_logits, plugins=[PLUGIN])


def assert_logits_on_all_backends(variant, source, expected):
    for backend in ALL_BACKENDS:
        if "mxfp4" in variant and backend in ("cpu", "cuda"):
            # These round the activations of a quantized matrix to eight bits.
            assert references.typical_error(logits(source, backend), expected) < 4 * EIGHT_BITS
            assert_logits(source, expected, backend, quantize="F32")
        else:
            assert_logits(source, expected, backend)


@pytest.mark.parametrize("variant", VARIANTS)
def test_stacks_are_traced_to_their_files_so_that_a_packed_copy_can_be_kept(variant, saved):
    stacks = [each for each in opened(saved(variant)[0]).tensors.values() if each.shape[2:]]

    assert all(source_files([stack]) for stack in stacks)
    assert len({fingerprint([stack]) for stack in stacks}) == len(stacks) > 0


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_folder_matches_transformers(variant, saved, gpu):
    assert_logits_on_all_backends(variant, *saved(variant))


@pytest.mark.parametrize("variant", WITH_GGUF)
def test_llama_cpps_file_matches_transformers(variant, saved, llama_cpps, gpu):
    assert_logits_on_all_backends(variant, llama_cpps[variant], saved(variant)[1])


@pytest.mark.parametrize("variant", VARIANTS)
def test_what_convert_writes_matches_transformers_here_and_in_llama_cpp(variant, saved, tmp_path):
    folder, expected = saved(variant)
    path = tmp_path / "model.gguf"

    cli.run("convert", folder, path, "-t", 1, "--plugin", PLUGIN)

    assert_logits(path, expected)
    if variant in IN_LLAMA_CPP:
        assert_allclose(references.llama_cpp_logits(path), expected, atol=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_bits_do_not_depend_on_the_batch(variant, saved):
    references.assert_bits_do_not_depend_on_the_batch(saved(variant)[0], plugins=[PLUGIN])


def test_a_folders_mxfp4_keeps_the_bytes_that_llama_cpps_converter_gives_it(saved, llama_cpps):
    ours, theirs = (
        {name: stored for name, stored in contents(opened(source)).items() if "_exps" in name}
        for source in (saved("gpt-oss mxfp4")[0], llama_cpps["gpt-oss mxfp4"])
    )

    assert ours == theirs
    assert ours["blk.2.ffn_up_exps.weight"][:2] == ("MXFP4", (5, 96, 96))


def test_a_gpt_oss_file_from_before_the_key_does_not_round_yarns_range(saved, llama_cpps):
    checkpoint = opened(llama_cpps["gpt-oss"])
    del checkpoint.metadata["gpt-oss.rope.scaling.yarn_truncate"]

    assert_logits(checkpoint, saved("gpt-oss")[1])
    assert np.abs(saved("gpt-oss")[1] - saved("gpt-oss rounded")[1]).max() > 0.01


@pytest.mark.parametrize("variant", ["granite shared", "mixtral", "qwen3", "qwen3vl", "glm"])
def test_the_layout_that_transformers_has_in_memory_means_the_same(variant, copied):
    folder = copied(variant)
    model = references.pretrained(VARIANTS[variant][0], folder)
    model.save_pretrained(folder / "stacked", save_original_format=False)

    before, after = (contents(opened(each)) for each in (folder, folder / "stacked"))

    assert (folder / "model.safetensors").read_bytes() != (
        folder / "stacked" / "model.safetensors"
    ).read_bytes()
    assert before == after


EXPERT = "model.layers.1.mlp.experts.{}.up_proj.weight"
STACK = "model.layers.1.block_sparse_moe.{}_linear.weight"
BLOCKS = "model.layers.1.mlp.experts.down_proj_{}"


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("mixtral", {"num_local_experts": 4}, "'num_local_experts' is 4, but must be the 5 that"),
        ("mixtral", {"num_local_experts": 6}, "'num_local_experts' is 6, but must be the 5 that"),
        ("granite", {"num_local_experts": 8}, "'num_local_experts' is 8, but must be the 7 that"),
        ("granite", {"num_experts_per_tok": 8}, "is 8, but must be at most 'num_local_experts'"),
        ("granite", {"num_experts_per_tok": 0}, "'num_experts_per_tok' is 0"),
        ("granite shared", {"shared_intermediate_size": 11}, "'shared_intermediate_size' is 11"),
        ("glm", {"n_group": 5}, "12 experts .* cannot form 5 equal groups"),
        ("gpt-oss", {"swiglu_limit": 5.0}, "'swiglu_limit' is 5.0, which is not supported"),
        ("gpt-oss", {"rope_parameters": None}, "'rope_parameters' is None"),
    ],
)
def test_a_folders_wrong_setting_is_named(variant, changes, message, copied):
    edit_json((folder := copied(variant)) / "config.json", **changes)
    with pytest.raises((ModelFileError, UnsupportedModel), match=message):
        load(folder, plugins=[PLUGIN])


def cut(name, *index):
    return lambda arrays: arrays.update({name: arrays[name][index]})


@pytest.mark.parametrize(
    ("variant", "edit", "message"),
    [
        ("qwen3", lambda a: a.pop(EXPERT.format(4)), "lacks expert 4 of 11 for blk.1.ffn_up_exps"),
        ("qwen3", lambda a: a.pop(EXPERT.format(0)), "lacks expert 0 of 11"),
        ("qwen3", lambda a: a.update({EXPERT.format(11): a[EXPERT.format(0)]}), "above 11"),
        ("qwen3", cut(EXPERT.format(4), slice(25)), r"F32 \[25, 72\] as expert 4"),
        ("granite", cut(STACK.format("input"), slice(6)), r"\[6, 76, 72\] .* does not go with"),
        ("granite", lambda a: a.pop(STACK.format("output")), "lacks those experts' down"),
        ("granite", lambda a: a.pop(STACK.format("input")), "lacks the tensor 'blk.1.ffn_gate_e"),
        ("gpt-oss mxfp4", lambda a: a.pop(BLOCKS.format("scales")), "both its '_blocks' and"),
        ("gpt-oss mxfp4", cut(BLOCKS.format("scales"), slice(4)), "do not go with its scales"),
    ],
)
def test_a_folders_missing_or_misshapen_expert_is_named(variant, edit, message, copied):
    edit_weights(folder := copied(variant), edit)
    with pytest.raises(ModelFileError, match=message):
        load(folder)
