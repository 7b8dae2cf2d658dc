"""Encoding by the `sentencepiece` library, for GGUF metadata and .model files."""

import re
from typing import Any

import numpy as np

from inferloom.errors import UnsupportedModel
from inferloom.tokenizer import Marker
from inferloom_sentencepiece import _proto
from inferloom_sentencepiece._pieces import BYTE_PIECES, SPACE, PieceTokenizer
from inferloom_tokenizer_kit import TokenTable, TokenType, blaming_file

_UNUSABLE = re.compile(r"[\0\ud800-\udfff]")


class SentencePieceTokenizer(PieceTokenizer):
    """With `splits_at_added_tokens`, text after one gets a leading space, as in llama.cpp."""

    def __init__(self, table: TokenTable, *, splits_at_added_tokens: bool):
        super().__init__(table)
        self._splits_at_added_tokens = splits_at_added_tokens
        self.adds_leading_space = table.flag("add_space_prefix")
        self._compare_cuts_if(table.config.get("model") != "llama")
        self._unknown = _find_unknown(table)
        self._encoder = _processor(table, _encoding_model(table, self._unknown))
        # The library's leading space cannot be switched off per call. So one processor normalizes,
        # we take the space off where it is not wanted, and another encodes.
        self._normalizer = _processor(table, _normalizing_model(table))
        self._keeps_spaces = not table.flag("remove_extra_whitespaces")

    def list_markers(self) -> list[Marker]:
        return [m for m in super().list_markers() if m.control or self._splits_at_added_tokens]

    def encode_plain(self, text: str, *, leading_space: bool) -> list[int]:
        normalized = self._normalizer.normalize(text)
        if (
            self.adds_leading_space
            and not leading_space
            and (self._keeps_spaces or text[0].strip())
        ):
            normalized = normalized.removeprefix(SPACE)
        ids: list[int] = self._encoder.encode(normalized)
        if self._unknown in ids:
            is_token = self._unknown < len(self)
            surfaces = self._encoder.encode(normalized, out_type=str)
            self.warn_unencodable(surfaces[ids.index(self._unknown)], dropped=not is_token)
            return ids if is_token else [token for token in ids if token != self._unknown]
        return ids

    def gguf_metadata(self) -> dict[str, Any]:
        normalizes = "precompiled_charsmap" in self.table.config or not self._keeps_spaces
        if self.table.config.get("model") == "llama" and normalizes:
            raise UnsupportedModel(
                f"{self.table.source} normalizes text before BPE, which GGUF's readers do not, "
                "so the file would tokenize differently."
            )
        return super().gguf_metadata()


def _character_map(table: TokenTable) -> bytes:
    stored = table.config.get("precompiled_charsmap", b"")
    if isinstance(stored, bytes):
        return stored
    values = np.asarray(stored)
    if values.ndim != 1 or (values.size and values.dtype.kind not in "iu"):
        raise table.invalid("precompiled_charsmap", "an array of bytes")
    return values.astype(np.uint8).tobytes()


def _find_unknown(table: TokenTable) -> int:
    """The library needs one, so a vocabulary that has none gets the id past its end."""
    stated = table.token_id("unknown")
    return next(
        iter(table.of_type(TokenType.UNKNOWN)), len(table.tokens) if stated is None else stated
    )


def _encoding_model(table: TokenTable, unknown: int) -> _proto.Model:
    pieces, types = [*table.tokens, ""], [*table.types.tolist(), TokenType.CONTROL]
    has_all_bytes = types.count(TokenType.BYTE) == len(BYTE_PIECES)
    encodable_ids = table.encodable_ids()
    for token, piece in enumerate(pieces):
        unusable = not piece or _UNUSABLE.search(piece) or encodable_ids.get(piece) != token
        if unusable or token == unknown or (types[token] == TokenType.BYTE and not has_all_bytes):
            # Hide it under a unique name with a space, which no normalized text holds.
            pieces[token] = f" {token}"
            types[token] = TokenType.UNKNOWN if token == unknown else TokenType.CONTROL
        elif types[token] not in (TokenType.ADDED, TokenType.BYTE):
            types[token] = TokenType.NORMAL
    return _proto.Model(
        pieces=pieces,
        scores=[*table.numbers("scores", 0.0).astype(np.float32).tolist(), 0.0],
        types=types,
        algorithm=_proto.BPE if table.config.get("model") == "llama" else _proto.UNIGRAM,
    )


def _normalizing_model(table: TokenTable) -> _proto.Model:
    return _proto.Model(
        pieces=["<unk>", SPACE],
        scores=[0.0, 0.0],
        types=[TokenType.UNKNOWN, TokenType.NORMAL],
        character_map=_character_map(table),
        adds_prefix=table.flag("add_space_prefix"),
        removes_spaces=table.flag("remove_extra_whitespaces"),
    )


def _processor(table: TokenTable, model: _proto.Model) -> Any:
    from sentencepiece import SentencePieceProcessor

    with blaming_file(table.source):
        return SentencePieceProcessor(model_proto=_proto.serialize(model))
