"""LLaMA (Touvron et al., 2023), which in GGUF is also Mistral, with a window, and Mixtral."""

from functools import partial

from inferloom import Architecture, Checkpoint, hookimpl
from inferloom_layers import (
    decoder,
    expert_feed_forward,
    translate_decoder,
    translate_expert_decoder,
    translate_window,
)

_MIXTRAL_DEFAULTS = {
    "num_key_value_heads": 8,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    if c.get("model_type") == "mixtral":
        return translate_expert_decoder(
            checkpoint, "llama", defaults=_MIXTRAL_DEFAULTS, settings=translate_window(c)
        )
    window = translate_window(c, default=4096) if c.get("model_type") == "mistral" else {}
    return translate_decoder(checkpoint, "llama", settings=window)


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="llama",
            model_types=("llama", "mistral", "mixtral"),
            build=partial(decoder, feed_forward=expert_feed_forward),
            from_huggingface=from_huggingface,
        )
    ]
