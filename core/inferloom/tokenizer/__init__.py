"""What a tokenizer plugin registers, and what the engine needs from a tokenizer."""

from inferloom.tokenizer._base import Tokenizer, TokenizerKind, check_text, refuse_far_too_long
from inferloom.tokenizer._markers import Marker, Markers

__all__ = ["Marker", "Markers", "Tokenizer", "TokenizerKind", "check_text", "refuse_far_too_long"]
