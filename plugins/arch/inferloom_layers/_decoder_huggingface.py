"""A transformers folder laid out like LLaMA's, under GGUF's keys, names and row order."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from inferloom import Checkpoint, Config, Tensor
from inferloom.errors import ModelFileError, PluginError
from inferloom_layers._embedding_huggingface import read_modules, translate_embedding_settings
from inferloom_layers._head_huggingface import translate_head
from inferloom_layers._huggingface import ignore_rules, name_rules, translate_sizes
from inferloom_layers._rope_huggingface import translate_rope

# A model saved without its head lacks the prefix `model.`.
LAYER = r"(?:model\.)?layers\.(\d+)\."
_NAMES = {
    r"(?:model\.)?embed_tokens": "token_embd",
    r"(?:model\.)?norm": "output_norm",
    "lm_head": "output",
    "score": "cls.output",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_ROPE_BUFFERS = r".*\.rotary_emb\.inv_freq"


def translate_decoder(
    checkpoint: Checkpoint,
    architecture: str,
    *,
    defaults: Mapping[str, Any] = {},
    settings: Mapping[str, Any] = {},
    names: Mapping[str, str] = {},
    layer_names: Mapping[str, str] = {},
    ignore: Iterable[str] = (),
    activations: Sequence[str] | None = ("silu", "swish"),
    interleave: bool = True,
    partial_rotary: bool = False,
    window_base: float | None = None,
    own_modules: tuple[str, ...] = (),
) -> Checkpoint:
    """Translate what LLaMA's descendants share. The family's own settings and names win.

    `defaults` stand in for keys that `config.json` lacks. `activations` are the values of
    `hidden_act` that the family implements, or None if it does not read that key. `interleave`
    reorders query and key rows from rope's "halves" pairing to "adjacent", as llama.cpp does for
    LLaMA. The next two are those of `translate_rope`, and `own_modules` that of
    `translate_embedding_settings`.
    """
    c = checkpoint.config.with_defaults(defaults)
    if activations is not None and "hidden_act" in c:
        c.choice("hidden_act", activations)
    heads = c.integer("num_attention_heads")
    head_size = c.integer("head_dim", c.integer("hidden_size") // heads)
    rope_settings, rope_tensors = translate_rope(
        c, head_size, partial_rotary=partial_rotary, window_base=window_base
    )
    # This may refuse, so it comes before any look at the tensors.
    embedding_settings, embedding_tensors = translate_embedding_settings(
        checkpoint, own_modules=own_modules
    )
    if head := translate_head(checkpoint):
        head["inferloom.padding_token"] = c.get("pad_token_id")
    keys = {
        **translate_sizes(c),
        "attention.head_count_kv": c.integer("num_key_value_heads", heads),
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": c.number("rms_norm_eps", 1e-6),
        "attention.causal": None if c.flag("is_causal", True) else False,
        "inferloom.has_head": None if _has_head(checkpoint, c) else False,
        **rope_settings,
        **embedding_settings,
        **head,
        **settings,
    }
    view = checkpoint.translate(
        architecture,
        settings=keys,
        names=name_rules(names, _NAMES, LAYER, {**_LAYER_NAMES, **layer_names}),
        ignore=ignore_rules(ignore, [_ROPE_BUFFERS]),
    ).with_tensors(rope_tensors | embedding_tensors)
    if not interleave:
        return view
    if any(".attn_qkv." in name for name in view.tensors):
        raise PluginError(
            f"The fused attn_qkv of {architecture!r} cannot be interleaved. Pass interleave=False, "
            'and build with rope="halves".'
        )
    rotated = keys["rope.dimension_count"]
    return view.with_tensors(
        {
            name: _interleaved(tensor, head_size, rotated)
            for name, tensor in view.tensors.items()
            if re.search(r"\.attn_[qk](_norm)?\.", name)
        }
    )


def _interleaved(tensor: Tensor, head_size: int, rotated: int) -> Tensor:
    """Put the rows of each rope pair side by side, among the first `rotated` of each head."""
    rows = tensor.shape[0]
    if rows % head_size or rotated % 2:
        raise ModelFileError(
            f"{tensor.name} has {rows} rows, which rope cannot pair in heads of {head_size}."
        )
    order = np.arange(rows).reshape(-1, head_size)
    order[:, :rotated] = order[:, np.arange(rotated).reshape(2, -1).T.ravel()]
    return tensor.take_rows(order.ravel())


def _has_head(checkpoint: Checkpoint, c: Config) -> bool:
    """Tell a tied head from none at all, which GGUF's tensors alone cannot."""
    if "lm_head.weight" in checkpoint.tensors or c.flag("tie_word_embeddings", False):
        return True
    # An embedder may keep its base model's class, but is saved without that class's prefix.
    is_whole = any(name.startswith("model.") for name in checkpoint.tensors)
    if "ForCausalLM" in str(c.get("architectures")) and is_whole and not read_modules(checkpoint):
        raise ModelFileError(
            f"{c.source} lacks the tensor 'lm_head.weight', though 'tie_word_embeddings' is not "
            "true. If the embeddings are also the head, say so in config.json."
        )
    return False
