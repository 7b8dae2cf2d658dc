"""Reading text as people save it: in UTF-8, UTF-16 or UTF-32, with any line ends."""

import contextlib
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO, cast

import attrs

from inferloom.errors import InferloomError, InvalidInput

MAX_TEXT_BYTES = 1 << 28
MAX_LINE_CHARACTERS = 1 << 24

_BLOCK_CHARACTERS = 1 << 16
_HEAD_BYTES = 4  # all that `json.detect_encoding` looks at
_PACKED = {
    b"\x1f\x8b": "is compressed with gzip. Unpack it with gunzip",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd. Unpack it with unzstd",
    b"\xfd7zX": "is compressed with xz. Unpack it with unxz",
    b"PK\x03\x04": "is a zip archive or an .xlsx workbook. Unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "is an .xls workbook or another Office file. Save it as CSV or text",
}


@attrs.define
class TextReader:
    """Text with its byte order mark gone and every line end `\\n`."""

    name: str
    _stream: TextIO
    _encoding: str
    _error: type[InferloomError]
    _lines_read: int = attrs.field(default=0, init=False)

    @property
    def normalized(self) -> list[str]:
        """How what has been read so far differed from plain UTF-8 with `\\n`."""
        encoding = self._encoding
        notes = {"utf-8": [], "utf-8-sig": ["byte order mark"]}.get(encoding, [encoding.upper()])
        seen = self._stream.newlines or ()
        ends = (seen,) if isinstance(seen, str) else seen
        names = {"\r\n": "CRLF line ends", "\r": "CR line ends"}
        return notes + [name for end, name in names.items() if end in ends]

    def read(self, size: int = -1) -> str:
        """Read `size` characters, or else all that is left, up to `MAX_TEXT_BYTES` as UTF-8."""
        if size >= 0:
            with self._decoding():
                return self._checked(self._stream.read(size))
        # Gathered as bytes, since one emoji makes a `str` take four for every character.
        data = bytearray()
        while block := self.read(_BLOCK_CHARACTERS):
            data += block.encode()
            if len(data) > MAX_TEXT_BYTES:
                raise self._error(_too_large(self.name))
        return data.decode()

    def lines(self) -> Iterator[str]:
        """Yield each line without its end."""
        with self._decoding():
            while line := self._stream.readline(MAX_LINE_CHARACTERS + 1):
                if len(line) > MAX_LINE_CHARACTERS:
                    raise self._error(
                        f"{self.name} has a line of over {MAX_LINE_CHARACTERS:,} characters."
                    )
                yield self._checked(line).removesuffix("\n")

    def _checked(self, text: str) -> str:
        if "\0" in text:
            raise self._error(
                f"{self.name} is not a text file: it holds NUL bytes. "
                "If it is UTF-16 without a byte order mark, save it as UTF-8."
            )
        try:
            if not text.isascii():
                text.encode()  # what could not be decoded is a lone surrogate, and fails here
        except UnicodeEncodeError as error:
            line = self._lines_read + text.count("\n", 0, error.start) + 1
            code = ord(text[error.start])
            is_byte = self._encoding.startswith("utf-8")
            found = f"the byte 0x{code & 0xFF:02X}" if is_byte else f"the surrogate U+{code:04X}"
            raise self._error(
                f"{self.name} is not UTF-8 or UTF-16 text: line {line:,} has {found}. "
                "Save it as UTF-8."
            ) from None
        self._lines_read += text.count("\n")
        return text

    @contextlib.contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except UnicodeError as error:
            raise self._error(
                f"{self.name} is not UTF-8 or UTF-16 text ({error}). Save it as UTF-8."
            ) from None


def text_reader(
    stream: io.BufferedIOBase, name: str, error: type[InferloomError] = InvalidInput
) -> TextReader:
    """Read text from an open binary stream, such as standard input, and leave it open."""
    head = stream.read1(_HEAD_BYTES)
    # A pipe may deliver less at first. Never wait past a line end: its writer may await a reply.
    if head and not head.endswith(b"\n"):
        head += stream.readline(_HEAD_BYTES - len(head))
    for signature, advice in _PACKED.items():
        if head.startswith(signature):
            raise error(f"{name} is not text: it {advice}.")
    encoding = json.detect_encoding(head)
    # Decoding runs ahead of reading, so a bad byte is kept until its line is known.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    decoded = io.TextIOWrapper(cast(BinaryIO, _Rewound(head, stream)), encoding, errors)
    return TextReader(name, decoded, encoding, error)


def string_reader(text: str, name: str) -> TextReader:
    """Read a `str` as a UTF-8 file that holds it would be read."""
    encoding = "utf-8-sig" if text.startswith("\ufeff") else "utf-8"
    stream = io.StringIO(text.removeprefix("\ufeff"), newline=None)
    return TextReader(name, stream, encoding, InvalidInput)


@contextlib.contextmanager
def open_text(
    path: str | os.PathLike[str], error: type[InferloomError] = InvalidInput
) -> Iterator[TextReader]:
    try:
        stream = Path(path).open("rb")  # noqa: SIM115 (only the opening is guarded)
    except OSError as cause:
        raise error(f"Cannot read {path}: {cause.strerror}.") from None
    with stream:
        yield text_reader(stream, str(path), error)


def read_text(path: str | os.PathLike[str], error: type[InferloomError] = InvalidInput) -> str:
    with open_text(path, error) as reader:
        if Path(path).stat().st_size > MAX_TEXT_BYTES:
            raise error(_too_large(str(path)))
        return reader.read()


class _Rewound(io.BufferedIOBase):
    """A stream with the bytes that were read from it put back in front, since pipes cannot seek."""

    def __init__(self, head: bytes, rest: io.BufferedIOBase):
        self._head = head
        self._rest = rest

    def readable(self) -> bool:
        return True

    def read1(self, size: int = -1) -> bytes:
        head, self._head = self._head, b""
        return head or self._rest.read1(size)


def _too_large(name: str) -> str:
    return f"{name} is larger than the limit of {MAX_TEXT_BYTES:,} bytes."
