"""Turns inputs into records, one for each and in order, blank and failed ones included."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import attrs

from inferloom import InferloomError, Model
from inferloom_command_kit import Runner, with_flag_names
from inferloom_commands._inputs import Item

Record: TypeAlias = dict[str, Any]

# Blank and unreadable lines queue behind the inputs before them. To bound memory, `compute` is
# drained and called anew when the queue is this long.
_MAX_WAITING = 10_000


@attrs.frozen(kw_only=True)
class Job:
    """What a command does with each input."""

    compute: Callable[[Model, Iterable[Item]], Iterable[Record | InferloomError]]
    """Yields each item's record, or its error, lazily and in order. It must be picklable."""

    failed: Mapping[str, Any]
    """The record of an input that failed, to which the message is added as `error`."""

    blank: Mapping[str, Any] | None = None
    """The record of a blank line, or None to compute it like any other."""

    def records(
        self, runner: Runner, items: Iterable[Item], *, strict: bool = False
    ) -> Iterator[Record]:
        """Yield a record for each item. With `strict`, the first failure is raised instead."""
        for record in runner.each(functools.partial(self._records, strict=strict), items):
            if "error" in record:
                record["error"] = with_flag_names(record["error"])
            yield record

    def _records(self, model: Model, items: Iterable[Item], *, strict: bool) -> Iterator[Record]:
        items = iter(items)
        for first in items:
            for item, outcome in self._outcomes(model, itertools.chain([first], items)):
                if isinstance(outcome, InferloomError):
                    if strict:
                        raise InferloomError(f"Input at index {item.index}: {outcome}")
                    outcome = {**self.failed, "error": str(outcome)}
                yield {"index": item.index, **item.passed, **outcome}

    def _outcomes(
        self, model: Model, items: Iterator[Item]
    ) -> Iterator[tuple[Item, Record | InferloomError]]:
        waiting: collections.deque[Item] = collections.deque()

        def to_compute() -> Iterator[Item]:
            for item in items:
                waiting.append(item)
                if self._without_model(item) is None:
                    yield item
                if len(waiting) >= _MAX_WAITING:
                    return

        def ready() -> Iterator[tuple[Item, Record | InferloomError]]:
            while waiting and (known := self._without_model(waiting[0])) is not None:
                yield waiting.popleft(), known

        for outcome in self.compute(model, to_compute()):
            yield from ready()
            yield waiting.popleft(), outcome
        yield from ready()

    def _without_model(self, item: Item) -> Record | InferloomError | None:
        """The outcome of a blank or unreadable line, or None if the model has to run."""
        if item.is_blank and self.blank is not None:
            return dict(self.blank)
        return item.error
