"""Runs a routine one op at a time."""

from collections.abc import Sequence
from typing import Any, assert_never

import numpy as np

from inferloom import Value, ops
from inferloom.arrays import Floats
from inferloom.backend import (
    Aborted,
    Batch,
    Node,
    PageKind,
    Pages,
    Plan,
    Program,
    Readout,
    Result,
    Routine,
    Settings,
)
from inferloom.errors import BackendError
from inferloom.sampling import largest
from inferloom_backend_kit import check_cache_types, run_on_host
from inferloom_numpy import _experts, _recurrence, _rows
from inferloom_numpy._attention import attend
from inferloom_numpy._cache import Cache
from inferloom_numpy._matrices import Matrices


class NumpyProgram(Program):
    device = "cpu"

    def __init__(self, plan: Plan, settings: Settings):
        if settings.device not in (None, "cpu"):
            raise BackendError(
                f"The numpy backend runs on 'cpu' only, not on {settings.device!r}. "
                "Leave the device out, or choose another backend."
            )
        check_cache_types(plan, settings)
        self._routines = plan.routines
        self._matrices = Matrices(keeps_copies=not settings.mapped)
        self._cache = Cache(plan, settings, self.page_size)

    def run(self, routine: str, batch: Batch) -> Result:
        try:
            # Infinities and NaNs travel to the result, as on the other backends.
            with np.errstate(all="ignore"):
                output = self._evaluate(self._routines[routine], batch)
                return Result() if output is None else _read_out(output, batch)
        except MemoryError:
            raise BackendError(
                f"The numpy backend ran out of memory in a step of {len(batch.tokens):,} tokens."
            ) from None

    def reserve_pages(self, count: int) -> None:
        self._cache.pages["full"].reserve(count)

    def copy_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        self._cache.pages["full"].copy(pairs)

    def pages_of_kind(self, kind: PageKind) -> Pages:
        return self._cache.pages[kind]

    def close(self) -> None:
        self._routines = {}
        self._matrices.clear()
        self._cache.clear()

    def _evaluate(self, routine: Routine, batch: Batch) -> Floats | None:
        last_reader = {value: node for node in routine.nodes for value in node.inputs}
        live: dict[Value, Any] = {}
        for node in routine.nodes:
            if batch.abort[0]:
                raise Aborted
            results = self._run_node(node, [live[value] for value in node.inputs], batch)
            live.update(zip(node.outputs, results, strict=True))
            for value in set(node.inputs):
                if last_reader[value] is node and value is not routine.output:
                    del live[value]
        return None if routine.output is None else live[routine.output]

    def _run_node(self, node: Node, inputs: list[Any], batch: Batch) -> Sequence[Any]:
        match op := node.op:
            case ops.Input():
                return [getattr(batch, op.name)]
            case ops.Lookup():
                return [self._matrices.lookup(op.table, inputs[0])]
            case ops.Linear():
                product = self._matrices.multiply(inputs[0], op.weight)
                if op.bias is not None:
                    product += op.bias
                return [product]
            case ops.Route():
                return _experts.route(inputs[0], op)
            case ops.ExpertLinear():
                return [_experts.multiply(self._matrices, op, *inputs)]
            case ops.Norm():
                return [_rows.norm(inputs[0], op)]
            case ops.Activation():
                return [_rows.activate(inputs[0], op.kind)]
            case ops.Add():
                return [inputs[0] + inputs[1]]
            case ops.Multiply():
                return [inputs[0] * inputs[1]]
            case ops.Affine():
                return [inputs[0] * op.scale + op.shift]
            case ops.Clamp():
                return [np.clip(inputs[0], op.low, op.high)]
            case ops.Repeat():
                return [np.repeat(inputs[0], op.times, axis=1)]
            case ops.Slice():
                return [inputs[0][:, op.start : op.stop]]
            case ops.Concatenate():
                by_head = [x.reshape(len(x), op.heads, x.shape[1] // op.heads) for x in inputs]
                return [np.concatenate(by_head, axis=2).reshape(-1, node.outputs[0].width)]
            case ops.SelectRows():
                return [inputs[0][batch.output_rows]]
            case ops.Rope():
                return [_rows.rope(inputs[0], batch.positions, op)]
            case ops.Attention():
                return [attend(op, inputs[0], batch, lambda _, rows: [x[rows] for x in inputs[1:]])]
            case ops.Store():
                self._cache.store(op.slot, inputs, batch)
                return []
            case ops.CachedAttention():
                return [self._attend_to_cache(op, inputs[0], batch)]
            case ops.Convolution() | ops.Scan():
                return [_recurrence.run(op, inputs, batch, None)]
            case ops.Stateful():
                return [_recurrence.run(op.op, inputs, batch, self._cache.states(op.state))]
            case ops.Custom():
                return run_on_host(op, inputs, node.outputs)
            case _:
                assert_never(op)

    def _attend_to_cache(self, op: ops.CachedAttention, q: Floats, batch: Batch) -> Floats:
        if op.attention.kind == "cross":
            tables, lengths = batch.source_tables, batch.source_lengths
        else:
            tables = self._cache.tables(op.slot, batch)
            lengths = batch.positions[batch.starts[1:] - 1] + 1
        return attend(
            op.attention,
            q,
            batch,
            lambda sequence, _: self._cache.load(op.slot, tables[sequence], lengths[sequence]),
        )


def _read_out(values: Floats, batch: Batch) -> Result:
    if batch.readout is Readout.VALUES and not batch.top_k:
        return Result(values=np.require(values, requirements=["C", "W"]))
    maxima = values.max(axis=1)
    argmax = np.where(np.isnan(maxima), -1, values.argmax(axis=1)).astype(np.int32)
    if batch.readout is Readout.ARGMAX:
        return Result(argmax=argmax)
    if batch.top_k:
        columns = np.zeros((len(values), batch.top_k), np.int32)
        for index in np.flatnonzero(argmax >= 0).tolist():
            columns[index] = largest(values[index], batch.top_k)
        best, whole_rows = np.take_along_axis(values, columns, 1), values[batch.whole_rows]
        return Result(values=best, columns=columns, argmax=argmax, whole_rows=whole_rows)
    logprobs = np.empty(len(values), np.float32)
    for index, (row, target) in enumerate(zip(values, batch.targets, strict=True)):
        shifted = row - maxima[index]
        logprobs[index] = shifted[target] - np.log(np.exp(shifted).sum(dtype=np.float64))
    return Result(argmax=argmax, logprobs=logprobs)
