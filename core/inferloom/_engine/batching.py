"""Turns a step into the arrays that a backend takes, and cuts its result up again."""

import functools

import numpy as np

from inferloom._engine.state import STATE
from inferloom._engine.step import Step
from inferloom._engine.window import WINDOW
from inferloom._graph.adapted import SEGMENTS
from inferloom._graph.planning import DECODER, ENCODER
from inferloom.arrays import Ints
from inferloom.backend import Batch, Readout, Result


def make_batch(step: Step, *, has_whole_rows: bool = False) -> Batch:
    """Without the backend's feature "whole_rows", one whole row makes all rows whole."""
    tokens: list[int] = []
    positions: list[int] = []
    starts = [0]
    output_rows: list[int] = []
    targets: list[int] = []
    encoder_lengths: list[int] = []
    second_segments: list[slice] = []
    adapted: list[tuple[slice, int]] = []
    whole_rows: list[int] = []
    top_k = 0
    readout, is_partial = Readout.ARGMAX, step.is_partial
    for sequence, start, piece_tokens, wanted in step.pieces:
        work = sequence.task.work
        row_of_position_0 = len(tokens) - start
        tokens += piece_tokens
        positions += range(start, start + len(piece_tokens))
        starts.append(len(tokens))
        encoder_lengths.append(len(work.encoder_input))
        if work.second_segment is not None:
            second_segments.append(slice(row_of_position_0 + work.second_segment, len(tokens)))
        if work.adapter:
            adapted.append((slice(starts[-2], len(tokens)), work.adapter))
        if is_partial:
            output_rows += range(len(tokens))
            readout = Readout.VALUES
        elif wanted:
            output_rows += range(row_of_position_0 + wanted.start, row_of_position_0 + wanted.stop)
            targets += work.targets[wanted.start : wanted.stop]
            # A step has one readout. Values also serve those who asked only for the argmax.
            if work.readout is not Readout.ARGMAX:
                readout, top_k = work.readout, max(top_k, work.top_k)
            if work.readout is Readout.VALUES and not work.top_k:
                whole_rows += range(len(output_rows) - len(wanted), len(output_rows))

    if has_whole_rows and 0 < len(whole_rows) < len(output_rows):
        top_k = max(top_k, 1)
    elif whole_rows:
        top_k, whole_rows = 0, []

    segments = np.zeros(len(tokens), np.int32)
    for rows in second_segments:
        segments[rows] = 1
    for rows, adapter in adapted:
        segments[rows] += SEGMENTS * adapter
    return Batch(
        tokens=np.array(tokens, np.int32),
        positions=np.array(positions, np.int32),
        segments=segments,
        starts=np.array(starts, np.int32),
        page_tables=_page_tables(step, ENCODER if step.routine == ENCODER else DECODER),
        # `Batch` calls the encoder's input the source.
        source_tables=_page_tables(step, ENCODER),
        source_lengths=np.array(encoder_lengths, np.int32),
        window_tables=_page_tables(step, WINDOW),
        state_pages=_page_tables(step, STATE),
        output_rows=np.array(output_rows, np.int32),
        readout=readout,
        top_k=top_k,
        whole_rows=np.array(whole_rows, np.int32),
        targets=np.array(targets, np.int32),
    )


def result_rows(batch: Batch, result: Result, start: int, stop: int) -> Result:
    """One sequence's part of a result: the output rows from `start` up to `stop`."""
    if result.whole_rows is not None and start in batch.whole_rows:
        first = np.searchsorted(batch.whole_rows, start)
        return Result(values=result.whole_rows[first : first + stop - start])
    return Result(
        values=None if result.values is None else result.values[start:stop],
        argmax=None if result.argmax is None else result.argmax[start:stop],
        logprobs=None if result.logprobs is None else result.logprobs[start:stop],
        columns=None if result.columns is None else result.columns[start:stop],
    )


def _page_tables(step: Step, group: str) -> Ints:
    """Empty if the step uses no such memory."""
    page_lists = step.page_tables.get(group)
    if page_lists is None:
        return _no_pages(len(step.pieces))
    if len(page_lists) > 1:
        width = max(map(len, page_lists))
        page_lists = [pages + [0] * (width - len(pages)) for pages in page_lists]
    return np.array(page_lists, np.int32)


@functools.lru_cache(maxsize=16)
def _no_pages(sequences: int) -> Ints:
    return np.zeros((sequences, 0), np.int32)
