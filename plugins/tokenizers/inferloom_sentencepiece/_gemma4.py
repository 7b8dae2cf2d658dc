"""Gemma 4's vocabulary: SentencePiece's pieces, which GGUF ranks by a list of merges."""

import logging
from collections.abc import Container

from inferloom_sentencepiece._pieces import SPACE, with_byte_types
from inferloom_sentencepiece._pipeline import PipelineTokenizer
from inferloom_tokenizer_kit import Component, TokenizerFiles, TokenTable, TokenType

MODEL = "gemma4"

# They set off thoughts and tool calls, so a reader of the answer has to see them.
_VISIBLE = ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>')
_MARK_SPACES: Component = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}

_log = logging.getLogger("inferloom.tokenizer")


def from_gguf(table: TokenTable) -> PipelineTokenizer:
    if not table.flag("add_bos_token", True):
        _log.warning(
            "%s says not to add <bos>, without which Gemma 4 writes nonsense. It is added.",
            table.source,
        )
    table = with_byte_types(table.with_values(add_bos_token=True))
    unknown = table.token_id("unknown")
    model = {
        "vocab": {piece: token for token, piece in enumerate(table.tokens)},
        "merges": table.strings("merges"),
        "unk_token": None if unknown is None else table.tokens[unknown],
        "byte_fallback": True,
        "fuse_unk": True,
    }
    return PipelineTokenizer(table, [_MARK_SPACES], [], model)


def is_its_vocabulary(pieces: Container[str]) -> bool:
    return all(piece in pieces for piece in ("<bos>", "<|turn>", "<turn|>"))


def with_gguf_conventions(table: TokenTable, files: TokenizerFiles) -> TokenTable:
    """A folder's table as llama.cpp's converter writes it, so that both behave alike."""
    merges = files.tokenizer_json["model"]["merges"]
    types = table.types.copy()
    visible = [token for token, marker in table.markers.items() if marker.text in _VISIBLE]
    types[visible] = TokenType.ADDED
    return table.with_values(
        model=MODEL,
        merges=[merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        token_type=types,
        add_bos_token=table.flag("add_bos_token") or not files.is_overridden("add_bos_token"),
    )
