"""The base class of tokenizers that are built from a `TokenTable`."""

import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from inferloom.tokenizer import LanguageTokens, Marker, Markers, Tokenizer, check_text
from inferloom_tokenizer_kit._end_tokens import ENDING_ROLES, INFILL_KEYS, INFILL_PIECES, known_ends
from inferloom_tokenizer_kit._languages import Languages
from inferloom_tokenizer_kit._table import (
    KEY_PREFIX,
    ROLES,
    TEMPLATE_KEY,
    TOOL_TEMPLATE_KEY,
    TokenTable,
    TokenType,
    raw_bytes,
)

_log = logging.getLogger("inferloom.tokenizer")


class TableTokenizer(Tokenizer):
    """Handles special and added tokens. A subclass writes `encode_plain` and `piece_bytes`."""

    table: TokenTable

    adds_space_after_markers = True
    """Whether the leading space also goes before text that follows a marker."""

    def __init__(self, table: TokenTable):
        self.table = table
        self._pieces = table.tokens
        self._added = frozenset(table.of_type(TokenType.ADDED))
        self._has_warned = False
        self.control_tokens = frozenset(
            table.of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.UNUSED)
        )
        self.bos_token, self.eos_token = table.token_id("bos"), table.token_id("eos")
        self.prefix_tokens = self._added_special("bos")
        self.suffix_tokens = self._added_special("eos")
        if languages := Languages.of(table, self.suffix_tokens):
            self.prefix_tokens, self.suffix_tokens, *_ = languages.tokens(None, None)
        self._languages = languages
        self.infill_tokens = self._find_infill_tokens()
        self.end_tokens = self._find_end_tokens()
        self.chat_template, self.chat_template_for_tools = (
            attrs.evolve(table.config, prefix="").text(key) if table.metadata.get(key) else None
            for key in (TEMPLATE_KEY, TOOL_TEMPLATE_KEY)
        )

    def encode_plain(self, text: str, *, leading_space: bool) -> list[int]:
        """Encode text without markers. Add the tokenizer's leading space only if asked to."""
        raise NotImplementedError

    def piece_bytes(self, piece: str, token: int) -> bytes:
        """The bytes of a token that is neither a control token nor an added token."""
        raise NotImplementedError

    def added_bytes(self, piece: str) -> bytes:
        """The bytes of an added token that is no control token."""
        return raw_bytes(piece)

    def __len__(self) -> int:
        return len(self._pieces)

    def encode_run(self, text: str, *, first: bool) -> list[int]:
        return self.encode_plain(text, leading_space=first or self.adds_space_after_markers)

    def encode_continuation(self, text: str) -> list[int]:
        ids: list[int] = []
        for part in self.markers.cut(check_text(text)):
            ids += [part] if isinstance(part, int) else self.encode_plain(part, leading_space=False)
        return ids

    def encode_pair(self, first: Sequence[int], second: Sequence[int]) -> tuple[list[int], int]:
        if self._languages:  # translators put nothing between
            ids = [*self.prefix_tokens, *first, *second, *self.suffix_tokens]
            return ids, len(ids)
        separator = self.table.token_id("seperator")
        between = [*self.suffix_tokens]
        # BERT separates the texts by one [SEP], the suffix token; RoBERTa by two </s>.
        if self.table.flag("add_sep_token") and not (between and self.table.has_segments):
            between += self.suffix_tokens if separator is None else [separator]
        opening = [*self.prefix_tokens, *first, *between]
        ids = [*opening, *second, *self.suffix_tokens]
        return ids, len(opening if self.table.has_segments else ids)

    def language_tokens(self, source: str | None, target: str | None) -> LanguageTokens:
        if self._languages is None:
            return super().language_tokens(source, target)
        return self._languages.tokens(source, target)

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
        metadata[KEY_PREFIX + "token_type"] = self.table.types
        return metadata | self._end_token_keys()

    @functools.cached_property
    def markers(self) -> Markers:
        return Markers(self.list_markers())

    def list_markers(self) -> list[Marker]:
        """The tokens to look for in the raw text."""
        return [
            attrs.evolve(
                self.table.markers.get(token) or Marker(text=self._pieces[token], token=token),
                control=token in self.control_tokens,
            )
            for token in self.table.of_type(TokenType.UNKNOWN, TokenType.CONTROL, TokenType.ADDED)
        ]

    @property
    def named_tokens(self) -> Mapping[str, Any]:
        tokens = {name: self.table.token_id(role) for name, role in ROLES.items()}
        named = {name: self._pieces[token] for name, token in tokens.items() if token is not None}
        return named | dict(self.table.named_tokens)

    def warn_unencodable(self, text: str, *, dropped: bool) -> None:
        """Log that text was lost. Only the first case is a warning, as a bulk job meets many."""
        is_first, self._has_warned = not self._has_warned, True
        _log.log(
            logging.WARNING if is_first else logging.DEBUG,
            "The vocabulary of %s cannot spell all of %r; what it lacks %s.%s",
            self.table.source,
            text[:40],
            "is left out" if dropped else "becomes the unknown token",
            " Further cases are logged at the level debug." if is_first else "",
        )

    def _added_special(self, role: str) -> tuple[int, ...]:
        if not self.table.flag(f"add_{role}_token"):
            return ()
        token = self.table.token_id(role)
        if token is None:
            raise self.table.invalid(f"{role}_token_id", f"set, since add_{role}_token is true")
        return (token,)

    def _find_infill_tokens(self) -> dict[str, int]:
        # CodeLlama's are ordinary tokens in its files, so more than the control tokens count.
        wanted = {piece for pieces in INFILL_PIECES.values() for piece in pieces}
        present = wanted.intersection(self._pieces)
        found = {}
        for role, pieces in INFILL_PIECES.items():
            keyed = (self.table.token_id(key) for key in INFILL_KEYS[role])
            spelled = (self._pieces.index(piece) for piece in pieces if piece in present)
            tokens = (token for token in itertools.chain(keyed, spelled) if token is not None)
            if (token := next(tokens, None)) is not None:
                found[role] = token
        return found

    def _find_end_tokens(self) -> frozenset[int]:
        keyed = [self.table.token_id(role) for role in ("eos", "eot", "eom")]
        keyed += map(self.infill_tokens.get, ENDING_ROLES)
        listed = self.table.end_tokens or frozenset()
        return listed | self._known_end_tokens() | {token for token in keyed if token is not None}

    def _known_end_tokens(self) -> frozenset[int]:
        ends = known_ends({self._pieces[token] for token in self.control_tokens})
        return frozenset(token for token in self.control_tokens if self._pieces[token] in ends)

    def _end_token_keys(self) -> dict[str, int]:
        """Give GGUF's unused keys for end tokens to those that have none."""
        keyed = {self.table.token_id(role) for role in ("eos", "eot", "eom")}
        free = [role for role in ("eot", "eom") if self.table.token_id(role) is None]
        # If the keys run out, those that are recognized by their text can do without one.
        known = self._known_end_tokens()
        unkeyed = (self.table.end_tokens or known) - keyed
        others = sorted(unkeyed, key=lambda token: (token in known, token))
        recognized = known | {self.infill_tokens.get(role) for role in ENDING_ROLES}
        if lost := [token for token in others[len(free) :] if token not in recognized]:
            _log.warning(
                "%s has more end tokens than GGUF has keys for, so the file will not stop at %s.",
                self.table.source,
                ", ".join(repr(self._pieces[token]) for token in lost),
            )
        return {f"{KEY_PREFIX}{role}_token_id": t for role, t in zip(free, others, strict=False)}
