"""What a job and the engine say to each other.

A task states its work, is handed the output rows that it asked for, and answers with changes to
its sequences. It knows them only as numbered branches: the roster owns the sequences.
"""

import abc
import contextlib
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, InvalidStateError
from typing import Generic, NamedTuple, TypeAlias, TypeVar

import attrs

from inferloom._engine.pages import Keep
from inferloom._graph.planning import DECODER
from inferloom.backend import Readout, Result
from inferloom.drafts import Text

Outcome = TypeVar("Outcome")

FIRST_BRANCH = 0

MAX_DECODE_TOKENS = 8
"""A sequence with no more than this to compute is in decode: one token, or one and its guesses."""


@attrs.frozen(kw_only=True)
class Work:
    """The tokens that a task starts with, and which of their output rows it wants."""

    tokens: list[int]

    wanted_from: int
    wanted_to: int | None = None
    """The positions whose output rows go to the task; by default up to the last token's."""

    routine: str = DECODER
    readout: Readout = Readout.VALUES

    top_k: int = 0
    """For `VALUES`: unless 0, so many of each row's largest will do. More may come, or all."""

    targets: list[int] = attrs.field(factory=list)
    """For `LOGPROBS`, the token that follows each position."""

    branch_count: int = 1
    """How many branches it will fork into, as answers or beams."""

    second_segment: int | None = None
    encoder_input: list[int] = attrs.field(factory=list)
    reuse_prefix: bool = False

    adapter: int = 0
    """The adapter's number, where 0 is the base model."""

    adapter_rank: int = 0
    """Which variant of a routine is the least that holds the adapter."""

    salt: bytes = b""
    """Whatever decides the KV cache's content besides the tokens and the encoder's input."""

    keep: Keep = Keep.BRIEF

    divergence_points: list[int] = attrs.field(factory=list)
    """Where a later prompt is likely to diverge from this one, ascending; the last most likely."""

    @property
    def keep_of_end(self) -> Keep:
        """For the snapshot at a branch's end. Of several answers or beams, few are continued."""
        return self.keep if self.branch_count == 1 else Keep.BRIEF


class Output(NamedTuple):
    """The wanted rows that one step computed for one branch."""

    branch: int
    position: int
    """The first row's position."""
    rows: Result
    cached_tokens: int
    """How much of the prompt came from the prefix cache."""
    running: int
    """How many sequences the engine is running, this one included."""


class Fork(NamedTuple):
    """Start `branch` as a copy of `parent`."""

    parent: int
    branch: int


class Continue(NamedTuple):
    """Keep a branch's first `keep` tokens, then go on with `tokens` and get a row for each.

    All but the first are a draft, which the task may take back.
    """

    branch: int
    keep: int
    tokens: list[int]


class Follow(NamedTuple):
    """As `Continue`, with a row for the last token only. A later one may keep just `settled`."""

    branch: int
    keep: int
    tokens: list[int]
    settled: int


class Guess(NamedTuple):
    """As `Continue`, with a text's last token and a drafter's guesses, which go into `drafted`."""

    branch: int
    text: Text
    limit: int
    drafted: deque[int]


class Finish(NamedTuple):
    branch: int


Change: TypeAlias = Fork | Continue | Follow | Guess | Finish


class Task(abc.ABC, Generic[Outcome]):
    """Made on the caller's thread, then touched only by the engine's. Cancel its `future`."""

    def __init__(self, work: Work):
        self.work = work
        self.future: Future[Outcome] = Future()

    @property
    def paused(self) -> bool:
        """Whether the caller has yet to take what was delivered."""
        return False

    @abc.abstractmethod
    def consume(self, output: Output) -> Iterable[Change]: ...

    @abc.abstractmethod
    def outcome(self) -> Outcome:
        """The result, asked for once the last branch has finished."""

    def complete(self) -> None:
        outcome = self.outcome()
        with contextlib.suppress(InvalidStateError):  # cancelled meanwhile
            self.future.set_result(outcome)

    def fail(self, error: BaseException) -> None:
        with contextlib.suppress(InvalidStateError):
            self.future.set_exception(error)
