"""The format of a packed copy: the weights, a JSON record, its length in 8 bytes, and `MAGIC`.

With the record last, the weights start on a huge page, and a file that was cut short has none.
"""

import json
import os
import struct
from collections.abc import Iterable
from typing import BinaryIO

import attrs

from inferloom.loader import SourceFile

VERSION = 1
MAGIC = b"inferloom packed"
HUGE_PAGE_BYTES = 2 << 20

_ENDING = struct.Struct(f"<Q{len(MAGIC)}s")
_MOST_RECORD_BYTES = 1 << 24


@attrs.frozen(kw_only=True)
class Record:
    key: str
    """A digest of everything that decides the weights' bytes."""

    sources: tuple[SourceFile, ...]

    modified: int
    """The modification time that the file is given, in seconds. A later write shows against it."""


class NewerVersion(Exception):
    """A later inferloom wrote the file."""


def write_weights(stream: BinaryIO, pieces: Iterable[bytes]) -> None:
    """Write whole huge pages, because Linux caches a file in units no larger than each write."""
    pending = bytearray()
    for piece in pieces:
        pending += piece
        if whole := len(pending) - len(pending) % HUGE_PAGE_BYTES:
            stream.write(memoryview(pending)[:whole])
            del pending[:whole]
    stream.write(pending)


def write_record(stream: BinaryIO, record: Record) -> None:
    text = json.dumps({"version": VERSION, **attrs.asdict(record)}).encode()
    stream.write(text + _ENDING.pack(len(text), MAGIC))


def read_record(stream: BinaryIO) -> tuple[Record, int] | None:
    """The record and the bytes of weights before it, or None if this is no whole copy."""
    try:
        end = stream.seek(-_ENDING.size, os.SEEK_END)
        length, magic = _ENDING.unpack(stream.read(_ENDING.size))
        if magic != MAGIC or length > min(end, _MOST_RECORD_BYTES):
            return None
        weight_bytes = stream.seek(end - length)
        fields = json.loads(stream.read(length))
        if fields["version"] > VERSION:
            raise NewerVersion
        sources = tuple(SourceFile(str(s["path"]), str(s["stamp"])) for s in fields["sources"])
        return Record(key=fields["key"], sources=sources, modified=fields["modified"]), weight_bytes
    except (OSError, ValueError, LookupError, TypeError, RecursionError, struct.error):
        return None
