"""Bulk work on Ray Data, which schedules the blocks, keeps their order and retries lost ones."""

import functools
import itertools
import logging
import math
import pickle
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import attrs

import inferloom
from inferloom import InferloomError, Model, Tokenizer
from inferloom.results import ModelInfo
from inferloom_ray._crossing import Outcome, caught, explained, portable_plugins, portable_source
from inferloom_ray._workers import Workers

# Enough to fill a model's batches, and little to lose with a worker.
BLOCK_ITEMS = 256

_BLOCKS_PER_WORKER = 4

Item = TypeVar("Item")


class RemoteModel:
    """A model that only the workers load. The arguments are those of `inferloom.load`."""

    def __init__(
        self, workers: Workers, source: str, keywords: Mapping[str, Any], plugins: Sequence[object]
    ):
        self._workers = workers
        self._load = functools.partial(
            inferloom.load,
            portable_source(source),
            **{**keywords, "threads": workers.threads, "plugins": portable_plugins(plugins)},
        )
        self._load_tokenizer = functools.partial(
            inferloom.load_tokenizer, source, overrides=keywords.get("overrides"), plugins=plugins
        )
        # One worker loads it first, so that a model is fetched once, and a fault is told once.
        info = workers.call(functools.partial(_info, self._load))
        self.info = attrs.evolve(info, source=source) if Path(source).exists() else info

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self._load_tokenizer()

    def each(
        self,
        job: Callable[[Model, list[Item]], Iterable[Outcome]],
        items: Iterable[Item],
        *,
        block_items: int = BLOCK_ITEMS,
    ) -> Generator[Outcome]:
        """Yield what `job(model, items)` would. An item's result must not depend on the others."""
        import ray.data

        # Pickled whole, so that Arrow converts nothing.
        blocks = _blocks(items, block_items, self._workers.count)
        rows = [{"items": pickle.dumps(block)} for block in blocks]
        if not rows:
            return
        logging.getLogger("ray.data").setLevel(logging.CRITICAL)
        with explained():
            dataset = ray.data.from_items(rows, override_num_blocks=len(rows))
            dataset.context.execution_options.preserve_order = True
            dataset.context.enable_progress_bars = False
            results = dataset.map(
                _Worker,
                fn_constructor_args=(self._load, job),
                compute=ray.data.ActorPoolStrategy(size=min(self._workers.count, len(rows))),
                **self._workers.resources,
            )
            for row in results.iter_rows():
                outcomes = pickle.loads(row["outcomes"])
                if isinstance(outcomes, InferloomError):
                    raise outcomes
                yield from outcomes


def _info(load: Callable[[], Model]) -> ModelInfo:
    with load() as model:
        return model.info


def _blocks(items: Iterable[Item], largest: int, workers: int) -> Iterator[list[Item]]:
    """A short input gets smaller blocks, so that it too is spread over the workers."""
    wanted = _BLOCKS_PER_WORKER * workers
    rest = iter(items)
    opening = list(itertools.islice(rest, wanted * largest))
    size = math.ceil(len(opening) / wanted)
    rest = itertools.chain(opening, rest)
    while block := list(itertools.islice(rest, size)):
        yield block


class _Worker:
    def __init__(self, load: Callable[[], Model], job: Callable[[Model, list[Any]], Iterable[Any]]):
        self._model = functools.cache(load)
        self._job = job

    def __call__(self, row: Mapping[str, bytes]) -> dict[str, bytes]:
        outcomes = caught(lambda: list(self._job(self._model(), pickle.loads(row["items"]))))
        return {"outcomes": pickle.dumps(outcomes)}
