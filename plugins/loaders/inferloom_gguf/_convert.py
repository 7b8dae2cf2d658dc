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

import attrs
import click
import numpy as np

from inferloom import Checkpoint
from inferloom.errors import InvalidInput
from inferloom.loader import Progress
from inferloom.registry import Registry
from inferloom.sources import open_checkpoint
from inferloom_calibration import Calibrated, Calibration, calibrated
from inferloom_command_kit import (
    byte_count,
    calibration_flags,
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
from inferloom_gguf._saving import save_model
from inferloom_gguf._writer import header_of, write_gguf
from inferloom_quants import widen_small_tensors

# More threads gain little because of the GIL, and each holds its own rows in memory.
_USEFUL_THREADS = 4
_MOST_THREADS = 16  # calibration spends its time in BLAS and in the backend
_KEYS_BY_LAYER = (
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.recurrent_layers",
)


def build(registry: Registry) -> click.Command:
    @command(
        "convert",
        "HuggingFaceTB/SmolLM2-135M-Instruct smollm2.gguf --quantize Q4_K_M",
        "model-f16.gguf model-q4.gguf --quantize Q4_K_M --calibrate",
        "model-f16.gguf model-small.gguf --size 700M --calibrate texts.txt",
    )
    @click.argument("source")
    @click.argument("output", type=click.Path(path_type=Path, readable=False))
    @click.option(
        "--quantize",
        metavar="TYPE",
        help=f"One of {', '.join(registry.quantizations)}.  [default: the source's own types]",
    )
    @click.option(
        "--size",
        type=byte_count,
        metavar="BYTES",
        help="In place of --quantize: calibrate, and choose the best types for at most 700M, say.",
    )
    @calibration_flags
    @click.option(
        "--save-imatrix",
        type=Path,
        metavar="FILE",
        help="Also write what calibration measured, as llama.cpp's importance matrix.",
    )
    @click.option(
        "-t",
        "--threads",
        type=click.IntRange(1, 64),
        metavar="N",
        help="How many threads quantize.  [default: up to 4, or 16 to calibrate]",
    )
    @click.option(
        "--lora",
        "adapters",
        multiple=True,
        metavar="SOURCE",
        help="Merge this LoRA adapter into the weights. May be repeated.",
    )
    @click.option(
        "--no-mtp",
        is_flag=True,
        help="Leave out the prediction head, which an older llama.cpp may refuse.",
    )
    @revision_flag
    @override_flag
    @json_flag
    def convert(
        source: str,
        output: Path,
        quantize: str | None,
        size: int | None,
        calibrate: Path | bool,
        imatrix: Path | None,
        save_imatrix: Path | None,
        threads: int | None,
        adapters: tuple[str, ...],
        no_mtp: bool,
        revision: str | None,
        overrides: dict[str, Any] | None,
        as_json: bool,
    ) -> None:
        """Write SOURCE (a Hugging Face folder, a hub id or a GGUF file) as the GGUF file OUTPUT."""
        asked = _calibration(quantize, size, calibrate, imatrix, save_imatrix)
        threads = threads or min(_MOST_THREADS if asked else _USEFUL_THREADS, os.cpu_count() or 1)
        for each in (source, *adapters, *([str(imatrix)] if imatrix else [])):
            _check_output(each, output)
            if save_imatrix is not None:
                _check_output(each, save_imatrix)
        if save_imatrix is not None and save_imatrix.resolve() == output.resolve():
            raise InvalidInput("The importance matrix needs another name than the model.")
        with download_bar() as progress, contextlib.ExitStack() as stack:
            checkpoint = open_checkpoint(
                source,
                registry,
                revision=revision,
                quantize=None if asked else quantize,
                overrides=overrides,
                progress=progress,
                merge=adapters,
            )
            checkpoint = _without_draft_blocks(checkpoint) if no_mtp else checkpoint
            own_adapters = _adapter_paths(checkpoint, source, output)
            result = None
            if asked is not None:
                result = _calibrate(checkpoint, asked, registry, output, threads, stack)
                checkpoint = result.checkpoint
            with _interruptible(progress) as report:
                written = save_model(checkpoint, output, registry, threads=threads, progress=report)
            if save_imatrix and result and result.importance:
                _save_as_it_is(result.importance, save_imatrix)
            for path, adapter in own_adapters.items():
                _save_as_it_is(adapter, path)
                note(f"Wrote the model's adapter {path}, for --lora.")
        _report(output, written, widen_small_tensors(checkpoint), result, as_json=as_json)

    return convert


def _without_draft_blocks(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    if not (drafts := c.integer("nextn_predict_layers", 0, minimum=0)):
        return checkpoint
    blocks = c.integer("block_count")
    kept = blocks - drafts
    metadata = {**checkpoint.metadata, c.prefix + "block_count": kept}
    del metadata[c.prefix + "nextn_predict_layers"]
    for key in (c.prefix + each for each in _KEYS_BY_LAYER):
        if np.ndim(metadata.get(key, 0)):
            metadata[key] = metadata[key][:kept]
    prefixes = tuple(f"blk.{index}." for index in range(kept, blocks))
    dropped = dict.fromkeys(name for name in checkpoint.tensors if name.startswith(prefixes))
    return attrs.evolve(checkpoint.with_tensors(dropped), metadata=metadata)


def _calibration(
    quantize: str | None,
    size: int | None,
    calibrate: Path | bool,
    imatrix: Path | None,
    save_imatrix: Path | None,
) -> Calibration | None:
    if save_imatrix is not None and not (calibrate or size is not None):
        raise click.UsageError("--save-imatrix writes what --calibrate measures, so it needs that.")
    if calibrate and imatrix is not None:
        raise click.UsageError("Give either --calibrate or --imatrix, not both.")
    if calibrate and (quantize, size, save_imatrix) == (None, None, None):
        raise click.UsageError("--calibrate needs --quantize, --size or --save-imatrix.")
    if not calibrate and (size, imatrix) == (None, None):
        return None
    text = calibrate if isinstance(calibrate, Path) else None
    return Calibration(quantize=quantize, size=size, text=text, importance=imatrix)


def _calibrate(
    checkpoint: Checkpoint,
    asked: Calibration,
    registry: Registry,
    output: Path,
    threads: int,
    stack: contextlib.ExitStack,
) -> Calibrated:
    """The result can be read until `stack` closes."""
    metadata = gguf_metadata(checkpoint, registry)  # it may refuse, which is better done early
    if asked.size is not None:
        header = header_of({**metadata, "general.file_type": 0}, checkpoint.tensors)
        asked = attrs.evolve(asked, header_bytes=len(header))
    folder = output.with_name(f"{output.name}.calibration")
    with download_bar(unit="") as progress:
        return stack.enter_context(
            calibrated(
                checkpoint, asked, registry, folder=folder, threads=threads, progress=progress
            )
        )


def _save_as_it_is(checkpoint: Checkpoint, path: Path) -> None:
    with write_whole(path) as stream:
        write_gguf(
            stream, checkpoint.metadata, checkpoint.tensors, threads=1, progress=lambda *_: None
        )


def _report(
    output: Path, size: int, checkpoint: Checkpoint, result: Calibrated | None, *, as_json: bool
) -> None:
    types = collections.Counter(tensor.type.name for tensor in checkpoint.tensors.values())
    record: dict[str, Any] = {"path": str(output), "bytes": size, "tensor_types": dict(types)}
    counts = ", ".join(f"{count} {name}" for name, count in types.most_common())
    lines = [f"Wrote {output}: {size:,} bytes, with tensors of {counts}."]
    if result is not None and result.tokens:
        record["calibration_tokens"] = result.tokens
        lines.append(f"It was calibrated on {result.tokens:,} tokens.")
    if result is not None and result.divergence is not None:
        record["held_out_divergence"] = result.divergence
        lines.append(f"On text that was held out, its {result.measure} is {result.divergence:.3g}.")
    if as_json:
        print_json(record)
    else:
        print_line("\n".join(lines))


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
