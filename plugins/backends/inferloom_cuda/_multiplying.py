"""Chooses a product's kernel by its count of rows, and launches it."""

from collections.abc import Container

from inferloom_cuda import _formats as formats
from inferloom_cuda._buffers import FLOAT_BYTES, Buffer, View
from inferloom_cuda._cublas import multiply_with_cublas
from inferloom_cuda._device import NULL, WARP, Address, divide_up
from inferloom_cuda._experts import tiles_of_sorted_pairs
from inferloom_cuda._forward import MOST_OWN_ROWS, ForwardPass
from inferloom_cuda._products import Product
from inferloom_cuda._sources import Module

# A split writes its sums and reads them back, which does not pay for fewer columns than this.
_LEAST_SPLIT_COLUMNS = 2 * formats.STAGE
_MOST_SPLITS = 16


def multiply(
    forward: ForwardPass, product: Product, up_sums: View | None, approved: Container[Module]
) -> None:
    """`up_sums` is where cuBLAS leaves the second product of a gate."""
    tokens, name = forward.rows(product.x), product.matrix.type.name
    if not product.choice and tokens > MOST_OWN_ROWS:
        multiply_with_cublas(forward, product, up_sums)
        return
    tile, tile_count, sorted_pairs = _tiles(forward, product)
    vector, tensor = formats.vector_kernels(name), formats.tensor_kernels(name)
    if tile == 1 and vector in approved and product.matrix.columns <= formats.MOST_VECTOR_COLUMNS:
        _multiply_vectors(forward, product, vector)
    elif tile == 1:
        _multiply_plainly(forward, product, "multiply_one", tile_count, NULL)
    elif tensor in approved:
        _multiply_tiles(forward, product, tensor, tile, tile_count, sorted_pairs)
    else:
        places = tile * tile_count if product.choice else tokens
        count = divide_up(places, formats.SEVERAL_PAIRS)
        _multiply_plainly(forward, product, "multiply_several", count, sorted_pairs)


def _tiles(forward: ForwardPass, product: Product) -> tuple[int, int, Buffer | Address]:
    """How many pairs share a reading of the weights, how many such tiles, and their list."""
    pairs = product.pair_count(forward)
    if product.choice:
        if tiles := tiles_of_sorted_pairs(forward, product.choice):
            return *tiles, product.choice.sorted_pairs
    elif pairs > 1:
        tile = formats.NARROW_TILE if pairs <= formats.NARROW_TILE else formats.WIDE_TILE
        return tile, divide_up(pairs, tile), NULL
    return 1, pairs, NULL


def _multiply_plainly(
    forward: ForwardPass,
    product: Product,
    kernel: str,
    tile_count: int,
    sorted_pairs: Buffer | Address,
) -> None:
    forward.launch(
        formats.plain_kernels(product.matrix.type.name),
        kernel,
        (tile_count * divide_up(product.twins, formats.PLAIN_WARPS),),
        formats.PLAIN_WARPS * WARP,
        *(product.as_struct(forward, sorted_pairs), tile_count),
        work=product.work(forward, kernel),
    )


def _multiply_vectors(forward: ForwardPass, product: Product, kernels: Module) -> None:
    pairs = product.pair_count(forward)
    at_once = formats.VECTOR_BLOCKS_PER_MULTIPROCESSOR * forward.device.multiprocessors
    parts = min(max(1, at_once // pairs), product.twins)
    forward.launch(
        kernels,
        "multiply_vector",
        (pairs * parts,),
        formats.VECTOR_WARPS * WARP,
        product.as_struct(forward),
        work=product.work(forward, "multiply_vector"),
    )


def _multiply_tiles(
    forward: ForwardPass,
    product: Product,
    kernels: Module,
    tile: int,
    tile_count: int,
    sorted_pairs: Buffer | Address,
) -> None:
    kernel = "multiply_narrow_tiles" if tile == formats.NARROW_TILE else "multiply_wide_tiles"
    twins_per_block = formats.TENSOR_WARPS * formats.TWINS_PER_WARP
    blocks = tile_count * divide_up(product.twins, twins_per_block)
    # As many splits as fit the GPU at once. One more would need a second wave.
    at_once = formats.TILES_PER_MULTIPROCESSOR[tile] * forward.device.multiprocessors
    splits = _split_count(product.matrix.columns, at_once // blocks)
    partials = counters = NULL
    if splits > 1:
        size = blocks * splits * tile * (2 * twins_per_block + 1) * FLOAT_BYTES  # of `Partial`s
        partials, counters = forward.workspace.area("partial sums", size), forward.counters(blocks)
    forward.launch(
        kernels,
        kernel,
        (blocks, splits),
        formats.TENSOR_WARPS * WARP,
        *(product.as_struct(forward, sorted_pairs), tile_count, partials, counters),
        work=product.work(forward, kernel),
    )


def _split_count(columns: int, most: int) -> int:
    """Into how many ranges the columns go, none of them empty, with a block for each (split-K)."""
    pieces = divide_up(columns, _LEAST_SPLIT_COLUMNS)
    pieces_per_split = divide_up(pieces, max(1, min(most, _MOST_SPLITS)))
    return divide_up(pieces, pieces_per_split)
