"""The record from which a family's grammar and its parser both come."""

import re
from typing import Literal

import attrs

from inferloom._fields import is_listed, strings
from inferloom.errors import PluginError


@attrs.frozen(kw_only=True)
class ReplyFormat:
    """Layouts are the text as the model writes it, with slots such as `$NAME`.

    Whitespace in a layout may vary, except between two words and beside `$VALUE`.
    """

    name: str

    calls: tuple[str, ...] = attrs.field(converter=strings)
    """One call's spellings, the usual one first: `$NAME`, `$ARGUMENTS`, and maybe `$ID`."""

    openings: tuple[str, ...] = attrs.field(default="", converter=strings)
    closing: str = ""
    """What stands around all of a reply's calls, again with the usual spelling first."""

    separator: str | None = "\n"
    """What stands between two calls. None if a reply has only one."""

    only_at_start: bool = False
    """A call looks like ordinary text, so it counts only where it starts the answer."""

    argument: str | None = None
    """One argument, with `$KEY` and `$VALUE`. None if the arguments are written as one object."""

    argument_separator: str = ""

    values: Literal["json", "python", "raw", "bare keys"] = attrs.field(
        default="json", validator=is_listed
    )
    """`python` takes JSON too. `raw` is `python`, except that a string has no quotes or escapes.

    `bare keys` is JSON whose keys have no quotes, and whose strings have `quotes` and no escapes.
    """

    quotes: tuple[str, str] | None = None
    """What stands around a string of `bare keys`, and may stand around a `raw` one."""

    thought: tuple[str, str] = ("<think>", "</think>")

    wrappers: tuple[str, ...] = attrs.field(default=(), converter=strings)
    """What may stand around the answer's `$TEXT`. The reply goes on after one that is closed."""

    always_wrapped: bool = False

    sign: str | None = None
    """A text in the source of this family's templates, for those that write no calls."""

    def __attrs_post_init__(self) -> None:
        rules = {
            "each of calls needs $NAME and $ARGUMENTS": self.calls
            and self.openings
            and all(each.count("$NAME") == each.count("$ARGUMENTS") == 1 for each in self.calls),
            "$ARGUMENTS come first only as one object, after some text": all(
                re.search(r"\$NAME.*\$ARGUMENTS", each, re.DOTALL)
                or (self.argument is None and each.partition("$ARGUMENTS")[0].strip())
                for each in self.calls
            ),
            "argument needs $KEY, some text, and $VALUE": self.argument is None
            or re.search(r"\$KEY.*\S.*\$VALUE", self.argument, re.DOTALL),
            "with argument, each of calls needs some text after $ARGUMENTS": self.argument is None
            or all(each.partition("$ARGUMENTS")[2].strip() for each in self.calls),
            "raw values need an argument with some text after $VALUE": self.values != "raw"
            or (self.argument or "").partition("$VALUE")[2],
            "argument_separator is whitespace and at most one sign": re.fullmatch(
                r"[!-~]?\s*", self.argument_separator
            ),
            "bare keys need quotes": self.values != "bare keys" or self.quotes,
            "thought is two texts": len(self.thought) == 2 and all(self.thought),
            "each of wrappers needs some text, and then $TEXT": all(
                each.find("$TEXT") > 0 for each in self.wrappers
            ),
            "always_wrapped needs a first wrapper that ends with $TEXT": not self.always_wrapped
            or "".join(self.wrappers[:1]).endswith("$TEXT"),
        }
        if broken := next((rule for rule, holds in rules.items() if not holds), None):
            raise PluginError(f"In the reply format {self.name!r}, {broken}.")
