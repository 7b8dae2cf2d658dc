"""The `convert` command."""

import collections
import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

import click

from inferloom import Checkpoint
from inferloom.errors import InvalidInput
from inferloom.loader import Progress
from inferloom.registry import Registry
from inferloom.sources import build_graph, open_checkpoint
from inferloom_command_kit import (
    command,
    download_bar,
    json_flag,
    note,
    override_flag,
    print_json,
    print_line,
    revision_flag,
)
from inferloom_files import existing_path, write_whole
from inferloom_gguf._loader import files_of, has_magic
from inferloom_gguf._metadata import gguf_metadata
from inferloom_gguf._writer import write_gguf
from inferloom_quants import widen_small_tensors

# More threads gain little because of the GIL, and each holds its own rows in memory.
_DEFAULT_THREADS = min(4, os.cpu_count() or 1)


def build(registry: Registry) -> click.Command:
    @command(
        "convert",
        "HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf --quantize Q4_K_M",
        "model-f16.gguf model-q8.gguf --quantize Q8_0",
    )
    @click.argument("source")
    @click.argument("output", type=click.Path(path_type=Path, readable=False))
    @click.option(
        "--quantize",
        metavar="TYPE",
        help=f"One of {', '.join(registry.quantizations)}.  [default: the source's own types]",
    )
    @click.option(
        "-t",
        "--threads",
        type=click.IntRange(1, 64),
        default=_DEFAULT_THREADS,
        metavar="N",
        help="How many threads quantize.",
    )
    @click.option(
        "--lora",
        "adapters",
        multiple=True,
        metavar="SOURCE",
        help="Merge this LoRA adapter into the weights. May be repeated.",
    )
    @revision_flag
    @override_flag
    @json_flag
    def convert(
        source: str,
        output: Path,
        quantize: str | None,
        threads: int,
        adapters: tuple[str, ...],
        revision: str | None,
        overrides: dict[str, Any] | None,
        as_json: bool,
    ) -> None:
        """Write SOURCE (a Hugging Face folder, a hub id or a GGUF file) as the GGUF file OUTPUT."""
        for each in (source, *adapters):
            _check_output(each, output)
        with download_bar() as progress:
            checkpoint = open_checkpoint(
                source,
                registry,
                revision=revision,
                quantize=quantize,
                overrides=overrides,
                progress=progress,
                merge=adapters,
            )
            own_adapters = _adapter_paths(checkpoint, source, output)
            checkpoint = widen_small_tensors(checkpoint)
            build_graph(checkpoint, registry)  # a model that would not load is not worth writing
            metadata = gguf_metadata(checkpoint, registry)
            with _interruptible(progress) as report, write_whole(output) as stream:
                write_gguf(stream, metadata, checkpoint.tensors, threads=threads, progress=report)
                size = stream.tell()
            for path, adapter in own_adapters.items():
                with write_whole(path) as stream:
                    write_gguf(
                        stream,
                        adapter.metadata,
                        adapter.tensors,
                        threads=1,
                        progress=lambda *_: None,
                    )
                note(f"Wrote the model's adapter {path}, for --lora.")

        types = collections.Counter(tensor.type.name for tensor in checkpoint.tensors.values())
        if as_json:
            print_json({"path": str(output), "bytes": size, "tensor_types": dict(types)})
        else:
            counts = ", ".join(f"{count} {name}" for name, count in types.most_common())
            print_line(f"Wrote {output}: {size:,} bytes, with tensors of {counts}.")

    return convert


def _adapter_paths(checkpoint: Checkpoint, source: str, output: Path) -> dict[Path, Checkpoint]:
    """A GGUF holds no adapters, so those that come with the model get files beside it."""
    paths = {
        output.with_name(f"{output.stem}-lora-{quote(name, safe='')}.gguf"): adapter
        for name, adapter in checkpoint.adapters.items()
    }
    for path in paths:
        _check_output(source, path)
    return paths


@contextlib.contextmanager
def _interruptible(progress: Progress) -> Iterator[Progress]:
    """Yield a `progress` that raises after Ctrl-C or SIGTERM, so that the partial file is removed.

    A handler that raised by itself could do so inside a mapped view's finalizer, where Python
    swallows exceptions.
    """
    if threading.current_thread() is not threading.main_thread():
        yield progress
        return
    received: list[int] = []

    def report(task: str, done: int, total: int) -> None:
        if received:
            is_ctrl_c = received[0] == signal.SIGINT
            raise KeyboardInterrupt if is_ctrl_c else SystemExit(128 + received[0])
        progress(task, done, total)

    previous = {
        number: signal.signal(number, lambda number, frame: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
        if signal.getsignal(number) is not signal.SIG_IGN
    }
    try:
        yield report
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _check_output(source: str, output: Path) -> None:
    if existing_path(str(output)) is None:
        if existing_path(str(output.parent)) is None:
            raise InvalidInput(f"Cannot write {output}: the folder {output.parent} does not exist.")
        return
    if not output.is_file():
        raise InvalidInput(f"{output} is not a file. Give the name of the GGUF file to write.")
    path = existing_path(source)
    if path and any(file.exists() and output.samefile(file) for file in files_of(path)):
        raise InvalidInput(f"{output} is the source itself. Give the new file another name.")
    # This also protects the source folder's files, and guards against swapped arguments.
    if output.stat().st_size and not has_magic(output):
        raise InvalidInput(
            f"{output} exists and is not a GGUF file, so it is left alone. Give another name."
        )
