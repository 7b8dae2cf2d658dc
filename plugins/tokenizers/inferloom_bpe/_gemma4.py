"""Gemma 4's BPE: over characters, with SentencePiece's way of writing spaces and raw bytes."""

import functools
import logging
import re
from typing import Any

from inferloom_bpe import _merges
from inferloom_bpe._tokenizer import BytePairTokenizer
from inferloom_tokenizer_kit import (
    Component,
    TableTokenizer,
    TokenizerFiles,
    TokenTable,
    TokenType,
    raw_bytes,
)

MODEL = "gemma4"

_SPACE = "▁"
_BYTE_PIECES = [f"<0x{byte:02X}>" for byte in range(256)]
_BYTES = {piece: bytes([byte]) for byte, piece in enumerate(_BYTE_PIECES)}
_NAMES = {"bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>", "unk_token": "<unk>"}
# They set off thoughts and tool calls, so a reader of the answer has to see them.
_VISIBLE = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')
_MARK_SPACES: Component = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}

_log = logging.getLogger("inferloom.tokenizer")


class Gemma4Tokenizer(BytePairTokenizer):
    def __init__(self, table: TokenTable):
        table.config.choice("add_space_prefix", [False], False)
        super().__init__(table, [], [], unknown=table.token_id("unknown"))

    @functools.cached_property
    def _word(self) -> re.Pattern[str]:
        """Any two neighbours may merge. But a text can be cut where no token has those two."""
        pieces = " ".join(self.table.tokens)
        before_space = {*re.findall(f"([^ {_SPACE}]){_SPACE}", pieces), _SPACE}
        inner = re.escape("".join(sorted(before_space)))
        return re.compile(rf"\n+|[^\n](?:[^\n{_SPACE}]++|(?<=[{inner}]){_SPACE}++)*+")

    def encode_plain(self, text: str, *, leading_space: bool) -> list[int]:
        return self.encode_words(word[0] for word in self._word.finditer(text.replace(" ", _SPACE)))

    def encode_word(self, word: str) -> list[int]:
        ids = self._ids
        tokens: list[int] = []
        for part in _merges.merge(word, self._rank):
            # If the merges produce a control token, fall back to characters: text must stay text.
            for piece in [part] if part in ids else part:
                tokens += [ids[piece]] if piece in ids else self._encode_as_bytes(piece)
        return tokens

    def _encode_as_bytes(self, character: str) -> list[int]:
        pieces = [_BYTE_PIECES[byte] for byte in raw_bytes(character)]
        if all(piece in self._ids for piece in pieces):
            return [self._ids[piece] for piece in pieces]
        self.warn_unencodable(character, dropped=self._unknown is None)
        return [] if self._unknown is None else [self._unknown]

    def piece_bytes(self, piece: str, token: int) -> bytes:
        return _BYTES.get(piece) or self.added_bytes(piece)

    def added_bytes(self, piece: str) -> bytes:
        return raw_bytes(piece.replace(_SPACE, " "))

    def gguf_metadata(self) -> dict[str, Any]:
        return TableTokenizer.gguf_metadata(self)  # it has no pre-tokenizer to name


def from_gguf(table: TokenTable) -> Gemma4Tokenizer:
    table.strings("merges")  # without which the ids would serve as ranks
    if not table.flag("add_bos_token", True):
        _log.warning(
            "%s says not to add <bos>, without which Gemma 4 writes nonsense. It is added.",
            table.source,
        )
    return Gemma4Tokenizer(table.with_values(add_bos_token=True))


def is_in(files: TokenizerFiles) -> bool:
    """Whether a BPE's tokenizer.json has Gemma 4's markers, and no step that Gemma 4's lacks."""
    splits = [(each["type"], each.get("pattern")) for each in files.components("pre_tokenizer")]
    return (
        all(piece in files.tokenizer_json["model"]["vocab"] for piece in ("<|turn>", "<turn|>"))
        and files.extra_normalizers + files.components("normalizer") == [_MARK_SPACES]
        and splits in ([], [("Split", {"String": " "})])  # no space is left by then
    )


def from_files(files: TokenizerFiles) -> Gemma4Tokenizer:
    """A folder's vocabulary as llama.cpp's converter writes it, so that both behave alike."""
    model = files.tokenizer_json["model"]
    keys = {"model": MODEL, "merges": _merges.joined(model["merges"]), "add_space_prefix": False}
    table = files.make_table(model["vocab"], keys=keys, names=_NAMES)
    types = table.types.copy()
    types[[token for token, each in table.markers.items() if each.text in _VISIBLE]] = (
        TokenType.ADDED
    )
    types[[model["vocab"][piece] for piece in _BYTES if piece in model["vocab"]]] = TokenType.BYTE
    # The chat models' folders leave <bos> to their template, but a plain text needs it too.
    adds_bos = table.flag("add_bos_token") or not files.is_overridden("add_bos_token")
    return Gemma4Tokenizer(table.with_values(token_type=types, add_bos_token=adds_bos))
