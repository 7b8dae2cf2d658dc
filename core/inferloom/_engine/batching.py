"""Turns a step into the arrays that a backend takes, and cuts its result up again."""

import numpy as np

from inferloom._engine.scheduler import Step
from inferloom._engine.task import Sequence
from inferloom._graph.planning import ENCODER
from inferloom.arrays import Ints
from inferloom.backend import Batch, Readout, Result


def wanted_positions(sequence: Sequence, count: int) -> range:
    stop = sequence.computed + count if sequence.wanted_to is None else sequence.wanted_to
    return range(sequence.wanted_from, stop)


def make_batch(step: Step) -> Batch:
    encoding = step.routine == ENCODER
    tokens: list[int] = []
    positions: list[int] = []
    starts = [0]
    output_rows: list[int] = []
    targets: list[int] = []
    second_segments: list[slice] = []
    readout = Readout.ARGMAX
    for sequence, count in step.pieces:
        first = sequence.computed
        row_of_zero = starts[-1] - first
        tokens += sequence.source if encoding else sequence.tokens[first : first + count]
        positions += range(first, first + count)
        starts.append(len(tokens))
        if sequence.second_segment is not None:
            second_segments.append(slice(row_of_zero + sequence.second_segment, len(tokens)))
        if not encoding and (wanted := wanted_positions(sequence, count)):
            output_rows += range(row_of_zero + wanted.start, row_of_zero + wanted.stop)
            targets += sequence.targets[wanted.start : wanted.stop]
            if sequence.readout is not Readout.ARGMAX:
                readout = sequence.readout

    segments = np.zeros(len(tokens), np.int32)
    for rows in second_segments:
        segments[rows] = 1
    sequences = [sequence for sequence, _ in step.pieces]
    source_tables = _table([sequence.source_pages for sequence in sequences])
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        segments=segments,
        starts=np.array(starts, np.int32),
        page_tables=source_tables if encoding else _table([s.pages for s in sequences]),
        source_tables=source_tables,
        source_lengths=np.array([len(sequence.source) for sequence in sequences], np.int32),
        output_rows=np.array(output_rows, np.int32),
        readout=readout,
        targets=np.array(targets, np.int32),
    )


def result_rows(result: Result, start: int, stop: int) -> Result:
    return Result(
        values=None if result.values is None else result.values[start:stop],
        argmax=None if result.argmax is None else result.argmax[start:stop],
        logprobs=None if result.logprobs is None else result.logprobs[start:stop],
    )


def _table(page_lists: list[list[int]]) -> Ints:
    table = np.zeros((len(page_lists), max(map(len, page_lists))), np.int32)
    for row, pages in enumerate(page_lists):
        if pages:
            table[row, : len(pages)] = pages
    return table
