"""Chooses between the C automaton and the one in Python, and asks it simple questions."""

import itertools
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

from inferloom_grammar import _limits
from inferloom_grammar._bytecode import Bytecode, assemble
from inferloom_grammar._expressions import Expr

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


def load(bytecode: Bytecode, longest_token: int = 0) -> Automaton:
    return Automaton(
        bytecode.code,
        bytecode.data,
        bytecode.byte_classes,
        bytecode.rule_count,
        longest_token,
        _limits.MAX_WORK,
        _limits.MAX_STATE_BYTES,
    )


def path_to_end(automaton: Automaton, state: int) -> Iterator[tuple[bytes, int]]:
    """Each byte of a short text that completes the match, and the state after it.

    It stops early at a state that only a token item can leave.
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
    path = itertools.islice(path_to_end(automaton, state), max_bytes)
    return b"".join(byte for byte, _ in path).decode(errors="replace")


class Recognizer:
    """Matches texts against an expression, with no tokenizer involved."""

    def __init__(self, expr: Expr):
        _limits.check_time()
        self.automaton = load(assemble(expr))
        self.start = self.automaton.start(False)

    def matches_nothing(self) -> bool:
        return self.start == DEAD

    def matches(self, text: bytes) -> bool:
        _limits.check_time()
        return self.automaton.is_complete(self.automaton.step(self.start, text))
