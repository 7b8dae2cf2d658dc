"""Weights on the device, and the products and lookups that read them."""

from collections.abc import Sequence

from inferloom.tensor import Tensor
from inferloom_cuda._buffers import FLOAT_BYTES, Int8Buffer, View
from inferloom_cuda._device import NULL, WARP, Address, Device, Operand, divide_up, round_up
from inferloom_cuda._formats import TILING, matrix_kernels, rearranged, takes_int8
from inferloom_cuda._forward import FEW_ROWS, NO_VIEW, BatchArray, ForwardPass, threads_to_reduce
from inferloom_cuda._sources import ROW_KERNELS

_IDS = ("tokens", "positions", "segments")
_HALF_BYTES = 2
_HALVES_AT_ONCE = 1 << 25


class Matrix:
    """The rows of one or more tensors of one type and width, as large as they are in the file."""

    def __init__(self, device: Device, tensors: Sequence[Tensor], codebook: Address):
        self.type = tensors[0].type
        self.rows = sum(tensor.row_count for tensor in tensors)
        self._columns = tensors[0].columns
        self.kernels = matrix_kernels(self.type.name)
        self._codebook = codebook
        chunk = 32 if takes_int8(self.type) else 8
        self._chunks = divide_up(self._columns, chunk)
        self._padded_columns = self._chunks * chunk
        self._row_bytes = round_up(self.type.row_bytes(self._padded_columns), 16)
        self._address = device.allocate(self.rows * self._row_bytes, tensors[0].name)

        destination = self._address
        for tensor in tensors:
            for start, stop in tensor.row_ranges():
                rows = rearranged(tensor.read(start, stop), self.type, self._row_bytes)
                device.upload(destination, rows)
                device.synchronize()  # frees the copy on the host
                destination += rows.nbytes

    def arguments(self, first: int, count: int) -> tuple[Address | int, ...]:
        """Some of the rows, as the kernels' `MATRIX_PARAMETERS`."""
        address = self._address + first * self._row_bytes
        return address, self._codebook, self._row_bytes, count, self._columns

    def look_up(self, forward: ForwardPass, out: View, ids: str) -> None:
        arguments = (self.arguments(0, self.rows), BatchArray.ROWS, _IDS.index(ids), out)
        forward.launch_elementwise(
            self.kernels, "look_up", forward.rows(out), self._chunks, *arguments
        )

    def multiply(
        self,
        forward: ForwardPass,
        out: View,
        x: View,
        int8_x: Int8Buffer | None,
        bias: Address,
        residual: View | None,
    ) -> None:
        """Set `out` to `x @ self.T + bias + residual`."""
        tokens = forward.rows(x)
        if tokens > FEW_ROWS:
            row_scales = self._multiply_with_cublas(forward, out, x)
            if row_scales or bias or residual:
                arguments = (out, row_scales, bias, residual or NO_VIEW)
                forward.launch_elementwise(
                    ROW_KERNELS, "finish_product", tokens, self.rows, *arguments
                )
            return
        warps = TILING["WARPS_PER_BLOCK"]
        row_tiles = divide_up(self.rows, warps * TILING["ROWS_PER_WARP"])
        forward.launch(
            self.kernels,
            "multiply_one" if tokens == 1 else "multiply_several",
            (row_tiles * divide_up(tokens, TILING["TOKENS_PER_WARP"]),),
            warps * WARP,
            self.arguments(0, self.rows),
            inputs_of_product(forward, x, int8_x),
            tokens,
            bias,
            residual or NO_VIEW,
            out,
        )

    def _multiply_with_cublas(self, forward: ForwardPass, out: View, x: View) -> Address:
        """Returns the scales, if any, by which the rows of `out` have yet to be multiplied."""
        tokens, columns, stride = forward.rows(x), self._columns, self._padded_columns
        product = Operand(forward.address(out), tokens, out.stride)
        as_stored = Operand(self._address, self.rows, stride)
        if self.type.name == "F32":
            inputs = Operand(forward.address(x), tokens, x.stride)
            forward.device.multiply(inputs, as_stored, product, columns, halves=False)
            return NULL

        halves = forward.workspace.area("activations as float16", _HALF_BYTES * tokens * stride)
        row_scales = forward.workspace.area("the scales of activations", FLOAT_BYTES * tokens)
        arguments = (columns, halves, stride, row_scales, x)
        forward.launch(
            ROW_KERNELS, "to_scaled_halves", (tokens,), threads_to_reduce(columns), arguments
        )
        inputs = Operand(halves, tokens, stride)
        if self.type.name == "F16":
            forward.device.multiply(inputs, as_stored, product, columns, halves=True)
            return row_scales

        rows_at_once = min(self.rows, round_up(divide_up(_HALVES_AT_ONCE, stride), 8))
        scratch = forward.workspace.area("weights as float16", _HALF_BYTES * rows_at_once * stride)
        for first in range(0, self.rows, rows_at_once):
            count = min(rows_at_once, self.rows - first)
            rows = self.arguments(first, count)
            forward.launch_elementwise(
                self.kernels, "to_halves", count, self._chunks, rows, scratch
            )
            part = product._replace(address=product.address + FLOAT_BYTES * first)
            forward.device.multiply(
                inputs, Operand(scratch, count, stride), part, columns, halves=True
            )
        return row_scales


def inputs_of_product(
    forward: ForwardPass, x: View, int8_x: Int8Buffer | None
) -> tuple[Address, int]:
    """Where a product's inputs lie, and the bytes from one row to the next."""
    return forward.address(int8_x or x), (int8_x or x.buffer).row_bytes
