"""The Mamba-2 mixer of "Transformers are SSMs" (2024)."""

import numpy as np

from inferloom import Checkpoint, Graph, Scan, Tensor, Value
from inferloom_layers._hybrid import read_scan, read_step_bias, translate_taps
from inferloom_layers._layer import Layer
from inferloom_layers._projection import Projection, expect_shape


def mamba2(g: Graph, x: Value, layer: Layer) -> Value:
    """The paper's B and C are the scan's keys and queries, and its time step the scan's rate."""
    w, scan = layer.weights, read_scan(layer.config, is_delta=False)
    keys, values = scan.key_heads * scan.key_size, scan.heads * scan.value_size
    sizes = [values, values + 2 * keys, scan.heads]
    to_gate, to_inputs, to_step = Projection.read(w["ssm_in"], sum(sizes)).split(sizes)
    projections = (to_gate, to_inputs, to_step.shifted(read_step_bias(layer)))
    gate, inputs, step = (project(g, x) for project in projections)
    decay_rate, skip = (expect_shape(w[name].weight, scan.heads, 1) for name in ("ssm_a", "ssm_d"))

    v, k, q = g.split(g.silu(g.convolve(inputs, w["ssm_conv1d"])), [values, keys, keys])
    step = g.softplus(step)
    y = g.scan(q, k, v, step * decay_rate, step, scan)
    y = y + v * np.repeat(skip.to_numpy(), scan.value_size)
    return g.linear(_norm_each_group(g, y * g.silu(gate), layer, scan), w["ssm_out"])


def translate_mamba2(view: Checkpoint) -> Checkpoint:
    """Finish a view that has GGUF's keys and names already, but transformers' values."""
    scan = read_scan(view.config, is_delta=False)
    keys, values = scan.key_heads * scan.key_size, scan.heads * scan.value_size
    changes = {}
    for name, tensor in view.tensors.items():
        if name.endswith((".ssm_a", ".ssm_d")):
            column = expect_shape(tensor, scan.heads).to_numpy()[:, None]
            changes[name] = Tensor.from_array(name, -np.exp(column) if name[-1] == "a" else column)
        elif name.endswith(".ssm_norm.weight"):
            gains = expect_shape(tensor, values).to_numpy()
            changes[name] = Tensor.from_array(name, gains.reshape(scan.key_heads, -1))
        elif name.endswith(".ssm_conv1d.weight"):
            taps = view.config.integer("ssm.conv_kernel")
            changes[name] = translate_taps(tensor, values + 2 * keys, taps)
    return view.with_tensors(changes)


def _norm_each_group(g: Graph, y: Value, layer: Layer, scan: Scan) -> Value:
    """Each group has weights of its own, whereas the heads of a norm op share theirs."""
    size = y.width // scan.key_heads
    weight = expect_shape(layer.weights["ssm_norm"].weight, scan.key_heads, size)
    gains = weight.to_numpy().ravel()
    shared, own = (gains, 1.0) if scan.key_heads == 1 else (np.ones(size), gains)
    eps = layer.config.number("attention.layer_norm_rms_epsilon")
    return g.rms_norm(y, Tensor.from_array(weight.name, shared), eps, head_size=size) * own
