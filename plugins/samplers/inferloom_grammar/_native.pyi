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
        """The state after these token items (external rules) have matched, united with `other`."""

    def is_complete(self, state: int, /) -> bool: ...
    def relaxed(self, state: int, /) -> int:
        """A key for the mask cache: this state without the bounds that no one token can reach."""

    def distance(self, state: int, /) -> int:
        """The length of a short text that completes the match. If not 0, some byte lowers it."""

    def next_bytes(self, state: int, /) -> bytes: ...
    def mask(self, state: int, trie: Trie, /) -> bytearray:
        """A bit for each token whose text may come next."""

    def successors(self, state: int, trie: Trie, /) -> bytearray:
        """The state after each token."""

    def size(self) -> int:
        """The bytes of memory held."""
