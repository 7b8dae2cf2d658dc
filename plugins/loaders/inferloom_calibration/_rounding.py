"""Quantizes a model's matrices in running order, each on the outputs of those already rounded."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor

import numpy as np

from inferloom import Value, ops
from inferloom.arrays import Bytes, Ints
from inferloom.backend import Node
from inferloom.errors import InvalidInput, ModelFileError
from inferloom_calibration._late_weights import Matrix, has_columns_of
from inferloom_calibration._moments import Importance, Inputs
from inferloom_calibration._running import StagedModel, Values
from inferloom_calibration._stages import Stage, matrices_of, weight_of
from inferloom_calibration._work_folder import WorkFolder
from inferloom_quants import Rounding

# Rounding goes column by column, so with fewer rows at a time NumPy's overhead would dominate.
_LEAST_ROWS = 2048
_MOST_MOMENTS = 1 << 24


def quantize_rows(
    matrix: Matrix, rounding: Rounding, start: int, stop: int, experts: int = 1
) -> Bytes:
    source, kind = matrix.source, matrix.current.type
    if kind == source.type:
        return source.read(start, stop)
    try:
        return rounding.quantize(
            source.floats(start, stop).reshape(experts, -1, source.columns), kind
        )
    except InvalidInput as error:
        raise InvalidInput(
            f"The tensor {source.name!r} cannot be stored as {kind.name}. {error}"
        ) from None


class Calibrator:
    def __init__(self, model: StagedModel, folder: WorkFolder, pool: Executor):
        self._model, self._folder, self._pool = model, folder, pool
        self.importance: dict[str, Importance] = {}
        nodes = [node for stage in model.stages for node in stage.nodes]
        self._route_weights: dict[Value, Value] = {
            node.outputs[0]: node.outputs[1] for node in nodes if isinstance(node.op, ops.Route)
        }
        self._uses: dict[Matrix, set[tuple[Value, ...]]] = {}
        for node in nodes:
            for matrix in matrices_of(node):
                self._uses.setdefault(matrix, set()).add(node.inputs)

    def run(
        self,
        text: Sequence[Ints],
        first_tokens: Sequence[Ints],
        progress: Callable[[int, int], None],
    ) -> None:
        """`progress` is told the weights that are done, and their total."""
        windows = [*text, *first_tokens]
        values: list[Values] = [{} for _ in windows]
        stages = self._model.stages
        done = 0
        total = sum(
            _size(each) for stage in stages for _, group in _groups(stage) for each in group
        )
        for stage in stages:
            for node, group in _groups(stage):
                if missing := [each for each in group if not self._folder.has(each.source.name)]:
                    self._calibrate(node, missing, values[: len(text)], values[len(text) :])
                for matrix in group:
                    name = matrix.source.name
                    matrix.current, self.importance[name] = self._folder.load(matrix.current)
                    progress(done := done + _size(matrix), total)
            if stage is not stages[-1]:
                self._model.advance(stage, windows, values)

    def _calibrate(
        self, node: Node, group: list[Matrix], text: list[Values], first_tokens: list[Values]
    ) -> None:
        by_expert = _is_by_expert(node, group[0])
        weights = self._route_weights.get(node.inputs[1]) if by_expert else None
        inputs = Inputs(node, weights, text, first_tokens, by_expert=by_expert)
        is_shared = any(len(self._uses[matrix]) > 1 for matrix in group)
        rows = group[0].source.row_count // inputs.experts
        step = max(1, min(_LEAST_ROWS // rows, _MOST_MOMENTS // inputs.columns**2))
        batches = [
            range(inputs.experts)[first : first + step] for first in range(0, inputs.experts, step)
        ]

        def rounding_for(experts: range) -> tuple[Rounding, list[Importance]]:
            found = [inputs.moments(expert, is_shared=is_shared) for expert in experts]
            moments = np.stack([each for each, _ in found])
            if not np.isfinite(moments).all():
                raise ModelFileError(
                    f"The inputs of {group[0].source.name} are not finite, so the model is damaged."
                )
            return Rounding.by_moments(moments), [importance for _, importance in found]

        def of_experts(experts: range) -> tuple[list[Bytes], list[Importance]]:
            rounding, importance = rounding_for(experts)
            sizes = ((each, each.source.row_count // inputs.experts) for each in group)
            return [
                quantize_rows(
                    each, rounding, experts.start * size, experts.stop * size, len(experts)
                )
                for each, size in sizes
            ], importance

        stored: list[Iterator[Bytes]]
        if by_expert:
            done = list(self._pool.map(of_experts, batches))
            stored = [iter(parts) for parts in zip(*(parts for parts, _ in done), strict=True)]
            importance = [each for _, own in done for each in own]
        else:
            rounding, importance = rounding_for(range(1))
            stored = [self._by_ranges(matrix, rounding) for matrix in group]
        sums, counts = (np.stack(part) for part in zip(*importance, strict=True))
        for matrix, parts in zip(group, stored, strict=True):
            self._folder.save(matrix.source.name, parts, Importance(sums, counts))

    def _by_ranges(self, matrix: Matrix, rounding: Rounding) -> Iterator[Bytes]:
        ranges = matrix.source.row_ranges(_LEAST_ROWS)
        return self._pool.map(lambda rows: quantize_rows(matrix, rounding, *rows), ranges)


def _groups(stage: Stage) -> list[tuple[Node, list[Matrix]]]:
    """The stage's new matrices, in groups that have the same moments."""
    groups: dict[tuple[bool, int], tuple[Node, list[Matrix]]] = {}
    for node in stage.first_uses:
        view = weight_of(node)
        assert view is not None
        for matrix in matrices_of(node):
            if has_columns_of(view, matrix):
                _, group = groups.setdefault(
                    (_is_by_expert(node, matrix), view.columns), (node, [])
                )
                if matrix not in group:
                    group.append(matrix)
    return list(groups.values())


def _is_by_expert(node: Node, matrix: Matrix) -> bool:
    op, shape = node.op, matrix.source.shape
    return isinstance(op, ops.ExpertLinear) and len(shape) == 3 and shape[0] == op.weight.shape[0]


def _size(matrix: Matrix) -> int:
    return matrix.source.row_count * matrix.source.columns
