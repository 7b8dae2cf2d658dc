"""How a family writes its thoughts and its tool calls, and what is expected of one reply."""

from inferloom.replies._format import ReplyFormat
from inferloom.replies._layouts import GAP, MAX_GAP, layout_parts
from inferloom.replies._pydantic import pydantic_schema
from inferloom.replies._reply import Reply
from inferloom.replies._tool import SCALAR_PATTERNS, Tool

__all__ = [
    "GAP",
    "MAX_GAP",
    "SCALAR_PATTERNS",
    "Reply",
    "ReplyFormat",
    "Tool",
    "layout_parts",
    "pydantic_schema",
]
