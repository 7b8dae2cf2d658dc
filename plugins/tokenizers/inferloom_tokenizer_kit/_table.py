"""A vocabulary as GGUF describes it, which is the form that every source is brought into."""

import enum
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np
import numpy.typing as npt

from inferloom import Config
from inferloom.errors import ModelFileError
from inferloom.tokenizer import Marker, Markers, Tokenizer, check_text

KEY = "tokenizer.ggml."
TEMPLATE_KEY = "tokenizer.chat_template"
MAX_TOKENS = 1 << 22

ROLES = {
    "bos_token": "bos",
    "eos_token": "eos",
    "unk_token": "unknown",
    "sep_token": "seperator",  # so spelled in GGUF
    "pad_token": "padding",
    "mask_token": "mask",
}
"""transformers' names for tokens, and GGUF's."""

# GGUF has keys for three end tokens at most, and many files leave even those out.
_END_SPELLINGS = frozenset(
    {
        *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|eom|>", "<|im_end|>"),
        *("<|endoftext|>", "<|end|>", "<end_of_turn>", "<EOT>", "<｜end▁of▁sentence｜>"),
    }
)

_log = logging.getLogger("inferloom.tokenizer")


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


def list_merges(ids: Mapping[str, int]) -> list[tuple[str, str]]:
    """The merges of a BPE that joins whichever two neighbours make the token of lowest id."""
    merges = []
    for token in sorted(ids, key=ids.__getitem__):
        halves = ((token[:cut], token[cut:]) for cut in range(1, len(token)))
        known = [(left, right) for left, right in halves if left in ids and right in ids]
        merges += sorted(known, key=lambda pair: (ids[pair[0]], ids[pair[1]]))
    return merges


@attrs.frozen(kw_only=True, slots=False)
class TokenTable:
    """Checked access to GGUF's `tokenizer.*` keys, with what a folder says beyond them."""

    source: str
    metadata: Mapping[str, Any] = attrs.field(repr=False)
    markers: Mapping[int, Marker] = attrs.field(factory=dict, repr=False)
    named_tokens: Mapping[str, Any] = attrs.field(factory=dict, repr=False)

    end_tokens: frozenset[int] | None = None
    """Besides those that have keys. None leaves them to be told by their spelling."""

    has_segments: bool = False
    """Whether the second text of a pair is in segment 1."""

    @property
    def config(self) -> Config:
        return Config(source=self.source, values=self.metadata, prefix=KEY)

    def with_defaults(self, **defaults: Any) -> "TokenTable":
        keyed = {KEY + key: value for key, value in defaults.items()}
        return attrs.evolve(self, metadata=keyed | dict(self.metadata))

    def with_values(self, **values: Any) -> "TokenTable":
        keyed = {KEY + key: value for key, value in values.items()}
        return attrs.evolve(self, metadata=dict(self.metadata) | keyed)

    @functools.cached_property
    def tokens(self) -> list[str]:
        tokens = self.strings("tokens")
        if not 0 < len(tokens) <= MAX_TOKENS:
            raise self.wrong("tokens", f"a list of 1 to {MAX_TOKENS:,} strings")
        return tokens

    @functools.cached_property
    def types(self) -> npt.NDArray[np.int32]:
        types = self.numbers("token_type", TokenType.NORMAL).astype(np.int32)
        # Converters often leave markers typed as text, which any message could then spell.
        for role in ("bos", "eos", "eot", "eom", "unknown", "seperator", "padding"):
            token = self.token(role)
            if token is not None and types[token] != TokenType.UNKNOWN:
                spelling = self.tokens[token]
                if spelling[:1] + spelling[-1:] in ("<>", "[]") and types[token] != TokenType.BYTE:
                    types[token] = TokenType.CONTROL
        for spelling in (_END_SPELLINGS | {"<start_of_turn>"}).intersection(self.tokens):
            types[self.tokens.index(spelling)] = TokenType.CONTROL
        for added in np.flatnonzero(types == TokenType.ADDED):
            if self.tokens[added][:2] + self.tokens[added][-2:] in ("<||>", "<｜｜>"):
                types[added] = TokenType.CONTROL
        return types

    def of_type(self, *types: TokenType) -> list[int]:
        tokens: list[int] = np.flatnonzero(np.isin(self.types, types)).tolist()
        return tokens

    def spellable(self) -> dict[str, int]:
        """The ids of the tokens that ordinary text may turn into, by their spelling."""
        ids = dict(zip(self.tokens, range(len(self.tokens)), strict=True))
        for token in self.of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED):
            if ids.get(self.tokens[token]) == token:
                del ids[self.tokens[token]]
        return ids

    def token(self, role: str) -> int | None:
        key = f"{role}_token_id"
        if key not in self.config:
            return None
        token = self.config.integer(key, minimum=-1)
        if token in (-1, 0xFFFFFFFF):  # how some converters write "none"
            return None
        if token >= len(self.tokens):
            raise self.wrong(key, f"below the vocabulary's size, {len(self.tokens)}, not {token}")
        return token

    def flag(self, key: str, default: bool = False) -> bool:
        return self.config.flag(key, default)

    def strings(self, key: str) -> list[str]:
        values = self.config.get(key)
        if isinstance(values, Sequence | np.ndarray) and not isinstance(values, str):
            listed = values if isinstance(values, list) else list(values)
            if all(issubclass(kind, str) for kind in set(map(type, listed))):
                return listed
        raise self.wrong(key, "a list of strings")

    def numbers(self, key: str, default: float) -> npt.NDArray[Any]:
        if key not in self.config:
            return np.full(len(self.tokens), default)
        values = np.asarray(self.config.get(key))
        if values.shape != (len(self.tokens),) or values.dtype.kind not in "iuf":
            raise self.wrong(key, f"a number for each of the {len(self.tokens)} tokens")
        return values

    def wrong(self, key: str, expected: str) -> ModelFileError:
        return ModelFileError(f"{self.source}: {KEY + key!r} must be {expected}.")


class TableTokenizer(Tokenizer):
    """All of a tokenizer that follows from its table. A subclass encodes and spells plain text."""

    prefixes_after_markers = True
    """Whether the leading space also goes before text that follows a marker."""

    def __init__(self, table: TokenTable):
        self.table = table
        self._pieces = table.tokens
        self._added = frozenset(table.of_type(TokenType.ADDED))
        self._has_warned = False
        self.control_tokens = frozenset(
            table.of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED)
        )
        self.bos_token, self.eos_token = table.token("bos"), table.token("eos")
        self.prefix_tokens, self.suffix_tokens = self._if_added("bos"), self._if_added("eos")
        self.end_tokens = self._find_end_tokens()
        if table.metadata.get(TEMPLATE_KEY):
            self.chat_template = attrs.evolve(table.config, prefix="").text(TEMPLATE_KEY)

    def encode_plain(self, text: str, *, leading: bool) -> list[int]:
        """Encode text that holds no marker, with the leading space if `leading` and it has one."""
        raise NotImplementedError

    def piece_bytes(self, piece: str, token: int) -> bytes:
        """The bytes of a token that is neither a control token nor an added word."""
        raise NotImplementedError

    def added_bytes(self, piece: str) -> bytes:
        return raw_bytes(piece)

    def __len__(self) -> int:
        return len(self._pieces)

    def encode_run(self, text: str, *, first: bool) -> list[int]:
        return self.encode_plain(text, leading=first or self.prefixes_after_markers)

    def encode_continuation(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self.markers.cut(check_text(text)):
            ids += [part] if isinstance(part, int) else self.encode_plain(part, leading=False)
        return ids

    def encode_pair(self, first: Sequence[int], second: Sequence[int]) -> tuple[list[int], int]:
        separator = self.table.token("seperator")
        between = [*self.suffix_tokens]
        # BERT parts the texts with the token that ends them; RoBERTa says it twice.
        if self.table.flag("add_sep_token") and not (between and self.table.has_segments):
            between += self.suffix_tokens if separator is None else [separator]
        opening = [*self.prefix_tokens, *first, *between]
        ids = [*opening, *second, *self.suffix_tokens]
        return ids, len(opening if self.table.has_segments else ids)

    def token_bytes(self, token: int, *, show_special: bool = False) -> bytes:
        if type(token) is not int or not 0 <= token < len(self._pieces):
            token = self.check_token(token)
        piece = self._pieces[token]
        if token in self.control_tokens:
            return raw_bytes(piece) if show_special else b""
        return self.added_bytes(piece) if token in self._added else self.piece_bytes(piece, token)

    def gguf_metadata(self) -> dict[str, Any]:
        metadata = {
            key: value
            for key, value in self.table.metadata.items()
            if key.startswith("tokenizer.") and value is not None
        }
        metadata[KEY + "token_type"] = self.table.types
        keyed = {self.table.token(role) for role in ("eos", "eot", "eom")}
        free = [role for role in ("eot", "eom") if self.table.token(role) is None]
        # If the keys run out, those that are told by their spelling can do without one.
        others = sorted(self.end_tokens - keyed, key=lambda t: (self._is_spelled_end(t), t))
        metadata |= {f"{KEY}{role}_token_id": t for role, t in zip(free, others, strict=False)}
        return metadata

    @functools.cached_property
    def markers(self) -> Markers:
        return Markers(self.listed_markers())

    def listed_markers(self) -> list[Marker]:
        return [
            attrs.evolve(
                self.table.markers.get(token) or Marker(text=self._pieces[token], token=token),
                control=token in self.control_tokens,
            )
            for token in self.table.of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.ADDED)
        ]

    @property
    def named_tokens(self) -> Mapping[str, Any]:
        tokens = {name: self.table.token(role) for name, role in ROLES.items()}
        named = {name: self._pieces[token] for name, token in tokens.items() if token is not None}
        return named | dict(self.table.named_tokens)

    def warn_unspellable(self, text: str, *, dropped: bool) -> None:
        """Say that text was lost. Only the first case is a warning, as a bulk job meets many."""
        is_first, self._has_warned = not self._has_warned, True
        _log.log(
            logging.WARNING if is_first else logging.DEBUG,
            "The vocabulary of %s cannot spell all of %r; what it lacks %s.%s",
            self.table.source,
            text[:40],
            "is left out" if dropped else "becomes the unknown token",
            " Further cases are logged at the level debug." if is_first else "",
        )

    def _if_added(self, role: str) -> tuple[int, ...]:
        if not self.table.flag(f"add_{role}_token"):
            return ()
        token = self.table.token(role)
        if token is None:
            raise self.table.wrong(f"{role}_token_id", f"set, since add_{role}_token is true")
        return (token,)

    def _find_end_tokens(self) -> frozenset[int]:
        others = self.table.end_tokens
        if others is None:
            others = frozenset(filter(self._is_spelled_end, self.control_tokens))
        keyed = (self.table.token(role) for role in ("eos", "eot", "eom"))
        return others | {token for token in keyed if token is not None}

    def _is_spelled_end(self, token: int) -> bool:
        # Not among the spellings that make a token a control token: to some it is an HTML tag.
        return self._pieces[token] in _END_SPELLINGS or self._pieces[token] == "</s>"
