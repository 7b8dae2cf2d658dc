"""Whole models: every routine of a checkpoint's plan, batched and cached."""

from collections.abc import Iterator

import numpy as np

from inferloom import ops
from inferloom._graph.planning import CLASSES, DECODER, ENCODER, PREFILL, RELEVANCE, make_plan
from inferloom.arrays import Floats
from inferloom.sources import Source, build_graph, open_checkpoint
from inferloom.testing._driver import Driver
from inferloom.testing._routers import SharedRouters
from inferloom.testing._trial import SIXTEEN_BITS, Trial
from inferloom.testing._weight_types import tolerance_of

_LAYERS_OF_ERROR = 4
"""How much more than one op a whole model may be off by."""

_WHOLE_SEQUENCES = {"a": 35, "b": 1, "c": 6}
_DECODER_STEPS = ({"a": 20}, {"a": 11, "b": 3}, *[{"c": 1, "a": 1, "b": 1}] * 3, {"b": 1})


def check_source(trial: Trial, source: Source, quantize: str | None) -> None:
    checkpoint = open_checkpoint(source, trial.registry, quantize=quantize)
    graph, outputs = build_graph(checkpoint, trial.registry)
    routines = make_plan(graph, outputs).routines
    token_count, segment_count = (graph.table_rows(x) or 1 for x in (graph.tokens, graph.segments))
    whole, *steps = (
        {name: trial.tokens(count, token_count) for name, count in step.items()}
        for step in (_WHOLE_SEQUENCES, *_DECODER_STEPS)
    )
    segments = trial.tokens(sum(_WHOLE_SEQUENCES.values()), segment_count)

    def script(driver: Driver) -> Iterator[Floats]:
        for name in routines:
            if name in (RELEVANCE, CLASSES):
                # A score near zero has no length to measure its error by, so they form one row.
                yield driver.values(name, whole, segments=segments).reshape(1, -1)
            elif name not in (DECODER, ENCODER, PREFILL):
                yield driver.values(name, whole, segments=segments)
        if ENCODER in routines:
            driver.step(ENCODER, whole)
        if DECODER in routines and outputs.logits is None:  # a classifier's scores, as above
            yield np.concatenate([driver.values(DECODER, step) for step in steps]).reshape(1, -1)
        elif DECODER in routines:
            yield from (driver.values(DECODER, step) for step in steps)

    matrices = [n.op.weight for n in graph.nodes if isinstance(n.op, ops.Linear | ops.ExpertLinear)]
    tolerance = max(SIXTEEN_BITS, *(tolerance_of(matrix.type) for matrix in matrices))
    tolerance *= _LAYERS_OF_ERROR
    if any(isinstance(node.op, ops.Route) for node in graph.nodes):
        routers = SharedRouters()
        routers.joining(trial).compare(graph, outputs, script, tolerance)
        routers.check_logits(tolerance)
        if routers.met_near_tie():
            return  # left to choose for themselves, the two would diverge
    trial.compare(graph, outputs, script, tolerance)
