"""The `grammar` command."""

import click

import inferloom
import inferloom_files as files
from inferloom.errors import InvalidInput
from inferloom.registry import Registry
from inferloom.tokenizer import Tokenizer
from inferloom_command_kit import (
    command,
    download_bar,
    json_flag,
    print_json,
    print_line,
    revision_flag,
    standard_input,
)
from inferloom_grammar._automaton import DEAD, Recognizer
from inferloom_grammar._compiler import compile_constraint, recognizer_of
from inferloom_grammar._constraints import KINDS, Constraint, constraint_of
from inferloom_grammar._limits import compiling, limit_errors
from inferloom_grammar._scanner import line_and_column

_MAX_EXPECTED = 12


def build(registry: Registry) -> click.Command:
    @command(
        "grammar",
        "--grammar-file moves.gbnf",
        "--json-schema-file person.json -f answer.json",
        "--regex '[0-9]{4}' -p 2026",
    )
    @click.argument("path", required=False, metavar="[FILE]")
    @click.option("--grammar", "grammar_text", type=_utf8, metavar="GBNF", help="A grammar.")
    @click.option("--grammar-file", metavar="FILE", help="Read the grammar from a file.")
    @click.option("-j", "--json-schema", type=_utf8, metavar="JSON", help="A JSON Schema.")
    @click.option("-jf", "--json-schema-file", metavar="FILE", help="Read the schema from a file.")
    @click.option(
        "--regex", type=_utf8, metavar="REGEX", help="A regex that the whole text must match."
    )
    @click.option(
        "-p", "--prompt", "--text", "text", type=_utf8, metavar="TEXT", help="A text to check."
    )
    @click.option("-f", "--file", metavar="FILE", help="A file that holds the text; - is stdin.")
    @click.option("-m", "--model", metavar="SOURCE", help="Check against this vocabulary too.")
    @revision_flag
    @json_flag
    def grammar(
        path: str | None,
        grammar_text: str | None,
        grammar_file: str | None,
        json_schema: str | None,
        json_schema_file: str | None,
        regex: str | None,
        text: str | None,
        file: str | None,
        model: str | None,
        revision: str | None,
        as_json: bool,
    ) -> None:
        """Check a grammar, a schema or a regex, and with -p or -f, a text against it.

        FILE is a schema if its name ends in .json, and GBNF otherwise.
        """
        texts = [("grammar", grammar_text), ("json_schema", json_schema), ("regex", regex)]
        by_name = "json_schema" if path and path.lower().endswith(".json") else "grammar"
        paths = [("grammar", grammar_file), ("json_schema", json_schema_file), (by_name, path)]
        if sum(value is not None for _, value in texts + paths) != 1:
            raise click.UsageError(
                "Give one grammar, schema or regex, such as --grammar-file FILE."
            )
        if text is not None and file is not None:
            raise click.UsageError("Give either -p or -f, not both.")
        if revision is not None and model is None:
            raise click.UsageError("--revision needs a model, given with -m.")
        texts += [(kind, files.read_text(name)) for kind, name in paths if name is not None]
        constraint = constraint_of({kind: value for kind, value in texts if value is not None})
        assert constraint
        tokenizer = None
        if model is not None:
            with download_bar() as progress:
                tokenizer = inferloom.load_tokenizer(
                    model, revision=revision, progress=progress, plugins=registry.extras
                )
        if file is not None:
            text = standard_input().read() if file == "-" else files.read_text(file)
        _check(constraint, tokenizer, text, from_file=file is not None)
        if as_json:
            print_json({"valid": True} | ({} if text is None else {"matches": True}))
        else:
            noun = KINDS[constraint.kind]
            print_line(f"The {noun} is valid." if text is None else f"The text matches the {noun}.")

    return grammar


def _utf8(argument: str) -> str:
    """Read a command-line argument as UTF-8, whatever the locale is."""
    try:
        return argument.encode(errors="surrogateescape").decode()
    except UnicodeError:
        raise click.BadParameter("it is not UTF-8 text.") from None


def _check(
    constraint: Constraint, tokenizer: Tokenizer | None, text: str | None, from_file: bool
) -> None:
    if tokenizer and compile_constraint(tokenizer, constraint)._token_items and text is not None:
        raise InvalidInput("A grammar with token items matches tokens, so it cannot check a text.")
    with compiling():
        recognizer = recognizer_of(constraint.expression(tokenizer), constraint)
    if text is None:
        return
    with limit_errors():
        # An editor ends a file with a newline, which the grammar may or may not want.
        shorter = text.removesuffix("\n") if from_file else text
        if _mismatch(recognizer, shorter) and (mismatch := _mismatch(recognizer, text)):
            raise InvalidInput(
                f"The text does not match the {KINDS[constraint.kind]} at {mismatch}."
            )


def _mismatch(recognizer: Recognizer, text: str) -> str | None:
    automaton, state = recognizer.automaton, recognizer.start
    for offset, character in enumerate(text):
        after = automaton.step(state, character.encode())
        if after == DEAD:
            expected = _expected(recognizer, state)
            return f"{line_and_column(text, offset)}: found {character!r}, expected {expected}"
        state = after
    if automaton.is_complete(state):
        return None
    return f"{line_and_column(text, len(text))}: it ends, expected {_expected(recognizer, state)}"


def _expected(recognizer: Recognizer, state: int) -> str:
    allowed = recognizer.automaton.next_bytes(state)
    names = [repr(chr(byte)) for byte in allowed if byte < 0x80][: _MAX_EXPECTED + 1]
    if len(names) > _MAX_EXPECTED:
        names[-1] = "others"
    elif not allowed.isascii():
        names.append("a character beyond ASCII")
    if recognizer.automaton.is_complete(state):
        names.append("the end")
    return " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
