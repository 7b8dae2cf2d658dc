"""Launches the kernels that store keys and values and attend to them."""

from typing import Any

from inferloom import ops
from inferloom.errors import BackendError
from inferloom_cuda._buffers import FLOAT_BYTES, Buffer, Int8Buffer, View
from inferloom_cuda._cache import SlotLayout
from inferloom_cuda._device import WARP, Address, divide_up, round_up
from inferloom_cuda._forward import NO_VIEW, TABLES, BatchArray, ForwardPass
from inferloom_cuda._sources import Module

LARGEST_HEAD = 576
STORE_KERNELS = Module("store.cu")

_KINDS = ("causal", "bidirectional", "cross")
_WARPS = 4
_STORE_THREADS = 256
_NO_WINDOW = 1 << 30
_MOST_SPLITS = 32
_BLOCKS_PER_MULTIPROCESSOR = 4


def attention_kernels(op: ops.Attention) -> Module:
    # A block's queries and a tile must fit 48 KiB of shared memory.
    widest = _widest_head(op)
    macros = {
        "HEAD_SIZE": op.head_size,
        "VALUE_SIZE": op.value_head_size,
        "IS_LATENT": int(op.is_latent),
        "WARPS": _WARPS,
        "QUERIES_PER_WARP": _queries_per_warp(op),
        "TILE_WIDTH": round_up(widest, WARP) if widest <= 256 else 128,
    }
    return Module("attention.cu", tuple(macros.items()))


def check_head_size(op: ops.Attention) -> None:
    if _widest_head(op) > LARGEST_HEAD:
        raise BackendError(
            f"The cuda backend takes attention heads of up to {LARGEST_HEAD} values, and this "
            f"model's have {_widest_head(op)}. Use the backend 'torch'."
        )


def store(
    forward: ForwardPass,
    k: View,
    v: View | None,
    scratch: Buffer | Address,
    layout: SlotLayout,
    rope: Any,
) -> None:
    slot = layout.slot
    forward.launch(
        STORE_KERNELS,
        "store",
        (forward.rows(k), slot.kv_heads),
        min(_STORE_THREADS, round_up(slot.head_size, WARP)),
        (BatchArray.ROWS, k, slot.head_size, v or NO_VIEW, slot.value_size),
        (scratch, TABLES.index(slot.kind), layout.kernel_arguments, rope),
    )


def attend(
    forward: ForwardPass,
    out: View,
    int8_out: Int8Buffer | Address,
    q: View,
    scratch: Buffer | Address,
    layout: SlotLayout,
    rope: Any,
    op: ops.Attention,
    biases: tuple[Address, Address],
    sinks: Address,
) -> None:
    """`biases` are the op's ALiBi slopes and relative bias."""
    kernels, rows = attention_kernels(op), forward.rows(q)
    table = TABLES.index("source" if op.kind == "cross" else layout.slot.kind)
    groups = op.kv_heads * divide_up(op.heads // op.kv_heads, _WARPS * _queries_per_warp(op))
    # A few rows would leave most of the GPU idle, so their keys are split among blocks.
    wanted_blocks = _BLOCKS_PER_MULTIPROCESSOR * forward.device.multiprocessors
    split_count = min(_MOST_SPLITS, divide_up(wanted_blocks, rows * groups))
    size = rows * op.heads * split_count * (2 + op.value_head_size) * FLOAT_BYTES
    splits = forward.workspace.area("attention", size)
    forward.launch(
        kernels,
        "attend",
        (rows, groups, split_count),
        _WARPS * WARP,
        (BatchArray.ROWS, splits, q, op.heads, float(op.score_scale), _KINDS.index(op.kind)),
        (min(op.window or _NO_WINDOW, _NO_WINDOW), float(op.soft_cap or 0)),
        (*biases, 0 if op.relative_bias is None else op.relative_bias.shape[1] // 2),
        (scratch, table, layout.kernel_arguments, rope),
    )
    forward.launch_elementwise(
        kernels, "merge", rows, out.width, out, int8_out, splits, split_count, sinks
    )


def _widest_head(op: ops.Attention) -> int:
    return max(op.head_size, op.value_head_size)


def _queries_per_warp(op: ops.Attention) -> int:
    return 4 if _widest_head(op) <= 128 else 2
