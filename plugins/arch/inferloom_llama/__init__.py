"""LLaMA (Touvron et al., 2023), and Mistral, which GGUF stores as LLaMA with a sliding window."""

from inferloom import Architecture, Checkpoint, hookimpl
from inferloom_layers import decoder, translate_decoder, translate_window


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    window = translate_window(c, default=4096) if c.get("model_type") == "mistral" else {}
    return translate_decoder(checkpoint, "llama", settings=window)


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="llama",
            model_types=("llama", "mistral"),
            build=decoder,
            from_huggingface=from_huggingface,
        )
    ]
