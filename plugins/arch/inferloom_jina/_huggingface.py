"""A Jina folder under GGUF's keys and names."""

import re

from inferloom import Checkpoint, Tensor
from inferloom_bert import LAYER, translate
from inferloom_settings import ACTIVATION_KEY, activation_name

_NAMES = {
    LAYER + r"attention\.self\.layer_norm_([qk])": r"blk.\1.attn_\2_norm",
    LAYER + "layer_norm_1": r"blk.\1.attn_norm_2",
    LAYER + r"mlp\.gated_layers": r"blk.\1.ffn_gate+ffn_up",
    LAYER + r"mlp\.up_gated_layer": r"blk.\1.ffn_up+ffn_gate",
    LAYER + r"mlp\.up_layer": r"blk.\1.ffn_up",
    LAYER + r"mlp\.(?:wo|down_layer)": r"blk.\1.ffn_down",
    LAYER + r"(?:mlp\.layernorm|layer_norm_2)": r"blk.\1.layer_output_norm",
}
_GATES = {"geglu": "gelu_erf", "reglu": "relu"}
_MEAN_POOLING = 1


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    c.choice("emb_pooler", ["mean"], "mean")
    feed_forward = c.choice("feed_forward_type", ["original", *_GATES], "original")
    settings = {
        ACTIVATION_KEY: _GATES.get(feed_forward) or activation_name(c, "hidden_act", "gelu"),
        "pooling_type": _MEAN_POOLING,
    }
    view = translate(checkpoint, "jina-bert-v2", settings=settings, names=_NAMES)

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
