"""What may stand between the quotes of a string."""

import functools

from inferloom_grammar._expressions import UNBOUNDED, Expr, any_of, both, repeat, sized, without
from inferloom_grammar._schema.notation import Quoting
from inferloom_grammar._schema.shapes import String


def string_content(shape: String, quoting: Quoting) -> Expr:
    unwanted = [pattern.lenient(quoting.character) for pattern in shape.non_patterns]
    unwanted += map(quoting.content, sorted(shape.excluded))
    wanted = [pattern.strict(quoting.character) for pattern in shape.patterns]
    if quoting.allowed is not None:
        wanted.append(quoting.allowed)
    if not wanted and not unwanted:
        return repeat(quoting.any_character, shape.low, shape.high)
    found = without(functools.reduce(both, wanted or [quoting.any_content]), any_of(unwanted))
    if (shape.low, shape.high) == (0, UNBOUNDED):
        return found
    return sized(found, quoting.any_character, shape.low, shape.high)
