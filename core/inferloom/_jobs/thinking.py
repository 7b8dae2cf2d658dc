"""Counts a thought's tokens, and says when to close it."""

from collections.abc import Callable, Sequence

import attrs

from inferloom.replies import Reply
from inferloom.replies._parser import ReplyParser


@attrs.define(kw_only=True)
class ThoughtBudget:
    """Safe to `copy.copy`."""

    most_tokens: int

    last_position: int
    """How long the answer may be when the closing starts."""

    closing: str
    encode: Callable[[str], Sequence[int]]

    forced: tuple[int, ...] = ()
    """The tokens of the closing that have yet to come."""

    _has_closed: bool = False

    @classmethod
    def of(
        cls, reply: Reply, budget: int, max_tokens: int, encode: Callable[[str], Sequence[int]]
    ) -> "ThoughtBudget":
        """A quarter of `max_tokens` is kept for the answer."""
        form = reply.format
        closing = form.thought[1]
        if form.always_wrapped and not reply.tools:  # or the model could open another thought
            closing += form.wrappers[0].removesuffix("$TEXT")
        last_position = max_tokens * 3 // 4 - len(encode(closing))
        return cls(most_tokens=budget, last_position=last_position, closing=closing, encode=encode)

    def update(self, parser: ReplyParser, thought_tokens: int, position: int) -> None:
        """Call it at the start, and after each token."""
        self.forced = self.forced[1:]
        if not parser.is_thinking:
            self._has_closed = False
        elif not self._has_closed and (
            thought_tokens >= self.most_tokens or position >= self.last_position
        ):
            # The model may have begun the closing by itself.
            self.forced = tuple(self.encode(self.closing.removeprefix(parser.pending)))
            self._has_closed = True
