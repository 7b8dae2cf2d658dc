"""The `compare` command."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import attrs
import click

from inferloom.registry import Registry
from inferloom_command_kit import (
    byte_count,
    calibration_flags,
    command,
    download_bar,
    json_flag,
    note,
    print_json,
    print_line,
    running_flags,
    table,
)
from inferloom_perplexity import _flags, _progress
from inferloom_perplexity._compare import compare
from inferloom_perplexity._comparison import Comparison, Row
from inferloom_perplexity._plot import picture_format
from inferloom_perplexity._report import as_record, condition_lines, span
from inferloom_perplexity._text import Text


def _bytes(text: str) -> int:
    if not text.strip()[-1:].isalpha():
        raise click.BadParameter(f"{text!r} is not a size with a unit, such as 8G or 500M.")
    return byte_count(text)


def _names(context: click.Context, flag: click.Parameter, lists: Sequence[str]) -> list[str]:
    return [name.strip() for listed in lists for name in listed.split(",")]


def build(registry: Registry) -> click.Command:
    @command(
        "compare",
        "model-f16.gguf model-Q8_0.gguf model-Q4_K_M.gguf -f wiki.test.raw --chunks 40",
        "model-f16.gguf --quantize Q8_0,Q4_0 --cache-type q8_0 -f wiki.test.raw --plot out.png",
    )
    @click.argument("base")
    @click.argument("candidates", metavar="[CANDIDATE]...", nargs=-1)
    @_flags.text_flag
    @click.option(
        "--quantize",
        multiple=True,
        callback=_names,
        metavar="TYPE,...",
        help="Add the base at these types as candidates.",
    )
    @calibration_flags
    @click.option(
        "--cache-type",
        "cache_types",
        multiple=True,
        callback=_names,
        metavar="TYPE,...",
        help="Add the base with these KV caches, each TYPE or KEYS:VALUES.",
    )
    @_flags.method_flags
    @click.option(
        "--checkpoint",
        type=Path,
        metavar="FOLDER",
        help="Keep the base's logits and all results here, and go on from those that it has.",
    )
    @click.option(
        "--max-memory", type=_bytes, metavar="SIZE", help="Name the best that fits in 8G."
    )
    @click.option("--plot", type=Path, metavar="FILE", help="Draw a PNG, SVG or PDF.")
    @_flags.progress_flag
    @json_flag
    @click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
    @running_flags
    def compare_command(
        base: str,
        candidates: tuple[str, ...],
        text: Text,
        method: dict[str, Any],
        checkpoint: Path | None,
        max_memory: float | None,
        plot: Path | None,
        progress: bool | None,
        as_json: bool,
        as_csv: bool,
        keywords: dict[str, Any],
        **variants: Any,
    ) -> None:
        """Run a base model and each candidate on the same chunks, one at a time.

        Each is a GGUF file, a folder or a hub id. The base's logits are kept on disk meanwhile.
        """
        if as_json and as_csv:
            raise click.UsageError("Give either --json or --csv, not both.")
        if plot is not None:
            picture_format(plot)
        with download_bar() as downloading, _progress.bars(progress, checkpoint) as bars:
            keywords |= {"plugins": registry.extras, "progress": downloading}
            result = compare(
                base,
                *candidates,
                text=text,
                checkpoint=checkpoint,
                on_chunk=bars.show,
                **variants | method | keywords,
            )
        _print(result, max_memory, as_json=as_json, as_csv=as_csv)
        if plot is not None:
            result.plot(plot)

    return _flags.with_window_flag(compare_command)


def _print(result: Comparison, max_memory: float | None, *, as_json: bool, as_csv: bool) -> None:
    if as_json:
        record = as_record(result)
        if max_memory is not None:
            best = result.best_within(max_memory)
            record["best"] = best and best.name
        print_json(record)
        return
    base = result.rows[0]
    cache = f"{base.cache_type_k} keys, {base.cache_type_v} values, unless a row names its own"
    lines = [("backend", base.backend), ("cache", cache), *condition_lines(result)]
    lines += (
        (f"types of {row.name}", _types(row))
        for row in result.rows[1:]
        if row.tensor_types != base.tensor_types
    )
    if max_memory is not None:
        lines.append(("best that fits", _advice(result, max_memory)))
    conditions = table(lines).rstrip("\n")
    if as_csv:
        print_line(_csv(result.rows))
        note(conditions)
    else:
        cells = [_cells(row, row is base) for row in result.rows]
        print_line(table([list(cells[0]), *(list(row.values()) for row in cells)]))
        print_line(conditions)


def _types(row: Row) -> str:
    return ", ".join(f"{count} {name}" for name, count in row.tensor_types.items())


def _advice(result: Comparison, max_memory: float) -> str:
    if best := result.best_within(max_memory):
        return f"{best.name}, with {_mebibytes(best.peak_memory_bytes)} MiB"
    least = min(result.rows, key=lambda row: row.peak_memory_bytes)
    return f"none; the smallest, {least.name}, needs {_mebibytes(least.peak_memory_bytes)} MiB"


def _mebibytes(size: int) -> str:
    return f"{size / 2**20:,.0f}"


def _cells(row: Row, is_base: bool) -> dict[str, str]:
    interval = row.difference_interval
    against_base = {
        "difference": f"{row.difference:+.4f}",
        "95% interval": span(interval, "+.4f") if interval else "",
        "KL mean": f"{row.kl_mean:.3g}",
        "median": f"{row.kl_percentiles['50']:.3g}",
        "99%": f"{row.kl_percentiles['99']:.3g}",
        "same top": f"{row.top_token_agreement:.1%}",
    }
    return {
        "model": row.name,
        "MiB": _mebibytes(row.weight_bytes),
        "peak MiB": _mebibytes(row.peak_memory_bytes),
        "prompt/s": f"{row.prompt_tokens_per_second:,.0f}",
        "decode/s": f"{row.decode_tokens_per_second:,.1f}",
        "perplexity": f"{row.perplexity:.4f}",
    } | (dict.fromkeys(against_base, "") if is_base else against_base)


def _csv(rows: Iterable[Row]) -> str:
    records = []
    for row in rows:
        record: dict[str, Any] = {"name": row.name} | attrs.asdict(row, recurse=False)
        del record["chunk_losses"]
        low, high = record.pop("difference_interval") or (None, None)
        record |= {"difference_low": low, "difference_high": high}
        record |= {f"kl_p{at}": value for at, value in record.pop("kl_percentiles").items()}
        del record["tensor_types"]  # it comes last, so that the earlier columns keep their places
        records.append(record | {"tensor_types": _types(row)})
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue().removesuffix("\n")
