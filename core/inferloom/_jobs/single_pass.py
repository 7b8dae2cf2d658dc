"""The task of a job that runs a whole text once, without the KV cache."""

from collections.abc import Callable, Iterable
from typing import cast

import numpy as np

from inferloom._engine.task import Change, Finish, Outcome, Output, Task, Work
from inferloom._jobs.sampler_chain import broken_logits
from inferloom.arrays import Floats

TOO_LONG = "Shorten the text, split it, or cut it with truncate=True."


class SinglePass(Task[Outcome]):
    """Its outcome is `reduce` of the wanted rows."""

    def __init__(self, work: Work, reduce: Callable[[Floats], Outcome]):
        super().__init__(work)
        self._reduce = reduce

    def consume(self, output: Output) -> Iterable[Change]:
        assert output.rows.values is not None
        self._outcome = self._reduce(output.rows.values)
        if not np.isfinite(cast(Floats, self._outcome)).all():
            raise broken_logits()
        return [Finish(output.branch)]

    def outcome(self) -> Outcome:
        return self._outcome
