"""Launches the kernels that store keys and values and attend to them."""

from typing import Any, NamedTuple

from inferloom import ops
from inferloom.backend import CACHE_TYPES
from inferloom.errors import BackendError
from inferloom_cuda._buffers import FLOAT_BYTES, Buffer, View
from inferloom_cuda._cache import SlotLayout
from inferloom_cuda._device import NULL, WARP, Address, Device, divide_up, round_up
from inferloom_cuda._forward import NO_VIEW, ForwardPass, Struct
from inferloom_cuda._inputs import TABLES, BatchArray
from inferloom_cuda._shares import Sharing
from inferloom_cuda._sources import Module

LARGEST_HEAD = 576
LARGEST_TENSOR_HEAD = 256
"""On tensor cores, a query and its result stay in registers."""

STORE_KERNELS = Module("store.cu")
NO_ROPE = (NULL, 0, False, 1.0)

_KINDS = ("causal", "bidirectional", "cross")
_WARPS = 4
_STORE_THREADS = 256
_NO_WINDOW = 1 << 30
_MOST_SPLITS = 32
_BLOCKS_PER_MULTIPROCESSOR = 4


class Entries(NamedTuple):
    """A slot's keys and values. They lie in its pages, unless there is a `scratch` buffer."""

    layout: SlotLayout
    scratch: Buffer | None = None

    def as_struct(self, table: str | None = None) -> Struct:
        number = TABLES.index(table or self.layout.slot.kind)
        return Struct((self.scratch or NULL, number, *self.layout.kernel_arguments))


class NewEntries(NamedTuple):
    """As in cache.cuh."""

    keys: View | tuple[Address, int] = NO_VIEW
    key_size: int = 0
    values: View | tuple[Address, int] = NO_VIEW
    value_size: int = 0
    rope: tuple[Any, ...] = NO_ROPE


class Attention(NamedTuple):
    op: ops.Attention
    q: View
    rope: tuple[Any, ...]
    entries: Entries
    new_entries: NewEntries | None
    """Those that have yet to be stored."""
    slopes: Address
    relative_bias: Address
    sinks: Address
    out: View

    def as_struct(self) -> Struct:
        op = self.op
        radius = 0 if op.relative_bias is None else op.relative_bias.shape[1] // 2
        masks = (_KINDS.index(op.kind), _window(op))
        scoring = (*masks, float(op.soft_cap or 0), self.slopes, self.relative_bias, radius)
        slot = self.entries.as_struct("source" if op.kind == "cross" else None)
        queries = (self.q, self.rope, op.heads, float(op.score_scale))
        return Struct((BatchArray.ROWS, *queries, scoring, slot))


def check_head_size(op: ops.Attention) -> None:
    if _widest_head(op) > LARGEST_HEAD:
        raise BackendError(
            f"The cuda backend takes attention heads of up to {LARGEST_HEAD} values, and this "
            f"model's have {_widest_head(op)}. Use the backend 'torch'."
        )


def plain_attention_kernels(op: ops.Attention) -> Module:
    # A block's queries and a tile must fit 48 KiB of shared memory.
    widest = _widest_head(op)
    macros = {
        "HEAD_SIZE": op.head_size,
        "VALUE_SIZE": op.value_head_size,
        "IS_LATENT": int(op.is_latent),
        "WARPS": _WARPS,
        "QUERIES_PER_WARP": _plain_queries(op) // _WARPS,
        "TILE_WIDTH": round_up(widest, WARP) if widest <= 256 else 128,
    }
    return Module("attention.cu", tuple(macros.items()))


def tensor_attention_kernels(op: ops.Attention, key_type: str, value_type: str) -> Module | None:
    """None for latent or wide heads, and for a float32 cache, which tensor cores would round."""
    if op.is_latent or _widest_head(op) > LARGEST_TENSOR_HEAD or "f32" in (key_type, value_type):
        return None
    macros = {
        "HEAD_SIZE": op.head_size,
        "VALUE_SIZE": op.value_head_size,
        "KEY_TYPE": CACHE_TYPES.index(key_type),
        "VALUE_TYPE": CACHE_TYPES.index(value_type),
        "WARPS": _WARPS,
        "VALUE_PARTS": _value_parts(op),
        "TILE_KEYS": _tile_keys(op),
        "BLOCKS_PER_MULTIPROCESSOR": 3 if _widest_head(op) <= 64 else 2,
    }
    return Module("tensor_attention.cu", tuple(macros.items()))


def sharing_of(op: ops.Attention, device: Device) -> Sharing:
    blocks = _BLOCKS_PER_MULTIPROCESSOR * device.multiprocessors
    return Sharing(
        kind=op.kind,
        window=_window(op),
        tokens_per_block=max(1, _tensor_queries(op) // (op.heads // op.kv_heads)),
        tile_keys=_tile_keys(op),
        wanted=max(1, blocks // _groups(op, _tensor_queries(op))),
    )


def store(forward: ForwardPass, entries: Entries, new: NewEntries) -> None:
    slot = entries.layout.slot
    forward.launch(
        STORE_KERNELS,
        "store",
        (forward.shape.rows, slot.kv_heads),
        min(_STORE_THREADS, round_up(slot.head_size, WARP)),
        *(BatchArray.ROWS, entries.as_struct(), Struct(new)),
    )


def attend_plainly(forward: ForwardPass, attention: Attention) -> None:
    op, rows, out = attention.op, forward.shape.rows, attention.out
    if attention.new_entries:
        store(forward, attention.entries, attention.new_entries)
    kernels, groups = plain_attention_kernels(op), _groups(op, _plain_queries(op))
    # A few rows would leave most of the GPU idle, so their keys are split among blocks.
    wanted_blocks = _BLOCKS_PER_MULTIPROCESSOR * forward.device.multiprocessors
    split_count = min(_MOST_SPLITS, divide_up(wanted_blocks, rows * groups))
    size = rows * op.heads * split_count * (2 + op.value_head_size) * FLOAT_BYTES
    splits = forward.workspace.area("partial sums", size)
    grid = (rows, groups, split_count)
    forward.launch(kernels, "attend", grid, _WARPS * WARP, attention.as_struct(), splits)
    forward.launch_elementwise(
        kernels, "merge", rows, out.width, out, splits, split_count, attention.sinks
    )


def attend_on_tensor_cores(
    forward: ForwardPass, attention: Attention, kernels: Module, sharing: Sharing
) -> None:
    op, new = attention.op, attention.new_entries
    if new and not forward.shape.is_decode:
        store(forward, attention.entries, new)
        new = None
    groups = _groups(op, _tensor_queries(op))
    blocks = sharing.most_partials * groups
    partial_floats = round_up(op.value_head_size, 16 * _value_parts(op)) + 4  # of a `Partial`
    size = blocks * _tensor_queries(op) * partial_floats * FLOAT_BYTES
    partials = forward.workspace.area("partial sums", size)
    results = Struct((attention.out, attention.sinks, partials, forward.counters(blocks)))
    forward.launch(
        kernels,
        "attend_shares",
        (sharing.most_shares(forward.shape.rows), groups),
        _WARPS * WARP,
        *(attention.as_struct(), sharing, Struct(new or NewEntries()), results),
    )


def _window(op: ops.Attention) -> int:
    return min(op.window or _NO_WINDOW, _NO_WINDOW)


def _widest_head(op: ops.Attention) -> int:
    return max(op.head_size, op.value_head_size)


def _plain_queries(op: ops.Attention) -> int:
    return _WARPS * (4 if _widest_head(op) <= 128 else 2)


def _value_parts(op: ops.Attention) -> int:
    return 1 if _widest_head(op) <= 128 else 2


def _tensor_queries(op: ops.Attention) -> int:
    return 16 * _WARPS // _value_parts(op)


def _tile_keys(op: ops.Attention) -> int:
    return 64 // _value_parts(op)  # wider tiles would not fit 48 KiB of shared memory


def _groups(op: ops.Attention, queries_per_block: int) -> int:
    return op.kv_heads * divide_up(op.heads // op.kv_heads, queries_per_block)
