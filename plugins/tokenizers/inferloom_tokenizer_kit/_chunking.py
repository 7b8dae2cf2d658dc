"""Feeding a long text to the `tokenizers` library in chunks.

The library takes up to 150 bytes of memory a character, and holds the GIL throughout a call.
"""

import bisect
import collections
import functools
import re
from collections.abc import Callable, Iterator, Sequence

from inferloom_tokenizer_kit._components import Component

PreTokenize = Callable[[str], list[tuple[str, tuple[int, int]]]]
"""Gives each word with its span in the text."""

CHUNK_CHARACTERS = 1 << 13
BLOCK_CHARACTERS = 840  # a multiple of every length up to 8

# Characters that form no grapheme with one another: letters and digits other than Hangul's parts
# and a few signs, Latin-1 without the carriage return, spaces and most emoji.
_SEPARATE = (
    r"[^\W\u0d4e\u0e33\u0eb3\u1100-\u11ff\u3131-\u318e\ua960-\ua97f\ud7b0-\ud7ff\uff9e-\uffdc"
    r"\U00010000-\U0001ffff]|[\0-\x0c\x0e-\xff\u2000-\u200b\u3000\U0001f400-\U0001faff]"
)
_BY_GRAPHEME = frozenset(
    ("BertNormalizer", "Precompiled", "Lowercase", "StripAccents", "NFC", "NFD", "NFKC", "NFKD")
)


def chunks(text: str, boundary: re.Pattern[str]) -> Iterator[str]:
    start = 0
    while found := boundary.search(text, start + CHUNK_CHARACTERS):
        yield text[start : found.start()]
        start = found.start()
    yield text[start:]


def normalize_in_chunks(
    text: str, normalize: Callable[[str], str], components: Sequence[Component]
) -> str:
    """`normalize(text)`, in chunks if no component looks beyond one grapheme."""
    if len(text) <= CHUNK_CHARACTERS or any(c["type"] not in _BY_GRAPHEME for c in components):
        return normalize(text)
    # A table is a hundred times as fast as the library. In ASCII only "\r\n" is one grapheme.
    table = {code: normalize(chr(code)) or None for code in range(128)}
    remembering = functools.lru_cache(maxsize=8)(normalize)  # the chunks of a run are alike
    return "".join(
        chunk.translate(table) if chunk.isascii() and "\r\n" not in chunk else remembering(chunk)
        for chunk in chunks(text, re.compile(f"(?<={_SEPARATE})(?={_SEPARATE}|\r)"))
    )


def split_words(text: str, pre_tokenize: PreTokenize, *, byte_level: bool) -> list[str]:
    """The words of `pre_tokenize(text)`, which is shown only the start of a long repeat.

    A word that takes in two equal blocks of characters takes in any number of them.
    """
    blocks: list[str] = []
    left_out: collections.Counter[int] = collections.Counter()  # by the block that they repeat
    for start in range(0, len(text), BLOCK_CHARACTERS):
        block = text[start : start + BLOCK_CHARACTERS]
        if blocks[-4:] == [block] * 4:
            left_out[len(blocks) - 3] += 1
        else:
            blocks.append(block)
    shortened = "".join(blocks)
    found = pre_tokenize(shortened)
    words = [word for word, _ in found]

    def symbols(characters: str) -> int:
        return len(characters.encode() if byte_level else characters)

    for block_index, repeats in reversed(left_out.items()):
        first = block_index * BLOCK_CHARACTERS
        index = bisect.bisect(found, first, key=lambda entry: entry[1][0]) - 1
        if index < 0 or found[index][1][1] < first + 2 * BLOCK_CHARACTERS:
            return [word for word, _ in pre_tokenize(text)]
        word, at = words[index], symbols(shortened[found[index][1][0] : first + 1])
        unit = word[at : at + symbols(blocks[block_index])]
        words[index] = word[:at] + unit * repeats + word[at:]
    return words
