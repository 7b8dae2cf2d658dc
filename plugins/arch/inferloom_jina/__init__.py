"""Jina-BERT v2 (Günther et al., 2023): BERT with symmetric ALiBi and a gated feed-forward."""

from collections.abc import Mapping
from typing import Any

from inferloom import Architecture, hookimpl
from inferloom_jina._huggingface import from_huggingface
from inferloom_jina._model import build


def _recognizes(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "bert" and config.get("position_embedding_type") == "alibi"


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="jina-bert-v2",
            recognizes=_recognizes,
            build=build,
            from_huggingface=from_huggingface,
        )
    ]
