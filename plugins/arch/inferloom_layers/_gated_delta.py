"""The mixer of "Gated Delta Networks: Improving Mamba2 with Delta Rule" (2024), as Qwen has it."""

import numpy as np

from inferloom import Graph, Scan, Tensor, Value, Weights
from inferloom_layers._hybrid import read_scan, read_step_bias
from inferloom_layers._layer import Layer
from inferloom_layers._projection import Projection, expect_rows, expect_shape, split_rows

_UNIT_EPSILON = 1e-6  # not a setting in transformers


def gated_delta(g: Graph, x: Value, layer: Layer, *, is_tiled: bool = False) -> Value:
    """`is_tiled` says that value head `h` reads key head `h % key_heads`, as in Qwen3.5's files."""
    w, scan = layer.weights, read_scan(layer.config, is_delta=True, is_tiled=is_tiled)
    keys, values = scan.key_heads * scan.key_size, scan.heads * scan.value_size
    to_rate, to_step = _rate_and_step(w, scan)
    projections = (*_inputs_and_gate(w, scan), to_rate, to_step.shifted(read_step_bias(layer)))
    inputs, gate, rate, step = (project(g, x) for project in projections)

    q, k, v = g.split(g.silu(g.convolve(inputs, w["ssm_conv1d"])), [keys, keys, values])
    q = _with_length(g, q, scan.key_size, scan.key_size**-0.5, f"blk.{layer.index}.queries")
    k = _with_length(g, k, scan.key_size, 1.0, f"blk.{layer.index}.keys")
    log_decay = g.softplus(step) * expect_shape(w["ssm_a"].weight, scan.heads)
    y = g.scan(q, k, v, log_decay, g.sigmoid(rate), scan)
    y = layer.norm(y, "ssm_norm", head_size=scan.value_size) * g.silu(gate)
    return g.linear(y, w["ssm_out"])


def split_by_key_head(fused: Tensor, scan: Scan) -> tuple[Tensor, Tensor]:
    """Qwen3-Next keeps each key head's query, key, values and gates together."""
    shared = scan.heads // scan.key_heads * scan.value_size
    sizes = [scan.key_size, scan.key_size, shared, shared]
    expect_rows(fused, scan.key_heads * sum(sizes))
    *inputs, gate = split_rows(sizes, scan.key_heads)
    return fused.take_rows(np.concatenate(inputs)), fused.take_rows(gate)


def _inputs_and_gate(w: Weights, scan: Scan) -> list[Projection]:
    values = scan.heads * scan.value_size
    sizes = [2 * scan.key_heads * scan.key_size + values, values]
    if "attn_qkv_gate" in w:
        return Projection.read(w["attn_qkv_gate"], sum(sizes)).split(sizes)
    if "ssm_in" in w:  # early files of Qwen3-Next
        fused = w["ssm_in"]
        parts = split_by_key_head(fused.weight, scan)
        return [Projection(weight=part, bias=None, scale=fused.scale) for part in parts]
    return [Projection.read(w["attn_qkv"], sizes[0]), Projection.read(w["attn_gate"], sizes[1])]


def _rate_and_step(w: Weights, scan: Scan) -> list[Projection]:
    for name, groups in (("ssm_beta_alpha", 1), ("ssm_ba", scan.key_heads)):
        if name in w:
            fused = Projection.read(w[name], 2 * scan.heads)
            return fused.split([scan.heads // groups] * 2, groups=groups)
    return [Projection.read(w[name], scan.heads) for name in ("ssm_beta", "ssm_alpha")]


def _with_length(g: Graph, x: Value, size: int, length: float, name: str) -> Value:
    """Scale each head to this Euclidean length, which is an RMS norm with a constant weight."""
    weight = Tensor.from_array(name, np.full(size, length * size**-0.5))
    return g.rms_norm(x, weight, _UNIT_EPSILON / size, head_size=size)
