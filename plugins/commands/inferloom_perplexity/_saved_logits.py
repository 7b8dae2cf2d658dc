"""A base model's logits on disk, and how far another model's are from them.

The file has an 8-byte mark, then the version and the vocabulary's size as little-endian uint32.
A row for each scored token follows, in the order of the run: for each token of the vocabulary a
little-endian uint16, its logit's distance below the row's largest in steps of 2**-11.
"""

import os
import shutil
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import attrs
import numpy as np

from inferloom import InferloomError
from inferloom.arrays import Floats
from inferloom.errors import BackendError, InvalidInput
from inferloom_command_kit import append_bytes
from inferloom_perplexity._estimate import ChunkLoss
from inferloom_perplexity._protocol import Chunk

VERSION = 1

_MARK = b"ILLOGITS"
_CODE = np.dtype("<u2")
# Codes reach 32 below the top, where a token no longer counts; rounding adds about 1e-8 to KL.
_STEP = np.float32(2**-11)
_VALUES_PER_BLOCK = 1 << 17  # so that a block's several passes stay in the CPU's cache


@attrs.frozen(kw_only=True)
class Divergence:
    """One chunk under a candidate: each token's KL divergence, and how often the top agrees."""

    loss: ChunkLoss
    kl: Floats
    same_top: int


class SavedLogits:
    def __init__(self, file: IO[bytes], folder: Path, vocabulary_size: int):
        self._file, self._folder, self._width = file, folder, vocabulary_size
        self._header = _MARK + struct.pack("<II", VERSION, vocabulary_size)
        self._row_bytes = vocabulary_size * _CODE.itemsize

    def check(self, rows: int) -> None:
        """Make sure that the file has the `rows` that its journal lists."""
        self._file.seek(0)
        header = self._file.read(len(self._header))
        if rows and (header != self._header or self._file.seek(0, os.SEEK_END) < self._end(rows)):
            raise self._damaged()

    def prepare(self, kept_rows: int, new_rows: int) -> None:
        """Drop what a killed run left after `kept_rows`, and see that the rest will fit."""
        self._file.truncate(self._end(kept_rows) if kept_rows else 0)
        self._file.seek(0, os.SEEK_END)
        needed, free = new_rows * self._row_bytes, shutil.disk_usage(self._folder).free
        if needed > free:
            raise InferloomError(
                f"The base model's logits need {needed / 2**30:,.1f} GiB, and {self._folder} has "
                f"{free / 2**30:,.1f} GiB free. Take fewer chunks, or give a checkpoint folder on "
                "a larger disk."
            )
        if not kept_rows:
            append_bytes(self._file, self._header, self._folder)

    def save(self, chunk: Chunk, slices: Iterable[Floats]) -> tuple[ChunkLoss, int]:
        """Append a chunk's rows. Returns its loss and the CRC-32 of what was written."""
        logprobs, crc = [], 0
        for block in _blocks(chunk, slices):
            steps = np.rint(np.minimum(block.logits * (-1 / _STEP), np.iinfo(_CODE).max))
            # Only the top token gets 0, so that rounding never makes a tie for it.
            codes = np.maximum(steps, block.logits < 0).astype(_CODE).tobytes()
            append_bytes(self._file, codes, self._folder)
            crc = zlib.crc32(codes, crc)
            logprobs.append(block.logprobs)
        return ChunkLoss.of(chunk.index, np.concatenate(logprobs)), crc

    def compare(self, chunk: Chunk, slices: Iterable[Floats], row: int, crc: int) -> Divergence:
        """Compare a candidate's logits with the base's, which were saved from `row` on."""
        self._file.seek(self._end(row))
        logprobs, kl, same_top, found_crc = [], [], 0, 0
        for block in _blocks(chunk, slices):
            stored = self._file.read(len(block.logits) * self._row_bytes)
            found_crc = zlib.crc32(stored, found_crc)
            codes = np.frombuffer(stored, _CODE).reshape(-1, self._width)
            base = codes * -_STEP
            weights = np.exp(base)
            totals = weights.sum(axis=1, dtype=np.float64)
            gap = (weights * (base - block.logits)).sum(axis=1, dtype=np.float64) / totals
            kl.append(np.maximum(gap + block.log_totals - np.log(totals), 0))
            same_top += int((codes.argmin(axis=1) == block.logits.argmax(axis=1)).sum())
            logprobs.append(block.logprobs)
        if found_crc != crc:
            raise self._damaged()
        loss = ChunkLoss.of(chunk.index, np.concatenate(logprobs))
        return Divergence(loss=loss, kl=np.concatenate(kl, dtype=np.float32), same_top=same_top)

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def _end(self, rows: int) -> int:
        return len(self._header) + rows * self._row_bytes

    def _damaged(self) -> InvalidInput:
        return InvalidInput(
            f"The logits saved in {self._folder} are damaged, or not of version {VERSION}. "
            "To start again, name another checkpoint or delete this one."
        )


@attrs.frozen
class _Block:
    """A few rows of logits, each shifted to a maximum of 0, and their log-softmax terms."""

    logits: Floats
    log_totals: Floats
    logprobs: Floats


def _blocks(chunk: Chunk, slices: Iterable[Floats]) -> Iterator[_Block]:
    targets, done = chunk.scored, 0
    for rows in slices:
        step = max(1, _VALUES_PER_BLOCK // rows.shape[1])
        for start in range(0, len(rows), step):
            logits = rows[start : start + step]
            if not np.isfinite(logits).all():
                raise BackendError("The model gave logits that are not finite.")
            logits = logits - logits.max(axis=1, keepdims=True)
            log_totals = np.log(np.exp(logits).sum(axis=1, dtype=np.float64))
            chosen = logits[np.arange(len(logits)), targets[done : done + len(logits)]]
            done += len(logits)
            yield _Block(logits, log_totals, chosen - log_totals)
