"""Finds where a checkpoint's matrices end up, after code that slices, reorders or stacks them.

An architecture says nothing of adapters. So its code is run on probes: matrices whose every value
is the matrix's own number, or its row, or its column. The results then tell their origins.
"""

import functools
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from inferloom._adapters.low_rank import LowRank, summed
from inferloom._checkpoint.checkpoint import Checkpoint
from inferloom.arrays import Bytes, Floats
from inferloom.errors import UnsupportedModel
from inferloom.tensor import Tensor, TracedRead, WeightType

Key = TypeVar("Key", bound=Hashable)
_Mode = Literal["number", "row", "column"]

_PROBE = "probe"
_FIRST_NUMBER = 1_000_003  # far from any weight, and exact in float32


class _Origin(NamedTuple):
    name: str
    expert: int | None


class _Piece(NamedTuple):
    """Some rows of a derived matrix, which come from one source."""

    origin: _Origin
    rows: NDArray[np.intp]

    of_rows: NDArray[np.intp]
    of_columns: NDArray[np.intp]
    """The source's index for each of those rows, and for each column."""

    is_transposed: bool


class Trace(Generic[Key]):
    """`derive` gives the tensors that some code makes of a checkpoint, under stable keys."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        shapes: Mapping[str, tuple[int, ...]],
        derive: Callable[[Checkpoint], Mapping[Key, Tensor]],
    ):
        self._origins: list[_Origin] = []
        self._first_numbers = {}
        for name, shape in shapes.items():
            self._first_numbers[name] = _FIRST_NUMBER + len(self._origins)
            experts = range(shape[0]) if len(shape) == 3 else [None]
            self._origins += (_Origin(name, expert) for expert in experts)
        self._derived = {
            mode: derive(checkpoint.with_tensors(self._probes(shapes, mode)))
            for mode in ("number", "row", "column")
        }
        untouched = {id(tensor.read) for tensor in checkpoint.tensors.values()}
        self._pieces = {
            key: pieces
            for key, tensor in self._derived["number"].items()
            if len(tensor.shape) > 1 and _may_hold_probe(tensor, untouched)
            if any(pieces := [list(self._find(key, index)) for index in _matrices(tensor)])
        }

    def names_in(self, key: Key) -> set[str]:
        return {piece.origin.name for pieces in self._pieces.get(key, ()) for piece in pieces}

    @property
    def reached(self) -> Collection[Key]:
        return self._pieces.keys()

    def carry(self, key: Key, changes: Mapping[str, LowRank]) -> LowRank | None:
        """What `changes` to the sources come to in one derived tensor."""
        if self.names_in(key).isdisjoint(changes):
            return None
        shape = self._derived["number"][key].shape
        nothing = LowRank(
            np.zeros((shape[-2], 0), np.float32), np.zeros((0, shape[-1]), np.float32)
        )
        each = [
            summed(
                [nothing, *(_carried(p, changes, shape) for p in own if p.origin.name in changes)]
            )
            for own in self._pieces[key]
        ]
        if len(shape) == 2:
            return each[0]
        rank = max(change.rank for change in each)
        return LowRank(*map(np.stack, zip(*(change.padded(rank) for change in each), strict=True)))

    def _probes(self, shapes: Mapping[str, tuple[int, ...]], mode: _Mode) -> dict[str, Tensor]:
        return {
            name: _probe(name, shape, self._first_numbers[name], mode)
            for name, shape in shapes.items()
        }

    def _find(self, key: Key, index: int | None) -> Iterator[_Piece]:
        def values(mode: str) -> Floats:
            tensor = self._derived[mode][key]
            matrix = tensor if index is None else tensor.expert(index)
            return matrix.floats(0, matrix.row_count)

        numbers = values("number")
        edges = numbers[:, [0, -1]] - _FIRST_NUMBER
        found = np.intersect1d(edges, np.arange(len(self._origins))).astype(int).tolist()
        rows, columns = (values("row"), values("column")) if found else (numbers, numbers)
        for number in found:
            origin, (own,) = self._origins[number], np.nonzero((edges == number).any(axis=1))
            is_transposed = bool(rows[own[0], 0] != rows[own[0], -1])
            along, across = (columns, rows) if is_transposed else (rows, columns)
            if (
                (edges[own] != number).any()
                or (along[own, 0] != along[own, -1]).any()
                or (across[own[0]] != across[own[-1]]).any()
            ):
                raise UnsupportedModel(
                    f"The architecture mixes the values of {origin.name!r} in a way that an "
                    "adapter cannot follow."
                )
            of_rows, of_columns = along[own, 0].astype(np.intp), across[own[0]].astype(np.intp)
            yield _Piece(origin, own, of_rows, of_columns, is_transposed)


def _carried(piece: _Piece, changes: Mapping[str, LowRank], shape: tuple[int, ...]) -> LowRank:
    up, down = changes[piece.origin.name]
    if (expert := piece.origin.expert) is not None:
        up, down = up[expert], down[expert]
    if piece.is_transposed:
        up, down = down.T, up.T
    spread = np.zeros((shape[-2], up.shape[1]), np.float32)
    spread[piece.rows] = up[piece.of_rows]
    return LowRank(spread, down[:, piece.of_columns])


def _matrices(tensor: Tensor) -> Collection[int | None]:
    return range(tensor.shape[0]) if len(tensor.shape) == 3 else [None]


def _may_hold_probe(tensor: Tensor, untouched: Collection[int]) -> bool:
    """Saves reading the model's own weights."""
    if tensor.type.name == _PROBE:
        return True
    if id(tensor.read) in untouched:
        return False
    inputs = tensor.read.inputs if isinstance(tensor.read, TracedRead) else ()
    sources = [each for each in _flattened(inputs) if isinstance(each, Tensor)]
    return not sources or any(_may_hold_probe(each, untouched) for each in sources)


def _flattened(items: Collection[object]) -> Iterator[object]:
    for item in items:
        yield from _flattened(item) if isinstance(item, list | tuple) else [item]


def _probe(name: str, shape: tuple[int, ...], first_number: int, mode: _Mode) -> Tensor:
    """A row is stored as its matrix's number and its index, so that views of rows cost nothing."""

    def read(start: int, stop: int) -> Bytes:
        matrices, rows = np.divmod(np.arange(start, stop), shape[-2])
        return np.stack([first_number + matrices, rows], axis=1).astype(np.float32).view(np.uint8)

    dequantize = functools.partial(_spread, columns=shape[-1], mode=mode)
    kind = WeightType(name=_PROBE, block_size=shape[-1], block_bytes=8, dequantize=dequantize)
    return Tensor(name=name, shape=shape, type=kind, read=read)


def _spread(stored: Bytes, *, columns: int, mode: _Mode) -> Floats:
    pairs = np.ascontiguousarray(stored).view(np.float32)
    values = {"number": pairs[:, :1], "row": pairs[:, 1:]}.get(mode)
    if values is None:
        values = np.arange(columns, dtype=np.float32)
    return np.broadcast_to(values, (len(pairs), columns))
