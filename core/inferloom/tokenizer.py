"""What a tokenizer plugin registers, and what the engine needs from a tokenizer."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from inferloom.checkpoint import Vocabulary


class Tokenizer(abc.ABC):
    """Safe to use from several threads. `len(tokenizer)` is the number of tokens."""

    bos_token: int | None
    eos_token: int | None

    prefix_tokens: tuple[int, ...]
    suffix_tokens: tuple[int, ...]
    """What `add_special` puts before and after a text."""

    end_tokens: frozenset[int]
    """Those that end generation."""

    control_tokens: frozenset[int]
    """Those that stand for no text: markers, padding, unknown and unused ones."""

    adds_leading_space: bool
    """Whether `encode` puts a space before a text, which `decode` takes off again."""

    chat_template: str | None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def encode(
        self, text: str, *, add_special: bool = True, parse_special: bool = False
    ) -> list[int]: ...

    @abc.abstractmethod
    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that goes on from other text: no special token or leading space is added."""

    @abc.abstractmethod
    def encode_pair(self, first: Sequence[int], second: Sequence[int]) -> tuple[list[int], int]:
        """Join two encoded texts as a reranker takes them; also say where segment 1 starts."""

    @abc.abstractmethod
    def decode(self, ids: Iterable[int], *, show_special: bool = False) -> str: ...

    @abc.abstractmethod
    def token_bytes(self, token: int, *, show_special: bool = False) -> bytes:
        """The bytes that a token adds to a text. Empty for a control token unless it is shown."""

    @abc.abstractmethod
    def split(self, text: str, *, max_tokens: int, overlap: int = 0) -> list[str]:
        """Cut a text into pieces that each encode to `max_tokens` or fewer, specials included."""

    @abc.abstractmethod
    def gguf_metadata(self) -> Mapping[str, Any]:
        """The `tokenizer.*` keys from which this tokenizer can be built again."""


@attrs.frozen(kw_only=True)
class TokenizerKind:
    name: str

    load: Callable[[Vocabulary], Tokenizer | None]
    """Returns None for a vocabulary of another kind."""
