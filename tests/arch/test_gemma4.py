"""Gemma 4, beside transformers and llama.cpp."""

from functools import partial

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose

from inferloom import Tensor, ops
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom.registry import discover
from inferloom.sources import build_graph
from support import cli, gemma4, llama_cpp, references
from support.gemma4 import FULL, IDS, VARIANTS, WINDOWED, edit_text_config
from support.gguf_files import opened
from support.references import ALL_BACKENDS, edit_weights, load, load_exact

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def save_variant():
    return gemma4.save


@pytest.fixture(scope="module")
def llama_cpps(saved):
    return llama_cpp.convert_tiny({variant: saved(variant)[0] for variant in VARIANTS})


assert_logits = partial(references.assert_logits, ids=IDS)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_folder_matches_transformers_in_steps_that_cut_across_windows(variant, saved, gpu):
    for backend in ALL_BACKENDS:
        assert_logits(*saved(variant), backend, step_tokens=23)


@pytest.mark.parametrize("variant", VARIANTS)
def test_llama_cpps_file_matches_transformers(variant, saved, llama_cpps, gpu):
    for backend in ALL_BACKENDS:
        assert_logits(llama_cpps[variant], saved(variant)[1], backend)


def test_an_answer_needs_the_sharing_layers_only_for_the_last_row_of_its_prompt(saved, gpu):
    folder, _ = saved("e2b")
    reference = references.pretrained(VARIANTS["e2b"][0], folder)
    expected = references.continuation(reference, IDS, max_new_tokens=12)
    logits = references.forward(reference, IDS + expected)[len(IDS) - 1 : -1]

    for backend in ALL_BACKENDS:
        with load_exact(folder, backend, step_tokens=23) as model:
            done = model.generate(IDS, max_tokens=12, temperature=0, logprobs=0, ignore_eos=True)
        assert done.tokens == expected
        found = [each.logprob for each in done.logprobs]
        assert_allclose(found, references.log_softmax(logits).max(axis=1), atol=1e-3)


@pytest.mark.parametrize("variant", VARIANTS)
def test_what_convert_writes_matches_transformers_here_and_in_llama_cpp(variant, saved, tmp_path):
    folder, expected = saved(variant)
    path = tmp_path / "model.gguf"

    cli.run("convert", folder, path, "-t", 1)

    assert_logits(path, expected)
    # llama.cpp looks its GELU up in a table of float16.
    assert_allclose(references.llama_cpp_logits(path, bos=IDS[0]), expected, atol=2e-2)


def test_the_published_spelling_of_the_full_layers_sizes_means_the_same(saved, copied):
    sizes = {"global_head_dim": 32, "num_global_key_value_heads": 1}
    edit_text_config(folder := copied("mixture"), ["per_layer_config", "rope_parameters"], **sizes)

    assert_logits(folder, saved("mixture")[1])


def test_keys_and_values_are_harmless_only_in_layers_that_share(saved):
    checkpoint = opened(saved("e2b")[0])
    spare = {
        f"blk.4.attn_{name}.weight": checkpoint.tensors[f"blk.0.attn_{name}.weight"]
        for name in ("k", "v", "k_norm")
    }
    assert_logits(checkpoint.with_tensors(spare), saved("e2b")[1])

    with pytest.raises(UnsupportedModel, match=r"does not use: 'blk.4.attn_gate.weight'"):
        load(checkpoint.with_tensors({"blk.4.attn_gate.weight": spare["blk.4.attn_k.weight"]}))
    with pytest.raises(ModelFileError, match=r"lacks the tensor 'blk.1.attn_v.weight'"):
        load(checkpoint.with_tensors({"blk.1.attn_v.weight": None}))


def test_queries_keys_and_values_may_be_fused(saved):
    checkpoint = opened(saved("e2b")[0])
    for layer, source in ((2, 2), (4, 1)):  # one that stores, and one that shares
        names = [f"blk.{layer}.attn_q", f"blk.{source}.attn_k", f"blk.{source}.attn_v"]
        rows = np.vstack([checkpoint.tensors[f"{name}.weight"].to_numpy() for name in names])
        changes = {f"blk.{layer}.attn_{part}.weight": None for part in "qkv"}
        changes[f"blk.{layer}.attn_qkv.weight"] = Tensor.from_array("fused", rows)
        checkpoint = checkpoint.with_tensors(changes)

    assert_logits(checkpoint, saved("e2b")[1])


@pytest.mark.parametrize("quantize", [None, "F16"])
def test_only_the_wanted_rows_of_the_per_layer_table_are_read(quantize, saved):
    checkpoint = opened(saved("e2b")[0])
    table, rows_read = checkpoint.tensors["per_layer_token_embd.weight"], []

    def read(start, stop):
        rows_read.extend(range(start, stop))
        return table.read(start, stop)

    watched = checkpoint.with_tensors({table.name: attrs.evolve(table, read=read)})
    with load(watched, quantize=quantize) as model:
        model.logits(IDS)

    assert sorted(rows_read) == sorted(set(IDS))
    graph, _ = build_graph(watched, discover())
    looked_up = [node.op.table for node in graph.nodes if isinstance(node.op, ops.Lookup)]
    assert watched.tensors[table.name] in looked_up


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("e2b", {"num_kv_shared_layers": 6}, "shared_kv_layers' is 6, but must be below"),
        ("e2b", {"num_kv_shared_layers": 4}, "each kind of layer has a cache"),
        ("e2b", {"hidden_size_per_layer_input": 6}, "per_layer_input' is 6"),
        ("e2b", {"hidden_size_per_layer_input": 0}, "does not use: .*inp_gate"),
        ("e2b", {"attention_k_eq_v": True}, "has the v_proj of layer 2"),
        ("e2b", {"layer_types": [WINDOWED, FULL]}, "an entry for each layer"),
        ("e2b", {"use_bidirectional_attention": "all"}, "'use_bidirectional_attention' is 'all'"),
        ("e2b", {"hidden_activation": "silu"}, "'hidden_activation' is 'silu'"),
        ("e2b", {"per_layer_config": {"2": {"head_dim": 32}}}, "all full layers alike"),
        ("e2b", {"per_layer_config": {"2": {"sliding_window": 3}}}, "2.sliding_window' to 3"),
        ("e2b", {"per_layer_config": {"6": {}}}, "keyed by the layers' numbers"),
        ("mixture", {"attention_k_eq_v": False}, "lacks the v_proj of layer 2"),
        ("mixture", {"enable_moe_block": False}, "does not use: .*_exps"),
        ("mixture", {"num_experts": 8}, "'num_experts' is 8, but must be the 7"),
    ],
)
def test_a_folders_wrong_setting_is_named(variant, changes, message, copied):
    edit_text_config(folder := copied(variant), **changes)
    with pytest.raises((ModelFileError, UnsupportedModel), match=message):
        load(folder)


def test_a_folder_without_a_layers_scalar_is_refused(copied):
    edit_weights(folder := copied("mixture"), lambda a: a.pop("model.layers.1.layer_scalar"))
    with pytest.raises(ModelFileError, match="lacks the layer_scalar of layer 1"):
        load(folder)
