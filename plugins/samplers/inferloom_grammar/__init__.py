"""Holds generation to a GBNF grammar, a regex, a JSON Schema, a list of choices, or tools."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import inferloom
from inferloom import Option
from inferloom.command import Command
from inferloom.errors import InvalidInput
from inferloom.registry import Registry
from inferloom.replies import ReplyFormat
from inferloom.sampling import Sampler, SamplerContext, SamplerKind
from inferloom.tokenizer import Tokenizer

if TYPE_CHECKING:
    import click

    from inferloom_grammar._grammar import Grammar, Matcher
else:

    def __getattr__(name: str) -> object:
        """Import on first use, since every start of inferloom imports this module."""
        if name not in ("Grammar", "Matcher"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from inferloom_grammar import _grammar

        return getattr(_grammar, name)


__all__ = ["Grammar", "Matcher", "compile"]


def compile(
    tokenizer: Tokenizer,
    *,
    grammar: str | None = None,
    regex: str | None = None,
    json_schema: Any = None,
    choices: Iterable[str] | None = None,
) -> "Grammar":
    """Compile one constraint for a tokenizer. `.matcher()` then follows a text through it."""
    from inferloom_grammar._compiler import compile_constraint
    from inferloom_grammar._constraints import constraint_of

    given = {"grammar": grammar, "regex": regex, "json_schema": json_schema, "choices": choices}
    constraint = constraint_of(given)
    if constraint is None:
        raise InvalidInput("compile() needs one of grammar=, regex=, json_schema= or choices=.")
    return compile_constraint(tokenizer, constraint)


def _as_tuple(choices: Any) -> Any:
    """Copy an iterator, which the first prompt would use up. Other types are refused later."""
    return choices if isinstance(choices, str | bytes | Mapping) else tuple(choices)


_CONSTRAINTS = (
    Option(
        name="grammar",
        type=str,
        file_flags=("--grammar-file",),
        help="Generate only what this GBNF grammar allows.",
    ),
    Option(name="regex", type=str, help="Generate only what this regex matches whole."),
    Option(
        name="json_schema",
        type=object,
        flags=("-j",),
        file_flags=("-jf", "--json-schema-file"),
        from_text=str,
        help="Generate only JSON that this schema allows.",
    ),
    Option(name="choices", type=list, convert=_as_tuple, help="Generate one of these texts."),
)
_SWITCHES = {
    "describe_schema": "In a chat, show the schema to the model too.",
    "finish_json": "Close the document in time, so that max_tokens never cuts it.",
    "fast_forward": "Add text that the constraint forces without asking the model.",
}


def _has_constraint(options: Mapping[str, Any]) -> bool:
    return any(options[each.name] is not None for each in _CONSTRAINTS)


def _holds_answer(options: Mapping[str, Any], form: ReplyFormat) -> bool:
    """A grammar or a regex that spells the end of a thought covers the thought itself."""
    own_text = options["grammar"] or options["regex"] or ""
    return _has_constraint(options) and form.thought[1] not in own_text.replace("\\", "")


def _create(options: Mapping[str, Any], context: SamplerContext) -> Sampler | None:
    has_tools = context.reply is not None and context.reply.tools
    if not (has_tools or options["finish_json"] or _has_constraint(options)):
        return None
    from inferloom_grammar._sampler import create

    return create(options, context)


def _instructions(options: Mapping[str, Any]) -> str | None:
    if not options["describe_schema"]:
        return None
    from inferloom_grammar._sampler import describe_schema

    return describe_schema(options)


def _build_command(registry: Registry) -> "click.Command":
    from inferloom_grammar._command import build

    return build(registry)


@inferloom.hookimpl
def inferloom_samplers() -> list[SamplerKind]:
    switches = (
        Option(name=name, type=bool, default=False, help=text) for name, text in _SWITCHES.items()
    )
    return [
        SamplerKind(
            name="grammar",
            options=(*_CONSTRAINTS, *switches),
            create=_create,
            order=-100,
            instructions=_instructions,
            holds_answer=_holds_answer,
        )
    ]


@inferloom.hookimpl
def inferloom_commands() -> list[Command]:
    summary = "Check a grammar or a schema, or a text against it."
    return [Command(name="grammar", summary=summary, build=_build_command)]
