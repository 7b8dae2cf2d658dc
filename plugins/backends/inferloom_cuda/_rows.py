"""Launches the kernels that treat each row on its own, and runs the ops of plugins."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from inferloom import Value, ops
from inferloom_backend_kit import run_custom, run_on_host
from inferloom_cuda._buffers import Int8Buffer, View
from inferloom_cuda._device import Address
from inferloom_cuda._sources import ROW_KERNELS
from inferloom_cuda._step import Step, threads_to_reduce


def each_cell(step: Step, kernel: str, out: View, *arguments: Any) -> None:
    step.launch_cells(ROW_KERNELS, kernel, step.rows(out), out.width, out, *arguments)


def quantize(step: Step, x: View, int8_x: Int8Buffer) -> None:
    if step.address(int8_x):
        each_cell(step, "quantize", x, int8_x)


def normalize(
    step: Step,
    out: View,
    int8_out: Int8Buffer | Address,
    x: View,
    op: ops.Norm,
    gains_and_bias: tuple[Address, Address],
) -> None:
    size = len(op.weight)
    step.launch(
        ROW_KERNELS,
        "normalize",
        (step.rows(x) * (x.width // size),),
        threads_to_reduce(size),
        *(x.width, out, int8_out, x, size, gains_and_bias, float(op.eps), op.kind == "layer"),
    )


def custom(step: Step, op: ops.Custom, values: Sequence[Value], *views: View) -> None:
    """`views` are the op's inputs, and then fresh ones for its output `values`."""
    inputs, outputs = views[: -len(values)], views[-len(values) :]
    if op.kernel:
        results = run_custom(op, [step.as_array(view) for view in inputs], values)
        for out, result in zip(outputs, results, strict=True):
            step.as_array(out)[...] = result
        return
    computed = run_on_host(op, [step.download(view) for view in inputs], values)
    for out, result in zip(outputs, computed, strict=True):
        padded = np.pad(result, ((0, 0), (0, out.stride - out.width)))
        step.device.upload(step.address(out), padded)
