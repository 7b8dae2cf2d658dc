"""The second moments of a matrix's inputs, which are GPTQ's Hessian, and their damping."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from inferloom import Value, ops
from inferloom.arrays import Floats
from inferloom.backend import Node
from inferloom_calibration._running import Values

# Correlations are shrunk towards none, so that the rounding also suits other kinds of text. With
# few tokens for each column, more of what they show is chance.
_SHRINKAGE = 0.1
_SHRINKAGE_AT_ONE_TOKEN_A_COLUMN = 1.0
# Another text may use a column that this one leaves idle, so each gets this share of the median.
_FLOOR = 0.2
_ROWS_AT_ONCE = 4096


class Importance(NamedTuple):
    """As llama.cpp keeps it, with a row for each expert."""

    sums: Floats
    """Of each input column's squares."""
    counts: Floats


class Inputs:
    """What reaches a product. Without `by_expert`, all experts count as one.

    `first_tokens` add to the moments but not to the importance, which is the text's alone.
    """

    def __init__(
        self,
        node: Node,
        weights: Value | None,
        text: Sequence[Values],
        first_tokens: Sequence[Values],
        *,
        by_expert: bool,
    ):
        assert isinstance(node.op, ops.Linear | ops.ExpertLinear)
        self.columns = node.op.weight.columns
        self.experts = node.op.weight.shape[0] if by_expert else 1
        self._node, self._weights, self._by_expert = node, weights, by_expert
        self._text, self._first_tokens = text, first_tokens

    def moments(self, expert: int, *, is_shared: bool) -> tuple[Floats, Importance]:
        """Positive definite. `is_shared` says that the matrix has other uses than this product."""
        moments = np.zeros((self.columns, self.columns), np.float32)
        sums, count = np.zeros(self.columns, np.float32), 0
        for windows in (self._text, self._first_tokens):
            for rows, weights in self._batches(windows, expert):
                if windows is self._text:
                    sums += np.einsum("ij,ij->j", rows, rows)
                    count += len(rows)
                if weights is not None:
                    rows *= weights[:, None]
                moments += rows.T @ rows
        diagonal = moments.reshape(-1)[:: self.columns + 1]
        typical = np.median(diagonal) or diagonal.mean() or 1
        damping = _SHRINKAGE_AT_ONE_TOKEN_A_COLUMN * self.columns / max(count, 1)
        diagonal *= 1 + _SHRINKAGE + damping
        diagonal += diagonal.mean() if is_shared else (_FLOOR + damping) * typical
        return moments, Importance(sums, np.array(count, np.float32))

    def _batches(
        self, windows: Sequence[Values], expert: int
    ) -> Iterator[tuple[Floats, Floats | None]]:
        """Copies of the rows, each with the weight that the router gave the expert."""
        rows: list[Floats] = []
        weights: list[Floats] = []
        for values in windows:
            x = values[self._node.inputs[0]]
            parts = x.reshape(len(x), -1, self.columns)
            if self._by_expert:
                tokens, places = np.nonzero(values[self._node.inputs[1]] == expert)
                rows.append(parts[tokens, places % parts.shape[1]])
                if self._weights in values:
                    weights.append(values[self._weights][tokens, places])
            else:
                rows.append(parts.reshape(-1, self.columns))
            if sum(map(len, rows)) >= _ROWS_AT_ONCE or values is windows[-1]:
                yield np.concatenate(rows), np.concatenate(weights) if weights else None
                rows, weights = [], []
