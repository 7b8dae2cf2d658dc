"""What a tokenizer plugin registers, and what the engine needs from a tokenizer."""

from inferloom.tokenizer._base import (
    LanguageTokens,
    Tokenizer,
    TokenizerKind,
    Word,
    check_text,
    refuse_far_too_long,
)
from inferloom.tokenizer._markers import Marker, Markers

__all__ = [
    "LanguageTokens",
    "Marker",
    "Markers",
    "Tokenizer",
    "TokenizerKind",
    "Word",
    "check_text",
    "refuse_far_too_long",
]
