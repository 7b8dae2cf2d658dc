"""The seam between the engine and whatever does the arithmetic."""

import abc
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Literal, TypeAlias

import attrs
import numpy as np

from inferloom._fields import strings
from inferloom._graph.builder import Node, Value
from inferloom.arrays import Bytes, Floats, Ints
from inferloom.errors import BackendError

__all__ = [
    "CACHE_TYPES",
    "Aborted",
    "Backend",
    "Batch",
    "Node",
    "OpTime",
    "PageKind",
    "Pages",
    "Plan",
    "Program",
    "Readout",
    "Result",
    "Routine",
    "Settings",
    "Slot",
]

CACHE_TYPES = ("f32", "f16", "q8_0", "q4_0")

PageKind: TypeAlias = Literal["full", "window", "state"]
"""What a page holds: the keys and values of layers that see every position, those of layers that
see a window, or one sequence's recurrent state. Each kind is numbered on its own."""


@attrs.frozen(kw_only=True)
class Routine:
    """Ops in running order. `output` has a row for each of the batch's `output_rows`.

    A routine that only fills the cache, such as an encoder for cross attention, has no output.
    """

    nodes: tuple[Node, ...]
    output: Value | None


@attrs.frozen(kw_only=True)
class Slot:
    """The keys and values that one layer keeps for each token.

    Every page has every slot of its kind.
    """

    kv_heads: int
    head_size: int

    value_size: int = attrs.Factory(lambda self: self.head_size, takes_self=True)
    """0 for latent attention, which keeps keys alone."""

    kind: Literal["full", "window"] = "full"


@attrs.frozen(kw_only=True)
class Plan:
    """A model's routines, which share weights (the same `Tensor` objects) and one cache.

    Routine names mean nothing to a backend. Most routines are never run, so a backend should
    prepare each one, its weights aside, on first use.
    """

    routines: Mapping[str, Routine]
    slots: tuple[Slot, ...]

    states: tuple[int, ...] = ()
    """How many float32 values each `Stateful` op keeps in a state page, in a layout of the
    backend's choice."""


@attrs.frozen(kw_only=True)
class Settings:
    threads: int | None = None
    """None leaves the choice to the backend."""

    device: str | None = None
    """What to run on, in the backend's own terms. One that it lacks is a `BackendError`."""

    key_type: str = "f16"
    value_type: str = "f16"
    """One of `CACHE_TYPES` each. `q8_0` and `q4_0` have a float16 scale for every 32 values of a
    head. `q4_0` is set only for a backend that has the feature "q4_0_cache"."""

    mapped: bool = False
    """Leave the weights in files. Set only for a backend that has the feature "mapped"."""


class Readout(enum.Enum):
    """What a step returns for each output row."""

    VALUES = enum.auto()
    ARGMAX = enum.auto()
    LOGPROBS = enum.auto()


@attrs.frozen(kw_only=True, eq=False)
class Batch:
    """Sequences packed end to end. All arrays are contiguous int32.

    Sequence `s` has rows `starts[s]` up to `starts[s + 1]`, at least one, at consecutive
    positions. A routine with uncached attention gets whole sequences, from position 0.
    """

    tokens: Ints
    positions: Ints
    segments: Ints
    starts: Ints

    page_tables: Ints
    """`[sequences, n]`: position `p` lies in page `page_tables[s, p // page_size]`. Unused
    entries are 0. Past a sequence's end, a page holds whatever its last owner left. No sequence
    reads a page that another one of the batch writes."""

    source_tables: Ints
    source_lengths: Ints
    """The same for what the encoder stored, and its length for each sequence."""

    window_tables: Ints = attrs.field(factory=lambda: np.zeros((0, 0), np.int32))
    """As `page_tables`, for the slots of the kind "window". A page that lies wholly behind the
    windows of a sequence's rows may have been freed, and then its entry is 0."""

    state_pages: Ints = attrs.field(factory=lambda: np.zeros((0, 2), np.int32))
    """`[sequences, 2]`: the state page that each reads, and the one that it writes, which may be
    the same. No sequence writes a page that another one of the batch reads or writes."""

    output_rows: Ints
    """Ascending, and possibly none."""

    readout: Readout = Readout.VALUES

    targets: Ints = attrs.field(factory=lambda: np.zeros(0, np.int32))
    """For `LOGPROBS`, a token for each output row."""

    top_k: int = 0
    """For `VALUES`: unless 0, only so many of each row's largest are wanted, fewer than it has
    and at most 256. Set only for a backend that has the feature "top_k"."""

    whole_rows: Ints = attrs.field(factory=lambda: np.zeros(0, np.int32))
    """With `top_k`, the output rows that are also wanted whole: ascending places in `output_rows`.
    Set only for a backend that has the feature "whole_rows"."""

    abort: Ints = attrs.field(factory=lambda: np.zeros(1, np.int32))
    """Another thread sets this to 1 once nobody waits for the step."""


@attrs.frozen(kw_only=True, eq=False)
class Result:
    """Arrays that the caller may keep and change, with one entry for each output row."""

    values: Floats | None = None
    """For `VALUES`: `[rows, width]`, or `[rows, top_k]` in any order."""

    argmax: Ints | None = None
    """Unless whole rows are read: the first column that holds the maximum; -1 if one is NaN."""

    logprobs: Floats | None = None
    """For `LOGPROBS`: the row's log-softmax at its target."""

    columns: Ints | None = None
    """With `top_k`, where each value stood. Of equal values the first are taken. For a row with a
    NaN, neither array means anything."""

    whole_rows: Floats | None = None
    """Unlike the others, this has a row only for each of the batch's `whole_rows`."""


@attrs.define(kw_only=True)
class OpTime:
    """All the calls of one kind. Bytes and operations are counted for matrix products only."""

    name: str
    seconds: float = 0.0
    calls: int = 0
    weight_bytes: int = 0
    operations: int = 0
    """A multiplication and an addition count as two."""
    arithmetic: str | None = None
    """Which of the program's `arithmetic_rates` bounds those operations."""
    serial_seconds: float | None = None
    """The part of `seconds` that more threads could not share, if the backend knows it."""


class Aborted(Exception):
    """Raised by `Program.run` when it sees the batch's abort flag between ops."""


class Pages(abc.ABC):
    """A program's pages of one kind."""

    @abc.abstractmethod
    def reserve(self, count: int) -> None:
        """As `Program.reserve_pages`."""

    @abc.abstractmethod
    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        """As `Program.copy_pages`."""

    def read(self, page: int) -> Bytes:
        """A copy of all that a page holds, in the backend's own layout."""
        raise BackendError("This backend cannot save its cache pages.")

    def write(self, page: int, content: Bytes) -> None:
        """Take what `read` gave in a program with the same plan, settings and `page_format`."""
        raise BackendError("This backend cannot restore its cache pages.")


class _FullPages(Pages):
    def __init__(self, program: "Program"):
        self._program = program

    def reserve(self, count: int) -> None:
        self._program.reserve_pages(count)

    def copy(self, pairs: Sequence[tuple[int, int]]) -> None:
        self._program.copy_pages(pairs)


class Program(abc.ABC):
    """A plan made ready to run. It owns weights, buffers and cache pages.

    Its methods are called by one thread at a time, not always the same one.
    """

    page_size: int = 32
    """Positions in a cache page."""

    step_tokens: int = 512
    """The rows that a step should have. An uncached sequence comes whole, however long."""

    cache_bytes: int = 2 << 30
    """What running sequences may hold of each kind of page, unless the user says otherwise."""

    device: str = ""
    """What it runs on, for reports."""

    @property
    def page_format(self) -> str:
        """What decides the bits of saved pages, besides the plan, the settings and its code."""
        return self.device

    @abc.abstractmethod
    def run(self, routine: str, batch: Batch) -> Result: ...

    @abc.abstractmethod
    def reserve_pages(self, count: int) -> None:
        """Make pages 0 up to `count` usable, keeping what they hold. `count` never falls."""

    @abc.abstractmethod
    def copy_pages(self, pairs: Sequence[tuple[int, int]]) -> None:
        """Copy each (source, destination) pair's page, in all slots, in the order given."""

    @abc.abstractmethod
    def close(self) -> None:
        """Free memory and stop threads."""

    def pages_of_kind(self, kind: PageKind) -> Pages:
        """Without a feature that brings more, there is only "full": the two methods above."""
        if kind != "full":
            raise BackendError(f"This backend declares a feature, but has no {kind} pages for it.")
        return _FullPages(self)

    def pause_threads(self) -> None:  # noqa: B027
        """Another program is about to run, so stop any threads that spin until the next step."""

    def free_memory(self) -> int | None:
        """The bytes that the cache could still get on the device, if that is known."""
        return None

    def profile(self) -> AbstractContextManager[list[OpTime]]:
        """Time the steps that run meanwhile. The list is filled on leaving, slowest op first."""
        raise BackendError("This backend cannot time its ops. Choose another, or do not profile.")

    def read_bandwidth(self) -> float | None:
        """Measure the bytes a second that the device reads from its memory, if that is possible."""
        return None

    def arithmetic_rates(self) -> dict[str, float]:
        """Measure the operations a second that the device can do, by the type of their inputs."""
        return {}


def _names(given: Iterable[str]) -> frozenset[str]:
    return frozenset(strings(given))


@attrs.frozen(kw_only=True)
class Backend:
    name: str
    compile: Callable[[Plan, Settings], Program]

    unavailable: Callable[[], str | None] = lambda: None
    """Why the backend cannot run here and how to mend that, or None if it can."""

    priority: int | None = None
    """`backend="auto"` takes the highest that is available, and never one with None."""

    expected: bool = False
    """Whether any install should have it, so that `auto` warns when it has to pass it over."""

    features: frozenset[str] = attrs.field(default=frozenset(), converter=_names)
    """The optional ops and fields that it implements."""
