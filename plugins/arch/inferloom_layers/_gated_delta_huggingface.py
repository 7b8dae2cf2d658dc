"""A folder's gated delta nets, in the shapes and the order that GGUF gives them."""

import attrs
import numpy as np

from inferloom import Checkpoint, Scan, Tensor
from inferloom.arrays import Bytes
from inferloom.tensor import F32, TracedRead
from inferloom_layers._gated_delta import split_by_key_head
from inferloom_layers._hybrid import read_scan, translate_taps
from inferloom_layers._projection import Rows, expect_rows, expect_shape


def translate_gated_delta(view: Checkpoint, *, is_tiled: bool = False) -> Checkpoint:
    """Finish a view that has GGUF's keys and names already, but transformers' values.

    `is_tiled` reorders the value heads, which `gated_delta` must then be told.
    """
    scan = read_scan(view.config, is_delta=True)
    width = 2 * scan.key_heads * scan.key_size + scan.heads * scan.value_size
    changes: dict[str, Tensor | None] = {}
    for name, tensor in view.tensors.items():
        if name.endswith(".ssm_a"):
            changes[name] = Tensor.from_array(name, -np.exp(tensor.to_numpy()))
        elif name.endswith(".ssm_conv1d.weight"):
            changes[name] = translate_taps(tensor, width, view.config.integer("ssm.conv_kernel"))
        elif name.endswith(".ssm_in.weight"):
            parts = (name.replace("ssm_in", part) for part in ("attn_qkv", "attn_gate"))
            changes |= {
                name: None,
                **dict(zip(parts, split_by_key_head(tensor, scan), strict=True)),
            }
    view = view.with_tensors(changes)
    if not is_tiled or scan.heads == scan.key_heads:
        return view
    return view.with_tensors({name: _tiled(tensor, scan) for name, tensor in view.tensors.items()})


def _tiled(tensor: Tensor, scan: Scan) -> Tensor:
    """Put the first value head of every key head first, then the second of each, and so on."""
    keys, values = 2 * scan.key_heads * scan.key_size, scan.heads * scan.value_size

    def order(head_size: int, first: int = 0) -> Rows:
        grouped = np.arange(scan.heads * head_size).reshape(scan.key_heads, -1, head_size)
        return np.concatenate([np.arange(first), first + grouped.swapaxes(0, 1).ravel()])

    match tensor.name.split(".")[2:]:
        case ["attn_qkv" | "ssm_conv1d", "weight"]:
            return expect_rows(tensor, keys + values).take_rows(order(scan.value_size, keys))
        case ["attn_gate", "weight"]:
            return expect_rows(tensor, values).take_rows(order(scan.value_size))
        case ["ssm_alpha" | "ssm_beta", "weight"]:
            return expect_rows(tensor, scan.heads).take_rows(order(1))
        case ["ssm_a"] | ["ssm_dt", "bias"]:
            return expect_shape(tensor, scan.heads).take_rows(order(1))
        case ["ssm_out", "weight"]:
            expect_shape(tensor, tensor.row_count, values)
            return _take_columns(tensor, order(scan.value_size))
    return tensor


def _take_columns(tensor: Tensor, order: Rows) -> Tensor:
    """A lazy view. Blocks cannot be taken apart, so a quantized matrix comes back as float32."""
    plain = tensor if tensor.type.block_size == 1 else tensor.converted(F32)

    def read(start: int, stop: int) -> Bytes:
        values = plain.read(start, stop).reshape(
            stop - start, plain.columns, plain.type.block_bytes
        )
        return np.take(values, order, axis=1).reshape(stop - start, plain.row_bytes)

    return attrs.evolve(plain, read=TracedRead(read, (plain, order)))
