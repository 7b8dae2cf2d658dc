"""The grammar of a whole reply: its thought, and then its content or its calls.

`spelling` turns a format's layouts into expressions, `notations` its ways of writing values, and
`arguments` one tool's schema. `reply` puts them together.
"""

from inferloom_grammar._replies.reply import reply_expression

__all__ = ["reply_expression"]
