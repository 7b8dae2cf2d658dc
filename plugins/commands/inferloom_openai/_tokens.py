"""Tokens and their log-probabilities, as responses show them."""

import codecs
from collections.abc import Iterable, Sequence
from typing import Any

from inferloom import Tokenizer
from inferloom.results import TokenLogprob

JsonObject = dict[str, Any]


def piece(tokenizer: Tokenizer, token: int, *, show_special: bool = True) -> bytes:
    """Empty for a padding row of the model's head, which the tokenizer does not know."""
    if token >= len(tokenizer):
        return b""
    return tokenizer.token_bytes(token, show_special=show_special)


def spelled(tokenizer: Tokenizer, ids: Iterable[int], *, show_special: bool) -> str:
    known = (token for token in ids if token < len(tokenizer))
    return tokenizer.decode(known, show_special=show_special)


def logprob_entries(tokenizer: Tokenizer, logprobs: Iterable[TokenLogprob]) -> list[JsonObject]:
    """The form of chat completions and of `/completion`."""

    def entry(token: int, logprob: float) -> JsonObject:
        data = piece(tokenizer, token)
        return {"id": token, "token": _label(data), "bytes": list(data), "logprob": logprob}

    return [
        entry(each.token, each.logprob) | {"top_logprobs": [entry(*pair) for pair in each.top]}
        for each in logprobs
    ]


class LogprobColumns:
    """The form of `/v1/completions`, with each token's offset in the choice's text."""

    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool, show_special: bool):
        self._tokenizer = tokenizer
        self._show_special = show_special
        self._drops_space = starts_text and tokenizer.adds_leading_space
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._offset = 0
        self._columns = _no_columns()

    def add_prompt(self, text: str, ids: Sequence[int], logprobs: Sequence[TokenLogprob]) -> None:
        tokenizer = self._tokenizer
        rest = text.encode()
        for token, entry in zip(ids, [None, *logprobs], strict=True):
            self._add_row(token, entry)
            # The text lacks what the tokenizer added to it: BOS, or a leading space.
            data = piece(tokenizer, token)
            data = data if rest.startswith(data) else data.removeprefix(b" ")
            if rest.startswith(data):
                rest = rest[len(data) :]
                self._offset += len(self._decoder.decode(data))
        self._offset = len(text)
        self._decoder.reset()

    def add(self, logprobs: Iterable[TokenLogprob]) -> None:
        for entry in logprobs:
            self._add_row(entry.token, entry)
            data = piece(self._tokenizer, entry.token, show_special=self._show_special)
            if data and self._drops_space:
                data, self._drops_space = data.removeprefix(b" "), False
            self._offset += len(self._decoder.decode(data))

    def take(self) -> JsonObject:
        taken, self._columns = self._columns, _no_columns()
        return taken

    def _add_row(self, token: int, entry: TokenLogprob | None) -> None:
        def label(token: int) -> str:
            return _label(piece(self._tokenizer, token))

        pairs = () if entry is None else (*entry.top, (token, entry.logprob))
        top: dict[str, float] = {}
        for other, logprob in pairs:
            top.setdefault(label(other), logprob)
        row = (label(token), entry and entry.logprob, top or None, self._offset)
        for column, value in zip(self._columns.values(), row, strict=True):
            column.append(value)


def _no_columns() -> JsonObject:
    return {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}


def _label(data: bytes) -> str:
    """A token that is part of a character is spelled as OpenAI spells it."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
