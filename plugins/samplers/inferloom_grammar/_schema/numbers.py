"""Numbers within bounds, as expressions over their digits.

JSON parsers round a number with a fraction to the nearest float, so such a number is allowed only
if it is still within its bounds after rounding.
"""

import functools
import math
import sys
from fractions import Fraction

from inferloom_grammar._expressions import (
    EMPTY,
    NOTHING,
    Expr,
    any_of,
    both,
    characters,
    either,
    multiple,
    optional,
    repeat,
    sequence,
    text,
    without,
)
from inferloom_grammar._regex import parse_regex
from inferloom_grammar._schema.document import Keyword
from inferloom_grammar._schema.shapes import Bound, Number, exact

_MAX_DECIMALS = 30
_MAX_DIVISOR_DIGITS = 5  # proving that no multiple is left can take a state for each remainder
_TINY = Fraction(1, 10**99)
_HUGE = 10**308  # just below the largest float

_WHOLE = parse_regex("0|[1-9][0-9]*")
_DECIMAL = parse_regex(r"(0|[1-9][0-9]*)\.[0-9]+")
_SCIENTIFIC = parse_regex(r"(0|[1-9][0-9]*)(\.[0-9]+)?[eE][+-]?([0-2]?[0-9])?[0-9]")
_BELOW_ONE = parse_regex(r"[1-9](\.[0-9]+)?[eE]-(0?[1-9]|[1-9][0-9])")
_FROM_ONE_UP = parse_regex(r"[1-9](\.[0-9]+)?[eE]\+?[0-9]{1,2}")
_EXACT_AS_FLOAT = parse_regex(r"[0-9.]{1,16}")
_HAS_FRACTION = parse_regex(r"[0-9]+\.0*[1-9][0-9]*")
_POINT, _MINUS, _ZEROS = text("."), text("-"), repeat(text("0"))


@functools.cache
def _digit(low: int = 0, high: int = 9) -> Expr:
    return characters(((ord("0") + low, ord("0") + high),)) if low <= high else NOTHING


_DIGITS = repeat(_digit())
_ANY_FRACTION = optional(sequence(_POINT, _DIGITS))
_ANY_NUMBER = sequence(optional(_MINUS), either(_WHOLE, _DECIMAL, _SCIENTIFIC))


def number(shape: Number) -> Expr:
    low, high = shape.low, shape.high
    divides = shape.multiples or shape.non_multiples
    if not (low or high or divides) and shape.integer is None:
        return _ANY_NUMBER
    wholes, decimals = _WHOLE, _DECIMAL
    if shape.integer is False or (divides and not shape.integer):
        decimals = both(_DECIMAL, _EXACT_AS_FLOAT)
    if shape.integer is False:
        wholes, decimals = NOTHING, both(decimals, _HAS_FRACTION)
    for combine, divisors in ((both, shape.multiples), (without, shape.non_multiples)):
        for divisor, cause in divisors:
            multiples = _multiples(divisor, cause)
            wholes, decimals = combine(wholes, multiples[0]), combine(decimals, any_of(multiples))

    found = _between(wholes, _whole_bound(low, 1), _whole_bound(high, -1))
    if shape.integer or (low and low.value > _HUGE) or (high and high.value < -_HUGE):
        return found
    least, most = _float_bound(low, 1), _float_bound(high, -1)
    found = either(found, _between(decimals, least, most))
    if divides or shape.integer is False:
        return found
    negative = _scientific(_negative(most), _negative(least))
    return either(found, _scientific(least, most), sequence(_MINUS, negative))


def _negative(bound: Fraction | None) -> Fraction | None:
    return None if bound is None else -bound


def _whole_bound(bound: Bound | None, direction: int) -> Fraction | None:
    """The allowed integer nearest to the bound. `direction` is 1 for a minimum, else -1."""
    if bound is None:
        return None
    # Past 2**53, a bound that was written as a float is not quite what its digits say.
    values = [bound.value]
    if abs(bound.value) <= sys.float_info.max and exact(float(bound.value)) == bound.value:
        values.append(Fraction(float(bound.value)))
    value = max(direction * value for value in values)
    return Fraction(direction * (math.floor(value) + 1 if bound.exclusive else math.ceil(value)))


def _float_bound(bound: Bound | None, direction: int) -> Fraction | None:
    """The allowed float nearest to the bound. `direction` is 1 for a minimum, else -1."""
    if bound is None:
        return None
    if bound.value == 0:
        return direction * _TINY if bound.exclusive else Fraction(0)
    if abs(bound.value) > _HUGE:
        return Fraction(-direction * _HUGE)
    nearest = float(bound.value)
    is_rounded_integer = bound.value.denominator == 1 and nearest != bound.value
    if bound.exclusive or is_rounded_integer:
        nearest = math.nextafter(nearest, direction * math.inf)
    return exact(nearest)


def _scientific(low: Fraction | None, high: Fraction | None) -> Expr:
    """Positive numbers with an exponent: those below 1 or those from 1 up, if all are in bounds."""
    small = (low is None or low <= _TINY) and (high is None or high >= 1)
    large = (low is None or low <= 1) and high is None
    return either(_BELOW_ONE if small else NOTHING, _FROM_ONE_UP if large else NOTHING)


def _between(magnitudes: Expr, low: Fraction | None, high: Fraction | None) -> Expr:
    def positive(low: Fraction | None, high: Fraction | None) -> Expr:
        if high is not None and high < 0:
            return NOTHING
        found = both(magnitudes, _above(low, or_equal=True)) if low and low > 0 else magnitudes
        return found if high is None else without(found, _above(high, or_equal=False))

    negative = NOTHING if low == 0 else positive(_negative(high), _negative(low))
    return either(positive(low, high), sequence(_MINUS, negative))


def _decimal_places(value: Fraction) -> int:
    places = 0
    while 10**places % value.denominator:
        places += 1
    return places


def _above(bound: Fraction, *, or_equal: bool) -> Expr:
    """Matches, among well-formed magnitudes, those above a bound that is not negative."""
    places = _decimal_places(bound)
    whole = str(math.floor(bound))
    fraction = str(bound % 1 * 10**places).zfill(places) if places else ""
    rest = _DIGITS if or_equal else sequence(_ZEROS, _digit(1), _DIGITS)
    for digit in map(int, reversed(fraction)):
        rest = either(sequence(_digit(digit + 1), _DIGITS), sequence(_digit(digit, digit), rest))
    rest = either(EMPTY if rest.nullable else NOTHING, sequence(_POINT, rest))
    for count, digit in enumerate(map(int, reversed(whole))):
        greater = sequence(_digit(digit + 1), repeat(_digit(), count, count), _ANY_FRACTION)
        rest = either(greater, sequence(_digit(digit, digit), rest))
    return either(sequence(repeat(_digit(), len(whole) + 1), _ANY_FRACTION), rest)


def _multiples(divisor: Fraction, cause: Keyword) -> list[Expr]:
    """For each count of decimals from 0 up, the multiples that need no more than that."""
    places = _decimal_places(divisor)
    digits = str(int(divisor * 10**places))
    significant = digits.rstrip("0")
    if places > _MAX_DECIMALS or len(significant) > _MAX_DIVISOR_DIGITS:
        raise cause.refusal(
            f"the divisor has over {_MAX_DIVISOR_DIGITS} significant digits or over "
            f"{_MAX_DECIMALS} decimals"
        )

    def dividing(form: Expr, count: int) -> Expr:
        """Those of `form`, with `count` decimals, that are multiples. The point is ignored."""
        whole = int(significant) // math.gcd(int(significant), 10 ** (places - count))
        return both(form, multiple(whole)) if whole > 1 else form

    wholes = either(text("0"), sequence(dividing(_DIGITS, 0), text(digits[len(significant) :])))
    found = [sequence(wholes, optional(sequence(_POINT, _ZEROS)))]
    for count in range(1, places + 1):
        form = sequence(_DIGITS, _POINT, repeat(_digit(), count, count))
        found.append(sequence(dividing(form, count), _ZEROS))
    return found
