"""Launches the row-wise kernels, and runs the ops of plugins."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferloom import Value, ops
from inferloom_backend_kit import run_custom, run_on_host
from inferloom_cuda._buffers import View
from inferloom_cuda._device import Address
from inferloom_cuda._forward import ForwardPass, Work, threads_to_reduce
from inferloom_cuda._sources import ROW_KERNELS


def elementwise(forward: ForwardPass, kernel: str, out: View, *arguments: Any) -> None:
    forward.launch_elementwise(ROW_KERNELS, kernel, forward.rows(out), out.width, out, *arguments)


def normalize(
    forward: ForwardPass,
    out: View,
    x: View,
    op: ops.Norm,
    weight_and_bias: tuple[Address, Address],
) -> None:
    size = len(op.weight)
    forward.launch(
        ROW_KERNELS,
        "normalize",
        (forward.rows(x) * (x.width // size),),
        threads_to_reduce(size),
        *(x.width, out, x, size, weight_and_bias, float(op.eps), op.kind == "layer"),
    )


def custom(forward: ForwardPass, op: ops.Custom, values: Sequence[Value], *views: View) -> None:
    """`views` are the op's inputs, and then new ones for its output `values`."""
    forward.call(lambda: _run_custom(forward, op, values, views), Work(op.op.name))


def _run_custom(
    forward: ForwardPass, op: ops.Custom, values: Sequence[Value], views: Sequence[View]
) -> None:
    inputs, outputs = views[: -len(values)], views[-len(values) :]
    if op.kernel:
        results = run_custom(op, [forward.as_array(view) for view in inputs], values)
        for out, result in zip(outputs, results, strict=True):
            forward.as_array(out)[...] = forward.device.from_any_array(result)
        return
    computed = run_on_host(op, [forward.download(view) for view in inputs], values)
    for out, result in zip(outputs, computed, strict=True):
        padded = np.pad(result, ((0, 0), (0, out.stride - out.width)))
        forward.device.upload(forward.address(out), padded)
