"""The flags that both commands have."""

from collections.abc import Sequence
from pathlib import Path

import click

from inferloom_command_kit import bundle, standard_input
from inferloom_perplexity._protocol import DEFAULT_CONTEXT, MIN_CONTEXT, PROTOCOLS
from inferloom_perplexity._text import Text


def _one_text(file: Sequence[str]) -> Text:
    if len(file) > 1:
        raise click.UsageError("Give one text. To measure several, join them first.")
    return standard_input() if file[0] == "-" else Path(file[0])


def _chunk_count(context: click.Context, flag: click.Parameter, count: int | None) -> int | None:
    return None if count == -1 else count


text_flag = bundle(
    "text",
    _one_text,
    click.option(
        "-f",
        "--file",
        multiple=True,
        required=True,
        metavar="FILE",
        help="The text, such as WikiText-2's wiki.test.raw; - is standard input.",
    ),
)

# Gives the command `method`, the keywords of `Method.checked` except `context`.
method_flags = bundle(
    "method",
    dict,
    click.option(
        "--protocol",
        type=click.Choice(PROTOCOLS),
        help="Score each window's second half as llama.cpp does, whole windows, or windows that "
        "overlap.  [default: llama.cpp]",
    ),
    click.option("--stride", type=int, metavar="N", help="Start a window every N tokens."),
    click.option(
        "--chunks", type=int, callback=_chunk_count, metavar="N", help="At most N; -1 is all."
    ),
    click.option("--shuffle", is_flag=True, help="Take chunks at random from the whole text."),
    click.option("-s", "--seed", type=int, metavar="N", help="For that order.  [default: 0]"),
)

progress_flag = click.option(
    "--progress/--no-progress", default=None, help="Show a bar.  [default: on a terminal]"
)


def with_window_flag(command: click.Command) -> click.Command:
    """Replace the usual `-c` by one that sets a window's size and has a fixed default."""
    window = click.Option(
        ["-c", "--ctx-size", "context"],
        type=click.IntRange(min=MIN_CONTEXT),
        default=DEFAULT_CONTEXT,
        metavar="N",
        help=f"Tokens in a window.  [default: {DEFAULT_CONTEXT}]",
    )
    command.params = [window, *(flag for flag in command.params if flag.name != window.name)]
    return command
