"""A library for tokenizer plugins. It registers nothing."""

from inferloom_tokenizer_kit._files import TokenizerFiles, build_tokenizer
from inferloom_tokenizer_kit._table import (
    KEY,
    MAX_TOKENS,
    TableTokenizer,
    TokenTable,
    TokenType,
    list_merges,
    raw_bytes,
)
from inferloom_tokenizer_kit._words import Step, WordTokenizer, building

__all__ = [
    "KEY",
    "MAX_TOKENS",
    "Step",
    "TableTokenizer",
    "TokenTable",
    "TokenType",
    "TokenizerFiles",
    "WordTokenizer",
    "build_tokenizer",
    "building",
    "list_merges",
    "raw_bytes",
]
