"""Launches what surrounds products with experts: routing, sorting and summing.

No launch depends on which experts are chosen, so a step never waits for them and can be replayed.
"""

from inferloom import ops
from inferloom.errors import BackendError
from inferloom_cuda._buffers import Buffer, View
from inferloom_cuda._device import WARP, Address, divide_up, round_up
from inferloom_cuda._formats import NARROW_TILE, WIDE_TILE
from inferloom_cuda._forward import ForwardPass
from inferloom_cuda._products import Choice
from inferloom_cuda._sources import Module

MOST_EXPERTS = 2048
"""Routing keeps five numbers for each in shared memory."""

_THREADS = 256
_PAIR_BYTES = 4
_LEAST_SORTED_ROWS = 4  # with fewer, an expert seldom has two

ROUTING_KERNELS = Module("routing.cu", (("MOST_EXPERTS", MOST_EXPERTS), ("THREADS", _THREADS)))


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


def new_choice(ids: View, experts: int) -> Choice:
    """Each expert may leave a tile almost empty, and there is room for that in any step."""
    unused = max(
        divide_up(experts * NARROW_TILE, _LEAST_SORTED_ROWS), ids.width * WIDE_TILE // NARROW_TILE
    )
    return Choice(ids, experts, Buffer((ids.width + unused) * _PAIR_BYTES, ids.buffer.selected))


def tiles_of_sorted_pairs(forward: ForwardPass, choice: Choice) -> tuple[int, int] | None:
    """Their size and their count, if the step's pairs are sorted."""
    tokens = forward.rows(choice.ids)
    if tokens < _LEAST_SORTED_ROWS:
        return None
    pairs = tokens * choice.ids.width
    tile = NARROW_TILE if pairs <= NARROW_TILE * choice.experts else WIDE_TILE
    return tile, pairs // tile + choice.experts


def sort_pairs(forward: ForwardPass, choice: Choice) -> None:
    if tiles := tiles_of_sorted_pairs(forward, choice):
        tokens = forward.rows(choice.ids)
        threads = min(_THREADS, round_up(tokens, WARP))
        arguments = (choice.sorted_pairs, tiles[0], choice.ids, choice.ids.width, tokens)
        forward.launch(ROUTING_KERNELS, "sort_pairs", (choice.experts,), threads, arguments)


def sum_products(forward: ForwardPass, out: View, products: View, weights: View) -> None:
    arguments = (out, products, weights, weights.width)
    forward.launch_elementwise(
        ROUTING_KERNELS, "sum_products", forward.rows(out), out.width, arguments
    )
