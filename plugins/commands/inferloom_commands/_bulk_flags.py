"""The flags that say where many inputs come from and where their results go."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import click

from inferloom_command_kit import bundle, escaped_text, note, section_option
from inferloom_commands._inputs import TEXT_FIELDS, Inputs, Kind
from inferloom_commands._prompts import or_piped

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


@attrs.frozen(kw_only=True)
class BulkOptions:
    """The values of `bulk_flags`."""

    lines: str | None
    jsonl: str | None
    csv: str | None
    field: str | None = None
    template: str = "{}"
    output: Path | None = None
    resume: bool = False
    progress: bool | None = None

    def __attrs_post_init__(self) -> None:
        if len(self._given) > 1:
            first, second = list(self._given)[:2]
            raise click.UsageError(f"Give either --{first} or --{second}, not both.")
        if self.field == "":
            raise click.UsageError("--field is empty. Give it the name of a key or a column.")
        if self.field is not None and self.jsonl is None and self.csv is None:
            raise click.UsageError("--field needs --jsonl or --csv.")
        if "{}" not in self.template:
            raise click.UsageError("--template needs a {} where each text goes, as in '<2de> {}'.")
        if self.resume and (self.path is None or not self.output or not is_plain_file(self.output)):
            raise click.UsageError("--resume needs -o with a file, and --lines, --jsonl or --csv.")
        self._refuse_to_overwrite_inputs()

    @property
    def _given(self) -> dict[Kind, str]:
        paths: dict[Kind, str | None] = {"lines": self.lines, "jsonl": self.jsonl, "csv": self.csv}
        return {kind: path for kind, path in paths.items() if path is not None}

    @property
    def path(self) -> str | None:
        return next(iter(self._given.values()), None)

    @property
    def suffix(self) -> str:
        return self.output.suffix.lower() if self.output else ""

    @property
    def implies_json(self) -> bool:
        return self.jsonl is not None or self.csv is not None or self.suffix in _JSON_SUFFIXES

    def wants_table(self, *, json_flag: bool) -> bool:
        return self.suffix == ".csv" and not json_flag

    def refuse_matrix(self) -> None:
        """For a command whose results are no vectors."""
        if self.suffix == ".npy":
            raise click.UsageError("Only embed writes .npy files. Give -o a .jsonl or .csv file.")

    def _refuse_to_overwrite_inputs(self) -> None:
        if self.output is not None and self.output.is_file():
            for source in _files_given(click.get_current_context()):
                if Path(source).exists() and self.output.samefile(source):
                    raise click.UsageError(f"-o would overwrite {source}, which this run reads.")

    def inputs(self, texts: list[str], *, takes_messages: bool = False) -> Inputs:
        """The lines of the file, or else `texts` from `-p`, `-f` or a pipe."""
        if self.path is None:
            return Inputs(texts=or_piped(texts), template=self.template)
        if texts:
            raise click.UsageError(
                "-p and -f do not go with --lines, --jsonl or --csv. "
                "To put text around each line, use --template."
            )
        if self.lines is not None and Path(self.lines).suffix.lower() in (".csv", ".tsv"):
            note(
                f"--lines takes each line of {self.lines} whole, the header too. "
                "To read one column, use --csv with --field."
            )
        return Inputs(
            path=self.path,
            kind=next(iter(self._given)),
            field=self.field,
            template=self.template,
            takes_messages=takes_messages,
        )


def is_plain_file(path: Path) -> bool:
    """Whether an output is, or will be, a file on a disk and not a pipe or a device."""
    if path.match("/dev/*") or path.match("/dev/fd/*"):
        return False
    return path.is_file() or not path.exists()


def _files_given(context: click.Context) -> Iterator[str]:
    """The values of every flag that names a file to read, those of plugins included."""
    for flag in context.command.params:
        is_read = isinstance(flag.type, click.Path) and flag.name != "output"
        if is_read and (value := context.params.get(flag.name or "")):
            yield from value if flag.multiple else [value]


_option = section_option("Many inputs")

_SOURCES = (
    _option("--lines", metavar="FILE", help="Each line is one input; - is standard input."),
    _option("--jsonl", metavar="FILE", help="Each line is a JSON object; its id passes through."),
    _option("--csv", metavar="FILE", help="Each row of a table is one input."),
    _option(
        "--field",
        metavar="KEY",
        help=f"The key or column that holds the input.  [default: {' or '.join(TEXT_FIELDS)}]",
    ),
)
_RUN = (
    _option(
        "--template",
        default="{}",
        type=escaped_text,
        metavar="TEXT",
        help="Text around each input, which takes the place of {}.",
    ),
    _option(
        "-o",
        "--output",
        type=click.Path(dir_okay=False, readable=False),
        callback=lambda context, flag, path: None if path in (None, "-") else Path(path),
        help="Write the results here; NAME.csv keeps the input's columns.",
    ),
    _option("--resume", is_flag=True, help="Finish an output file that was interrupted."),
    _option(
        "--progress/--no-progress",
        default=None,
        help="Show a progress bar.  [default: on a terminal]",
    ),
)


def bulk_flags(*, output: bool = True) -> Callable[[Any], Any]:
    """Add the flags for a file of inputs, and with `output` also `-o` and the like, as `bulk`."""
    return bundle("bulk", BulkOptions, *_SOURCES, *(_RUN if output else ()))
