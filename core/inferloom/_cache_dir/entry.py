"""The file that holds one page: a header that names and checks it, then the backend's bytes."""

import hashlib
import os
import struct
import zlib
from typing import BinaryIO

import numpy as np

from inferloom.arrays import Bytes

VERSION = 1

_MAGIC = b"ILPREFIX"
_HEADER = struct.Struct("<8sI32sQI")  # the magic, the version, the name, a length and a CRC-32


def entry_name(identity: bytes, kind: str, key: bytes) -> bytes:
    """Of the page of that kind and key, in the program that `identity` stands for."""
    return hashlib.sha256(f"{VERSION} {kind} ".encode() + identity + key).digest()


def entry_size(content: Bytes) -> int:
    return _HEADER.size + content.nbytes


def write_entry(stream: BinaryIO, name: bytes, content: Bytes) -> None:
    stream.write(_header(name, content))
    stream.write(content.data)


def read_entry(stream: BinaryIO, name: bytes) -> Bytes | None:
    """None unless the file is whole, of this version, and written under that name."""
    header, length = stream.read(_HEADER.size), os.fstat(stream.fileno()).st_size - _HEADER.size
    if len(header) < _HEADER.size or _HEADER.unpack(header)[:4] != (_MAGIC, VERSION, name, length):
        return None
    content = np.fromfile(stream, np.uint8, length)
    return content if header == _header(name, content) else None


def _header(name: bytes, content: Bytes) -> bytes:
    return _HEADER.pack(_MAGIC, VERSION, name, content.nbytes, zlib.crc32(content.data))
