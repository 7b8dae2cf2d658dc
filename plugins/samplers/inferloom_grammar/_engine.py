"""Chooses between the C automaton and the one in Python, and asks it simple questions."""

import itertools
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from inferloom_grammar import _limits
from inferloom_grammar._expressions import Expr
from inferloom_grammar._program import Program, assemble

if TYPE_CHECKING:
    from inferloom_grammar._native import Automaton, Trie
else:
    try:
        from inferloom_grammar._native import Automaton, Trie
    except ImportError:
        from inferloom_grammar._fallback import Automaton, Trie

        logging.getLogger("inferloom.grammar").warning(
            "Grammars run in Python, which is much slower, because the C extension was not built. "
            "Install a C compiler, then install inferloom again."
        )

__all__ = ["Automaton", "Trie"]

DEAD = 0
FINISHED = 1
"""The state in which the text is complete and nothing can follow."""


def load(program: Program, longest_token: int = 0) -> Automaton:
    return Automaton(
        program.code,
        program.data,
        program.byte_classes,
        program.rule_count,
        longest_token,
        _limits.MAX_WORK,
        _limits.MAX_STATE_BYTES,
    )


def steps_to_the_end(automaton: Automaton, state: int) -> Iterator[tuple[bytes, int]]:
    """Each byte of a short text that completes the sentence, and the state after it.

    It stops early where only a token item leads on.
    """
    while distance := automaton.distance(state):
        for byte in automaton.next_bytes(state):
            after = automaton.step(state, bytes([byte]))
            if automaton.distance(after) < distance:
                yield bytes([byte]), after
                state = after
                break
        else:
            return


def shortest_ending(automaton: Automaton, state: int, max_bytes: int) -> str:
    steps = itertools.islice(steps_to_the_end(automaton, state), max_bytes)
    return b"".join(byte for byte, _ in steps).decode(errors="replace")


class Recognizer:
    """An expression on its own, with no vocabulary."""

    def __init__(self, expr: Expr):
        _limits.check_time()
        self.automaton = load(assemble(expr))
        self.start = self.automaton.start(False)

    def matches_nothing(self) -> bool:
        return self.start == DEAD

    def matches(self, text: bytes) -> bool:
        _limits.check_time()
        return self.automaton.is_complete(self.automaton.step(self.start, text))
