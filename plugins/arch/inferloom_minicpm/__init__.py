"""MiniCPM (Hu et al., 2024): LLaMA with scales on the embeddings, the residuals and the logits.

MiniCPM3 has the same scales around latent attention.
"""

import logging
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import attrs

from inferloom import Architecture, Checkpoint, Config, Graph, Outputs, Weights, hookimpl
from inferloom_layers import decoder, latent_attention, translate_decoder, translate_latent_decoder

_log = logging.getLogger("inferloom.minicpm")

# The 2B model's settings, which GGUF files from before the scale keys were all made with.
# They are also MiniCPM3's, whose files from llama.cpp never have those keys.
_EMBEDDING_SCALE = 12.0
_DEPTH_SCALE = 1.4
_BASE_WIDTH = 256
# Folders leave out whatever equals transformers' defaults.
_MINICPM3_DEFAULTS = {
    "dim_model_base": _BASE_WIDTH,
    "kv_lora_rank": 256,
    "q_lora_rank": 768,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "rms_norm_eps": 1e-5,
    "scale_depth": _DEPTH_SCALE,
    "scale_emb": _EMBEDDING_SCALE,
    "tie_word_embeddings": True,
}


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    heads = c.integer("attention.head_count")
    if "embedding_scale" not in c and c.integer("attention.head_count_kv", heads) != heads:
        _log.warning(
            "%s comes from an early converter, which may have put the key rows of grouped heads "
            "in the wrong order. If it writes nonsense, convert the model again.",
            c.source,
        )
    return _scaled_decoder(g, w, c)


def _scaled_decoder(g: Graph, w: Weights, c: Config, **blocks: Any) -> Outputs:
    layers, width = c.integer("block_count"), c.integer("embedding_length")
    return decoder(
        g,
        w,
        c,
        **blocks,
        embedding_scale=c.number("embedding_scale", _EMBEDDING_SCALE),
        residual_scale=c.number("residual_scale", _DEPTH_SCALE / math.sqrt(layers)),
        logit_scale=1 / c.positive("logit_scale", width / _BASE_WIDTH),
    )


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    c.choice("num_experts", [0], 0)
    c.choice("sparse_config", [None], None)
    return translate_decoder(
        checkpoint, "minicpm", defaults={"tie_word_embeddings": True}, settings=_translate_scales(c)
    )


def minicpm3_from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    # A null does not give way to the default: it switches a scale or the queries' latent off.
    checkpoint = attrs.evolve(checkpoint, metadata={**_MINICPM3_DEFAULTS, **checkpoint.metadata})
    c = checkpoint.config
    neutral = {
        "scale_depth": math.sqrt(c.integer("num_hidden_layers")),
        "dim_model_base": c.integer("hidden_size"),
    }
    scales = _translate_scales(c.with_defaults(neutral))
    return translate_latent_decoder(checkpoint, "minicpm3", stacks=False, settings=scales)


def _translate_scales(c: Config) -> dict[str, float]:
    return {
        "embedding_scale": c.number("scale_emb"),
        "residual_scale": c.number("scale_depth") / math.sqrt(c.integer("num_hidden_layers")),
        "logit_scale": c.integer("hidden_size") / c.positive("dim_model_base"),
    }


def _recognizes(class_name: str, config: Mapping[str, Any]) -> bool:
    """Early folders have no `model_type`."""
    return config.get("architectures") == [class_name]


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="minicpm",
            model_types=("minicpm",),
            recognizes=partial(_recognizes, "MiniCPMForCausalLM"),
            build=build,
            from_huggingface=from_huggingface,
        ),
        Architecture(
            name="minicpm3",
            model_types=("minicpm3",),
            recognizes=partial(_recognizes, "MiniCPM3ForCausalLM"),
            build=partial(_scaled_decoder, mixer=partial(latent_attention, rope="halves")),
            from_huggingface=minicpm3_from_huggingface,
        ),
    ]
