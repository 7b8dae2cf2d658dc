"""Saves a model as a GGUF file."""

import os

from inferloom import Checkpoint
from inferloom.loader import Progress
from inferloom.registry import Registry
from inferloom.sources import build_graph
from inferloom_files import write_whole
from inferloom_gguf._metadata import gguf_metadata
from inferloom_gguf._writer import write_gguf
from inferloom_quants import widen_small_tensors


def save_model(
    checkpoint: Checkpoint,
    path: str | os.PathLike[str],
    registry: Registry,
    *,
    threads: int = 1,
    progress: Progress = lambda task, done, total: None,
) -> int:
    """Write the file whole or not at all, with its tokenizer, and return its size."""
    checkpoint = widen_small_tensors(checkpoint)
    build_graph(checkpoint, registry)  # a model that would not load is not worth writing
    metadata = gguf_metadata(checkpoint, registry)
    with write_whole(path) as stream:
        write_gguf(stream, metadata, checkpoint.tensors, threads=threads, progress=progress)
        return stream.tell()
