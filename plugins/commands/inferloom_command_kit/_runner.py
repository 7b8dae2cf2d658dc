"""One way to run work on a model, whether it is in this process or on a cluster's workers."""

import contextlib
import functools
import operator
from collections.abc import Callable, Generator, Iterable, Iterator
from pathlib import Path
from typing import Protocol, TypeVar

import attrs

import inferloom
from inferloom import Model, Tokenizer
from inferloom.cluster import Workers
from inferloom.registry import Registry
from inferloom.results import ModelInfo
from inferloom_command_kit._cluster_flags import ClusterOptions
from inferloom_command_kit._loading import ModelOptions, load_model, portable_plugins

Input = TypeVar("Input")
Result = TypeVar("Result")

# Enough to fill a model's batches, and little to repeat when a worker dies.
_BLOCK_SIZE = 256


class Runner(Protocol):
    """A model, wherever it is loaded. Functions, inputs and results must be picklable."""

    @property
    def info(self) -> ModelInfo: ...

    @property
    def tokenizer(self) -> Tokenizer: ...

    def call(self, function: Callable[[Model], Result]) -> Result:
        """Return `function(model)`. On a cluster, one worker loads the model for this call."""

    def each(
        self,
        function: Callable[[Model, Iterable[Input]], Iterable[Result]],
        inputs: Iterable[Input],
        *,
        block_size: int | None = None,
    ) -> Generator[Result]:
        """Yield what `function(model, inputs)` yields, in order.

        A cluster splits the inputs into blocks of at most `block_size`, so the result of one
        input must not depend on the others.
        """


class LocalRunner:
    """The `Runner` of a model that is loaded in this process."""

    def __init__(self, model: Model):
        self._model = model

    @property
    def info(self) -> ModelInfo:
        return self._model.info

    @property
    def tokenizer(self) -> Tokenizer:
        return self._model.tokenizer

    def call(self, function: Callable[[Model], Result]) -> Result:
        return function(self._model)

    def each(
        self,
        function: Callable[[Model, Iterable[Input]], Iterable[Result]],
        inputs: Iterable[Input],
        *,
        block_size: int | None = None,
    ) -> Generator[Result]:
        yield from function(self._model, inputs)


class _ClusterRunner:
    """The `Runner` of a model that only the workers load."""

    def __init__(self, workers: Workers, options: ModelOptions, registry: Registry):
        self._workers, self._options, self._registry = workers, options, registry
        remote = options.on_workers(workers)
        plugins = portable_plugins(registry.extras)
        self._load = functools.partial(
            inferloom.load, remote.source, plugins=plugins, **remote.keywords
        )
        # One worker loads first, so that a model is downloaded once and a fault is reported once.
        info: ModelInfo = self.call(operator.attrgetter("info"))
        is_path = Path(options.source).exists()
        self.info = attrs.evolve(info, source=options.source) if is_path else info

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        keywords = self._options.keywords
        return inferloom.load_tokenizer(
            self._options.source,
            revision=keywords.get("revision"),
            overrides=keywords.get("overrides"),
            plugins=self._registry.extras,
        )

    def call(self, function: Callable[[Model], Result]) -> Result:
        return self._workers.call(functools.partial(_load_and_call, self._load, function))

    def each(
        self,
        function: Callable[[Model, Iterable[Input]], Iterable[Result]],
        inputs: Iterable[Input],
        *,
        block_size: int | None = None,
    ) -> Generator[Result]:
        yield from self._workers.each(self._load, function, inputs, block_size or _BLOCK_SIZE)


def _load_and_call(load: Callable[[], Model], function: Callable[[Model], Result]) -> Result:
    with load() as model:
        return function(model)


@contextlib.contextmanager
def open_runner(
    options: ModelOptions, registry: Registry, cluster: ClusterOptions | None = None
) -> Iterator[Runner]:
    """Load the model here, or on the workers of `cluster`."""
    if cluster is None:
        with load_model(options, registry) as model:
            yield LocalRunner(model)
    else:
        with cluster.connect(options.keywords) as workers:
            yield _ClusterRunner(workers, options, registry)
