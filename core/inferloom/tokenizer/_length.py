"""Refuses a text that cannot fit without tokenizing all of it, which could take many seconds."""

from inferloom.errors import ContextOverflow
from inferloom.tokenizer._base import Tokenizer

# What comes after a cut can change the word or marker that the cut goes through, and no more.
_TOKENS_IN_DOUBT = 1024
_CHARACTERS_AHEAD = 256

# More than in usual text, so that an input that fits is seldom tokenized twice.
_CHARACTERS_PER_TOKEN = 6


def refuse_far_too_long(
    tokenizer: Tokenizer, text: str, context: int, *, parse_special: bool = False
) -> None:
    """Tokenize ever longer starts of a long text, and raise once one exceeds the context.

    Its length alone proves nothing: a tokenizer may drop characters, or give one token for many.
    """
    size = _CHARACTERS_PER_TOKEN * (context + _TOKENS_IN_DOUBT)
    while 2 * size <= len(text):
        # A marker may take in all the whitespace before it, so look past that.
        start = text[:size] + text[size:].lstrip()[:_CHARACTERS_AHEAD]
        count = len(tokenizer.encode(start, parse_special=parse_special))
        if count > context + _TOKENS_IN_DOUBT:
            raise ContextOverflow(
                f"The start of an input alone has {count} tokens, which exceed the context of "
                f"{context}. Shorten it."
            )
        size *= 2
