"""MiniCPM (Hu et al., 2024): LLaMA with scales on the embeddings, the residuals and the logits."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from inferloom import Architecture, Checkpoint, Config, Graph, Outputs, Weights, hookimpl
from inferloom_layers import decoder, translate_decoder

logger = logging.getLogger("inferloom.minicpm")

# The 2B model's settings, which GGUF files from before the scale keys were all made with.
_EMBEDDING_SCALE = 12.0
_DEPTH_SCALE = 1.4
_BASE_WIDTH = 256


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    heads = c.integer("attention.head_count")
    if "embedding_scale" not in c and c.integer("attention.head_count_kv", heads) != heads:
        logger.warning(
            "%s comes from an early converter, which may have put the key rows of grouped heads "
            "in the wrong order. If it writes nonsense, convert the model again.",
            c.source,
        )
    layers, width = c.integer("block_count"), c.integer("embedding_length")
    return decoder(
        g,
        w,
        c,
        embedding_scale=c.number("embedding_scale", _EMBEDDING_SCALE),
        residual_scale=c.number("residual_scale", _DEPTH_SCALE / math.sqrt(layers)),
        logit_scale=1 / c.positive("logit_scale", width / _BASE_WIDTH),
    )


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    c.choice("num_experts", [0], 0)
    c.choice("sparse_config", [None], None)
    scales = {
        "embedding_scale": c.number("scale_emb"),
        "residual_scale": c.number("scale_depth") / math.sqrt(c.integer("num_hidden_layers")),
        "logit_scale": c.integer("hidden_size") / c.positive("dim_model_base"),
    }
    return translate_decoder(
        checkpoint, "minicpm", defaults={"tie_word_embeddings": True}, settings=scales
    )


def _recognizes(config: Mapping[str, Any]) -> bool:
    """Early folders have no `model_type`."""
    return config.get("architectures") == ["MiniCPMForCausalLM"]


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="minicpm",
            model_types=("minicpm",),
            recognizes=_recognizes,
            build=build,
            from_huggingface=from_huggingface,
        )
    ]
