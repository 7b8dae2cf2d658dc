"""EmbeddingGemma (Vera et al., 2025): Gemma 3 without its mask, then the mean and two matrices."""

import logging
from collections.abc import Mapping
from typing import Any

import attrs

from inferloom import Checkpoint, Config, Graph, Outputs, Weights
from inferloom_gemma._huggingface import translate_stack
from inferloom_gemma._model import encoder_stack

NAME = "gemma-embedding"

_log = logging.getLogger("inferloom.loading")


def recognizes(config: Mapping[str, Any]) -> bool:
    is_bidirectional = bool(config.get("use_bidirectional_attention"))
    return config.get("model_type") == "gemma3_text" and is_bidirectional


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    if "dense_2" not in w and "inferloom.normalize" not in c:
        _log.warning(
            "%s lacks EmbeddingGemma's dense layers, which llama.cpp's converter leaves out unless "
            "asked. Its vectors are not those of the original model.",
            c.source,
        )
    return encoder_stack(g, w, c, "gemma3")


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    view = translate_stack(checkpoint, "gemma3", NAME)
    return attrs.evolve(view, metadata={**view.metadata, f"{NAME}.attention.causal": False})
