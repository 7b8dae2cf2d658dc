"""Reading files as people really save them, and writing files whole or not at all."""

import codecs
import contextlib
import io
import json
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

import attrs

from inferloom.errors import InferloomError, InvalidInput

MAX_TEXT_BYTES = 1 << 28
MAX_LINE_CHARACTERS = 1 << 24

# UTF-32's little-endian mark starts with UTF-16's, so it has to come first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


@attrs.define
class TextReader:
    """UTF-8, UTF-16 or UTF-32 text, read with its byte order mark gone and every line end `\\n`."""

    name: str
    _stream: io.TextIOWrapper
    _error: type[InferloomError]

    @property
    def normalized(self) -> list[str]:
        """How what has been read so far differed from plain UTF-8 with `\\n`."""
        encoding = self._stream.encoding
        notes = {"utf-8": [], "utf-8-sig": ["byte order mark"]}.get(encoding, [encoding.upper()])
        seen = self._stream.newlines or ()
        ends = (seen,) if isinstance(seen, str) else seen
        names = {"\r\n": "CRLF line ends", "\r": "CR line ends"}
        return notes + [name for end, name in names.items() if end in ends]

    def read(self, size: int = -1) -> str:
        """Read `size` characters, or else all that is left, which an endless pipe fails."""
        with self._decoding():
            text = self._stream.read(MAX_TEXT_BYTES + 1 if size < 0 else size)
        if size < 0 and len(text) > MAX_TEXT_BYTES:
            raise self._error(_too_large(self.name))
        return self._checked(text)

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
            raise self._error(f"{self.name} is not a text file: it holds NUL bytes.")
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
    stream: io.BufferedReader, name: str, error: type[InferloomError] = InvalidInput
) -> TextReader:
    """Read text from an open stream, such as standard input."""
    return TextReader(name, io.TextIOWrapper(stream, _encoding(stream.peek(64)[:64])), error)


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


def read_json(path: str | os.PathLike[str], error: type[InferloomError] = InvalidInput) -> Any:
    text = read_text(path, error)
    if text.startswith("version https://git-lfs"):
        raise error(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    try:
        return json.loads(text)
    except RecursionError:
        raise error(f"{path} is nested too deeply to be read as JSON.") from None
    except ValueError as cause:
        raise error(f"{path} is not valid JSON: {cause}.") from None


def read_json_object(
    path: str | os.PathLike[str], error: type[InferloomError] = InvalidInput
) -> dict[str, Any]:
    content = read_json(path, error)
    if not isinstance(content, dict):
        raise error(f"{path} must hold a JSON object.")
    return content


@contextlib.contextmanager
def write_whole(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Write to a hidden file that takes the name only once the block has ended without error.

    As when a file is written in place, a link is followed and the permissions stay.
    """
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        nameless = _open_nameless(target.parent)
        with nameless or partial.open("xb") as stream:
            yield stream
            stream.flush()
            os.fsync(descriptor := stream.fileno())
            if nameless:  # giving any `src_dir_fd` makes Python follow the link in /proc
                os.link(f"/proc/self/fd/{descriptor}", partial, src_dir_fd=descriptor)
        with contextlib.suppress(OSError):  # there is no earlier file, or no such thing as a mode
            partial.chmod(stat.S_IMODE(target.stat().st_mode))
        partial.replace(target)
    except OSError as cause:
        raise InferloomError(f"Cannot write {path}: {cause.strerror}.") from cause
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def lock(stream: IO[bytes], path: str | os.PathLike[str]) -> None:
    """Keep other runs off an open file until it is closed, where the system has locks."""
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InvalidInput(f"Another run is using {path} now.") from None
        except OSError:
            pass  # a file system without locks


def _too_large(name: str) -> str:
    return f"{name} is larger than the limit of {MAX_TEXT_BYTES:,} bytes."


def _open_nameless(folder: Path) -> BinaryIO | None:
    """Where Linux allows, open a file of which nothing stays even if the process is killed."""
    if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
        with contextlib.suppress(OSError):
            return os.fdopen(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    return None


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS:
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows as zero bytes on one side only; UTF-8 text has none.
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if even + odd > len(start) // 4 and not (even and odd):
        return "utf-16-le" if odd else "utf-16-be"
    return "utf-8"
