"""Applies an adapter's changes: beside a graph's ops, or once and for all to its matrices."""

import hashlib
from collections.abc import Callable, Mapping

import attrs
import numpy as np

from inferloom import ops
from inferloom._adapters.low_rank import EMBEDDING, HEAD, LowRank
from inferloom._adapters.tracing import Trace
from inferloom._checkpoint.checkpoint import Checkpoint
from inferloom._graph.builder import Graph
from inferloom.arrays import Bytes
from inferloom.errors import UnsupportedModel
from inferloom.tensor import F32, Tensor, TracedRead, WeightType


def changes_of_ops(
    base: Checkpoint,
    changes: Mapping[str, LowRank],
    graph: Graph,
    build: Callable[[Checkpoint], Graph],
    source: str,
) -> dict[ops.AnyOp, LowRank]:
    """`graph` is `build(base)`. A table that is also the head is changed apart for each use."""
    stored = {name: name if name in base.tensors else EMBEDDING for name in changes}
    shapes = {own: base.tensors[own].shape for own in stored.values()}
    trace = Trace(base, shapes, lambda probed: _matrices(build(probed)))
    of_lookups = {name: change for name, change in changes.items() if name != HEAD}
    of_products = {stored[name]: change for name, change in changes.items() if name != EMBEDDING}
    placed, reached = {}, set()
    for index in trace.reached:
        op = graph.nodes[index].op
        own = of_lookups if isinstance(op, ops.Lookup) else of_products
        if change := trace.carry(index, own):
            placed[op] = change
            reached |= trace.names_in(index)
    if missed := sorted(shapes.keys() - reached):
        raise UnsupportedModel(
            f"{source} changes {missed[0]!r}, which this model does not use as a plain matrix. "
            "`inferloom convert --lora` can merge such an adapter."
        )
    return placed


def digest_of(changes: Mapping[str, LowRank]) -> bytes:
    digest = hashlib.sha256()
    for name, change in sorted(changes.items()):
        digest.update(f"{name} {change.shape} {change.rank}".encode())
        for part in change:
            digest.update(np.ascontiguousarray(part).data)
    return digest.digest()


def merged(base: Checkpoint, changes: Mapping[str, LowRank], half: WeightType) -> Checkpoint:
    """A lazy view. Changed matrices are stored as `half`, unless they were float32."""
    return base.with_tensors(
        {name: _changed(base.tensors[name], change, half) for name, change in changes.items()}
    )


def _changed(tensor: Tensor, change: LowRank, half: WeightType) -> Tensor:
    rows = tensor.shape[-2]
    ups = change.up.reshape(-1, change.rank)
    downs = change.down.reshape(-1, change.rank, tensor.columns)

    def read(start: int, stop: int) -> Bytes:
        values = np.array(tensor.floats(start, stop))
        for index in range(start // rows, -(-stop // rows)):
            low, high = max(start, index * rows), min(stop, (index + 1) * rows)
            # In float64, so that the result does not depend on how the rows are cut up.
            values[low - start : high - start] += ups[low:high].astype(np.float64) @ downs[index]
        return values.view(np.uint8)

    exact = attrs.evolve(tensor, type=F32, read=TracedRead(read, (tensor, *change)))
    return exact if tensor.type == F32 else exact.converted(half)


def _matrices(graph: Graph) -> dict[int, Tensor]:
    return {
        index: op.table if isinstance(op, ops.Lookup) else op.weight
        for index, node in enumerate(graph.nodes)
        if isinstance(op := node.op, ops.Lookup | ops.Linear | ops.ExpertLinear)
    }
