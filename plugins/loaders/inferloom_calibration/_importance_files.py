"""llama.cpp's importance matrices: the GGUF form, and the older one without a header."""

import io
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import BinaryIO

import numpy as np

from inferloom import Checkpoint, Tensor
from inferloom.errors import InvalidInput
from inferloom.registry import Registry
from inferloom.sources import open_untranslated
from inferloom_calibration._moments import Importance

_SUMS, _COUNTS = ".in_sum2", ".counts"


def read_importance(path: Path, registry: Registry) -> dict[str, Importance]:
    try:
        with path.open("rb") as stream:
            if stream.read(4) != b"GGUF":
                found = _read_old_form(stream)
            else:
                found = _read_gguf(open_untranslated(path, registry).tensors)
    except OSError as cause:
        raise InvalidInput(f"Cannot read {path}: {cause.strerror}.") from None
    except (ValueError, KeyError, struct.error):
        found = {}
    if not found:
        raise InvalidInput(f"{path} is no importance matrix of llama.cpp's, or is cut short.")
    for name, each in found.items():
        if not all(np.isfinite(part).all() and (part >= 0).all() for part in each):
            raise InvalidInput(f"{path} has a negative or infinite importance for {name!r:.80}.")
    return found


def as_checkpoint(
    importance: Mapping[str, Importance], text_name: str, windows: tuple[int, ...]
) -> Checkpoint:
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": [text_name],
        "imatrix.chunk_count": windows[0],
        "imatrix.chunk_size": windows[1],
    }
    arrays = {name + _SUMS: each.sums for name, each in importance.items()}
    arrays |= {name + _COUNTS: each.counts[:, None] for name, each in importance.items()}
    tensors = {name: Tensor.from_array(name, arrays[name]) for name in sorted(arrays)}
    return Checkpoint(source=text_name, metadata=metadata, tensors=tensors)


def _read_gguf(tensors: Mapping[str, Tensor]) -> dict[str, Importance]:
    found = {}
    for name in (name.removesuffix(_SUMS) for name in tensors if name.endswith(_SUMS)):
        counts = tensors[name + _COUNTS].to_numpy().ravel()
        found[name] = Importance(tensors[name + _SUMS].to_numpy().reshape(len(counts), -1), counts)
    return found


def _read_old_form(stream: BinaryIO) -> dict[str, Importance]:
    """Its entries do not tell the experts apart, so each is one row with one count."""
    size = stream.seek(0, io.SEEK_END)
    stream.seek(0)

    def number() -> int:
        return int(struct.unpack("<i", stream.read(4))[0])

    def take(count: int) -> bytes:
        if not 0 < count <= size - stream.tell():
            raise ValueError
        return stream.read(count)

    found = {}
    for _ in range(number()):
        name, calls = take(number()).decode(), number()
        sums = np.frombuffer(take(4 * number()), "<f4")
        found[name] = Importance(sums[None], np.array([max(calls, 1)], np.float32))
    return found
