"""The limits that docs/limits.md states, and the error that a bad or oversized grammar gets."""

import contextlib
import contextvars
import math
import time
from collections.abc import Iterator

from inferloom.errors import InvalidInput

MAX_SOURCE_CHARACTERS = 4_000_000
MAX_NESTING = 64
MAX_INSTRUCTIONS = 500_000

MAX_COMPILE_SECONDS = 10
"""Parts that are each within their limits can still multiply each other's cost."""

MAX_WORK = 3_000_000
"""Lexer and parser operations for one mask or token. Loading gets more, by the grammar's size."""

MAX_STATE_BYTES = 512 << 20
"""For the states that one text passes through, which cannot be dropped."""

CACHED_STATE_BYTES = 32 << 20
CACHED_MASK_BYTES = 16 << 20
CACHED_GRAMMARS = 16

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


_deadlines = contextvars.ContextVar("grammar deadlines", default=(math.inf, math.inf))


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Start the clock for `check_time`."""
    wall, cpu = time.monotonic(), time.thread_time()
    previous = _deadlines.set((wall + MAX_COMPILE_SECONDS, cpu + MAX_COMPILE_SECONDS))
    try:
        with limit_errors():
            yield
    finally:
        _deadlines.reset(previous)


def check_time() -> None:
    # The limit is on CPU time, so that a busy machine fails nothing. The wall clock is cheaper to
    # read and never behind it, so it is checked first.
    wall_deadline, cpu_deadline = _deadlines.get()
    if time.monotonic() > wall_deadline and time.thread_time() > cpu_deadline:
        raise GrammarError(
            f"The grammar takes more than the limit of {MAX_COMPILE_SECONDS} seconds to compile, "
            "so it has to be smaller."
        )


def check_size(source: str, what: str) -> None:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise GrammarError(
            f"The {what} is longer than the limit of {MAX_SOURCE_CHARACTERS:,} characters."
        )
