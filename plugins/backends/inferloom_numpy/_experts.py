"""Routing, and products with the chosen experts."""

import numpy as np
from numpy.typing import NDArray

from inferloom import ops
from inferloom.arrays import Floats
from inferloom_numpy._matrices import Matrices


def route(logits: Floats, op: ops.Route) -> tuple[Floats, Floats]:
    """Return the ids and the weights."""
    if op.scores == "softmax":
        scores = np.exp(logits - logits.max(axis=1, keepdims=True))
        scores /= scores.sum(axis=1, keepdims=True)
    else:
        scores = 1 / (1 + np.exp(-logits))
    ranks = scores if op.bias is None else scores + op.bias
    if op.groups > 1:
        ranks = _within_best_groups(ranks, op)
    ids = np.sort(_best(ranks, op.used), axis=1)
    weights = np.take_along_axis(scores, ids, axis=1)
    if op.normalize:
        weights /= weights.sum(axis=1, keepdims=True) + 1e-20
    return ids.astype(np.float32), weights * np.float32(op.scale)


def multiply(
    matrices: Matrices, op: ops.ExpertLinear, x: Floats, ids: Floats, weights: Floats | None = None
) -> Floats:
    (tokens, used), (_, rows, columns) = ids.shape, op.weight.shape
    parts = x.reshape(tokens, x.shape[1] // columns, columns)
    inputs = np.broadcast_to(parts, (tokens, used, columns))
    products = np.empty((tokens, used, rows), np.float32)
    for expert in np.unique(ids).astype(int).tolist():
        product = matrices.multiply(inputs[ids == expert], matrices.expert(op.weight, expert))
        if op.scale is not None:
            product *= op.scale[expert]
        if op.bias is not None:
            product += op.bias[expert]
        products[ids == expert] = product
    if weights is None:
        return products.reshape(tokens, used * rows)
    total: Floats = (products * weights[..., None]).sum(axis=1)
    return total


def _best(ranks: Floats, count: int) -> NDArray[np.intp]:
    return np.argsort(np.where(np.isnan(ranks), -np.inf, -ranks), axis=1, kind="stable")[:, :count]


def _within_best_groups(ranks: Floats, op: ops.Route) -> Floats:
    grouped = ranks.reshape(len(ranks), op.groups, ranks.shape[1] // op.groups)
    group_ranks = np.sort(grouped, axis=2)[..., -op.group_top :].sum(axis=2)
    is_used = np.zeros(group_ranks.shape, bool)
    np.put_along_axis(is_used, _best(group_ranks, op.groups_used), True, axis=1)
    return np.where(is_used[..., None], grouped, -np.inf).reshape(ranks.shape)
