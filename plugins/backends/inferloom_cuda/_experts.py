"""Launches routing, and products with the chosen experts.

No launch depends on which experts are chosen, so a step never waits for them and can be replayed.
"""

import attrs

from inferloom import ops
from inferloom.errors import BackendError
from inferloom_cuda._buffers import Buffer, Int8Buffer, View
from inferloom_cuda._device import WARP, Address, divide_up, round_up
from inferloom_cuda._formats import TILING
from inferloom_cuda._forward import FEW_ROWS, ForwardPass
from inferloom_cuda._matrices import Matrix, inputs_of_product
from inferloom_cuda._sources import Module

MOST_EXPERTS = 2048
"""Routing keeps five numbers for each in shared memory."""

_THREADS = 256
_PAIRS_PER_TILE = TILING["PAIRS_PER_TILE"]
_PAIR_BYTES = 4

ROUTING_KERNELS = Module(
    "routing.cu",
    (("MOST_EXPERTS", MOST_EXPERTS), ("THREADS", _THREADS), ("PAIRS_PER_TILE", _PAIRS_PER_TILE)),
)


def check_expert_count(experts: int) -> None:
    if experts > MOST_EXPERTS:
        raise BackendError(
            f"The cuda backend routes among up to {MOST_EXPERTS:,} experts, and this model has "
            f"{experts:,}. Use the backend 'torch' or 'cpu'."
        )


def route(
    forward: ForwardPass, ids: View, weights: View, logits: View, op: ops.Route, bias: Address
) -> None:
    forward.launch(
        ROUTING_KERNELS,
        "route",
        (forward.rows(logits),),
        min(_THREADS, round_up(logits.width, WARP)),
        *(ids, weights, logits, logits.width, op.used, op.scores == "softmax", bias),
        *(op.groups, op.groups_used, op.group_top, op.normalize, float(op.scale)),
    )


def tile_buffer(ids: View, experts: int) -> Buffer:
    """Room for the tiles of any step that has them, which is one of more than `FEW_ROWS`."""
    tiles_per_row = divide_up(ids.width, _PAIRS_PER_TILE) + divide_up(experts, FEW_ROWS)
    return Buffer(tiles_per_row * _PAIRS_PER_TILE * _PAIR_BYTES, ids.buffer.selected)


def sort_pairs(forward: ForwardPass, tiles: Buffer, ids: View, experts: int) -> None:
    tokens = forward.rows(ids)
    if tokens > FEW_ROWS:
        threads = min(_THREADS, round_up(tokens, WARP))
        arguments = (tiles, ids, ids.width, tokens)
        forward.launch(ROUTING_KERNELS, "sort_pairs", (experts,), threads, arguments)


def sum_products(forward: ForwardPass, out: View, products: View, weights: View) -> None:
    arguments = (out, products, weights, weights.width)
    forward.launch_elementwise(
        ROUTING_KERNELS, "sum_products", forward.rows(out), out.width, arguments
    )


@attrs.frozen(kw_only=True)
class Stack:
    """The matrices of `experts`, one after another, with their scales and biases."""

    matrix: Matrix
    experts: int
    scales: Address
    biases: Address

    def multiply(
        self,
        forward: ForwardPass,
        out: View,
        x: View,
        int8_x: Int8Buffer | None,
        ids: View,
        tiles: Buffer,
    ) -> None:
        """Set `out` to the products with each row's experts, side by side."""
        rows, pairs = self.matrix.rows // self.experts, forward.rows(ids) * ids.width
        if forward.rows(ids) <= FEW_ROWS:
            kernel, count, rows_per_warp = "multiply_pairs", pairs, TILING["ROWS_PER_WARP"]
            work: tuple[Buffer | int, ...] = (count,)
        else:
            kernel, count = "multiply_tiles", pairs // _PAIRS_PER_TILE + self.experts
            rows_per_warp, work = WARP * TILING["ROWS_PER_THREAD"], (tiles, count)
        warps = TILING["WARPS_PER_BLOCK"]
        forward.launch(
            self.matrix.kernels,
            kernel,
            (count * divide_up(rows, warps * rows_per_warp),),
            warps * WARP,
            (self.matrix.arguments(0, rows), self.scales, self.biases),
            (inputs_of_product(forward, x, int8_x), x.width),
            (ids, ids.width),
            out,
            work,
        )
