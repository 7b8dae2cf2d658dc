import logging

import attrs
import numpy as np
import pytest

import inferloom
from inferloom import Tensor
from inferloom.errors import InvalidInput
from inferloom_quants import apply_types
from support import llama_cpp
from support.gguf_files import opened, stored, tensor_types
from support.tiny_models import tiny_bert, tiny_gpt_oss, tiny_llama, tiny_t5, write_gguf
from support.tiny_variants import tiny_gemma4, tiny_latent

RECIPES = ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K_M", "Q5_K_M", "Q6_K"]
RECIPES += [
    "MXFP4_MOE",
    "Q2_K",
    "Q3_K_S",
    "Q3_K_M",
    "Q3_K_L",
    "Q4_K_S",
    "Q5_K_S",
    "IQ4_NL",
    "IQ4_XS",
]


def with_shared_experts():
    """Each layer has two down projections."""
    sizes = {"width": 32, "layers": 9, "feed_forward": 32, "vocabulary": True}
    keys = {"logit_scale": 1.0, "expert_shared_feed_forward_length": 32}
    mixture = tiny_llama(**sizes, experts=3, architecture="granitemoe", settings=keys)
    shared = {
        name.replace(".weight", "_shexp.weight"): tensor
        for name, tensor in tiny_llama(**sizes).tensors.items()
        if name not in mixture.tensors
    }
    return mixture.with_tensors(shared)


MODELS = {
    # In each model, some rows suit the K-quants' blocks of 256 and others only blocks of 32.
    "deep": lambda: tiny_llama(
        width=256, layers=17, heads=4, kv_heads=1, head_size=16, feed_forward=32, vocabulary=True
    ),
    "tied": lambda: tiny_llama(width=32, layers=9, feed_forward=256, tied=True, vocabulary=True),
    "eight experts": lambda: tiny_llama(
        width=256, heads=2, kv_heads=1, feed_forward=32, experts=8, vocabulary=True
    ),
    "shared experts": with_shared_experts,
    "biased experts": lambda: tiny_gpt_oss(width=32, feed_forward=256, vocabulary=True),
    "gemma4": lambda: tiny_gemma4(width=256, per_layer=128, feed_forward=32, vocabulary=True),
    "deepseek2": lambda: tiny_latent("deepseek2", width=32, heads=1, rank=256, vocabulary=True),
    "minicpm3": lambda: tiny_latent("minicpm3", width=32, heads=1, rank=256, vocabulary=True),
    "bert": lambda: tiny_bert(width=256, layers=1, feed_forward=32, vocabulary=True),
}


def error_of(tensor, original):
    return np.linalg.norm(tensor.to_numpy() - original.to_numpy())


@pytest.fixture(scope="module", params=MODELS)
def source(request, tmp_path_factory):
    return write_gguf(MODELS[request.param](), tmp_path_factory.mktemp("recipes") / "f32.gguf")


@pytest.mark.reference
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gives_the_tensors_that_llama_quantize_gives(source, recipe, tmp_path):
    llama_cpp.run("llama-quantize", source, tmp_path / "theirs.gguf", recipe, 1)
    theirs, original = opened(tmp_path / "theirs.gguf"), opened(source)

    ours = opened(source, quantize=recipe.lower())

    assert tensor_types(ours) == tensor_types(theirs)
    assert ours.metadata["general.file_type"] == theirs.metadata["general.file_type"]
    for name, tensor in ours.tensors.items():
        if tensor.type.name.endswith(("_K", "_NL", "_XS")):  # the search for scales is our own
            errors = [
                error_of(each.tensors[name], original.tensors[name]) for each in (ours, theirs)
            ]
            assert errors[0] < 1.01 * errors[1], name
        else:
            assert stored(tensor) == stored(theirs.tensors[name]), name


def test_values_fused_with_their_gate_get_the_bits_of_values():
    model = MODELS["deep"]()  # packaged builds of llama-quantize predate the fused name
    fused = {n.replace("attn_v", "attn_qkv_gate"): tensor for n, tensor in model.tensors.items()}

    theirs, ours = (
        tensor_types(opened(each, quantize="Q4_K_M"))
        for each in (model, attrs.evolve(model, tensors=fused))
    )

    assert list(ours.values()) == list(theirs.values())


@pytest.mark.parametrize("recipe", ["Q4_0", "Q4_K_M"])
def test_rows_that_suit_no_block_become_f16(recipe):
    assert (
        tensor_types(opened(tiny_llama(feed_forward=40), quantize=recipe))["blk.0.ffn_down.weight"]
        == "F16"
    )


def test_position_biases_stay_exact():
    kinds = tensor_types(opened(tiny_t5(heads=32, head_size=2), quantize="Q4_0"))

    assert kinds["enc.blk.0.attn_rel_b.weight"] == "F32"
    assert kinds["enc.blk.0.attn_q.weight"] == "Q4_0"


def test_quantizing_at_load_changes_the_logits_only_a_little():
    def logits(**options):
        with inferloom.load(tiny_llama(), backend="numpy", threads=1, **options) as model:
            return model.logits([1, 2, 3])

    exact = logits()

    assert 0 < np.linalg.norm(logits(quantize="q8_0") - exact) < 0.03 * np.linalg.norm(exact)


def test_only_quantizing_again_to_another_type_is_warned_of(caplog):
    with caplog.at_level(logging.WARNING, "inferloom"):
        once = opened(tiny_llama(), quantize="Q8_0")
        opened(once, quantize="Q8_0")
        assert not caplog.messages
        opened(once, quantize="Q4_0")

    (message,) = caplog.messages
    assert "already quantized (Q8_0)" in message


def test_a_value_out_of_range_names_its_tensor():
    huge = Tensor.from_array("", np.full((96, 64), 1e5))
    model = tiny_llama().with_tensors({"blk.1.ffn_up.weight": huge})

    with pytest.raises(InvalidInput, match=r"'blk.1.ffn_up.weight' cannot be stored as F16.*BF16"):
        inferloom.load(model, quantize="F16", threads=1).logits([1])


def test_named_types_may_be_ones_that_no_recipe_is_built_on():
    model = tiny_llama()
    view = apply_types(model, dict.fromkeys(model.tensors, "MXFP4"))

    assert view.tensors["blk.0.attn_q.weight"].type.name == "MXFP4"
    assert view.metadata["general.file_type"] == 38


@pytest.mark.parametrize(
    ("kind", "message"),
    [(None, "no type for 'output.weight'"), ("Q4_K_M", "'Q4_K_M'.*Q4_K,"), ("IQ1_S", "'IQ1_S'")],
)
def test_a_named_type_that_cannot_be_written_is_refused(kind, message):
    model = tiny_llama(width=256)
    types = {name: "Q8_0" for name in model.tensors if name != "output.weight"}

    with pytest.raises(InvalidInput, match=message):
        apply_types(model, types | ({"output.weight": kind} if kind else {}))
