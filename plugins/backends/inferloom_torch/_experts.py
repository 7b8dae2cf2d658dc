"""Routing, and products with the chosen experts."""

import math

import torch
from torch import Tensor

from inferloom import ops
from inferloom_torch._forward import ForwardPass
from inferloom_torch._matrices import Matrix


def route(
    op: ops.Route, bias: Tensor | None, forward: ForwardPass, logits: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the ids and the weights."""
    scores = logits.softmax(dim=1) if op.scores == "softmax" else logits.sigmoid()
    ranks = scores if bias is None else scores + bias
    if op.groups > 1:
        ranks = _within_best_groups(ranks, op)
    ids = _best(ranks, op.used).sort(dim=1).values
    weights = scores.gather(1, ids)
    if op.normalize:
        weights /= weights.sum(dim=1, keepdim=True) + 1e-20
    return ids.float(), weights.mul_(op.scale)


def multiply(
    op: ops.ExpertLinear,
    stack: Matrix,
    scale: Tensor | None,
    bias: Tensor | None,
    forward: ForwardPass,
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None = None,
) -> Tensor:
    """Each chosen expert is read once, for all the rows that chose it."""
    (tokens, used), (_, rows, columns) = ids.shape, op.weight.shape
    order, experts, counts = forward.sorted_by_expert(ids)
    sources = order // used if x.shape[1] == columns else order
    inputs = x.reshape(-1, columns).index_select(0, sources)
    parts = []
    for expert, own_inputs in zip(experts, torch.split(inputs, counts), strict=True):
        forward.check_abort()
        parts.append(stack.rows(expert * rows, (expert + 1) * rows).multiply(own_inputs))
    products = x.new_empty(tokens * used, rows).index_copy_(0, order, torch.cat(parts))
    if scale is not None:
        products *= scale.index_select(0, ids.flatten().int())[:, None]
    if bias is not None:
        products += bias.index_select(0, ids.flatten().int())
    if weights is None:
        return products.view(tokens, used * rows)
    return products.view(tokens, used, rows).mul_(weights[..., None]).sum(dim=1)


def _nan_as_highest(ranks: Tensor) -> Tensor:
    """Where Torch sorts a NaN may depend on its sign and on the device."""
    return ranks.nan_to_num(math.inf, math.inf, -math.inf)


def _best(ranks: Tensor, count: int) -> Tensor:
    """`topk` would choose any of equals."""
    return _nan_as_highest(ranks).argsort(dim=1, descending=True, stable=True)[:, :count]


def _within_best_groups(ranks: Tensor, op: ops.Route) -> Tensor:
    grouped = torch.unflatten(ranks, 1, (op.groups, -1))
    group_ranks = _nan_as_highest(grouped).topk(op.group_top, dim=2).values.sum(dim=2)
    is_left_out = torch.ones_like(group_ranks, dtype=torch.bool)
    is_left_out.scatter_(1, _best(group_ranks, op.groups_used), False)
    return grouped.masked_fill(is_left_out[..., None], -math.inf).flatten(1)
