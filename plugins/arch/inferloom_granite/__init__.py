"""IBM's dense Granite: LLaMA with scales on the embeddings, scores, residuals and logits."""

from functools import partial

from inferloom import Architecture, Checkpoint, Config, Graph, Outputs, Tensor, Weights, hookimpl
from inferloom_layers import decoder, self_attention, translate_decoder

_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_HAS_ROPE = "rope.scaling.finetuned"  # llama.cpp gives the key this meaning for Granite
_GRANITE_4 = "granitemoehybrid"  # also for its models that have neither experts nor Mamba layers
_GRANITE_4_NAMES = {"shared_mlp.input_linear": "ffn_up", "shared_mlp.output_linear": "ffn_down"}


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    # As in llama.cpp, a scale of 0 stands for the usual one.
    mixer = partial(self_attention, rope="adjacent" if c.flag(_HAS_ROPE, True) else None)
    if c.number("attention.scale", 0.0):
        mixer = partial(mixer, scale=c.positive("attention.scale"))
    return decoder(
        g,
        w,
        c,
        mixer=mixer,
        embedding_scale=c.number("embedding_scale", 0.0) or 1.0,
        residual_scale=c.number("residual_scale", 0.0) or 1.0,
        logit_scale=1 / c.positive("logit_scale"),
    )


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    scales = {key: c.positive(name, 1.0) for key, name in _SCALES.items()}
    if c.get("model_type") == _GRANITE_4:
        return _from_granite_4(checkpoint, scales)
    return translate_decoder(checkpoint, "granite", settings=scales)


def _from_granite_4(checkpoint: Checkpoint, scales: dict[str, float]) -> Checkpoint:
    c = checkpoint.config
    if c.integer("num_local_experts", 8, minimum=0):
        raise c.unsupported("num_local_experts", "mixtures of experts are not implemented")
    kinds = c.get("layer_types")
    if not isinstance(kinds, list) or any(k not in ("attention", "full_attention") for k in kinds):
        raise c.unsupported("layer_types", "Mamba layers are not implemented")
    size = c.integer("shared_intermediate_size", 1024)
    has_rope = c.choice("position_embedding_type", {"rope": True, "nope": False, None: False})
    view = translate_decoder(
        checkpoint,
        "granite",
        settings={**scales, "feed_forward_length": size, _HAS_ROPE: has_rope},
        layer_names=_GRANITE_4_NAMES,
    )
    # One matrix holds the gate's rows and then the others, which llama.cpp needs apart.
    halves: dict[str, Tensor] = {}
    for name, tensor in view.tensors.items():
        if name.endswith(".ffn_up.weight"):
            if tensor.shape[0] != 2 * size:
                raise c.wrong("shared_intermediate_size", f"half the {tensor.shape[0]} of {name}")
            halves[name.replace("ffn_up", "ffn_gate")] = tensor.slice_rows(0, size)
            halves[name] = tensor.slice_rows(size, 2 * size)
    return view.with_tensors(halves)


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    return [
        Architecture(
            name="granite",
            model_types=("granite", _GRANITE_4),
            build=build,
            from_huggingface=from_huggingface,
        )
    ]
