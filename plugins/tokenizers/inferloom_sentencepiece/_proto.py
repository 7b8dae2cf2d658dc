"""The few fields of SentencePiece's protocol buffer that encoding depends on."""

import struct
from collections.abc import Iterator
from typing import Any

import attrs

from inferloom_tokenizer_kit import TokenType

UNIGRAM, BPE = 1, 2

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_FLOAT = struct.Struct("<f")

# Field numbers: of the model, of a piece, of the trainer's settings and of the normalizer's.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _TYPE = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX, _BYTE_FALLBACK = 3, 24, 35
_PIECE_NAMES = {
    "unk_token": (45, b"<unk>"),
    "bos_token": (46, b"<s>"),
    "eos_token": (47, b"</s>"),
    "pad_token": (48, b"<pad>"),
}
_CHARACTER_MAP, _ADDS_PREFIX, _REMOVES_SPACES = 2, 3, 4


@attrs.frozen(kw_only=True)
class Model:
    pieces: list[str]
    scores: list[float]
    types: list[int]
    algorithm: int = UNIGRAM
    character_map: bytes = b""
    adds_prefix: bool = False
    removes_spaces: bool = False
    space_as_suffix: bool = False
    names: dict[str, str] = attrs.field(factory=dict)


def parse(data: bytes) -> Model:
    """Raises ValueError for anything else than a whole model."""
    pieces, scores, types = [], [], []
    sections: dict[int, dict[int, Any]] = {}
    try:
        for number, value in _fields(data):
            if number == _PIECE:
                piece = dict(_fields(value))
                pieces.append(piece[_TEXT].decode())
                scores.append(_FLOAT.unpack(piece[_SCORE])[0] if _SCORE in piece else 0.0)
                types.append(piece.get(_TYPE, TokenType.NORMAL))
            elif number in (_TRAINER, _NORMALIZER):
                sections[number] = dict(_fields(value))
        trainer, normalizer = sections[_TRAINER], sections[_NORMALIZER]
        return Model(
            pieces=pieces,
            scores=scores,
            types=types,
            algorithm=trainer.get(_ALGORITHM, UNIGRAM),
            character_map=normalizer.get(_CHARACTER_MAP, b""),
            adds_prefix=bool(normalizer.get(_ADDS_PREFIX, True)),
            removes_spaces=bool(normalizer.get(_REMOVES_SPACES, True)),
            space_as_suffix=bool(trainer.get(_SPACE_AS_SUFFIX)),
            names={name: trainer.get(*field).decode() for name, field in _PIECE_NAMES.items()},
        )
    except (LookupError, TypeError, AttributeError, struct.error):
        raise ValueError("a field is missing or of the wrong type") from None


def serialize(model: Model) -> bytes:
    score_tag = _varint(_SCORE << 3 | _FIXED32)
    types = {kind: _number(_TYPE, kind) for kind in set(model.types)}
    parts = [
        _bytes(_PIECE, _bytes(_TEXT, piece.encode()) + score_tag + _FLOAT.pack(score) + types[kind])
        for piece, score, kind in zip(model.pieces, model.scores, model.types, strict=True)
    ]
    trainer = _number(_ALGORITHM, model.algorithm)
    trainer += _number(_BYTE_FALLBACK, TokenType.BYTE in types)
    normalizer = _bytes(_CHARACTER_MAP, model.character_map)
    normalizer += _number(_ADDS_PREFIX, model.adds_prefix)
    normalizer += _number(_REMOVES_SPACES, model.removes_spaces)
    return b"".join([*parts, _bytes(_TRAINER, trainer), _bytes(_NORMALIZER, normalizer)])


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    position = 0
    while position < len(data):
        tag, position = _read_varint(data, position)
        if tag & 7 == _VARINT:
            number, position = _read_varint(data, position)
            yield tag >> 3, number
            continue
        if tag & 7 == _BYTES:
            size, position = _read_varint(data, position)
        else:
            size = {_FIXED32: 4, _FIXED64: 8}[tag & 7]
        if position + size > len(data):
            raise ValueError("it ends in the middle of a field")
        yield tag >> 3, data[position : position + size]
        position += size


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    if data[position] < 0x80:
        return data[position], position + 1
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a number has no end")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _number(field: int, value: int) -> bytes:
    return _varint(field << 3 | _VARINT) + _varint(value)


def _bytes(field: int, value: bytes) -> bytes:
    return _varint(field << 3 | _BYTES) + _varint(len(value)) + value
