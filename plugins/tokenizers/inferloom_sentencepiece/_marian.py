"""Marian's tokenizer: a SentencePiece model for each side, and one vocabulary of ids for both."""

import re
from typing import Any

import numpy as np

from inferloom.errors import ModelFileError, UnsupportedModel
from inferloom_files import MAX_TEXT_BYTES, MappedFile
from inferloom_sentencepiece._pieces import SPACE, PieceTokenizer
from inferloom_tokenizer_kit import TokenizerFiles, TokenTable, blaming_file

MODEL = "marian"
SOURCE_FILE = "source.spm"

_NAMES = {"unk_token": "<unk>", "eos_token": "</s>", "pad_token": "<pad>"}
_LANGUAGE = re.compile(r">>.*?<<", re.DOTALL)


class MarianTokenizer(PieceTokenizer):
    adds_leading_space = True

    def __init__(self, table: TokenTable):
        super().__init__(table)
        self._compare_cuts_if(is_unigram=True)
        self._ids, unknown = table.encodable_ids(), table.token_id("unknown")
        if unknown is None:
            raise ModelFileError(f"{table.source} has no unknown token, which Marian needs.")
        self._unknown = unknown
        self._source, self._target = (_processor(table, side) for side in ("source", "target"))

    def encode_plain(self, text: str, *, leading_space: bool) -> list[int]:
        code = _LANGUAGE.match(text) if leading_space else None
        pieces = self._source.encode(text[code.end() if code else 0 :], out_type=str)
        if pieces and not leading_space and not text[0].isspace():
            first = pieces[0].removeprefix(SPACE)
            pieces[:1] = [first] if first in self._ids else first
        return self._numbered([code[0], *pieces] if code else pieces)

    def encode_target(self, text: str) -> list[int]:
        return self._numbered(self._target.encode(text, out_type=str))

    def _numbered(self, pieces: list[str]) -> list[int]:
        if lacking := [piece for piece in pieces if piece not in self._ids]:
            self.warn_unencodable(lacking[0], dropped=False)
        return [self._ids.get(piece, self._unknown) for piece in pieces]


def from_files(files: TokenizerFiles) -> MarianTokenizer:
    if files.settings.get("separate_vocabs"):
        raise UnsupportedModel(f"{files.source} has separate_vocabs, which is not supported.")
    keys: dict[str, Any] = {"model": MODEL, "add_eos_token": True, "language_place": "target"}
    for side in ("source", "target"):
        file = MappedFile(files.path.with_name(f"{side}.spm"))
        keys[f"{side}_model"] = np.frombuffer(file.stream.read(MAX_TEXT_BYTES), np.uint8)
    return MarianTokenizer(files.make_table(files.read_json("vocab.json"), keys=keys, names=_NAMES))


def _processor(table: TokenTable, side: str) -> Any:
    from sentencepiece import SentencePieceProcessor

    stored = table.config.get(f"{side}_model")
    if not isinstance(stored, np.ndarray) or stored.dtype != np.uint8:
        raise table.invalid(f"{side}_model", "an array of bytes")
    with blaming_file(table.source):
        return SentencePieceProcessor(model_proto=stored.tobytes())
