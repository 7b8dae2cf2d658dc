"""Launches the ops that carry a state along a sequence.

`state_offset` is the op's place in a state page, or `NO_STATE` if the sequences are whole.
"""

from inferloom import ops
from inferloom.errors import BackendError
from inferloom_cuda._buffers import View
from inferloom_cuda._device import WARP, Address
from inferloom_cuda._forward import ForwardPass
from inferloom_cuda._inputs import BatchArray
from inferloom_cuda._sources import Module

NO_STATE = -1

LARGEST_KEY = 512
"""A scan keeps its state in registers."""

CONVOLUTION_KERNELS = Module("convolution.cu")


def scan_kernels(key_size: int) -> Module:
    return Module("scan.cu", (("KEY_SIZE", key_size), ("COLUMN_LANES", _lanes(key_size))))


def check_key_size(key_size: int) -> None:
    if key_size > LARGEST_KEY:
        raise BackendError(
            f"The cuda backend scans with keys of up to {LARGEST_KEY} values, and this model's "
            f"have {key_size}. Use the backend 'torch'."
        )


def convolve(
    forward: ForwardPass,
    out: View,
    x: View,
    op: ops.Convolution,
    taps_and_bias: tuple[Address, Address],
    state_offset: int,
) -> None:
    arguments = (BatchArray.ROWS, state_offset, out, x, op.weight.shape[1], taps_and_bias)
    forward.launch_elementwise(CONVOLUTION_KERNELS, "convolve", forward.rows(x), x.width, arguments)


def scan(forward: ForwardPass, out: View, op: ops.Scan, state_offset: int, *inputs: View) -> None:
    forward.launch_elementwise(
        scan_kernels(op.key_size),
        "scan",
        forward.rows(out),
        out.width * _lanes(op.key_size),
        (BatchArray.ROWS, state_offset, out, inputs),
        (op.heads, op.key_heads, op.value_size, op.is_delta, op.is_tiled),
    )


def _lanes(key_size: int) -> int:
    """How many share a column of the state, each with up to 16 values. Fewer reduce sooner."""
    return 8 if key_size <= 128 else WARP
