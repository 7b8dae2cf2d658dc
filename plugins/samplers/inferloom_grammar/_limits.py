"""The limits that docs/limits.md states, and the error that a bad or oversized grammar gets."""

import contextlib
import contextvars
import time
from collections.abc import Iterator

from inferloom.errors import InvalidInput
from inferloom_grammar._sharing import Tiers, Turn

MAX_SOURCE_CHARACTERS = 4_000_000
MAX_NESTING = 64
MAX_INSTRUCTIONS = 500_000

MAX_CHOICES = 100_000
"""A choice takes at most four instructions, so that any list of this length fits."""

MAX_COMPILE_SECONDS = 10
"""Parts that are each within their limits can still multiply each other's cost."""

MAX_WORK = 3_000_000
"""Lexer and parser operations for one mask or token. Loading gets more, by the grammar's size."""

MAX_STATE_BYTES = 512 << 20
"""For the states that one text passes through, which cannot be dropped."""

CACHED_STATE_BYTES = 32 << 20
CACHED_MASK_BYTES = 16 << 20
CACHED_GRAMMARS = 16

_SECONDS_BETWEEN_CHECKS = 0.0005

_CAUSES = {
    "work": "is too large or too ambiguous: one step took more work than the limit allows. "
    "Rewrite it so that a text can be read in fewer ways",
    "memory": f"needs more than the limit of {MAX_STATE_BYTES >> 20} MiB of states for one "
    "text. Use smaller bounds, or fewer ways to read a text",
    "depth": "nests its groups too deeply. Move some of them into rules of their own",
}


class GrammarError(InvalidInput):
    """A grammar, regex or schema is wrong, cannot be enforced, or is past a limit."""


def limit_error(failure: OverflowError) -> GrammarError:
    """Explain the limit that an automaton ran into."""
    return GrammarError(f"The grammar {_CAUSES[str(failure)]}.")


class limit_errors:
    """A context in which an automaton's OverflowError becomes a GrammarError."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OverflowError) and str(error) in _CAUSES:
            raise limit_error(error) from None


class _Clock:
    def __init__(self, turn: Turn):
        self.turn = turn
        self.started = time.thread_time()
        self.next_check = time.perf_counter() + _SECONDS_BETWEEN_CHECKS


_clock = contextvars.ContextVar[_Clock | None]("grammar clock", default=None)


@contextlib.contextmanager
def compiling(tiers: Tiers | None = None) -> Iterator[None]:
    """Start the clock for `check_time`. Compilations with the same `tiers` take turns."""
    turn = Turn(tiers or Tiers())
    previous = _clock.set(_Clock(turn))
    try:
        with limit_errors():
            yield
    finally:
        turn.end()
        _clock.reset(previous)


def check_time() -> None:
    """Every long loop of the compiler calls this: it enforces the limit, and lets others run."""
    # The limit is on CPU time, so that a busy machine fails nothing. The wall clock is cheaper to
    # read and never behind it, so it is checked first.
    clock = _clock.get()
    if clock is None or time.perf_counter() < clock.next_check:
        return
    used = time.thread_time() - clock.started
    if used > MAX_COMPILE_SECONDS:
        raise GrammarError(
            f"The grammar takes more than the limit of {MAX_COMPILE_SECONDS} seconds to compile, "
            "so it has to be smaller."
        )
    clock.turn.give_way(used)
    clock.next_check = time.perf_counter() + _SECONDS_BETWEEN_CHECKS


def check_size(source: str, what: str) -> None:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise GrammarError(
            f"The {what} is longer than the limit of {MAX_SOURCE_CHARACTERS:,} characters."
        )
