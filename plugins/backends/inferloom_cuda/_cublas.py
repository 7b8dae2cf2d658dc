"""Products of long steps, which repay dequantizing a matrix for cuBLAS."""

import functools

from inferloom_cuda._buffers import FLOAT_BYTES, View
from inferloom_cuda._device import Operand, divide_up, round_up
from inferloom_cuda._formats import plain_kernels
from inferloom_cuda._forward import NO_VIEW, ForwardPass, Struct, Work, threads_to_reduce
from inferloom_cuda._matrices import Matrix
from inferloom_cuda._products import Product
from inferloom_cuda._sources import Module

CUBLAS_KERNELS = Module("cublas_product.cu")

_ELEMENT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}  # in the order of `InputType`
_HALVES_AT_ONCE = 1 << 25


def multiply_with_cublas(forward: ForwardPass, product: Product, up_sums: View | None) -> None:
    tokens, stride = forward.rows(product.x), product.matrix.padded_columns
    element = product.matrix.type.name
    if element not in _ELEMENT_BYTES or (element == "BF16" and not forward.device.has_bfloat):
        element = "F16"
    size = tokens * stride * _ELEMENT_BYTES[element]
    inputs = Operand(forward.workspace.area("activations for cuBLAS", size), tokens, stride)
    factors = forward.workspace.area("the scales of activations", FLOAT_BYTES * tokens)
    struct = product.as_struct(forward)
    forward.launch(
        CUBLAS_KERNELS,
        "convert_inputs",
        (tokens,),
        threads_to_reduce(stride // 4),
        *(struct, list(_ELEMENT_BYTES).index(element), inputs.address, stride // 8, factors),
    )
    for projection, sums in ((product.first, product.out), (product.up, up_sums)):
        if projection and sums:
            out = Operand(forward.address(sums), tokens, sums.stride)
            _multiply(forward, inputs, projection.matrix, out, element)
    arguments = (struct, factors, Struct((up_sums or NO_VIEW,)))
    forward.launch_elementwise(CUBLAS_KERNELS, "finish_product", tokens, product.twins, *arguments)


def _multiply(forward: ForwardPass, x: Operand, matrix: Matrix, out: Operand, element: str) -> None:
    def call_cublas(weights: Operand, out: Operand) -> None:
        run = functools.partial(forward.device.multiply, x, weights, out, matrix.columns, element)
        count = weights.rows * matrix.columns
        name = f"cuBLAS {element} {weights.rows}x{matrix.columns}"
        forward.call(run, Work(name, count * _ELEMENT_BYTES[element], 2 * x.rows * count))

    stride = matrix.padded_columns
    if matrix.type.name == element:
        call_cublas(Operand(matrix.address, matrix.rows, stride), out)
        return
    rows_at_once = min(matrix.rows, round_up(divide_up(_HALVES_AT_ONCE, stride), 8))
    size = rows_at_once * stride * _ELEMENT_BYTES[element]
    scratch = forward.workspace.area("weights as float16", size)
    for first in range(0, matrix.rows, rows_at_once):
        count = min(rows_at_once, matrix.rows - first)
        forward.launch_elementwise(
            plain_kernels(matrix.type.name),
            "to_halves",
            *(count, matrix.chunks, matrix.part(first, count).as_struct(), scratch),
            work=Work(f"to_halves {matrix.type.name}", count * matrix.row_bytes),
        )
        part = out._replace(address=out.address + FLOAT_BYTES * first)
        call_cublas(Operand(scratch, count, stride), part)
