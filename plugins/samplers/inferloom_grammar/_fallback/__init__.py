"""The automaton in Python, for installs without a compiler. `_native.pyi` describes it."""

from inferloom_grammar._fallback.automaton import Automaton, Trie

__all__ = ["Automaton", "Trie"]
