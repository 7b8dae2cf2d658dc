"""The ops that carry a state along a sequence, for sequences of one length at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from inferloom import ops
from inferloom_torch._cache import Plane
from inferloom_torch._forward import ForwardPass

_CHUNK = 64
"""A scan takes this many tokens at once, at a cost that grows with their square."""


def run(
    advance: Callable[..., tuple[Tensor, Tensor]],
    state_size: int,
    pages: Plane | None,
    forward: ForwardPass,
    *inputs: Tensor,
) -> Tensor:
    """`pages` is None if the sequences are whole.

    `advance(forward, states, *inputs)` takes inputs `[sequences, tokens, width]`, and gives such a
    result and the new states.
    """
    output = None
    for cohort in forward.cohorts:
        if pages is None:
            states = inputs[0].new_zeros(len(cohort.rows), state_size)
        else:
            read, written = forward.state_pages[cohort.sequences].unbind(1)
            states = pages.tensor.index_select(0, read).masked_fill_(cohort.is_new[:, None], 0)
        result, states = advance(forward, states, *(x[cohort.rows] for x in inputs))
        if pages is not None:
            pages.tensor[written] = states
        if output is None:
            output = result.new_empty(len(inputs[0]), result.shape[2])
        output[cohort.rows] = result
    assert output is not None
    return output


def convolve(
    taps: Tensor, bias: Tensor | None, forward: ForwardPass, states: Tensor, x: Tensor
) -> tuple[Tensor, Tensor]:
    """`taps` is `[taps, width]`."""
    count, length, width = x.shape
    rows = torch.cat([states.view(count, -1, width), x], dim=1)
    result = x * taps[-1]
    for tap in range(len(taps) - 1):
        result.addcmul_(rows[:, tap : tap + length], taps[tap])
    return result if bias is None else result.add_(bias), rows[:, length:].flatten(1)


def scan(
    op: ops.Scan, forward: ForwardPass, states: Tensor, *inputs: Tensor
) -> tuple[Tensor, Tensor]:
    q, k, v, log_decay, rate = inputs
    by_head = (
        *(_for_each_head(op, x) for x in (q, k)),
        *(torch.unflatten(x, 2, (op.heads, -1)).transpose(1, 2) for x in (v, log_decay, rate)),
    )
    states = states.view(-1, op.heads, op.key_size, op.value_size)
    results = []
    for start in range(0, v.shape[1], _CHUNK):
        forward.check_abort()
        results.append(_scan_chunk(op, states, *(x[:, :, start : start + _CHUNK] for x in by_head)))
    return torch.cat(results, dim=2).transpose(1, 2).flatten(2), states.flatten(1)


def _for_each_head(op: ops.Scan, x: Tensor) -> Tensor:
    heads = torch.unflatten(x, 2, (op.key_heads, -1)).transpose(1, 2)
    sharing = op.heads // op.key_heads
    return heads.repeat(1, sharing, 1, 1) if op.is_tiled else heads.repeat_interleave(sharing, 1)


def _scan_chunk(op: ops.Scan, states: Tensor, *inputs: Tensor) -> Tensor:
    """Advance `states` in place. The inputs and the result are `[sequences, heads, tokens, size]`.

    Token `s` adds `outer(k[s], changes[s])` to the state. So what token `t` reads is the state from
    before the chunk plus those terms, each decayed by the tokens since.
    """
    q, k, v, log_decay, rate = inputs
    length = q.shape[2]
    since_start = log_decay.cumsum(dim=2).exp_()
    # `[t, s]`, each summed on its own: a difference of two long sums would lose digits.
    since_token = log_decay.expand(-1, -1, -1, length).tril(-1).cumsum(dim=2).exp_().tril_()

    changes = rate * (v - since_start * (k @ states) if op.is_delta else v)
    if op.is_delta and length > 1:
        # Each change also takes back what the earlier ones made its key read.
        overlaps = (k @ k.mT).mul_(since_token).mul_(rate).tril_(-1)
        changes = torch.linalg.solve_triangular(overlaps, changes, upper=False, unitriangular=True)
    result = since_start * (q @ states) + (q @ k.mT).mul_(since_token) @ changes
    states.mul_(since_start[:, :, -1:]).add_((k.mT * since_token[:, :, -1:]) @ changes)
    return result
