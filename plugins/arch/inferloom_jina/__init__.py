"""Jina-BERT v2 (Günther et al., 2023): BERT with ALiBi and a gated feed-forward. And v3."""

from collections.abc import Mapping
from typing import Any

from inferloom import Architecture, hookimpl
from inferloom_jina import _v3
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
        ),
        Architecture(
            name=_v3.NAME,
            model_types=("jina_embeddings_v3",),
            recognizes=_v3.recognizes,
            build=_v3.build,
            from_huggingface=_v3.from_huggingface,
        ),
    ]
