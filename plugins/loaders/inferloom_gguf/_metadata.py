"""The metadata of a GGUF file that holds a checkpoint and its tokenizer."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from inferloom import Checkpoint
from inferloom.registry import Registry
from inferloom.sources import open_tokenizer
from inferloom_gguf._format import ALIGNMENT_KEY, FORMAT_VERSION, FORMAT_VERSION_KEY

_TOKENS = "tokenizer.ggml.tokens"
_TYPES = "tokenizer.ggml.token_type"
_UNUSED_TOKEN_TYPE = 5
_ADDED_TOKEN_TYPES = (3, 4, _UNUSED_TOKEN_TYPE)  # control, user-defined and unused
_PER_TOKEN_PADDING = {"tokenizer.ggml.scores": -1e4, _TYPES: _UNUSED_TOKEN_TYPE}
_QUANTIZATION_VERSION = 2  # of the block layouts, unchanged since GGUF began

_log = logging.getLogger("inferloom.gguf")


def gguf_metadata(checkpoint: Checkpoint, registry: Registry) -> dict[str, Any]:
    source = Path(checkpoint.source)
    metadata = {
        "general.architecture": checkpoint.architecture,
        "general.name": source.absolute().name if checkpoint.folder else source.stem,
        **_tokenizer_keys(checkpoint, registry),
        **checkpoint.sampling,
        **checkpoint.metadata,
        "general.quantization_version": _QUANTIZATION_VERSION,
        FORMAT_VERSION_KEY: FORMAT_VERSION,
    }
    metadata.pop(ALIGNMENT_KEY, None)
    if embedding := checkpoint.tensors.get("token_embd.weight"):
        metadata |= _one_token_per_row(metadata, embedding.row_count, checkpoint)
    return metadata


def _tokenizer_keys(checkpoint: Checkpoint, registry: Registry) -> dict[str, Any]:
    vocabulary = checkpoint.vocabulary
    if vocabulary is None:
        _log.warning(
            "%s has no tokenizer, so the file will take only token ids.", checkpoint.source
        )
        return {"tokenizer.ggml.model": "none"}
    if vocabulary.path is None:
        return dict(vocabulary.metadata)
    return dict(open_tokenizer(vocabulary, registry).gguf_metadata())


def _one_token_per_row(
    metadata: dict[str, Any], row_count: int, checkpoint: Checkpoint
) -> dict[str, Any]:
    """Pad or cut the vocabulary, as llama.cpp requires a token for every row of the embedding."""
    if _TOKENS not in metadata:
        return {f"{checkpoint.architecture}.vocab_size": row_count}
    tokens = metadata[_TOKENS]
    spare = range(len(tokens), row_count)
    if len(tokens) > row_count:
        # Such as Gemma 3's image token. No merge makes one of these, so they can go.
        if _TYPES in metadata and np.isin(metadata[_TYPES][row_count:], _ADDED_TOKEN_TYPES).all():
            lists = (key for key in (_TOKENS, *_PER_TOKEN_PADDING) if key in metadata)
            return {key: metadata[key][:row_count] for key in lists}
        _log.warning(
            "%s has %d tokens but embeddings for only %d, which llama.cpp will refuse.",
            checkpoint.source,
            len(tokens),
            row_count,
        )
    padded = {
        key: np.pad(metadata[key], (0, len(spare)), constant_values=padding)
        for key, padding in _PER_TOKEN_PADDING.items()
        if key in metadata
    }
    return {_TOKENS: [*tokens, *(f"[PAD{token}]" for token in spare)], **padded}
