"""IBM's Granite: LLaMA or Mixtral with scales on the embeddings, scores, residuals and logits."""

from functools import partial
from typing import Any

from inferloom import Architecture, Checkpoint, Config, Graph, Outputs, Tensor, Weights, hookimpl
from inferloom_layers import (
    decoder,
    expert_feed_forward,
    self_attention,
    translate_decoder,
    translate_expert_decoder,
)

_SCALES = {
    "embedding_scale": "embedding_multiplier",
    "attention.scale": "attention_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_HAS_ROPE = "rope.scaling.finetuned"  # llama.cpp gives the key this meaning for Granite
_GRANITE_4 = "granitemoehybrid"  # also for its models that have neither experts nor Mamba layers
_MIXTURES = ("granitemoe", "granitemoeshared")
_DEFAULTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
_SHARED_SIZE = "shared_intermediate_size"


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
        feed_forward=expert_feed_forward,
        embedding_scale=c.number("embedding_scale", 0.0) or 1.0,
        residual_scale=c.number("residual_scale", 0.0) or 1.0,
        logit_scale=1 / c.positive("logit_scale"),
    )


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    settings: dict[str, Any] = {key: c.positive(name, 1.0) for key, name in _SCALES.items()}
    has_experts = c.get("model_type") in _MIXTURES
    if c.get("model_type") == _GRANITE_4:
        settings[_HAS_ROPE] = _granite_4_has_rope(c)
        has_experts = c.integer("num_local_experts", 8, minimum=0) > 0
        if not has_experts:
            settings["feed_forward_length"] = c.integer(_SHARED_SIZE, 1024)

    # Without experts to stand beside, Granite 4's shared expert is the plain feed-forward.
    suffix = "_shexp" if has_experts else ""
    names = {
        "shared_mlp.input_linear": f"ffn_gate_up{suffix}",
        "shared_mlp.output_linear": f"ffn_down{suffix}",
    }
    if has_experts:
        view = translate_expert_decoder(
            checkpoint, "granitemoe", defaults=_DEFAULTS, settings=settings, layer_names=names
        )
    else:
        view = translate_decoder(checkpoint, "granite", settings=settings, layer_names=names)
    return view.with_tensors(_split_shared_experts(view, c))


def _granite_4_has_rope(c: Config) -> bool:
    kinds = c.get("layer_types")
    if not isinstance(kinds, list) or any(k not in ("attention", "full_attention") for k in kinds):
        raise c.unsupported("layer_types", "Mamba layers are not implemented")
    return c.choice("position_embedding_type", {"rope": True, "nope": False, None: False})


def _split_shared_experts(view: Checkpoint, c: Config) -> dict[str, Tensor | None]:
    """One matrix holds the gate's rows and then the others, which llama.cpp needs apart."""
    changes: dict[str, Tensor | None] = {}
    for name, tensor in view.tensors.items():
        if ".ffn_gate_up" in name:
            size = c.integer(_SHARED_SIZE, 1024)
            if tensor.shape[0] != 2 * size:
                raise c.wrong(_SHARED_SIZE, f"half the {tensor.shape[0]} of {name}")
            changes[name] = None
            changes[name.replace("gate_up", "gate")] = tensor.slice_rows(0, size)
            changes[name.replace("gate_up", "up")] = tensor.slice_rows(size, 2 * size)
    return changes


@hookimpl
def inferloom_architectures() -> list[Architecture]:
    model_types = {"granite": ("granite", _GRANITE_4), "granitemoe": _MIXTURES}
    return [
        Architecture(name=name, model_types=types, build=build, from_huggingface=from_huggingface)
        for name, types in model_types.items()
    ]
