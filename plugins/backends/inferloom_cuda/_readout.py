"""Reduces a step's output rows on the device to what the batch asks for, and fetches that."""

from collections.abc import Container

import numpy as np

from inferloom.arrays import Floats
from inferloom.backend import Batch, Readout, Result
from inferloom_cuda._buffers import View
from inferloom_cuda._device import NULL, Address
from inferloom_cuda._forward import ForwardPass, Shape, threads_to_reduce
from inferloom_cuda._inputs import BatchArray
from inferloom_cuda._sources import Module

READOUT_KERNELS = Module("read_out.cu")
TOP_K_KERNELS = Module("top_k.cu")

_READOUT = np.dtype([("argmax", np.int32), ("logprob", np.float32)])
_CANDIDATE = np.dtype([("value", np.float32), ("column", np.int32)])


def reduce_rows(forward: ForwardPass, output: View, approved: Container[Module]) -> None:
    shape = forward.shape
    if _wants_whole_rows(shape):
        return
    rows, results = forward.rows(output), _results(forward)
    each_row = ((rows,), threads_to_reduce(output.width), output.width, output)
    targets = BatchArray.TARGETS if shape.readout is Readout.LOGPROBS else NULL
    forward.launch(READOUT_KERNELS, "read_out", *each_row, targets, results)
    if shape.top_k and TOP_K_KERNELS in approved:
        candidates = results + rows * _READOUT.itemsize
        forward.launch(TOP_K_KERNELS, "top_k", *each_row, shape.top_k, candidates)


def fetch(forward: ForwardPass, output: View, batch: Batch, approved: Container[Module]) -> Result:
    if _wants_whole_rows(forward.shape):
        return Result(values=forward.download(output))
    rows = forward.rows(output)
    both = forward.device.download(_results(forward), (rows * (1 + batch.top_k),), _READOUT)
    argmax = both["argmax"][:rows].copy()
    if not batch.top_k:
        logprobs = both["logprob"].copy() if batch.readout is Readout.LOGPROBS else None
        return Result(argmax=argmax, logprobs=logprobs)
    if TOP_K_KERNELS in approved:
        best = both[rows:].view(_CANDIDATE).reshape(rows, batch.top_k)
        values, columns = best["value"].copy(), best["column"].copy()
    else:
        whole = forward.download(output)
        columns = np.argsort(-whole, kind="stable")[:, : batch.top_k].astype(np.int32)
        values = np.take_along_axis(whole, columns, axis=1)
    whole_rows = _whole_rows(forward, output, batch)
    return Result(values=values, columns=columns, argmax=argmax, whole_rows=whole_rows)


def _whole_rows(forward: ForwardPass, output: View, batch: Batch) -> Floats | None:
    if not len(batch.whole_rows):
        return None
    runs = np.split(batch.whole_rows, np.flatnonzero(np.diff(batch.whole_rows) > 1) + 1)
    return np.concatenate([forward.download(output, range(run[0], run[-1] + 1)) for run in runs])


def _wants_whole_rows(shape: Shape) -> bool:
    return shape.readout is Readout.VALUES and not shape.top_k


def _results(forward: ForwardPass) -> Address:
    """Each row's readout, and then each row's candidates, so that one copy fetches both."""
    row_bytes = _READOUT.itemsize + forward.shape.top_k * _CANDIDATE.itemsize
    return forward.workspace.area("the results of a step", forward.shape.output_rows * row_bytes)
