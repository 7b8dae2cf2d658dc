"""The interface of the C module, which `_fallback` has too.

States are numbers; 0 is the dead one. Past a limit, a call raises `OverflowError` with "work",
"memory" or "depth" and leaves the automaton fit for use. Integers in bytes are native int32.
"""

class Trie:
    def __init__(self, text: bytes, starts: bytes, ids: bytes, size: int, /) -> None:
        """Take the tokens in sorted order: their joined text, the offsets in it, and their ids."""

class Automaton:
    def __init__(
        self,
        code: bytes,
        data: bytes,
        byte_classes: bytes,
        rule_count: int,
        longest_token: int,
        max_work: int,
        max_bytes: int,
        /,
    ) -> None: ...
    def start(self, skips_space: bool, /) -> int: ...
    def step(self, state: int, text: bytes, /) -> int: ...
    def resume(self, state: int, rules: bytes, other: int, /) -> int:
        """End these external rules, and join the result with another state."""

    def is_complete(self, state: int, /) -> bool: ...
    def relaxed(self, state: int, /) -> int:
        """A state with the same mask, shared by states that differ only in far bounds."""

    def distance(self, state: int, /) -> int:
        """The bytes in some short way to the end. Unless it is 0, some byte makes it smaller."""

    def next_bytes(self, state: int, /) -> bytes: ...
    def mask(self, state: int, trie: Trie, /) -> bytearray:
        """A bit for each token whose text may come next."""

    def successors(self, state: int, trie: Trie, /) -> bytearray:
        """The state after each token."""

    def size(self) -> int:
        """The bytes of memory held."""
