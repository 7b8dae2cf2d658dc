"""The `convert` command."""

import collections
import contextlib
import os
from pathlib import Path
from typing import Any

import attrs
import click

from inferloom import Checkpoint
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
from inferloom_files import write_whole
from inferloom_gguf._draft_blocks import without_draft_blocks
from inferloom_gguf._metadata import gguf_metadata
from inferloom_gguf._outputs import adapter_paths, check_outputs
from inferloom_gguf._saving import save_model
from inferloom_gguf._signals import interruptible
from inferloom_gguf._writer import header_of, write_gguf
from inferloom_quants import widen_small_tensors

# More threads gain little because of the GIL, and each holds its own rows in memory.
_USEFUL_THREADS = 4
_MOST_THREADS = 16  # calibration spends its time in BLAS and in the backend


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
        sources = [source, *adapters, *([str(imatrix)] if imatrix else [])]
        check_outputs(sources, output, save_imatrix)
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
            checkpoint = without_draft_blocks(checkpoint) if no_mtp else checkpoint
            own_adapters = adapter_paths(checkpoint, source, output)
            result = None
            if asked is not None:
                result = _calibrate(checkpoint, asked, registry, output, threads, stack)
                checkpoint = result.checkpoint
            with interruptible(progress) as report:
                written = save_model(checkpoint, output, registry, threads=threads, progress=report)
            if save_imatrix and result and result.importance:
                _save_verbatim(result.importance, save_imatrix)
            for path, adapter in own_adapters.items():
                _save_verbatim(adapter, path)
                note(f"Wrote the model's adapter {path}, for --lora.")
        _report(output, written, widen_small_tensors(checkpoint), result, as_json=as_json)

    return convert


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


def _save_verbatim(checkpoint: Checkpoint, path: Path) -> None:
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
