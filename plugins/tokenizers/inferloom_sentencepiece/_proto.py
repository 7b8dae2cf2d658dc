"""The fields of SentencePiece's .model file, a protocol buffer, that encoding depends on."""

import functools
from typing import Any

import attrs

from inferloom_tokenizer_kit import TokenType

UNIGRAM, BPE = 1, 2

# The part of sentencepiece_model.proto that we use: label, type, name, number and default.
# `sentencepiece` ships the whole schema, but as generated code that refuses to load on an older
# protobuf than built it (7.36 for sentencepiece 0.2.3), which would clash with other packages.
_SCHEMA: dict[str, list[tuple[str, str, str, int, str | None]]] = {
    "Piece": [
        ("optional", "bytes", "piece", 1, None),
        ("optional", "float", "score", 2, None),
        ("optional", "int32", "type", 3, "1"),
    ],
    "TrainerSpec": [
        ("optional", "int32", "model_type", 3, "1"),
        ("optional", "bool", "treat_whitespace_as_suffix", 24, None),
        ("optional", "bool", "byte_fallback", 35, None),
        ("optional", "bytes", "unk_piece", 45, "<unk>"),
        ("optional", "bytes", "bos_piece", 46, "<s>"),
        ("optional", "bytes", "eos_piece", 47, "</s>"),
        ("optional", "bytes", "pad_piece", 48, "<pad>"),
    ],
    "NormalizerSpec": [
        ("optional", "bytes", "precompiled_charsmap", 2, None),
        ("optional", "bool", "add_dummy_prefix", 3, "true"),
        ("optional", "bool", "remove_extra_whitespaces", 4, "true"),
    ],
    "Model": [
        ("repeated", "Piece", "pieces", 1, None),
        ("optional", "TrainerSpec", "trainer_spec", 2, None),
        ("optional", "NormalizerSpec", "normalizer_spec", 3, None),
    ],
}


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
    """Raises ValueError for anything but a whole model."""
    from google.protobuf.message import DecodeError

    try:
        message = _message_classes()["Model"].FromString(data)
    except DecodeError:
        raise ValueError("it is not a whole protocol buffer") from None
    entries = list(message.pieces)
    # A file that is cut between two pieces still parses, but lacks the settings that follow them.
    has_settings = message.HasField("trainer_spec") and message.HasField("normalizer_spec")
    if not has_settings or not all(entry.HasField("piece") for entry in entries):
        raise ValueError("a field is missing")
    trainer, normalizer = message.trainer_spec, message.normalizer_spec
    return Model(
        pieces=[entry.piece.decode() for entry in entries],
        scores=[entry.score for entry in entries],
        types=[entry.type for entry in entries],
        algorithm=trainer.model_type,
        character_map=normalizer.precompiled_charsmap,
        adds_prefix=normalizer.add_dummy_prefix,
        removes_spaces=normalizer.remove_extra_whitespaces,
        space_as_suffix=trainer.treat_whitespace_as_suffix,
        names={
            f"{role}_token": getattr(trainer, f"{role}_piece").decode()
            for role in ("unk", "bos", "eos", "pad")
        },
    )


def serialize(model: Model) -> bytes:
    message = _message_classes()["Model"](
        trainer_spec={
            "model_type": model.algorithm,
            "byte_fallback": TokenType.BYTE in model.types,
        },
        normalizer_spec={
            "precompiled_charsmap": model.character_map,
            "add_dummy_prefix": model.adds_prefix,
            "remove_extra_whitespaces": model.removes_spaces,
        },
    )
    add = message.pieces.add
    for piece, score, kind in zip(model.pieces, model.scores, model.types, strict=True):
        add(piece=piece.encode(), score=score, type=kind)
    return bytes(message.SerializeToString())


@functools.cache
def _message_classes() -> Any:
    """All are kept, since protobuf 4.22 crashes once a field's class has been collected."""
    from google.protobuf import descriptor_pb2, message_factory

    file = descriptor_pb2.FileDescriptorProto(name="model.proto")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for label, kind, name, number, default in fields:
            message.field.add(
                label=f"LABEL_{label.upper()}",
                type="TYPE_MESSAGE" if kind in _SCHEMA else f"TYPE_{kind.upper()}",
                type_name=f".{kind}" if kind in _SCHEMA else None,
                name=name,
                number=number,
                default_value=default,
            )
    return message_factory.GetMessages([file])
