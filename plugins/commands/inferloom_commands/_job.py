"""Turns inputs into records, one for each and in order, blank and failed ones included."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import attrs

from inferloom import InferloomError, Model
from inferloom_commands._inputs import Item
from inferloom_ray import RemoteModel

Record: TypeAlias = dict[str, Any]

# Inputs that need no model wait for those before them. This many start a new batch.
_MAX_WAITING = 10_000


@attrs.frozen(kw_only=True)
class Job:
    """What a command does with each input."""

    compute: Callable[[Model, Iterable[Item]], Iterable[Record | InferloomError]]
    """Lazy, in order, and picklable. An error is one input's own failure."""

    failed: Mapping[str, Any]
    """The record of a failure, less its message."""

    blank: Mapping[str, Any] | None = None
    """The record of a blank line, or None to compute it like any other."""

    def records(
        self, model: Model | RemoteModel, items: Iterable[Item], *, strict: bool = False
    ) -> Iterator[Record]:
        """A failure is raised if `strict`, and else is that input's record."""
        if isinstance(model, RemoteModel):
            yield from model.each(functools.partial(self.records, strict=strict), items)
            return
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
                if self._known(item) is None:
                    yield item
                if len(waiting) >= _MAX_WAITING:
                    return

        def ready() -> Iterator[tuple[Item, Record | InferloomError]]:
            while waiting and (known := self._known(waiting[0])) is not None:
                yield waiting.popleft(), known

        for outcome in self.compute(model, to_compute()):
            yield from ready()
            yield waiting.popleft(), outcome
        yield from ready()

    def _known(self, item: Item) -> Record | InferloomError | None:
        if item.is_blank and self.blank is not None:
            return dict(self.blank)
        return item.error
