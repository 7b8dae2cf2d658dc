"""A grammar as llama-cpp-python passes it around. It is compiled when a model uses it."""

import os
from typing import Self

import attrs

from inferloom_files import read_text


@attrs.frozen
class LlamaGrammar:
    _option: str
    _source: str

    @classmethod
    def from_string(cls, grammar: str, verbose: bool = True) -> Self:
        return cls("grammar", grammar)

    @classmethod
    def from_file(cls, file: str | os.PathLike[str], verbose: bool = True) -> Self:
        return cls("grammar", read_text(os.fspath(file)))

    @classmethod
    def from_json_schema(cls, json_schema: str, verbose: bool = True) -> Self:
        return cls("json_schema", json_schema)
