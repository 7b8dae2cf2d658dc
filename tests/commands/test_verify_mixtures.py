"""`verify` on mixtures of experts, where a near tie in a router is no fault."""

import itertools

import attrs
import numpy as np
import pytest

from inferloom import Tensor, testing
from inferloom.registry import discover
from inferloom.sources import open_checkpoint
from support import cli, mixtures
from support.mixtures import PLUGIN
from support.references import edit_weights

pytestmark = pytest.mark.reference


def ops_check(source, **options):
    ops, outputs = itertools.islice(testing.findings(source, plugins=[PLUGIN], **options), 2)
    assert outputs.passed or not ops.passed
    return ops


def changed(folder, tensors={}, settings={}):
    """The folder's model, with a function applied to some tensors, or with other settings."""
    view = open_checkpoint(folder, discover([PLUGIN]))
    view = view.with_tensors(
        {n: Tensor.from_array(n, edit(view.tensors[n].to_numpy())) for n, edit in tensors.items()}
    )
    keys = {view.config.prefix + key: value for key, value in settings.items()}
    return attrs.evolve(view, metadata={**view.metadata, **keys})


@pytest.mark.parametrize("variant", ["granite 4", "qwen3vl", "glm", "qwen2", "gpt-oss mxfp4"])
def test_a_mixture_passes(variant, tmp_path):
    mixtures.save(variant, tmp_path)

    finding = ops_check(tmp_path)

    assert finding.passed, finding.detail
    assert "near tie" not in finding.detail


@pytest.mark.parametrize("variant", ["mixtral", "gpt-oss"])
def test_a_16_bit_file_passes_every_check(variant, tmp_path):
    mixtures.save(variant, folder := tmp_path / "folder")
    cli.run("convert", folder, path := tmp_path / "model.gguf", "--quantize", "F16")

    outcome = cli.run("verify", path, "--reference", folder, "--json", "-t", 1)

    passed = {record["check"] for record in outcome.records if record["passed"]}
    assert passed >= {"ops", "outputs", "batching", "backend cpu"}


def save_with_twins(variant, folder, twins):
    """Give runs of experts the router rows of others, so that they tie for every token."""

    def copy_rows(arrays):
        for name, array in arrays.items():
            if name.endswith(("router.weight", "router.bias", ".gate.weight", "correction_bias")):
                array[twins : 2 * twins] = array[:twins]

    mixtures.save(variant, folder)
    edit_weights(folder, copy_rows)


def tilted(twins, change):
    """Scales the router rows of the twins, which decides each tie by the sign of its logit."""
    return lambda rows: rows * (1 + change * (np.arange(len(rows)) // twins == 1))[:, None]


# Scores are ranked as logits, as probabilities and in groups. The first two also run past a window.
@pytest.mark.parametrize(("variant", "twins"), [("gpt-oss", 1), ("mixtral window", 1), ("glm", 3)])
def test_a_near_tie_is_told_from_a_wrong_choice(variant, twins, tmp_path):
    save_with_twins(variant, tmp_path, twins)
    router = "blk.1.ffn_gate_inp.weight"

    near = ops_check(changed(tmp_path, {router: tilted(twins, 2e-6)}))
    far = ops_check(changed(tmp_path, {router: tilted(twins, 2e-2)}))

    assert near.passed, near.detail
    assert "near tie, which is no fault" in near.detail
    assert "The first op that differs is linear blk.1.ffn_gate_inp:" in far.detail


def swap_two(stack):
    return stack[[1, 0, *range(2, len(stack))]]


WRONG_CHOICE = "route after blk.1.ffn_gate_inp: for"


@pytest.mark.parametrize(
    ("variant", "tensors", "settings", "culprit"),
    [
        ("glm", {"blk.1.exp_probs_b.bias": lambda bias: 0.8 * bias}, {}, WRONG_CHOICE),
        ("glm", {}, {"expert_group_used_count": 3}, WRONG_CHOICE),
        ("mixtral", {}, {"expert_used_count": 2}, "route after blk.0.ffn_gate_inp:"),
        ("mixtral", {}, {"expert_weights_norm": False}, "expert_linear blk.0.ffn_down_exps:"),
        ("mixtral", {"blk.1.ffn_up_exps.weight": swap_two}, {}, "expert_linear blk.1.ffn_up_exps:"),
        ("gpt-oss", {"blk.1.ffn_down_exps.bias": swap_two}, {}, "expert_linear blk.1.ffn_down_e"),
        ("gpt-oss", {"blk.1.attn_sinks.weight": swap_two}, {}, "attention after blk.1.attn_q:"),
    ],
)
def test_a_planted_fault_is_traced_to_its_op(variant, tensors, settings, culprit, tmp_path):
    mixtures.save(variant, tmp_path)

    finding = ops_check(changed(tmp_path, tensors, settings))

    assert finding.passed is False
    assert culprit in finding.detail.partition("The first op that differs is ")[2]
