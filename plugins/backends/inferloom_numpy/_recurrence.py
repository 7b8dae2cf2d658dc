"""The ops that carry a state along a sequence. Each changes the state that it is given."""

import itertools
from collections.abc import Sequence

import numpy as np

from inferloom import ops
from inferloom.arrays import Floats
from inferloom.backend import Aborted, Batch


def run(
    op: ops.Convolution | ops.Scan, inputs: Sequence[Floats], batch: Batch, pages: Floats | None
) -> Floats:
    """`pages` is the op's part of every state page, or None if the sequences are whole."""
    results = []
    for sequence, (first, last) in enumerate(itertools.pairwise(batch.starts.tolist())):
        if batch.abort[0]:
            raise Aborted
        state = np.zeros(op.state_size, np.float32)
        if pages is not None and batch.positions[first]:
            state[:] = pages[batch.state_pages[sequence, 0]]
        rows = [x[first:last] for x in inputs]
        results.append(
            _scan(op, state, *rows) if isinstance(op, ops.Scan) else _convolve(op, state, *rows)
        )
        if pages is not None:
            pages[batch.state_pages[sequence, 1]] = state
    return np.concatenate(results)


def _convolve(op: ops.Convolution, state: Floats, x: Floats) -> Floats:
    rows = np.concatenate([state.reshape(-1, x.shape[1]), x])
    result = np.zeros(x.shape, np.float32) + (0 if op.bias is None else op.bias)
    for tap, weights in enumerate(op.weight.T):
        result += rows[tap : tap + len(x)] * weights
    state[:] = rows[len(x) :].ravel()
    return result


def _scan(
    op: ops.Scan, state: Floats, q: Floats, k: Floats, v: Floats, log_decay: Floats, rate: Floats
) -> Floats:
    heads = np.arange(op.heads)
    key_head = heads % op.key_heads if op.is_tiled else heads // (op.heads // op.key_heads)
    q, k = (x.reshape(len(x), op.key_heads, 1, op.key_size)[:, key_head] for x in (q, k))
    v = v.reshape(len(v), op.heads, 1, op.value_size)
    decay, rate = np.exp(log_decay)[..., None, None], rate[..., None, None]
    matrices = state.reshape(op.heads, op.key_size, op.value_size)
    result = np.empty(v.shape, np.float32)
    for t in range(len(v)):
        matrices *= decay[t]
        written = v[t] - k[t] @ matrices if op.is_delta else v[t]
        matrices += k[t].transpose(0, 2, 1) * (rate[t] * written)
        result[t] = q[t] @ matrices
    return result.reshape(len(v), -1)
