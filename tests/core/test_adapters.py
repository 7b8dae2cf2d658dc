"""Adapters beside every architecture's weights, alone and in one batch."""

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import inferloom
from inferloom import Architecture, Tensor
from inferloom.errors import BackendError, InvalidInput, ModelFileError, UnsupportedModel
from inferloom.registry import discover
from inferloom.sources import open_checkpoint
from inferloom_layers import decoder
from support.adapters import random_adapter
from support.conformance import MODELS
from support.references import ALL_BACKENDS, load, load_exact, typical_error
from support.tiny_models import tiny_bert, tiny_llama, tiny_t5, write_gguf

IDS = list(range(3, 80))


def result(model, **options):
    if "embed" in model.info.jobs and "score" not in model.info.jobs:
        return model.token_states(IDS, **options)
    if "score" in model.info.jobs:
        source = IDS[::-1] if model.info.is_encoder_decoder else None
        return model.logits(IDS, source=source, **options)
    return np.log([[each.score for each in model.classify(IDS, **options)]])


@pytest.mark.parametrize("name", [name for name in MODELS if name != "bert-reranker"])
def test_an_adapter_gives_what_the_changed_weights_give(name):
    base = MODELS[name]()
    adapter, changed = random_adapter(base, only=r"(\w+\.)?blk\..*")
    with load_exact(changed) as model:
        expected = result(model)
    with load_exact(base, "cpu", adapters={"a": adapter}) as model:
        assert typical_error(result(model, adapter="a"), expected) < 1e-3
        assert typical_error(result(model), expected) > 0.02
    with load_exact(open_checkpoint(base, discover(), merge=[adapter])) as model:
        assert typical_error(result(model), expected) < 1e-4


@pytest.mark.parametrize("backend", ALL_BACKENDS)
@pytest.mark.parametrize("make", [tiny_bert, tiny_t5, MODELS["qwen3moe"]])
def test_tables_heads_and_experts_on_every_backend(make, backend, request):
    if backend == "cuda":
        request.getfixturevalue("gpu")
    base = make()
    adapter, changed = random_adapter(base, only=".*")
    other, _ = random_adapter(base, rank=7, seed=1, only=".*")
    with load_exact(changed) as model:
        expected = result(model)
    with load_exact(base, backend, adapters={"other": other, "a": adapter}) as model:
        assert typical_error(result(model, adapter="a"), expected) < 3e-3


@pytest.mark.parametrize("target", ["token_embd", "output"])
def test_a_tied_table_is_changed_for_one_use_only(target):
    tied = tiny_llama(tied=True)
    untied = tied.with_tensors({"output.weight": tied.tensors["token_embd.weight"]})
    adapter, changed = random_adapter(untied, only=rf"{target}\.weight")
    with load_exact(changed) as model:
        expected = model.logits(IDS)
    with load_exact(tied, adapters={"a": adapter}) as model:
        assert_allclose(model.logits(IDS, adapter="a"), expected, atol=1e-3)
    with load_exact(open_checkpoint(tied, discover(), merge=[adapter])) as model:
        assert_allclose(model.logits(IDS), expected, atol=1e-3)


def test_an_adapter_for_separate_matrices_fits_a_fused_one():
    def fused(checkpoint):
        for block in ("blk.0", "blk.1"):
            names = [f"{block}.attn_{part}.weight" for part in "qkv"]
            rows = np.vstack([checkpoint.tensors[name].to_numpy() for name in names])
            joined = {f"{block}.attn_qkv.weight": Tensor.from_array("", rows)}
            checkpoint = checkpoint.with_tensors(dict.fromkeys(names) | joined)
        return checkpoint

    adapter, changed = random_adapter(tiny_llama())
    with load_exact(changed) as model:
        expected = model.logits(IDS)
    with load_exact(fused(tiny_llama()), adapters={"a": adapter}) as model:
        assert_allclose(model.logits(IDS, adapter="a"), expected, atol=1e-3)


@pytest.mark.parametrize("quantize", [None, "Q4_0"])
def test_requests_in_one_batch_and_with_one_prefix_give_the_bits_that_they_give_alone(quantize):
    base = tiny_llama()
    adapters = {
        "small": random_adapter(base, only=r".*attn_[qv].*")[0],
        "large": random_adapter(base, rank=40, seed=1, only=".*")[0],
    }
    options = {"max_tokens": 9, "temperature": 0, "logprobs": 3}
    alone = {}
    for name in (None, *adapters):
        own = {name: adapters[name]} if name else None
        with load(base, "cpu", quantize=quantize, adapters=own) as model:
            alone[name] = model.generate(IDS, adapter=name, **options)
    assert len({done.logprobs[0].logprob for done in alone.values()}) == 3

    with inferloom.load(
        base, backend="cpu", threads=2, quantize=quantize, adapters=adapters
    ) as model:
        requests = [model.prepare(IDS, adapter=name, **options) for name in alone]
        first, again = model.generate(requests), model.generate(requests)
        assert model.stats.sequence_steps == 3 * model.stats.steps
    assert first == again == list(alone.values())
    assert [done.usage.cached_tokens for done in first + again] == [0, 0, 0, 64, 64, 64]


def test_a_long_text_keeps_its_adapter_through_every_stage():
    adapter, _ = random_adapter(tiny_bert(), only=".*")
    vectors = []
    for step_tokens in (16, 512):
        with load(tiny_bert(), "cpu", adapters={"a": adapter}, step_tokens=step_tokens) as model:
            vectors.append(model.embed(IDS, adapter="a"))
            assert (model.stats.steps > 1) == (step_tokens == 16)
    assert_array_equal(*vectors)


def test_the_cache_on_disk_knows_an_adapter_by_its_content(tmp_path):
    path = write_gguf(tiny_llama(), tmp_path / "model.gguf")
    found = []
    for seed in (0, 1, 0):
        adapters = {"a": random_adapter(tiny_llama(), seed=seed)[0]}
        with load(path, "cpu", adapters=adapters, cache_dir=tmp_path / "cache") as model:
            found.append(model.generate(IDS * 3, adapter="a", max_tokens=1).usage.cached_tokens)
    assert found[0] == found[1] == 0 < found[2]


def plugin(change):
    """An architecture that does something of its own to one matrix."""

    def build(g, w, c):
        def mixer(g, x, layer):
            return g.linear(x, change(layer.weights["attn_output"].weight))

        return attrs.evolve(decoder(g, w, c, mixer=mixer), ignorable=(r".*attn_[qkv]\..*",))

    class Plugin:
        @inferloom.hookimpl
        def inferloom_architectures(self):
            return [Architecture(name="own", build=build)]

    return Plugin()


@pytest.mark.parametrize(
    "change",
    [
        lambda matrix: matrix.transposed(),
        lambda matrix: Tensor.from_array("", matrix.to_numpy()[::-1, np.roll(np.arange(64), 5)]),
    ],
)
def test_a_plugin_that_rearranges_a_matrix_needs_no_code_for_adapters(change):
    base = tiny_llama(architecture="own")
    adapter, changed = random_adapter(base, only=".*attn_output.*")
    with load(changed, plugins=[plugin(change)]) as model:
        expected = model.logits(IDS)
    with load(base, plugins=[plugin(change)], adapters={"a": adapter}) as model:
        assert_allclose(model.logits(IDS, adapter="a"), expected, atol=1e-3)


def test_a_matrix_that_a_plugin_computes_with_is_refused_by_name():
    base = tiny_llama(architecture="own")
    adapter, _ = random_adapter(base, only=".*attn_output.*")
    halving = plugin(lambda matrix: Tensor.from_array("", matrix.to_numpy() / 2))
    with pytest.raises(UnsupportedModel, match=r"blk\.0\.attn_output.*convert --lora"):
        load(base, plugins=[halving], adapters={"a": adapter})


def changed(adapter, tensors={}, **keys):
    metadata = {**adapter.metadata, **{key.replace("__", "."): v for key, v in keys.items()}}
    return attrs.evolve(adapter, metadata=metadata).with_tensors(tensors)


ADAPTER = random_adapter(tiny_llama())[0]
NOT_FINITE = Tensor.from_array("", np.full((4, 64), np.nan))


@pytest.mark.parametrize(
    ("adapter", "error", "message"),
    [
        (changed(ADAPTER, general__architecture="qwen2"), ModelFileError, "another model.*'qwen2'"),
        (random_adapter(tiny_llama(layers=3))[0], ModelFileError, r"another model.*blk\.2.*lacks"),
        (random_adapter(tiny_llama(feed_forward=32))[0], ModelFileError, "another model.*shape"),
        (changed(ADAPTER, adapter__type="control"), UnsupportedModel, r"adapter\.type"),
        (changed(ADAPTER, adapter__alora__invocation_tokens=[1]), UnsupportedModel, "alora"),
        (changed(ADAPTER, {"output_norm.weight": NOT_FINITE}), UnsupportedModel, "output_norm"),
        (changed(ADAPTER, {"blk.0.attn_q.weight.lora_b": None}), ModelFileError, "lacks.*lora_b"),
        (
            changed(ADAPTER, {"blk.0.attn_q.weight.lora_a": NOT_FINITE}),
            ModelFileError,
            "not finite",
        ),
        (tiny_llama(), InvalidInput, "is no LoRA adapter"),
    ],
)
def test_a_wrong_adapter_is_refused_by_name(adapter, error, message):
    with pytest.raises(error, match=message):
        load(tiny_llama(), adapters={"a": adapter})


def test_wrong_uses():
    with pytest.raises(UnsupportedModel, match="is an adapter, not a whole model"):
        load(ADAPTER)
    with pytest.raises(InvalidInput, match="maps names to sources"):
        load(tiny_llama(), adapters=[ADAPTER])
    with load(tiny_llama(), adapters={"french": ADAPTER}) as model:
        assert model.info.adapters == ("french",)
        for call in (model.generate, model.embed, model.logits):
            with pytest.raises(InvalidInput, match="Did you mean 'french'"):
                call(IDS, adapter="frenhc")


def test_a_backend_without_experts_refuses_by_name():
    class Plugin:
        @inferloom.hookimpl
        def inferloom_backends(self):
            return [attrs.evolve(discover().backends["numpy"], name="old", features=())]

    with pytest.raises(BackendError, match="'experts'"):
        load(tiny_llama(), "old", plugins=[Plugin()], adapters={"a": ADAPTER})
