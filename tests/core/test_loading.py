import logging

import attrs
import numpy as np
import pytest

import inferloom
from inferloom import Tensor, errors
from inferloom.backend import Backend
from support.tiny_models import tiny_bert, tiny_llama


def with_tensor(name, shape):
    tensor = None if shape is None else Tensor.from_array(name, np.ones(shape))
    return tiny_llama().with_tensors({name: tensor})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (with_tensor("blk.0.extra.weight", 4), "does not use: 'blk.0.extra.weight'"),
        (with_tensor("blk.1.ffn_up.weight", None), "lacks the tensor 'blk.1.ffn_up.weight'"),
        (with_tensor("blk.1.ffn_down.weight", (64, 32)), r"blk.1.ffn_down.weight \[64, 32\]"),
        (with_tensor("blk.0.attn_k.weight", (48, 64)), "blk.0.attn_k.weight gives 48"),
        (with_tensor("output_norm.weight", 63), r"output_norm.weight has shape \[63\]"),
        (tiny_llama(settings={"block_count": 0}), "'llama.block_count' is 0"),
        (
            attrs.evolve(tiny_llama(), metadata={"general.architecture": "mamba"}),
            "architecture 'mamba'.*Installed: .*llama",
        ),
        ("./no/such/model.gguf", "does not exist"),
        (7, "a path or a hub id"),
    ],
)
def test_a_wrong_model_is_refused_with_the_cause(source, message):
    with pytest.raises(inferloom.InferloomError, match=message):
        inferloom.load(source, backend="numpy")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "nunpy"}, "Did you mean 'numpy'"),
        ({"quantize": "q9"}, "No quantization is named 'Q9'.*Q4_0"),
        ({"threads": 0}, "threads=0"),
        ({"mapped": "no"}, "mapped='no'"),
        ({"context": -1}, "context=-1"),
        ({"cache_type_k": "q3"}, "f32, f16, q8_0"),
        ({"overrides": {"lama.block_count": 1}}, "can have no effect"),
    ],
)
def test_a_wrong_setting_is_named(settings, message):
    with pytest.raises(inferloom.InferloomError, match=message):
        inferloom.load(tiny_llama(), **settings)


def test_an_override_replaces_a_key(load):
    assert load(tiny_llama(), overrides={"llama.context_length": 40}).info.context == 40


def test_a_context_past_training_warns_and_past_the_position_table_fails(load, caplog):
    assert load(tiny_llama(context=64), context=128).info.context == 128
    assert "more than the 64" in caplog.text
    with pytest.raises(errors.ContextOverflow, match="the 64 positions"):
        load(tiny_bert(context=64), context=65)


class Unavailable:
    def __init__(self, expected):
        self.backend = Backend(
            name="absent",
            compile=None,
            unavailable=lambda: "Plug it in.",
            priority=1000,
            expected=expected,
        )

    @inferloom.hookimpl
    def inferloom_backends(self):
        return [self.backend]


@pytest.mark.parametrize(("expected", "level"), [(True, logging.WARNING), (False, logging.INFO)])
def test_auto_logs_why_it_passes_a_backend_over(load, caplog, expected, level):
    with caplog.at_level(logging.INFO, "inferloom"):
        model = load(backend="auto", plugins=[Unavailable(expected)])

    assert model.info.backend != "absent"
    assert [r.levelno for r in caplog.records if "Plug it in." in r.message] == [level]


def test_auto_is_not_stopped_by_a_disputed_backend_that_it_passes_over(load):
    model = load(backend="auto", plugins=[Unavailable(False), Unavailable(False)])

    assert model.info.backend != "absent"


class Copying:
    @inferloom.hookimpl
    def inferloom_backends(self):
        return [Backend(name="copying", compile=None, priority=1000)]


def test_a_backend_that_does_not_declare_mapped_is_never_given_it(caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("INFERLOOM_CACHE", str(tmp_path))
    with pytest.raises(errors.BackendError, match="'copying' lacks the feature 'mapped'"):
        inferloom.load(tiny_llama(), backend="copying", mapped=True, plugins=[Copying()])
    with inferloom.load(tiny_llama(), mapped=True, plugins=[Copying()]):
        assert "in place of 'copying'" in caplog.text


def test_numpy_keeps_no_copy_of_mapped_weights(load):
    source, reads = tiny_llama(), []
    head = source.tensors["output.weight"]
    counted = attrs.evolve(head, read=lambda *rows: reads.append(rows) or head.read(*rows))
    model = load(source.with_tensors({head.name: counted}), backend="numpy", mapped=True)

    for tokens in ([1, 2], [3]):
        np.testing.assert_allclose(model.logits(tokens), load(source).logits(tokens), atol=1e-5)
    assert len(reads) == 2


def test_a_wrong_override_for_a_folders_tokenizer_lists_the_keys_that_act():
    folder = attrs.evolve(tiny_llama(vocabulary=True), metadata={"model_type": "llama"})

    with pytest.raises(errors.InvalidInput, match=r"keys start with general\., tokenizer\.$"):
        inferloom.load_tokenizer(folder, overrides={"lama.block_count": 1})


def test_a_named_backend_never_falls_back(load):
    with pytest.raises(errors.BackendError, match=r"'absent' cannot run\. Plug it in"):
        load(backend="absent", plugins=[Unavailable(False)])
