"""The flags, progress bar and lines of the report that both commands have."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs
import click

from inferloom_commands import bundle, note, progress_bar, standard_input
from inferloom_perplexity._estimate import Estimate
from inferloom_perplexity._perplexity import Conditions
from inferloom_perplexity._protocol import DEFAULT_CONTEXT, MIN_CONTEXT, PROTOCOLS
from inferloom_perplexity._text import Text

if TYPE_CHECKING:
    from tqdm import tqdm


def _one_text(file: Sequence[str]) -> Text:
    if len(file) > 1:
        raise click.UsageError("Give one text. To measure several, join them first.")
    return standard_input() if file[0] == "-" else Path(file[0])


def _chunk_count(context: click.Context, flag: click.Parameter, count: int | None) -> int | None:
    return None if count == -1 else count


text_flag = bundle(
    "text",
    _one_text,
    click.Option(
        ["-f", "--file"],
        multiple=True,
        required=True,
        metavar="FILE",
        help="The text, such as WikiText-2's wiki.test.raw; - is standard input.",
    ),
)

# Gives the command `method`, the keywords of `Method.checked` but for the context.
method_flags = bundle(
    "method",
    dict,
    click.Option(
        ["--protocol"],
        type=click.Choice(PROTOCOLS),
        help="Score each window's second half as llama.cpp does, whole windows, or windows that "
        "overlap.  [default: llama.cpp]",
    ),
    click.Option(["--stride"], type=int, metavar="N", help="Start a window every N tokens."),
    click.Option(
        ["--chunks"], type=int, callback=_chunk_count, metavar="N", help="At most N; -1 is all."
    ),
    click.Option(["--shuffle"], is_flag=True, help="Take chunks at random from the whole text."),
    click.Option(["-s", "--seed"], type=int, metavar="N", help="For that order.  [default: 0]"),
)

progress_flag = click.option(
    "--progress/--no-progress", default=None, help="Show a bar.  [default: on a terminal]"
)


def with_window_flag(command: click.Command) -> click.Command:
    """Let the models' `-c` be the size of a window, which never comes from the model."""
    window = click.Option(
        ["-c", "--ctx-size", "context"],
        type=click.IntRange(min=MIN_CONTEXT),
        default=DEFAULT_CONTEXT,
        metavar="N",
        help=f"Tokens in a window.  [default: {DEFAULT_CONTEXT}]",
    )
    command.params = [window, *(flag for flag in command.params if flag.name != window.name)]
    return command


class Bars:
    """A bar for each model in turn, with its running estimate and the time left."""

    def __init__(self, wanted: bool | None):
        self._wanted = wanted
        self._name = ""
        self._bar: tqdm[Any] | None = None
        self.latest: Estimate | None = None

    def show(self, name: str, estimate: Estimate) -> None:
        self.latest = estimate
        if self._bar is None or name != self._name:
            self.close()
            self._name = name
            self._bar = progress_bar(
                wanted=self._wanted,
                desc=name,
                initial=estimate.chunks,
                total=estimate.expected_chunks,
                postfix=running_figure(estimate),
                unit="chunk",
                leave=False,
            )
        else:
            self._bar.total = estimate.expected_chunks
            self._bar.set_postfix_str(running_figure(estimate), refresh=False)
            self._bar.update()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextlib.contextmanager
def bars(wanted: bool | None, checkpoint: Path | None) -> Iterator[Bars]:
    try:
        with contextlib.closing(Bars(wanted)) as shown:
            yield shown
    except KeyboardInterrupt:
        if latest := shown.latest:
            advice = "The same command goes on from here." if checkpoint else "Nothing is saved."
            note(f"Stopped after {latest.chunks:,} chunks at {running_figure(latest)}. {advice}")
        raise


def running_figure(estimate: Estimate) -> str:
    figure = f"{estimate.perplexity:.4f}"
    return figure + (f" ({span(estimate.interval, '.2f')})" if estimate.interval else "")


def span(interval: tuple[float, float], form: str) -> str:
    return f"{interval[0]:{form}} to {interval[1]:{form}}"


def condition_lines(run: Conditions) -> list[tuple[str, str]]:
    scored = {
        "llama.cpp": "the second half of each window",
        "whole": "each window from its second token",
        "stride": f"a window every {run.stride} tokens",
    }
    order = "in the text's order" if run.seed is None else f"shuffled with seed {run.seed}"
    bos = "none" if run.bos_token is None else f"token {run.bos_token} replaces each window's first"
    return [
        ("protocol", f"{run.protocol} ({scored[run.protocol]})"),
        ("context", f"{run.context:,}"),
        ("BOS", bos),
        ("chunks", f"{run.chunks:,} of {run.total_chunks:,}, {order}"),
        ("tokens scored", f"{run.tokens_scored:,} of {run.text_tokens:,}"),
        ("text SHA-256", run.text_sha256),
        ("normalized", ", ".join(run.normalized) or "nothing"),
    ]


def as_record(result: Conditions) -> dict[str, Any]:
    def plain(owner: object, field: Any, value: Any) -> Any:
        if field is not None and field.name == "chunk_losses":
            return [
                {"index": each.index, "tokens": each.tokens, "loss": each.loss} for each in value
            ]
        return value

    return attrs.asdict(result, value_serializer=plain)
