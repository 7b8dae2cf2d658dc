"""Reduces a step's output rows on the device to what the batch asks for, and fetches that."""

import numpy as np

from inferloom.backend import Batch, Readout, Result
from inferloom_cuda._buffers import View
from inferloom_cuda._device import NULL, Address
from inferloom_cuda._forward import BatchArray, ForwardPass, threads_to_reduce
from inferloom_cuda._sources import Module

READOUT_KERNELS = Module("read_out.cu")
_READOUT = np.dtype([("argmax", np.int32), ("logprob", np.float32)])
_CANDIDATE = np.dtype([("value", np.float32), ("column", np.int32)])


def reduce_rows(forward: ForwardPass, output: View, batch: Batch) -> None:
    if _wants_whole_rows(batch):
        return
    shape = (forward.rows(output),), threads_to_reduce(output.width)
    targets = BatchArray.TARGETS if batch.readout is Readout.LOGPROBS else NULL
    forward.launch(
        READOUT_KERNELS,
        "read_out",
        *shape,
        output.width,
        output,
        targets,
        _readouts(forward, batch),
    )
    if batch.top_k:
        candidates = _candidates(forward, batch)
        forward.launch(
            READOUT_KERNELS, "top_k", *shape, output.width, output, batch.top_k, candidates
        )


def fetch(forward: ForwardPass, output: View, batch: Batch) -> Result:
    if _wants_whole_rows(batch):
        return Result(values=forward.download(output))
    rows = forward.rows(output)
    readouts = forward.device.download(_readouts(forward, batch), (rows,), _READOUT)
    argmax = readouts["argmax"].copy()
    if batch.top_k:
        best = forward.device.download(_candidates(forward, batch), (rows, batch.top_k), _CANDIDATE)
        return Result(values=best["value"].copy(), columns=best["column"].copy(), argmax=argmax)
    logprobs = readouts["logprob"].copy() if batch.readout is Readout.LOGPROBS else None
    return Result(argmax=argmax, logprobs=logprobs)


def _wants_whole_rows(batch: Batch) -> bool:
    return batch.readout is Readout.VALUES and not batch.top_k


def _readouts(forward: ForwardPass, batch: Batch) -> Address:
    size = len(batch.output_rows) * _READOUT.itemsize
    return forward.workspace.area("the results of a step", size)


def _candidates(forward: ForwardPass, batch: Batch) -> Address:
    size = len(batch.output_rows) * batch.top_k * _CANDIDATE.itemsize
    return forward.workspace.area("the best logits of a step", size)
