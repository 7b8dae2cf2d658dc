"""SmolLM3 (Bakouch et al., 2025): LLaMA with rope left out of every fourth layer."""

from functools import partial

import numpy as np

from inferloom import Architecture, Checkpoint, Config, Graph, Value, hookimpl
from inferloom_layers import Layer, decoder, self_attention, translate_decoder, translate_window

_PATTERN_KEY = "attention.rope_pattern"
_PERIOD = 4
_MAX_LAYERS = 1 << 16  # so that a damaged layer count cannot make a huge list
_DEFAULTS = {"rope_theta": 2e6, "tie_word_embeddings": True, "num_key_value_heads": 4}


def mixer(g: Graph, x: Value, layer: Layer) -> Value:
    c = layer.config
    if _PATTERN_KEY in c:
        has_rope = _flags(c, _PATTERN_KEY, c.integer("block_count"))[layer.index]
    else:
        has_rope = (layer.index + 1) % _PERIOD != 0
    return self_attention(g, x, layer, rope="adjacent" if has_rope else None)


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    layers = min(c.integer("num_hidden_layers"), _MAX_LAYERS)
    if "no_rope_layers" in c:  # where, despite the name, 1 marks a layer that has rope
        pattern = _flags(c, "no_rope_layers", layers)
    else:
        period = c.integer("no_rope_layer_interval", _PERIOD)
        pattern = [(index + 1) % period != 0 for index in range(layers)]
    uses_window = c.flag("use_sliding_window", False)
    kinds = [
        "full_attention" if rope or not uses_window else "sliding_attention" for rope in pattern
    ]
    settings = {
        _PATTERN_KEY: np.array(pattern),
        **translate_window(c.with_defaults({"layer_types": kinds})),
    }
    return translate_decoder(checkpoint, "smollm3", defaults=_DEFAULTS, settings=settings)


def _flags(c: Config, key: str, layers: int) -> list[bool]:
    flags = c.numbers(key)
    if len(flags) < layers or not set(flags) <= {0, 1}:
        raise c.wrong(key, "a 0 or a 1 for each layer")
    return [bool(flag) for flag in flags[:layers]]


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="smollm3",
            model_types=("smollm3",),
            build=partial(decoder, mixer=mixer),
            from_huggingface=from_huggingface,
        )
    ]
