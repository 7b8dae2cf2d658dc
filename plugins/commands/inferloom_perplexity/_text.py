"""Tokenizing a text of any length into a temporary file, a block at a time."""

import contextlib
import hashlib
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, TypeAlias

import attrs
import numpy as np

import inferloom_files as files
from inferloom import InferloomError, Tokenizer
from inferloom.errors import InvalidInput
from inferloom.tokenizer import check_text
from inferloom_command_kit import append_bytes

Text: TypeAlias = str | os.PathLike[str] | files.TextReader

BLOCK_CHARACTERS = 1 << 16
MARGIN_CHARACTERS = 1 << 9
MAX_UNCUT_CHARACTERS = 1 << 22

_CUTS_TRIED = 16
_WORD_END = re.compile(r"(?<=\w)(?=\W)|(?<=\S)(?=\s)")
_ID = np.dtype("<i4")


@attrs.frozen(kw_only=True)
class TokenizedText:
    name: str
    count: int
    normalized: tuple[str, ...]

    sha256: str
    """Of the text as UTF-8 with `\\n`, which for a plain file is the file's own hash."""

    ids_sha256: str
    _file: IO[bytes]

    def ids(self, start: int, stop: int) -> list[int]:
        self._file.seek(start * _ID.itemsize)
        stored = self._file.read((stop - start) * _ID.itemsize)
        return list(np.frombuffer(stored, _ID).tolist())


@contextlib.contextmanager
def opened(text: Text) -> Iterator[files.TextReader]:
    """A `str` is the text itself, and is read as a file that holds it would be."""
    if isinstance(text, files.TextReader):
        yield text
    elif isinstance(text, os.PathLike):
        with files.open_text(text) as reader:
            yield reader
    else:
        if os.path.isfile(check_text(text)):  # noqa: PTH113 (Path raises for a long name)
            raise InvalidInput(f"A str is the text itself. To read the file, give Path({text!r}).")
        yield files.string_reader(text, "The text")


@contextlib.contextmanager
def tokenized(reader: files.TextReader, tokenizer: Tokenizer) -> Iterator[TokenizedText]:
    text_digest, ids_digest = hashlib.sha256(), hashlib.sha256()

    def read(size: int) -> str:
        block = reader.read(size)
        text_digest.update(block.encode())
        return block

    with tempfile.TemporaryFile(buffering=0) as file:
        for ids in encode_in_blocks(read, tokenizer, reader.name):
            stored = np.array(ids, _ID).tobytes()
            ids_digest.update(stored)
            append_bytes(file, stored, tempfile.gettempdir())
        yield TokenizedText(
            name=reader.name,
            count=file.tell() // _ID.itemsize,
            normalized=tuple(reader.normalized),
            sha256=text_digest.hexdigest(),
            ids_sha256=ids_digest.hexdigest(),
            file=file,
        )


def encode_in_blocks(
    read: Callable[[int], str], tokenizer: Tokenizer, name: str
) -> Iterator[list[int]]:
    """Yield the ids of the whole text less one last newline, with a BOS but never an EOS.

    Each block is encoded behind the end of the one before, whose ids are then dropped, so no
    tokenizer takes it for the start of a text.
    """

    def encode(text: str) -> list[int]:
        return tokenizer.encode(text, add_special=False)

    def without_overlap(ids: list[int]) -> list[int]:
        if ids[: len(overlap_ids)] != overlap_ids:
            raise InferloomError(
                f"{name} cannot be tokenized in blocks: this tokenizer lets text more than "
                f"{MARGIN_CHARACTERS} characters away change a token."
            )
        return ids[len(overlap_ids) :]

    overlap_ids: list[int] = []
    if not (held := read(BLOCK_CHARACTERS)):
        raise InvalidInput(f"{name} is empty.")
    yield list(tokenizer.prefix_tokens)
    # Blocks grow only while no cut is found, which keeps a long search for one near linear.
    while block := read(max(BLOCK_CHARACTERS, len(held) // 2)):
        if cut := _find_cut(held, encode):
            yield without_overlap(cut.ids_before)
            held, overlap_ids = held[cut.overlap_start :], cut.overlap_ids
        elif len(held) >= MAX_UNCUT_CHARACTERS:
            raise InvalidInput(
                f"{name} runs on for over {MAX_UNCUT_CHARACTERS:,} characters in which no word "
                "ends. Add line breaks."
            )
        held += block
    yield without_overlap(encode(held.removesuffix("\n")))


@attrs.frozen
class _Cut:
    ids_before: list[int]
    overlap_start: int
    overlap_ids: list[int]


def _find_cut(text: str, encode: Callable[[str], list[int]]) -> _Cut | None:
    """Find a word end, late in the text, at which cutting leaves the tokens unchanged."""
    whole = None
    for place in _late_word_ends(text):
        start = place - MARGIN_CHARACTERS
        overlap, joined = encode(text[start:place]), encode(text[start:])
        after = joined[len(overlap) :]
        if after and overlap + after == joined:
            whole = whole or encode(text)
            if whole[-len(after) :] == after:
                return _Cut(whole[: -len(after)], start, overlap)
    return None


def _late_word_ends(text: str) -> Iterator[int]:
    """Last first, with a margin on both sides, and never within the last cut's overlap."""
    stop = len(text) - MARGIN_CHARACTERS
    left_to_try = _CUTS_TRIED
    while left_to_try and stop > MARGIN_CHARACTERS:
        start = max(stop - MARGIN_CHARACTERS, MARGIN_CHARACTERS)
        # Its few different characters show at once that a long run has no word end.
        may_have_one = _WORD_END.search("".join(set(text[start - 1 : stop])) * 2)
        ends = _WORD_END.finditer(text, start, stop) if may_have_one else ()
        places = [end.start() for end in ends][::-1]
        yield from places[:left_to_try]
        left_to_try = max(0, left_to_try - len(places))
        stop = start
