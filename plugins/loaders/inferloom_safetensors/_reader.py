"""Reads one safetensors file: a length, a JSON table of tensors, then their bytes.

The `safetensors` library (0.8) cannot give NumPy a BF16 tensor, the type that most models are
stored in, without Torch. Ours are raw views of the mapped file, whatever their type.
"""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeGuard

import attrs

from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom.tensor import Tensor, WeightType
from inferloom_files import MappedFile
from inferloom_safetensors import _mxfp4
from inferloom_safetensors._layout import foreign_quantization

MAX_HEADER_BYTES = 1 << 25
MAX_RANK = 8

_LENGTH_BYTES = 8
_INTEGER_TYPES = ("BOOL", "U8", "I8", "U16", "I16", "U32", "I32", "U64", "I64")

_log = logging.getLogger("inferloom.safetensors")


@attrs.frozen(kw_only=True)
class _Entry:
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    stop: int

    @property
    def is_mxfp4(self) -> bool:
        return self.dtype == _mxfp4.BYTES.name and self.name.endswith(_mxfp4.SUFFIXES)


def read_tensors(path: Path, weight_types: Mapping[str, WeightType]) -> list[Tensor]:
    """View a file's weights. Integer buffers, such as positions and masks, are left out."""
    file = MappedFile(path)
    table = _read_table(file)
    data_start = file.stream.tell()
    entries = [_entry(file, name, item) for name, item in table.items() if name != "__metadata__"]

    end = 0
    for entry in sorted(entries, key=lambda entry: (entry.start, entry.stop)):
        if entry.start < end:
            raise _damaged(file, f"{entry.name!r:.80} lies inside the tensor before it")
        end = entry.stop
    file.require(data_start + end, "its tensors")

    tensors = []
    for entry in entries:
        if entry.dtype in _INTEGER_TYPES and not (entry.name.endswith("weight") or entry.is_mxfp4):
            _log.debug("Leaving out the %s buffer %r of %s", entry.dtype, entry.name, path)
            continue
        kind = _weight_type(file, entry, weight_types)
        tensors.append(file.tensor(entry.name, entry.shape, kind, data_start + entry.start))
    return tensors


def _damaged(file: MappedFile, problem: str) -> ModelFileError:
    return ModelFileError(f"{file.path} is damaged: {problem}. Download or save it again.")


def _read_table(file: MappedFile) -> dict[str, Any]:
    file.require(_LENGTH_BYTES, "the header's length")
    size = int.from_bytes(file.stream.read(_LENGTH_BYTES), "little")
    if size > MAX_HEADER_BYTES:
        raise _damaged(
            file, f"the header length is {size:,}, over the limit of {MAX_HEADER_BYTES:,}"
        )
    file.require(_LENGTH_BYTES + size, "the header")

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        members: dict[str, Any] = {}
        for name, value in pairs:
            if name in members:
                raise _damaged(file, f"{name!r:.80} occurs twice in the header")
            members[name] = value
        return members

    try:
        table = json.loads(file.stream.read(size).decode(), object_pairs_hook=without_repeats)
    except (ValueError, RecursionError) as cause:
        raise _damaged(file, f"the header is not valid JSON ({cause})") from None
    if not isinstance(table, dict):
        raise _damaged(file, "the header is not a JSON object")
    return table


def _entry(file: MappedFile, name: str, item: object) -> _Entry:
    tensor = f"the tensor {name!r:.80}"
    if not isinstance(item, dict) or not isinstance(item.get("dtype"), str):
        raise _damaged(file, f"{tensor} has no dtype")
    shape, offsets = item.get("shape"), item.get("data_offsets")
    if not _are_sizes(shape) or len(shape) > MAX_RANK:
        raise _damaged(file, f"{tensor} has the impossible shape {shape!r:.80}")
    if not _are_sizes(offsets) or len(offsets) != 2 or offsets[0] > offsets[1]:
        raise _damaged(file, f"{tensor} has the impossible data_offsets {offsets!r:.80}")
    return _Entry(
        name=name,
        dtype=item["dtype"],
        shape=tuple(shape) or (1,),
        start=offsets[0],
        stop=offsets[1],
    )


def _are_sizes(value: object) -> TypeGuard[list[int]]:
    return isinstance(value, list) and all(type(n) is int and 0 <= n < 1 << 63 for n in value)


def _weight_type(file: MappedFile, entry: _Entry, known: Mapping[str, WeightType]) -> WeightType:
    tensor = f"the tensor {entry.name!r:.80}"
    if entry.dtype in _INTEGER_TYPES and not entry.is_mxfp4:
        raise foreign_quantization(str(file.path), f"into {entry.dtype} integers ({tensor})")
    kind = _mxfp4.BYTES if entry.is_mxfp4 else known.get(entry.dtype)
    if kind is None or kind.block_size > 1:
        plain = ", ".join(name for name, kind in known.items() if kind.block_size == 1)
        raise UnsupportedModel(
            f"{file.path}: {tensor} has the dtype {entry.dtype!r:.40}. Save the model in one of: "
            f"{plain}."
        )
    if 0 in entry.shape:
        raise _damaged(file, f"{tensor} has the impossible shape {list(entry.shape)}")
    needed, stored = math.prod(entry.shape) * kind.block_bytes, entry.stop - entry.start
    if needed != stored:
        shape = list(entry.shape)
        raise _damaged(
            file, f"{tensor} has {stored:,} bytes, but its shape {shape} takes {needed:,}"
        )
    return kind
