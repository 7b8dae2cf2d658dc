"""A library for tokenizer plugins that read GGUF or Hugging Face files. It registers nothing."""

from inferloom_tokenizer_kit._components import Component
from inferloom_tokenizer_kit._errors import blaming_file
from inferloom_tokenizer_kit._loading import build_tokenizer
from inferloom_tokenizer_kit._merges import derive_merges
from inferloom_tokenizer_kit._table import MAX_TOKENS, TokenTable, TokenType, raw_bytes
from inferloom_tokenizer_kit._table_tokenizer import TableTokenizer
from inferloom_tokenizer_kit._tokenizer_files import TokenizerFiles
from inferloom_tokenizer_kit._word_tokenizer import WordTokenizer

__all__ = [
    "MAX_TOKENS",
    "Component",
    "TableTokenizer",
    "TokenTable",
    "TokenType",
    "TokenizerFiles",
    "WordTokenizer",
    "blaming_file",
    "build_tokenizer",
    "derive_merges",
    "raw_bytes",
]
