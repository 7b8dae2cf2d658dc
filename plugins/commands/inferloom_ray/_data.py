"""Bulk work on Ray Data, which schedules the blocks, keeps their order and retries lost ones."""

import functools
import itertools
import logging
import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from inferloom import InferloomError
from inferloom_ray._allocation import Allocation
from inferloom_ray._failures import Result, caught, explained

_BLOCKS_PER_WORKER = 4

Input = TypeVar("Input")
State = TypeVar("State")


def map_blocks(
    allocation: Allocation,
    start: Callable[[], State],
    function: Callable[[State, list[Input]], Iterable[Result]],
    inputs: Iterable[Input],
    block_size: int,
) -> Iterator[Result]:
    import ray.data

    # Each block is pickled whole, so that Arrow converts nothing.
    blocks = _blocks(inputs, block_size, allocation.count)
    rows = [{"inputs": pickle.dumps(block)} for block in blocks]
    if not rows:
        return
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    with explained():
        dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
        dataset.context.execution_options.preserve_order = True
        dataset.context.enable_progress_bars = False
        mapped = dataset.map(
            _Actor,
            fn_constructor_args=(start, function),
            compute=ray.data.ActorPoolStrategy(size=min(allocation.count, len(rows))),
            **allocation.resources,
        )
        for row in mapped.iter_rows():
            results = pickle.loads(row["results"])
            if isinstance(results, InferloomError):
                raise results
            yield from results


def _blocks(inputs: Iterable[Input], largest: int, workers: int) -> Iterator[list[Input]]:
    """A short input gets smaller blocks, so that it too is spread over the workers."""
    wanted = _BLOCKS_PER_WORKER * workers
    rest = iter(inputs)
    opening = list(itertools.islice(rest, wanted * largest))
    size = math.ceil(len(opening) / wanted)
    rest = itertools.chain(opening, rest)
    while block := list(itertools.islice(rest, size)):
        yield block


class _Actor:
    def __init__(self, start: Callable[[], Any], function: Callable[[Any, list[Any]], Any]):
        # Called with the first block, so that its failure comes back like any other.
        self._state = functools.cache(start)
        self._function = function

    def __call__(self, row: Mapping[str, bytes]) -> dict[str, bytes]:
        results = caught(lambda: list(self._function(self._state(), pickle.loads(row["inputs"]))))
        return {"results": pickle.dumps(results)}
