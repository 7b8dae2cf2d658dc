"""What the scheduler hands to the engine."""

from typing import NamedTuple

import attrs

from inferloom._engine.groups import PageCopy
from inferloom._engine.sequence import Sequence


class Piece(NamedTuple):
    """One sequence's part of a step."""

    sequence: Sequence
    start: int
    tokens: list[int]
    wanted: range
    """The positions whose output rows go to the task."""


class Stage(NamedTuple):
    """Some layers of a routine, for a sequence too long to run through all of them at once."""

    number: int
    is_last: bool


@attrs.define(kw_only=True)
class Step:
    routine: str
    pieces: list[Piece]
    stage: Stage | None = None

    page_tables: dict[str, list[list[int]]] = attrs.field(factory=dict)
    """For each group of memory, each piece's pages. Valid until the scheduler is next called."""

    copies: list[PageCopy] = attrs.field(factory=list)
    """To be made before the step runs."""

    @property
    def is_partial(self) -> bool:
        """Whether its result is the next stage's input, and nothing for a task."""
        return self.stage is not None and not self.stage.is_last
