"""JSON Schema, drafts 4 to 2020-12.

`document` finds the subschemas. `keywords` and `reader` turn each into a union of `shapes`, with
the help of `algebra` and `validator`. `writer` turns the shapes into expressions, in
a `notation`.
"""

from inferloom_grammar._schema.writer import parse_schema

__all__ = ["parse_schema"]
