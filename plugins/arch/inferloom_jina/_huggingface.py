"""A Jina folder under GGUF's keys and names."""

import re

from inferloom import Checkpoint, Tensor
from inferloom_layers import translate_activation, translate_encoder

# `a+b` marks a fused matrix, with the rows of `a` first.
_LAYER_NAMES = {
    "attention.self.layer_norm_q": "attn_q_norm",
    "attention.self.layer_norm_k": "attn_k_norm",
    "layer_norm_1": "attn_norm_2",
    "mlp.gated_layers": "ffn_gate+ffn_up",
    "mlp.up_gated_layer": "ffn_up+ffn_gate",
    "mlp.up_layer": "ffn_up",
    "mlp.wo": "ffn_down",
    "mlp.down_layer": "ffn_down",
    "mlp.layernorm": "layer_output_norm",
    "layer_norm_2": "layer_output_norm",
}
_GATES = {"geglu": "gelu_erf", "reglu": "relu"}
_MEAN_POOLING = 1


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    c.choice("emb_pooler", ["mean"], "mean")
    feed_forward = c.choice("feed_forward_type", ["original", *_GATES], "original")
    if feed_forward in _GATES:
        activation = {"inferloom.activation": _GATES[feed_forward]}
    else:
        activation = translate_activation(c, "hidden_act", "gelu")
    settings = {**activation, "pooling_type": _MEAN_POOLING}
    view = translate_encoder(
        checkpoint, "jina-bert-v2", settings=settings, layer_names=_LAYER_NAMES
    )

    # Fused matrices are split, since llama.cpp takes the wrong half of the code variant's.
    changes: dict[str, Tensor | None] = {}
    for name, tensor in view.tensors.items():
        if fused := re.fullmatch(r"(.*)\.(\w+)\+(\w+)\.(\w+)", name):
            block, first, last, suffix = fused.groups()
            rows = tensor.shape[0]
            changes[name] = None
            changes[f"{block}.{first}.{suffix}"] = tensor.slice_rows(0, rows // 2)
            changes[f"{block}.{last}.{suffix}"] = tensor.slice_rows(rows // 2, rows)
    return view.with_tensors(changes)
