"""Runs a job over many inputs in flat memory, and writes each record as it comes."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

import inferloom_files as files
from inferloom import InferloomError
from inferloom.errors import InvalidInput
from inferloom.registry import Registry
from inferloom_command_kit import (
    ModelOptions,
    Runner,
    append_bytes,
    note,
    print_line,
    progress_bar,
    writing,
)
from inferloom_commands._bulk_flags import BulkOptions, is_plain_file
from inferloom_commands._formats import CsvRows, FormatName, format_named
from inferloom_commands._identity import fingerprint, run_settings
from inferloom_commands._inputs import Inputs, Item, can_be_read_twice, count_and_hash, rereadable
from inferloom_commands._job import Job, Record
from inferloom_commands._output_file import VERSION, OutputFile, journal_path, version_to_resume

MAX_FAILURES_SHOWN = 10
_CHANGED = "The input file changed while it was being read. Run again once it is complete."


def run_bulk(
    job: Job,
    inputs: Inputs,
    bulk: BulkOptions,
    runner: Runner,
    *,
    model_options: ModelOptions,
    registry: Registry,
    settings: Mapping[str, Any],
    format: FormatName = "json",
    columns: Mapping[str, str] | None = None,
    width: int | None = None,
) -> None:
    """Write every input's record. If some of them failed, raise once all are written.

    `settings` are the job's own. A resumed run must have the same, and the same model and inputs.
    With `columns`, which map names to the records' keys, the output is a table. `width` is
    that of a matrix whose rows are not the model's whole vectors.
    """
    version = version_to_resume(bulk.output) if bulk.output and bulk.resume else VERSION
    inputs = attrs.evolve(inputs, keeps_blank_json=version == 1)
    with contextlib.ExitStack() as stack:
        if bulk.output is not None:
            inputs = stack.enter_context(rereadable(inputs))
        if columns is None or version == 1:
            encoder = format_named(format, width or runner.info.embedding_width or 0)
        else:
            encoder = CsvRows.of(inputs, {**columns, "error": "error"})

        def results(items: Iterable[Item]) -> Iterator[tuple[Item, Record]]:
            to_run, to_pair = itertools.tee(items)
            for record in job.records(runner, to_run, strict=inputs.path is None):
                yield next(to_pair), record

        if inputs.path is None:
            encoded = list(itertools.starmap(encoder.encode, results(inputs.items())))
            write_output(bulk, encoder.header(len(encoded)) + b"".join(encoded))
            return
        if bulk.output is not None and is_plain_file(bulk.output):
            count, digest = count_and_hash(inputs)
            run = {
                "version": version,
                "model": fingerprint(model_options, registry),
                "input": digest,
                "count": count,
                "settings": run_settings(
                    runner.info, model_options, inputs, encoder.name, settings
                ),
            }
            output = stack.enter_context(OutputFile(bulk.output, encoder, run, resume=bulk.resume))
            # A failure may have been temporary, and an input that is bad fails again quickly.
            if failed := set(output.failed):
                note(f"Trying again the inputs that failed ({len(failed):,}).")
                retried = results(inputs.items(failed.__contains__, quiet=True))
                output.replace_failures(
                    (item.index, encoder.encode(item, record))
                    for item, record in retried
                    if "error" not in record
                )
            progress = _Progress(count, output.done, len(output.failed))
            remaining = results(inputs.items(lambda index: index >= output.done))
            for item, record in progress.watch(remaining, bulk.progress):
                data = encoder.encode(item, record)
                output.append(item.index, data, has_failed="error" in record)
            output.finish()
        else:
            write = stack.enter_context(_stream(bulk.output))
            progress = _Progress(count_and_hash(inputs)[0] if can_be_read_twice(inputs) else None)
            write(encoder.header(progress.total or 0))
            # Results on the same terminal would tear the bar, and show the progress anyway.
            shares_terminal = bulk.output is None and sys.stdout and sys.stdout.isatty()
            show_bar = bool(bulk.progress) if shares_terminal else bulk.progress
            for item, record in progress.watch(results(inputs.items()), show_bar):
                write(encoder.encode(item, record))
    progress.raise_if_any_failed()


def write_output(bulk: BulkOptions, data: bytes) -> None:
    """Write a complete result to `-o`, or else to standard output."""
    if bulk.output is not None and is_plain_file(bulk.output):
        with files.write_whole(bulk.output) as stream:
            stream.write(data)
            stream.flush()
            journal_path(bulk.output).unlink(missing_ok=True)
    else:
        with _stream(bulk.output) as write:
            write(data)


@contextlib.contextmanager
def _stream(path: Path | None) -> Iterator[Callable[[bytes], object]]:
    if path is None:
        yield lambda data: print_line(data.decode(), end="")
    else:
        with writing(path), path.open("ab", buffering=0) as stream:
            yield lambda data: append_bytes(stream, data, path)


@attrs.define
class _Progress:
    """Tells the user how the run is going."""

    total: int | None
    done: int = 0
    failed: int = 0

    def watch(
        self, results: Iterable[tuple[Item, Record]], show_bar: bool | None
    ) -> Iterator[tuple[Item, Record]]:
        if self.done:
            note(f"Resuming after {self.done:,} of {self.total:,} inputs.")
        first, started = self.done, time.perf_counter()
        with progress_bar(wanted=show_bar, total=self.total, initial=first, unit=" inputs") as bar:
            for item, record in results:
                if self.done == self.total:
                    raise InvalidInput(_CHANGED)
                yield item, record
                self.done += 1
                self.failed += "error" in record
                if "error" in record and self.failed <= MAX_FAILURES_SHOWN:
                    place = f"Input at index {item.index} (line {item.line})"
                    bar.write(f"{place}: {record['error']}", file=sys.stderr)
                bar.update()
        if self.total not in (None, self.done):
            raise InvalidInput(_CHANGED)
        note(f"{self.done - first:,} inputs in {time.perf_counter() - started:.2f} s")

    def raise_if_any_failed(self) -> None:
        if self.failed:
            raise InferloomError(
                f"{self.failed:,} of {self.done:,} inputs failed. Each keeps its place in the "
                'output, where a JSON line or a table has the reason under "error".'
            )
