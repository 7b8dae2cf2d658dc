"""What is expected of one reply: the parser reads it by this, and a grammar holds it to this."""

from collections.abc import Mapping
from typing import Literal, TypeAlias

import attrs

from inferloom.replies._format import ReplyFormat
from inferloom.replies._tool import Tool

Start: TypeAlias = Literal["start", "thought", "content"]


@attrs.frozen(kw_only=True)
class Reply:
    format: ReplyFormat

    start: Start = "start"
    """Where the prompt leaves off: before the reply, inside a thought, or inside its content."""

    may_think: bool = True
    """Whether it may open a thought of its own."""

    is_held: bool = False
    """Whether a constraint holds the content."""

    tools: tuple[Tool, ...] = ()
    """Those that it may call."""

    must_call: bool = False
    parallel_calls: bool = True

    markers: Mapping[str, int] = attrs.field(factory=dict, eq=False)
    """The control tokens that the format's layouts spell."""
