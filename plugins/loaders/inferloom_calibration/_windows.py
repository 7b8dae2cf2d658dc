"""Cuts a text's tokens into the windows that calibration runs."""

import logging
from collections.abc import Sequence

import numpy as np

from inferloom import Tokenizer
from inferloom.arrays import Ints
from inferloom.errors import InvalidInput

WINDOW_TOKENS = 512
LEAST_TOKENS = 2048
_USUAL_TOKENS = 16_384
_TOKENS_PER_COLUMN = 8
_FIRST_TOKENS = 384
# A longer text is sampled before it is tokenized, in pieces of this many characters.
_PIECE = 16_384
_MOST_CHARACTERS = 1 << 22

_log = logging.getLogger("inferloom.calibration")


def tokens_wanted(widest_input: int) -> int:
    return max(_USUAL_TOKENS, _TOKENS_PER_COLUMN * widest_input)


def windows_of_text(text: str, name: str, tokenizer: Tokenizer, length: int, wanted: int) -> Ints:
    """Up to about `wanted` tokens, spread evenly over the text."""
    pieces = [text]
    if len(text) > _MOST_CHARACTERS:
        starts = spread(len(text) // _PIECE, _MOST_CHARACTERS // _PIECE) * _PIECE
        pieces = [text[start : start + _PIECE] for start in starts]
    encoded = (tokenizer.encode(piece, add_special=False, parse_special=True) for piece in pieces)
    ids = [token for piece in encoded for token in piece]
    if len(ids) < LEAST_TOKENS:
        raise InvalidInput(
            f"{name} has {len(ids):,} tokens, but calibration needs at least {LEAST_TOKENS:,}, "
            f"and for this model {wanted:,} are best."
        )
    if len(ids) < wanted // 2:
        _log.warning(
            "%s has only %d tokens, so calibration gains less. For this model %d are best.",
            name,
            len(ids),
            wanted,
        )
    windows = cut(ids, tokenizer, length)
    return windows[spread(len(windows), min(len(windows), -(-wanted // length)))]


def cut(ids: Sequence[int], tokenizer: Tokenizer, length: int) -> Ints:
    """Each window gets the tokens that open and close a text."""
    before, after = tokenizer.prefix_tokens, tokenizer.suffix_tokens
    room = max(1, length - len(before) - len(after))
    starts = range(0, len(ids) - room + 1, room)
    return np.array([[*before, *ids[start : start + room], *after] for start in starts], np.int32)


def first_tokens(windows: Ints) -> Ints:
    """Windows of one token, from the text's distinct tokens.

    Every token attends to the first, whose activations are unlike any other's. Unless a text
    always starts with the same token, the few that open the windows are too small a sample.
    """
    if (windows[:, 0] == windows[0, 0]).all():
        return windows[:0, :1]
    return np.random.default_rng(0).permutation(np.unique(windows))[:_FIRST_TOKENS, None]


def spread(count: int, chosen: int) -> Ints:
    """`chosen` evenly spaced indices below `count`: the middles of that many equal parts."""
    return ((np.arange(chosen) + 0.5) * count / chosen).astype(np.int32)
