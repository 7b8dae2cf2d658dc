"""MXFP4 as transformers stores it: the codes in `NAME_blocks`, the exponents in `NAME_scales`."""

from collections.abc import Mapping

import numpy as np

from inferloom.arrays import Bytes
from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom.tensor import Tensor, TracedRead, WeightType

METHOD = "mxfp4"
SUFFIXES = ("_blocks", "_scales")
BYTES = WeightType(
    name="U8", block_size=1, block_bytes=1, dequantize=lambda raw: raw.astype(np.float32)
)

_CODE_BYTES = 16


def join_blocks_and_scales(
    tensors: Mapping[str, Tensor], weight_types: Mapping[str, WeightType], source: str
) -> dict[str, Tensor]:
    """Replace each such pair with one tensor `NAME` in GGUF's layout, which loses nothing."""
    joined = {name: tensor for name, tensor in tensors.items() if tensor.type is not BYTES}
    for name in dict.fromkeys(n.rpartition("_")[0] for n in tensors if n not in joined):
        if "MXFP4" not in weight_types:
            raise UnsupportedModel(f"{source} is in MXFP4, which no installed plugin reads.")
        blocks, scales = (tensors.get(name + suffix) for suffix in SUFFIXES)
        if name in tensors or not (blocks and scales and blocks.type is scales.type):
            raise ModelFileError(
                f"{source} must hold {name!r:.80} either whole or as both its '_blocks' and its "
                "'_scales', in bytes. Download the model again."
            )
        if blocks.shape != (*scales.shape, _CODE_BYTES):
            raise ModelFileError(
                f"{source} has blocks {list(blocks.shape)} for {name!r:.80}, which do not go with "
                f"its scales {list(scales.shape)}."
            )
        joined[name] = _joined(name, blocks, scales, weight_types["MXFP4"])
    return joined


def _joined(name: str, blocks: Tensor, scales: Tensor, mxfp4: WeightType) -> Tensor:
    per_row = scales.columns

    def read(start: int, stop: int) -> Bytes:
        # Here byte i holds the values 2i and 2i + 1 of a block, and in GGUF i and i + 16.
        first, second = np.hsplit(blocks.read(start * per_row, stop * per_row), 2)
        stored = np.empty((len(first), mxfp4.block_bytes), np.uint8)
        stored[:, 0] = scales.read(start, stop).ravel()
        stored[:, 1::2] = first & 0x0F | second << 4
        stored[:, 2::2] = first >> 4 | second & 0xF0
        return stored.reshape(stop - start, per_row * mxfp4.block_bytes)

    shape = (*scales.shape[:-1], per_row * mxfp4.block_size)
    return Tensor(name=name, shape=shape, type=mxfp4, read=TracedRead(read, (blocks, scales)))
