"""Softmax attention, a block of queries at a time so that the scores stay small."""

import itertools
from collections.abc import Callable

import numpy as np

from inferloom import ops
from inferloom.arrays import Floats, Ints
from inferloom.backend import Aborted, Batch

_SCORES_PER_BLOCK = 1 << 19
# Weights under e**-60 change no float32 sum, but as denormals they would slow every product.
_NEGLIGIBLE = -60.0


def attend(
    op: ops.Attention,
    q: Floats,
    batch: Batch,
    keys_and_values: Callable[[int, slice], list[Floats]],
) -> Floats:
    """`keys_and_values(sequence, its rows)` gives what a sequence attends to, from position 0."""
    q = q.reshape(len(q), op.heads, op.head_size)
    output = np.empty((len(q), op.heads, op.value_head_size), np.float32)
    group = op.heads // op.kv_heads
    for sequence, (first, last) in enumerate(itertools.pairwise(batch.starts.tolist())):
        k, *values = (
            x.reshape(len(x), op.kv_heads, -1)
            for x in keys_and_values(sequence, slice(first, last))
        )
        v = k[..., : op.value_head_size] if op.is_latent else values[0]
        queries_at_once = max(1, _SCORES_PER_BLOCK // (group * len(k)))
        kv_heads_at_once = max(1, queries_at_once // (last - first))
        for kv_head, row in itertools.product(
            range(0, op.kv_heads, kv_heads_at_once), range(first, last, queries_at_once)
        ):
            if batch.abort[0]:
                raise Aborted
            rows = slice(row, min(row + queries_at_once, last))
            shared = slice(kv_head, kv_head + kv_heads_at_once)
            heads = slice(shared.start * group, shared.stop * group)
            output[rows, heads] = _attend_block(
                op, heads, batch.positions[rows], q[rows, heads], k[:, shared], v[:, shared]
            )
    return output.reshape(len(q), -1)


def _attend_block(
    op: ops.Attention, heads: slice, positions: Ints, q: Floats, k: Floats, v: Floats
) -> Floats:
    """Attend with some of the heads. All three inputs are `[tokens, heads, size]`."""
    # Keys that no query of the block can see are left out.
    start = max(0, int(positions[0]) - op.window + 1) if op.window else 0
    stop = int(positions[-1]) + 1 if op.kind == "causal" else len(k)
    k, v = k[start:stop], v[start:stop]
    query_count, head_count, _ = q.shape
    key_count, kv_head_count, _ = k.shape

    grouped = (q * op.score_scale).transpose(1, 0, 2).reshape(kv_head_count, -1, op.head_size)
    scores = (grouped @ k.transpose(1, 2, 0)).reshape(head_count, query_count, key_count)
    if op.soft_cap:
        scores = op.soft_cap * np.tanh(scores / op.soft_cap)
    if op.kind != "cross":
        # Queries are consecutive, so each row of the bias is the one before, shifted by one key.
        distances = np.arange(start - positions[-1], stop - positions[0])
        bias = _bias_by_distance(op, heads, distances)
        scores += np.lib.stride_tricks.sliding_window_view(bias, key_count, axis=1)[:, ::-1]

    max_scores = scores.max(axis=2, keepdims=True)
    scores -= max_scores
    scores[scores < _NEGLIGIBLE] = -np.inf
    weights = np.exp(scores, out=scores).reshape(kv_head_count, -1, key_count)
    totals = weights.sum(axis=2, keepdims=True)
    if op.sinks is not None:
        totals += np.exp(op.sinks[heads, None, None] - max_scores).reshape(totals.shape)
    output: Floats = weights @ v.transpose(1, 0, 2) / totals
    return output.reshape(head_count, query_count, -1).transpose(1, 0, 2)


def _bias_by_distance(op: ops.Attention, heads: slice, distances: Ints) -> Floats:
    """What each head adds to a score, by distance: the key's position minus the query's."""
    bias = np.zeros((op.heads, len(distances)), np.float32)[heads]
    if op.alibi_slopes is not None:
        bias -= op.alibi_slopes[heads, None] * np.abs(distances).astype(np.float32)
    if op.relative_bias is not None:
        radius = op.relative_bias.shape[1] // 2
        bias += op.relative_bias[heads, np.clip(distances, -radius, radius) + radius]
    if op.kind == "causal":
        bias[:, distances > 0] = -np.inf
    if op.window:
        bias[:, np.abs(distances) >= op.window] = -np.inf
    return bias
