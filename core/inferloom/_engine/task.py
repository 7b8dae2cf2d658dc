"""The units of work: a task is one request, and runs as one or more sequences."""

import abc
import contextlib
from concurrent.futures import Future, InvalidStateError
from typing import Any, Generic, Protocol, TypeVar

import attrs

from inferloom._graph.planning import DECODER
from inferloom.backend import Readout, Result

Outcome = TypeVar("Outcome")


@attrs.define(kw_only=True, eq=False)
class Sequence:
    """Tokens to run, and the positions whose output rows its task still wants."""

    task: "Task[Any]"
    tokens: list[int]
    wanted_from: int
    wanted_to: int | None = None
    routine: str = DECODER
    readout: Readout = Readout.VALUES

    targets: list[int] = attrs.field(factory=list)
    """For `LOGPROBS`, the token that follows each position."""

    second_segment: int | None = None
    source: list[int] = attrs.field(factory=list)
    """The encoder's input."""

    reuse_prefix: bool = False

    # The rest is the scheduler's.
    computed: int = 0
    reused: int | None = None
    """Tokens found in the prefix cache when it first ran."""
    resident: bool = False
    encoded: bool = False
    pages: list[int] = attrs.field(factory=list)
    source_pages: list[int] = attrs.field(factory=list)
    page_keys: list[bytes] = attrs.field(factory=list)

    @property
    def ready(self) -> bool:
        return self.wanted_from < len(self.tokens) and not self.task.paused

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def awaits_encoder(self) -> bool:
        return bool(self.source) and not self.encoded

    def branch(self, kept: int, tokens: list[int]) -> None:
        """Keep the first `kept` tokens, go on with `tokens`, and want a row for each of those."""
        self.tokens[kept:] = tokens
        self.computed = min(self.computed, kept)
        self.wanted_from = kept


class Sequences(Protocol):
    """What a task may ask of the scheduler."""

    running: list[Sequence]

    def fork(self, sequence: Sequence) -> Sequence: ...

    def finish(self, sequence: Sequence) -> None: ...


class Task(abc.ABC, Generic[Outcome]):
    """Made on the caller's thread, then touched only by the engine's. Cancel its `future`."""

    first: Sequence

    def __init__(self) -> None:
        self.future: Future[Outcome] = Future()

    @property
    def paused(self) -> bool:
        """Whether the caller has yet to take what was delivered."""
        return False

    @abc.abstractmethod
    def consume(self, sequence: Sequence, position: int, rows: Result, pool: Sequences) -> None:
        """Take the output rows that start at `position`."""

    def complete(self, outcome: Outcome) -> None:
        with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
            self.future.set_result(outcome)

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)
