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
"""Steps of the lexer and parser for one mask or one token. Loading gets more, by its size."""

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


class explained:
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
    clocks = time.monotonic(), time.thread_time()
    previous = _deadlines.set((clocks[0] + MAX_COMPILE_SECONDS, clocks[1] + MAX_COMPILE_SECONDS))
    try:
        with explained():
            yield
    finally:
        _deadlines.reset(previous)


def check_time() -> None:
    # Processor time counts, so that a busy machine fails nothing. The other clock is quicker.
    on_the_wall, on_the_processor = _deadlines.get()
    if time.monotonic() > on_the_wall and time.thread_time() > on_the_processor:
        raise GrammarError(
            f"The grammar takes more than the limit of {MAX_COMPILE_SECONDS} seconds to compile, "
            "so it has to be smaller."
        )


def check_size(source: str, what: str) -> None:
    if len(source) > MAX_SOURCE_CHARACTERS:
        raise GrammarError(
            f"The {what} is longer than the limit of {MAX_SOURCE_CHARACTERS:,} characters."
        )
