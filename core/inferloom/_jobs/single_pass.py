"""The task of a job that runs a whole text once, and gets all of its wanted rows in one step."""

import math
from collections.abc import Callable, Iterable

from inferloom._engine.task import Change, Finish, Outcome, Output, Task, Work
from inferloom._jobs.logprobs import broken_logits
from inferloom._jobs.setup import Prompt, Setup
from inferloom.arrays import Floats
from inferloom.errors import InvalidInput

TOO_LONG = "Shorten the text, split it, or cut it with truncate=True."


class SinglePass(Task[Outcome]):
    """Its outcome is `reduce` of the wanted rows."""

    def __init__(self, work: Work, reduce: Callable[[Floats], Outcome]):
        super().__init__(work)
        self._reduce = reduce

    def consume(self, output: Output) -> Iterable[Change]:
        rows = output.rows.values
        assert rows is not None
        if not math.isfinite(rows.sum()):
            raise broken_logits()
        self._outcome = self._reduce(rows)
        return [Finish(output.branch)]

    def outcome(self) -> Outcome:
        return self._outcome


def fitted_tokens(
    setup: Setup, text: Prompt, *, truncate: bool, parse_special: bool = False
) -> list[int]:
    """A text that is cut keeps its closing tokens; a list of ids is only cut."""
    context, is_text = setup.info.context, isinstance(text, str)
    if truncate and isinstance(text, str):
        text = setup.tokenizer.encode_start(text, context + 1, parse_special=parse_special)
    tokens = setup.tokens(text, parse_special=parse_special)
    if not tokens:
        raise InvalidInput("The text is empty, and this model adds no token of its own.")
    if truncate and len(tokens) > context:
        ending = list(setup.tokenizer.suffix_tokens) if is_text else []
        tokens = tokens[: max(0, context - len(ending))] + ending
    setup.check_fits(len(tokens), TOO_LONG)
    return tokens
