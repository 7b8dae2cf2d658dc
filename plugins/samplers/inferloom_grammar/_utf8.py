"""Character classes as expressions over bytes."""

import functools
from collections.abc import Iterator

from inferloom_grammar._expressions import NOTHING, Expr, Op, any_of, byte_range, either, sequence
from inferloom_grammar._ranges import ASCII, BEYOND_ASCII, Ranges, digit_ranges, intersection

# The code points of each length in bytes, and the fixed bits of their first byte.
_FORMS = {2: (0x80, 0x7FF, 0xC0), 3: (0x800, 0xFFFF, 0xE0), 4: (0x10000, 0x10FFFF, 0xF0)}


def _multibyte_forms(ranges: Ranges) -> Iterator[Expr]:
    for width, (first, last, lead) in _FORMS.items():
        marks = (lead, *[0x80] * (width - 1))
        for low, high in intersection(ranges, ((first, last),)):
            for block in digit_ranges(low, high, 64, width):
                digits = zip(marks, block, strict=True)
                yield sequence(*(byte_range(mark + a, mark + b) for mark, (a, b) in digits))


_ALL_BEYOND_ASCII = Expr(Op.NON_ASCII, (any_of(_multibyte_forms(BEYOND_ASCII)),))


@functools.lru_cache(maxsize=1024)
def encoded(ranges: Ranges, alphabet: Ranges) -> Expr:
    """The UTF-8 of any one character that is in both sets."""
    ranges = intersection(ranges, alphabet)
    bits = sum((2 << high) - (1 << low) for low, high in intersection(ranges, ASCII))
    beyond = intersection(ranges, BEYOND_ASCII)
    return either(
        Expr(Op.BYTES, value=bits) if bits else NOTHING,
        _ALL_BEYOND_ASCII if beyond == BEYOND_ASCII else any_of(_multibyte_forms(beyond)),
    )
