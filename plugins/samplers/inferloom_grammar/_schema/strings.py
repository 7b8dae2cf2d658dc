"""What may stand between the quotes of a string."""

import functools

from inferloom_grammar._expressions import UNBOUNDED, Expr, any_of, both, repeat, sized, without
from inferloom_grammar._schema.json_text import ANY_CHARACTER, ANY_CONTENT, content
from inferloom_grammar._schema.shapes import String


def string_content(shape: String) -> Expr:
    unwanted = [*(p.lenient for p in shape.non_patterns), *map(content, sorted(shape.excluded))]
    if not shape.patterns and not unwanted:
        return repeat(ANY_CHARACTER, shape.low, shape.high)
    wanted = [pattern.strict for pattern in shape.patterns] or [ANY_CONTENT]
    found = without(functools.reduce(both, wanted), any_of(unwanted))
    if (shape.low, shape.high) == (0, UNBOUNDED):
        return found
    return sized(found, ANY_CHARACTER, shape.low, shape.high)
