"""A plugin author's likely slips are named or understood, and never give a wrong answer."""

import attrs
import numpy as np
import pytest

import inferloom
from inferloom import Attention, Checkpoint, Outputs, Rope, Tensor
from inferloom.errors import InferloomError, PluginError
from inferloom.loader import Quantization
from support.plugin_ops import plugin

TABLE = np.arange(64, dtype=np.float32).reshape(8, 8) / 64
SCALE = np.arange(8, dtype=np.float32)
FOLDER = {"model_type": "toy"}


@pytest.fixture
def toy(tmp_path):
    """Loads a folder of a table and a scale. `finish(g, x, w)` returns the outputs."""

    def translate(checkpoint):
        return checkpoint.translate(
            "toy", settings={}, names={"(table|scale)": r"\1"}, ignore="junk"
        )

    def load(finish=lambda g, x, w: outputs(x), *, plugins=(), quantize=None, **fields):
        architecture = inferloom.Architecture(
            name="toy",
            build=lambda g, w, c: finish(g, g.lookup(g.tokens, w["table"]), w),
            **{"model_types": ("toy",), "from_huggingface": translate} | fields,
        )
        arrays = {"table.weight": TABLE, "scale.weight": SCALE, "junk": SCALE}
        tensors = {name: Tensor.from_array(name, array) for name, array in arrays.items()}
        source = Checkpoint(source="toy", metadata=FOLDER, tensors=tensors, folder=tmp_path)
        plugins = [plugin("inferloom_architectures", architecture), *plugins]
        return inferloom.load(source, backend="numpy", plugins=plugins, quantize=quantize)

    return load


def outputs(x, **fields):
    return Outputs(**{"context_length": 8, "logits": x, "ignorable": r"scale\..*"} | fields)


def attending(**fields):
    return lambda g, x, w: g.attention(
        x, x, x, Attention(heads=1, kv_heads=1, head_size=8, **fields)
    )


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda g, x, w: x, "must return Outputs"),
        (lambda g, x, w: outputs(None), "one of logits, states, relevance and classifier"),
        (lambda g, x, w: outputs(x, context_length=0), "with a context_length"),
        (lambda g, x, w: outputs(x, pooling="CLS"), "pooling='CLS'.*'cls'"),
        (lambda g, x, w: outputs(x, defaults={"temprature": 0}), "'toy'.*mean 'temperature'"),
        (lambda g, x, w: Rope(head_size=8, frequencies=[1], pairing="half"), "'halves'"),
        (attending(kind="casual"), "kind='casual'.*'causal'"),
        (lambda g, x, w: g.split(x, [x.width / 2] * 2), "an integer, not 0.0"),
        (attending(window=0), "window of 0"),
    ],
)
def test_a_slip_in_build_is_named_at_load(toy, finish, message):
    with pytest.raises(InferloomError, match=message):
        toy(finish)


@pytest.mark.parametrize("view", [lambda checkpoint: None, lambda checkpoint: checkpoint])
def test_from_huggingface_has_to_translate(toy, view):
    with pytest.raises(PluginError, match=r"must return what translate"):
        toy(from_huggingface=view)


def test_one_string_is_one_model_type(toy):
    toy(model_types="toy").close()
    with pytest.raises(InferloomError, match="model_type 'toy', for which no plugin"):
        toy(model_types="toy_vision")


def test_defaults_take_the_forms_that_options_take(toy):
    with toy(lambda g, x, w: outputs(x, defaults={"stop": "END"})) as model:
        assert model.defaults["stop"] == ("END",)


def test_a_tensor_serves_as_a_constant_row(toy):
    with toy(lambda g, x, w: outputs(x * w["scale"].weight + w["scale"].weight)) as model:
        np.testing.assert_allclose(model.logits([2, 5]), TABLE[[2, 5]] * SCALE + SCALE)


def test_a_quantization_may_be_named_in_lower_case(toy):
    def negated(checkpoint):
        return checkpoint.with_tensors({"table.weight": Tensor.from_array("", -TABLE)})

    recipe = plugin("inferloom_weight_types", Quantization(name="minus", apply=negated))
    with toy(plugins=[recipe], quantize="minus") as model:
        np.testing.assert_array_equal(model.logits([3]), -TABLE[[3]])


@attrs.define
class Keeping(inferloom.Sampler):
    which: list

    def apply(self, logits):
        logits.keep(self.which)


def test_keep_takes_a_list_but_no_short_mask_and_may_leave_nothing(toy):
    def generate(which, **options):
        kind = inferloom.SamplerKind(
            name="k", options=(), order=1, create=lambda *_: Keeping(which)
        )
        with toy(plugins=[plugin("inferloom_samplers", kind)]) as model:
            return model.generate([1], max_tokens=2, **options).tokens

    assert generate([3]) == [3, 3]
    with pytest.raises(PluginError, match="mask has 2 entries, but 8 tokens"):
        generate([False, True])
    for beams in (None, 2):
        with pytest.raises(InferloomError, match="No token is left"):
            generate([], beams=beams)
