"""Qwen2 and Qwen3: LLaMA with biases on q, k and v (Qwen2) or norms on each head (Qwen3)."""

from functools import partial

from inferloom import Architecture, Checkpoint, Config, Graph, Outputs, Weights, hookimpl
from inferloom_layers import decoder, self_attention, translate_decoder, translate_window


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    # GGUF keeps Qwen's query and key rows in transformers' order.
    return decoder(g, w, c, mixer=partial(self_attention, rope="halves"))


def from_huggingface(checkpoint: Checkpoint, architecture: str) -> Checkpoint:
    c = checkpoint.config
    window = {}
    if c.flag("use_sliding_window", False):
        first_layer = c.integer("max_window_layers", 28, minimum=0)
        window = translate_window(c, default=4096, first_layer=first_layer)
    return translate_decoder(checkpoint, architecture, settings=window, interleave=False)


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name=name,
            model_types=(name,),
            build=build,
            from_huggingface=partial(from_huggingface, architecture=name),
        )
        for name in ("qwen2", "qwen3")
    ]
