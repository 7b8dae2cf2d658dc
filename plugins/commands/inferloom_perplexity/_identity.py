"""What identifies a run in its journal. A run that resumes it must be the same in all of it."""

import contextlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from inferloom import Checkpoint, sources
from inferloom.registry import discover
from inferloom_command_kit import Journal, open_journal
from inferloom_perplexity._protocol import Chunks


def open_weights(source: sources.Source, load_options: Mapping[str, Any]) -> Checkpoint:
    """The model as it is stored, before any `quantize`."""
    return sources.open_checkpoint(
        source,
        discover(load_options.get("plugins", ())),
        revision=load_options.get("revision"),
        overrides=load_options.get("overrides"),
        progress=load_options.get("progress"),
    )


def model_settings(load_options: Mapping[str, Any]) -> dict[str, Any]:
    """Those options of `load` that change a model's answers, in a canonical form."""
    quantize = load_options.get("quantize")
    return {
        "backend": load_options.get("backend", "auto"),
        "quantize": quantize and quantize.upper(),
        "cache_type_k": load_options.get("cache_type_k", "f16").lower(),
        "cache_type_v": load_options.get("cache_type_v", "f16").lower(),
    }


def identity(weights: str, load_options: Mapping[str, Any], chunks: Chunks) -> dict[str, Any]:
    return {
        "model": weights,
        "text": chunks.text.sha256,
        "ids": chunks.text.ids_sha256,
        "settings": chunks.method.settings | model_settings(load_options),
    }


def journal_at(path: Path, run: Mapping[str, Any]) -> contextlib.AbstractContextManager[Journal]:
    """Open the journal of the run that `identity` describes."""
    return open_journal(path, run, format="inferloom-perplexity", nouns={"ids": "tokenizer"})
