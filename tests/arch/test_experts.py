"""GGUF's keys and tensors for experts, scales beside matrices, and the views of a stack."""

import attrs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from inferloom import Checkpoint, Tensor
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom_layers import translate_expert_decoder
from support import references
from support.references import BACKENDS, exact_logits, load
from support.tiny_models import tiny_llama, write_gguf


def mixture(experts=5, **settings):
    return tiny_llama(experts=experts, feed_forward=38, vocabulary=True, settings=settings)


def with_arrays(model, arrays):
    tensors = {n: None if a is None else Tensor.from_array(n, a) for n, a in arrays.items()}
    return model.with_tensors(tensors)


def test_a_fused_stack_with_biases_and_scales_means_its_two_halves(rng, tmp_path):
    model, apart, fused = mixture(), {}, {}
    for block in ("blk.0", "blk.1"):
        gate, up, both = (f"{block}.ffn_{part}_exps" for part in ("gate", "up", "gate_up"))
        bias, scale = rng.standard_normal((5, 76)), rng.uniform(0.5, 2, 5)
        apart |= {f"{gate}.bias": bias[:, :38], f"{up}.bias": bias[:, 38:]}
        apart |= {f"{gate}.scale": scale, f"{up}.scale": scale}
        halves = [model.tensors[f"{name}.weight"].to_numpy() for name in (gate, up)]
        fused |= {f"{both}.weight": np.concatenate(halves, axis=1), f"{both}.bias": bias}
        fused |= {f"{both}.scale": scale, f"{gate}.weight": None, f"{up}.weight": None}
    path = write_gguf(with_arrays(model, fused), tmp_path / "fused.gguf")

    for backend in BACKENDS:
        assert_array_equal(
            exact_logits(path, backend), exact_logits(with_arrays(model, apart), backend)
        )


@pytest.mark.parametrize("experts", [0, 5])
@pytest.mark.parametrize(
    "reader", ["inferloom", pytest.param("llama.cpp", marks=pytest.mark.reference)]
)
def test_a_scale_multiplies_its_matrix_and_an_input_scale_does_nothing(
    experts, reader, rng, tmp_path
):
    model, arrays = mixture(experts), {}
    for name, tensor in model.tensors.items():
        if name.startswith("blk.") and not name.endswith(("_norm.weight", "_inp.weight")):
            scale = rng.uniform(0.2, 3, tensor.shape[:-2] or 1)
            arrays[name] = tensor.to_numpy() / scale.reshape(*tensor.shape[:-2], 1, 1)
            arrays[name.replace(".weight", ".scale")] = scale
            arrays[name.replace(".weight", ".input_scale")] = scale + 1
    path = write_gguf(with_arrays(model, arrays), tmp_path / "scaled.gguf")

    if reader == "llama.cpp":
        assert_allclose(references.llama_cpp_logits(path), exact_logits(path), atol=1e-3)
    else:
        for backend in BACKENDS:
            assert_allclose(exact_logits(path, backend), exact_logits(model), atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "arrays", "message"),
    [
        ({"expert_count": 4}, {}, "'llama.expert_count' is 4, but must be the 5 that blk.0.ffn_g"),
        ({"expert_count": 6}, {}, "'llama.expert_count' is 6, but must be the 5"),
        ({"expert_count": 0}, {}, "'llama.expert_count' is 0"),
        (
            {"expert_used_count": 6},
            {},
            "is 6, but must be at most 'llama.expert_count', which is 5",
        ),
        ({"expert_used_count": 0}, {}, "'llama.expert_used_count' is 0"),
        ({"expert_gating_func": 4}, {}, "'llama.expert_gating_func' is 4, which is not supported"),
        ({"expert_shared_count": 1}, {}, "lacks the tensor 'blk.0.ffn_gate_shexp.weight'"),
        ({"leading_dense_block_count": 1}, {}, "lacks the tensor 'blk.0.ffn_up.weight'"),
        ({}, {"blk.1.ffn_up_exps.weight": None}, "lacks the tensor 'blk.1.ffn_up_exps.weight'"),
        (
            {},
            {"blk.1.ffn_down_exps.weight": np.ones((4, 64, 38))},
            r"among 5 experts, but blk.1.ffn_down_exps.weight has shape \[4, 64, 38\]",
        ),
        ({}, {"blk.1.ffn_gate_up_exps.weight": np.ones((5, 75, 64))}, "two equal parts"),
    ],
)
def test_a_ggufs_wrong_count_or_missing_expert_is_named(settings, arrays, message, tmp_path):
    path = write_gguf(with_arrays(mixture(**settings), arrays), tmp_path / "model.gguf")
    with pytest.raises((ModelFileError, UnsupportedModel), match=message):
        load(path)


def test_a_count_of_experts_in_a_dense_file_is_an_error():
    with pytest.raises(ModelFileError, match=r"lacks the tensor 'blk\.0\.ffn_gate_inp\.weight'"):
        load(mixture(0, expert_count=8, expert_used_count=2))


@pytest.mark.parametrize("layout", ["separate", "stacked", "transposed", "alternating"])
def test_reading_rows_of_a_stack_touches_only_their_own_experts(layout, rng):
    gate, up, down = rng.standard_normal((3, 7, 6, 6), np.float32)
    fused = np.concatenate([gate, up], axis=1)
    if layout == "alternating":
        fused = np.stack([gate, up], axis=2).reshape(fused.shape)
    arrays = {"gate_up_proj": fused, "down_proj": down}
    if layout == "transposed":
        arrays = {name: stack.swapaxes(1, 2) for name, stack in arrays.items()}
    elif layout == "separate":
        stacks = {"gate": gate, "up": up, "down": down}
        arrays = {f"{i}.{n}_proj.weight": s[i] for n, s in stacks.items() for i in range(7)}
    sizes_read = []

    def watched(name, array):
        tensor = Tensor.from_array(name, array)

        def read(start, stop):
            sizes_read.append((stop - start) * tensor.columns)
            return tensor.read(start, stop)

        return attrs.evolve(tensor, read=read)

    sizes = ["hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
    config = dict(zip(sizes, [6, 6, 1, 1], strict=True)) | {"max_position_embeddings": 8}
    folder = Checkpoint(
        source="folder",
        metadata=config | {"num_experts": 7, "num_experts_per_tok": 2},
        tensors={f"model.layers.0.mlp.experts.{n}": watched(n, a) for n, a in arrays.items()},
    )

    view = translate_expert_decoder(folder, "mine", alternating=layout == "alternating")

    assert not sizes_read
    for name, expected in (("gate", gate), ("up", up), ("down", down)):
        stack = view.tensors[f"blk.0.ffn_{name}_exps.weight"]
        sizes_read.clear()
        assert_array_equal(stack.floats(10, 15), expected.reshape(-1, 6)[10:15])
        assert sum(sizes_read) <= 2 * fused[0].size
        assert_array_equal(stack.to_numpy(), expected)
