"""A library for plugins that read and write files. It registers nothing."""

from inferloom_files._files import (
    MAX_LINE_CHARACTERS,
    MAX_TEXT_BYTES,
    TextReader,
    lock,
    open_text,
    read_json,
    read_json_object,
    read_text,
    text_reader,
    write_whole,
)
from inferloom_files._mapping import MappedFile, existing_path, part_names

__all__ = [
    "MAX_LINE_CHARACTERS",
    "MAX_TEXT_BYTES",
    "MappedFile",
    "TextReader",
    "existing_path",
    "lock",
    "open_text",
    "part_names",
    "read_json",
    "read_json_object",
    "read_text",
    "text_reader",
    "write_whole",
]
