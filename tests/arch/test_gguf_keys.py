"""Keys that other converters write are read as llama.cpp reads them, or refused by name."""

import math

import attrs
import numpy as np
import pytest

from inferloom.errors import ModelFileError, UnsupportedModel
from support import references
from support.references import BYTE_IDS, load, load_exact
from support.tiny_models import tiny_bert, tiny_gemma, tiny_llama, write_gguf

YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 64,
}


def decoder(settings, architecture="llama"):
    return tiny_llama(vocabulary=True, architecture=architecture, settings=settings)


CASES = {
    "yarn_attn_factor": decoder(YARN | {"rope.scaling.yarn_attn_factor": 0.8782}, "qwen3"),
    "attn_factor": decoder(YARN | {"rope.scaling.attn_factor": 0.8}),
    "yarn_ext_factor": decoder(YARN | {"rope.scaling.yarn_ext_factor": 0.5}),
    "scale_linear": decoder({"rope.scale_linear": 4.0}),
    "no scaling": decoder({"rope.scaling.type": "none", "rope.scaling.factor": 4.0}),
    "longrope's factor": decoder({"rope.scaling.type": "longrope", "rope.scaling.factor": 4.0}),
    "heads by layer": decoder({"attention.head_count_kv": np.array([2, 2], np.int32)}),
    "gemma3's attention cap": tiny_gemma(settings={"attn_logit_softcapping": 0.5}),
}


@pytest.mark.reference
@pytest.mark.parametrize("case", CASES)
def test_a_key_means_what_it_does_to_llama_cpp(case, tmp_path):
    path = write_gguf(CASES[case], tmp_path / "model.gguf")
    with load_exact(path) as model:
        logits = model.logits(BYTE_IDS)
    references.assert_same_distributions(references.llama_cpp_logits(path), logits)


@pytest.mark.parametrize(("magnitude", "warnings"), [(0.8782, 1), (1 + 0.1 * math.log(4), 0)])
def test_a_yarn_magnitude_that_is_not_applied_gets_one_warning(magnitude, warnings, caplog):
    load(decoder(YARN | {"rope.scaling.yarn_attn_factor": magnitude})).close()
    assert caplog.text.count("yarn_attn_factor") == warnings


@pytest.mark.parametrize(
    "key", ["attention.head_count", "attention.head_count_kv", "attention.sliding_window_pattern"]
)
def test_a_list_that_leaves_out_a_layer_is_named(key):
    with pytest.raises(ModelFileError, match=f"{key}.*for each layer"):
        load(tiny_gemma(settings={key: [tiny_gemma().config.get(key)]}))


@references.on_both_backends
def test_layers_may_differ_in_their_number_of_kv_heads(backend):
    def with_rows(rows, settings):
        model, names = decoder(settings), ("blk.1.attn_k.weight", "blk.1.attn_v.weight")
        return model.with_tensors({name: model.tensors[name].take_rows(rows) for name in names})

    one_head = with_rows(np.arange(16), {"attention.head_count_kv": [2, 1]})
    that_head_twice = with_rows(np.tile(np.arange(16), 2), {})
    with load_exact(that_head_twice, backend) as usual, load_exact(one_head, backend) as model:
        references.assert_same_distributions(usual.logits(BYTE_IDS), model.logits(BYTE_IDS))


@pytest.mark.parametrize("key", ["attention.key_length", "rope.dimension_count"])
def test_windowed_layers_may_have_sizes_of_their_own(key):
    sizes = {key: 8, f"{key}_swa": 16}
    with load(tiny_gemma(layers=1, settings=sizes)) as own, load(tiny_gemma(layers=1)) as usual:
        assert (own.logits(BYTE_IDS) == usual.logits(BYTE_IDS)).all()


@pytest.mark.parametrize(
    ("model", "key", "value"),
    [
        (tiny_gemma("gemma2", {"rope.scaling.factor": 2.0}), "gemma2.rope.freq_base_swa", 50.0),
        (tiny_bert(reranker=True), "bert.classifier.pooling_type", 4),
        (tiny_bert(reranker=True), "bert.classifier.activation", "mish"),
        (tiny_llama(), "prism.hadamard.version", 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_key_that_is_not_implemented_is_refused_by_name(model, key, value, tmp_path):
    changed = attrs.evolve(model, metadata={**model.metadata, key: value})
    with pytest.raises(UnsupportedModel, match=key):
        load(write_gguf(changed, tmp_path / "model.gguf"))
