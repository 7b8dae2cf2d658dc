"""A library for plugins that read and write files. It registers nothing."""

from inferloom_files._json import read_json, read_json_object
from inferloom_files._mapped_file import MappedFile
from inferloom_files._paths import existing_path, part_names
from inferloom_files._text import (
    MAX_LINE_CHARACTERS,
    MAX_TEXT_BYTES,
    TextReader,
    open_text,
    read_text,
    string_reader,
    text_reader,
)
from inferloom_files._writing import write_whole

__all__ = [
    "MAX_LINE_CHARACTERS",
    "MAX_TEXT_BYTES",
    "MappedFile",
    "TextReader",
    "existing_path",
    "open_text",
    "part_names",
    "read_json",
    "read_json_object",
    "read_text",
    "string_reader",
    "text_reader",
    "write_whole",
]
