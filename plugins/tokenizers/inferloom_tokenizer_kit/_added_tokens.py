"""The tokens that a Hugging Face tokenizer adds to its vocabulary, or gives a name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from inferloom.tokenizer import Marker
from inferloom_tokenizer_kit._table import MAX_TOKENS, TokenType


def named_tokens(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The text of `bos_token` and the like; a list of texts for `additional_special_tokens`."""
    named: dict[str, Any] = {}
    for name, value in settings.items():
        if name.endswith("_token") and isinstance(value, str | dict | None):
            named[name] = _content(value)
        elif name in ("additional_special_tokens", "extra_special_tokens") and value:
            if isinstance(value, dict):
                named |= {inner: _content(entry) for inner, entry in value.items()}
            else:
                named[name] = [_content(entry) for entry in value]
    return named


def _content(entry: Any) -> Any:
    return entry["content"] if isinstance(entry, dict) else entry


def to_marker(entry: Mapping[str, Any], token: int) -> Marker:
    return Marker(
        text=entry["content"],
        token=token,
        control=bool(entry.get("special")),
        strips_left=bool(entry.get("lstrip")),
        strips_right=bool(entry.get("rstrip")),
        whole_word=bool(entry.get("single_word")),
        normalized=bool(entry.get("normalized")),
    )


def merge_added(
    tokens: Mapping[str, int] | Sequence[str], types: Sequence[int], markers: Mapping[int, Marker]
) -> tuple[list[str], Any]:
    """List pieces and types by id. A gap in the ids becomes an unused token."""
    ids = list(tokens.values() if isinstance(tokens, Mapping) else range(len(tokens)))
    size = max([*ids, *markers]) + 1
    if size > MAX_TOKENS or min([*ids, *markers]) < 0:
        raise ValueError(f"token ids must be from 0 to {MAX_TOKENS - 1:,}")
    pieces = [""] * size
    for text, token in zip(tokens, ids, strict=True):
        pieces[token] = text
    token_types = np.full(size, TokenType.UNUSED, np.int32)
    token_types[ids] = types if len(types) else TokenType.NORMAL
    for token, marker in markers.items():
        pieces[token] = marker.text
        if token_types[token] not in (TokenType.UNKNOWN, TokenType.CONTROL):
            token_types[token] = TokenType.CONTROL if marker.control else TokenType.ADDED
    for token in np.flatnonzero(token_types == TokenType.UNUSED).tolist():
        pieces[token] = pieces[token] or f"[PAD{token}]"
    return pieces, token_types


def find_named_ids(
    pieces: list[str], named: Mapping[str, Any], markers: Mapping[int, Marker]
) -> dict[Any, int]:
    """Map the text of each named token that the vocabulary has to its id."""
    wanted = {text for v in named.values() for text in (v if isinstance(v, list) else [v])}
    added = {marker.text: token for token, marker in markers.items()}
    return {
        text: added[text] if text in added else pieces.index(text)
        for text in wanted.intersection(pieces)
    }
