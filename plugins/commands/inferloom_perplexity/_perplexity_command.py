"""The `perplexity` command."""

from pathlib import Path
from typing import Any

import attrs
import click

from inferloom.registry import Registry
from inferloom_command_kit import (
    ClusterOptions,
    ModelOptions,
    cluster_flags,
    command,
    json_flag,
    model_flags,
    note,
    open_runner,
    print_json,
    print_line,
    table,
)
from inferloom_perplexity import _flags, _progress
from inferloom_perplexity._estimate import MIN_CHUNKS
from inferloom_perplexity._perplexity import JournalPlace, Run, for_chunks
from inferloom_perplexity._protocol import Method
from inferloom_perplexity._report import Report, as_record, condition_lines, span
from inferloom_perplexity._text import Text, opened


def _fraction(text: str) -> float:
    is_percent = text.strip().endswith("%")
    try:
        fraction = float(text.strip().removesuffix("%")) / (100 if is_percent else 1)
    except ValueError:
        fraction = 0
    if not 0 < fraction < 1:
        raise click.BadParameter(f"{text!r} is not a share below 100%, such as 5% or 0.05.")
    return fraction


def build(registry: Registry) -> click.Command:
    @command(
        "perplexity",
        "-m model.gguf -f wiki.test.raw --checkpoint run.jsonl",
        "-m model.gguf -f wiki.test.raw --precision 5%",
    )
    @_flags.text_flag
    @_flags.method_flags
    @click.option(
        "--precision",
        type=_fraction,
        metavar="P%",
        help="Shuffle, and stop once the 95% interval lies within P% of the estimate, but not "
        f"before {MIN_CHUNKS} chunks.",
    )
    @click.option(
        "--checkpoint",
        type=Path,
        metavar="FILE",
        help="Save each chunk's loss here, and go on from those that it has.",
    )
    @_flags.progress_flag
    @json_flag
    @model_flags()
    @cluster_flags(registry)
    def perplexity(
        text: Text,
        method: dict[str, Any],
        precision: float | None,
        checkpoint: Path | None,
        progress: bool | None,
        as_json: bool,
        model_options: ModelOptions,
        cluster: ClusterOptions | None,
    ) -> None:
        """Measure how well a model predicts a text. Lower is better.

        The default method is llama.cpp's, so the figure compares with its published tables.
        """
        keywords = model_options.keywords
        method["shuffle"] |= precision is not None
        checked = Method.checked(keywords["context"], **method)
        options = attrs.evolve(model_options, keywords=for_chunks(keywords, checked.context))
        loading = {**keywords, "plugins": registry.extras}
        place = JournalPlace(checkpoint, options.source, loading) if checkpoint else None
        with opened(text) as reader, _progress.bars(progress, checkpoint) as bars:
            run = Run(checked, precision, lambda estimate: bars.show("perplexity", estimate))
            with open_runner(options, registry, cluster) as runner:
                report = run.measure(runner, reader, place)
        if as_json:
            print_json(as_record(report))
        else:
            print_line(table(_lines(report)).rstrip("\n"))
        if report.precision_reached is False:
            note(f"The run ended after {report.chunks:,} chunks, short of that precision.")

    return _flags.with_window_flag(perplexity)


def _lines(report: Report) -> list[tuple[str, str]]:
    figures = [("perplexity", f"{report.perplexity:.4f} ± {report.standard_error:.5f}")]
    if report.interval and report.chunks < report.total_chunks:
        figures.append(("whole text", f"{span(report.interval, '.4f')} (95% interval)"))
    return [
        *figures,
        ("model", f"{report.model} on {report.backend}"),
        ("cache", f"{report.cache_type_k} keys, {report.cache_type_v} values"),
        *condition_lines(report),
    ]
