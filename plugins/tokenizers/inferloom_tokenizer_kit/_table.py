"""A vocabulary in GGUF's keys, the one form into which every kind of file is read.

A token's "piece" is its string in the vocabulary, such as "▁the" or "<s>".
"""

import contextlib
import enum
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from inferloom import Config
from inferloom.errors import ModelFileError
from inferloom.tokenizer import Marker
from inferloom_tokenizer_kit._end_tokens import END_PIECES

KEY_PREFIX = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
TOOL_TEMPLATE_KEY = f"{TEMPLATE_KEY}.tool_use"
MAX_TOKENS = 1 << 22
NO_TOKEN = 0xFFFFFFFF  # how some converters write -1
_GEMMA_QUOTE = '<|"|>'  # without which the strings of a tool call could not be read

ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "sep_token": "seperator",  # GGUF's own misspelling
    "pad_token": "padding",
    "mask_token": "mask",
}
"""transformers' names for tokens, and GGUF's."""


class TokenType(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    ADDED = 4
    UNUSED = 5
    BYTE = 6


def raw_bytes(piece: str) -> bytes:
    """A GGUF string as the file has it, which need not be UTF-8."""
    return piece.encode(errors="surrogateescape")


@attrs.frozen(kw_only=True, slots=False)
class TokenTable:
    """Checked access to GGUF's `tokenizer.*` keys, plus what only tokenizer files can express."""

    source: str
    metadata: Mapping[str, Any] = attrs.field(repr=False)
    markers: Mapping[int, Marker] = attrs.field(factory=dict, repr=False)
    named_tokens: Mapping[str, Any] = attrs.field(factory=dict, repr=False)

    end_tokens: frozenset[int] | None = None
    """In addition to those that have keys, or are recognized by their text."""

    has_segments: bool = False
    """Whether the second text of a pair is in segment 1."""

    @property
    def config(self) -> Config:
        return Config(source=self.source, values=self.metadata, prefix=KEY_PREFIX)

    def with_defaults(self, **defaults: Any) -> "TokenTable":
        keyed = {KEY_PREFIX + key: value for key, value in defaults.items()}
        return attrs.evolve(self, metadata=keyed | dict(self.metadata))

    def with_values(self, **values: Any) -> "TokenTable":
        keyed = {KEY_PREFIX + key: value for key, value in values.items()}
        return attrs.evolve(self, metadata=dict(self.metadata) | keyed)

    @functools.cached_property
    def tokens(self) -> list[str]:
        tokens = self.strings("tokens")
        if not 0 < len(tokens) <= MAX_TOKENS:
            raise self.invalid("tokens", f"a list of 1 to {MAX_TOKENS:,} strings")
        return tokens

    @functools.cached_property
    def types(self) -> npt.NDArray[np.int32]:
        types = self.numbers("token_type", TokenType.NORMAL).astype(np.int32)
        # Converters often mark special tokens as normal, which would let user text produce them.
        for role in ("bos", "eos", "eot", "eom", "unknown", "seperator", "padding"):
            token = self.token_id(role)
            if token is not None and types[token] != TokenType.UNKNOWN:
                piece = self.tokens[token]
                if piece[:1] + piece[-1:] in ("<>", "[]") and types[token] != TokenType.BYTE:
                    types[token] = TokenType.CONTROL
        for piece in (END_PIECES | {"<start_of_turn>"}).intersection(self.tokens):
            types[self.tokens.index(piece)] = TokenType.CONTROL
        for added in np.flatnonzero(types == TokenType.ADDED):
            piece = self.tokens[added]
            if piece[:2] + piece[-2:] in ("<||>", "<｜｜>") and piece != _GEMMA_QUOTE:
                types[added] = TokenType.CONTROL
        return types

    def of_type(self, *types: TokenType) -> list[int]:
        tokens: list[int] = np.flatnonzero(np.isin(self.types, types)).tolist()
        return tokens

    def encodable_ids(self) -> dict[str, int]:
        """The tokens that ordinary text may be encoded to, as a map from piece to id."""
        ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        for token in self.of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED):
            if ids.get(self.tokens[token]) == token:
                del ids[self.tokens[token]]
        return ids

    def token_id(self, role: str) -> int | None:
        """The special token of a role, such as "bos", if there is one."""
        key = f"{role}_token_id"
        if key not in self.config:
            return None
        token = self.config.integer(key, minimum=-1)
        if token in (-1, NO_TOKEN):
            return None
        if token >= len(self.tokens):
            raise self.invalid(key, f"below the vocabulary's size, {len(self.tokens)}, not {token}")
        return token

    def flag(self, key: str, default: bool = False) -> bool:
        return self.config.flag(key, default)

    def strings(self, key: str) -> list[str]:
        values = self.config.get(key)
        if isinstance(values, Sequence | np.ndarray) and not isinstance(values, str):
            listed = values if isinstance(values, list) else list(values)
            with contextlib.suppress(TypeError):
                "".join(listed)  # the quickest check that all are strings
                return listed
        raise self.invalid(key, "a list of strings")

    def numbers(self, key: str, default: float) -> npt.NDArray[Any]:
        """An array with a number for each token."""
        if key not in self.config:
            return np.full(len(self.tokens), default)
        values = np.asarray(self.config.get(key))
        if values.shape != (len(self.tokens),) or values.dtype.kind not in "iuf":
            raise self.invalid(key, f"a number for each of the {len(self.tokens)} tokens")
        return values

    def invalid(self, key: str, expected: str) -> ModelFileError:
        return ModelFileError(f"{self.source}: {KEY_PREFIX + key!r} must be {expected}.")
