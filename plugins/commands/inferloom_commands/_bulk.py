"""Runs a job over many inputs in flat memory, and writes each record as it comes."""

import contextlib
import hashlib
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import attrs

import inferloom_files as files
from inferloom import InferloomError, Model
from inferloom.errors import InvalidInput
from inferloom.registry import Registry
from inferloom.sources import open_checkpoint
from inferloom_commands._bulk_flags import BulkOptions
from inferloom_commands._formats import Format
from inferloom_commands._inputs import Inputs
from inferloom_commands._job import Job, Record
from inferloom_commands._model import ModelOptions
from inferloom_commands._output import note, print_bytes, progress_bar
from inferloom_commands._resume import OutputFile, Run, journal_of, writing
from inferloom_ray import RemoteModel

MAX_FAILURES_SHOWN = 10

_CHANGED = "The input file changed while it was being read. Run again once it is complete."


@attrs.frozen
class Origin:
    """The model and the settings that results come from, which a resumed run has to share."""

    model: Model | RemoteModel
    options: ModelOptions
    registry: Registry
    settings: Mapping[str, Any]

    def describe(self, inputs: Inputs, form: Format) -> Run:
        info = self.model.info
        count, digest = inputs.survey()
        settings = {
            "backend": info.backend,
            "context": info.context,
            "cache_type_k": info.cache_type_k,
            "cache_type_v": info.cache_type_v,
            "quantize": self.options.keywords.get("quantize", "").upper() or None,
            "overrides": self.options.keywords.get("overrides"),
            "jsonl": inputs.is_json,
            "field": inputs.field,
            "template": inputs.template,
            "format": form.name,
            **self.settings,
        }
        given = {name: value for name, value in settings.items() if value is not None}
        return Run(model=self._fingerprint(), input=digest, count=count, settings=given)

    def _fingerprint(self) -> str:
        """Tell models apart by three rows of each tensor, wherever their files have moved."""
        checkpoint = open_checkpoint(
            self.options.source, self.registry, overrides=self.options.keywords.get("overrides")
        )
        digest = hashlib.sha256()
        for name, tensor in sorted(checkpoint.tensors.items()):
            digest.update(f"{name} {tensor.type.name} {list(tensor.shape)}".encode())
            for row in (0, tensor.row_count // 2, tensor.row_count - 1):
                digest.update(tensor.read(row, row + 1).tobytes())
        for key, value in sorted(checkpoint.metadata.items()):
            if isinstance(value, str | int | float):
                digest.update(f"{key} {value!a}".encode())
        return digest.hexdigest()


def run(job: Job, inputs: Inputs, bulk: BulkOptions, form: Format, origin: Origin) -> None:
    """Write every input's record. If some of them failed, raise once all are written."""
    if inputs.path is None:
        records = list(job.records(origin.model, inputs.items(), strict=True))
        write_all(bulk, form.header(len(records)) + b"".join(map(form.encode, records)))
        return

    with contextlib.ExitStack() as stack:
        if bulk.output is not None:
            inputs = stack.enter_context(inputs.stored())
        if bulk.output is not None and bulk.writes_plain_file:
            described = origin.describe(inputs, form)
            output = OutputFile(bulk.output, form, described, resume=bulk.resume)
            stack.enter_context(output)
            tally = _Tally(described.count, output.done, len(output.failed))
            for record in tally.watch(
                job.records(origin.model, inputs.items(output.done)), bulk.progress
            ):
                output.append(record)
            output.finish()
        else:
            write = stack.enter_context(_stream(bulk.output))
            tally = _Tally(inputs.survey()[0] if inputs.can_be_read_twice else None)
            write(form.header(tally.total or 0))
            # Results on the same terminal would tear the bar, and show the progress anyway.
            shares_terminal = bulk.output is None and sys.stdout.isatty()
            progress = bool(bulk.progress) if shares_terminal else bulk.progress
            for record in tally.watch(job.records(origin.model, inputs.items()), progress):
                write(form.encode(record))
    tally.conclude()


def write_all(bulk: BulkOptions, data: bytes) -> None:
    """Write a result that is complete already."""
    if bulk.output is not None and bulk.writes_plain_file:
        with files.write_whole(bulk.output) as stream:
            stream.write(data)
            journal_of(bulk.output).unlink(missing_ok=True)
    else:
        with _stream(bulk.output) as write:
            write(data)


@contextlib.contextmanager
def _stream(path: Path | None) -> Iterator[Callable[[bytes], object]]:
    if path is None:
        yield print_bytes
    else:
        with writing(path), path.open("ab") as stream:
            yield stream.write


@attrs.define
class _Tally:
    """Tells the user how the run is going."""

    total: int | None
    done: int = 0
    failed: int = 0

    def watch(self, records: Iterable[Record], progress: bool | None) -> Iterator[Record]:
        if self.done:
            note(f"Resuming after {self.done:,} of {self.total:,} inputs.")
        first, started = self.done, time.perf_counter()
        with progress_bar(wanted=progress, total=self.total, initial=first, unit=" inputs") as bar:
            for record in records:
                if self.done == self.total:
                    raise InvalidInput(_CHANGED)
                yield record
                self.done += 1
                self.failed += "error" in record
                if "error" in record and self.failed <= MAX_FAILURES_SHOWN:
                    place = f"Input at index {record['index']} (line {record['index'] + 1})"
                    bar.write(f"{place}: {record['error']}", file=sys.stderr)
                bar.update()
        if self.total not in (None, self.done):
            raise InvalidInput(_CHANGED)
        note(f"{self.done - first:,} inputs in {time.perf_counter() - started:.2f} s")

    def conclude(self) -> None:
        if self.failed:
            raise InferloomError(
                f"{self.failed:,} of {self.done:,} inputs failed. Each keeps its place in the "
                'output, where a JSON line has the reason under "error".'
            )
