"""Seeded random models whose caches differ from LLaMA's, made as those of `tiny_models` are."""

import re

import attrs
import numpy as np

from support.tiny_models import RandomTensors, tiny_llama

_PROJECTIONS = r"\.attn_[qkv]\.weight$"
_FIRST_ATTENTION = r"^blk\.0\.attn_(q|k|v|output)"
_WINDOWED = [True, False, True, False]
_SCAN_HEADS, _SCAN_GROUPS, _SCAN_SIZE = 6, 2, 16
_SCAN_VALUES = _SCAN_HEADS * _SCAN_SIZE
_SCAN_INPUTS = _SCAN_VALUES + 2 * _SCAN_GROUPS * _SCAN_SIZE
_SCAN_SETTINGS = {
    "ssm.conv_kernel": 4,
    "ssm.group_count": _SCAN_GROUPS,
    "ssm.inner_size": _SCAN_VALUES,
    "ssm.state_size": _SCAN_SIZE,
    "ssm.time_step_rank": _SCAN_HEADS,
}


def tiny_gemma4(*, width=64, per_layer=16, feed_forward=96, experts=0, **sizes):
    """Two layers that store and two that share. Full layers take their keys as values."""
    heads, window_size, full_size, layers = 2, 16, 32, len(_WINDOWED)
    settings = {
        "attention.key_length_swa": window_size,
        "attention.value_length_swa": window_size,
        "attention.shared_kv_layers": 2,
        "attention.sliding_window": 7,
        "attention.sliding_window_pattern": _WINDOWED,
        "embedding_length_per_layer_input": per_layer,
        "final_logit_softcapping": 3.0,
        "rope.dimension_count_swa": window_size,
        "rope.freq_base_swa": 100.0,
    }
    sizes |= {"width": width, "layers": layers, "heads": heads, "feed_forward": feed_forward}
    model = tiny_llama(
        architecture="gemma4",
        kv_heads=1,
        head_size=full_size,
        experts=experts,
        tied=True,
        settings=settings,
        **sizes,
    )
    tensors = RandomTensors(1)
    tensors.arrays["rope_freqs.weight"] = np.where(np.arange(full_size // 2) < 4, 1, 1e30)
    rows = model.tensors["token_embd.weight"].row_count
    tensors.linear("per_layer_token_embd", rows, layers * per_layer)
    tensors.linear("per_layer_model_proj", layers * per_layer, width)
    tensors.norm("per_layer_proj_norm", per_layer)
    for layer, is_windowed in enumerate(_WINDOWED):
        block, size = f"blk.{layer}", window_size if is_windowed else full_size
        tensors.linear(f"{block}.attn_q", heads * size, width)
        tensors.add(f"{block}.attn_q_norm.weight", size, mean=0.3, spread=0.1)
        if layer < 2:
            tensors.norm(f"{block}.attn_k_norm", size)
            for name in "kv" if is_windowed else "k":
                tensors.linear(f"{block}.attn_{name}", size, width)
        tensors.linear(f"{block}.attn_output", width, heads * size)
        tensors.linear(f"{block}.inp_gate", per_layer, width)
        tensors.linear(f"{block}.proj", width, per_layer)
        tensors.add(f"{block}.layer_output_scale.weight", 1, mean=0.7, spread=0.1)
        norms = ["post_attention_norm", "post_ffw_norm", "post_norm"]
        if experts:
            norms += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
            tensors.add(f"{block}.ffn_gate_inp.scale", width, mean=width**0.5)
            tensors.add(f"{block}.ffn_down_exps.scale", experts, mean=1.0, spread=0.3)
            _add_dense_block(tensors, block, "", width, feed_forward)
        for name in norms:
            tensors.norm(f"{block}.{name}", width)
    return _replacing(model, _PROJECTIONS, tensors)


def tiny_latent(architecture, *, width=64, heads=2, rank=48, **sizes):
    """A "minicpm3", or a "deepseek2" with four experts and a shared one."""
    plain, rotated, value_size, feed_forward = 32, 8, 32, 32
    has_stacks = architecture == "deepseek2"
    settings = {
        "attention.q_lora_rank": 32,
        "attention.kv_lora_rank": rank,
        "attention.key_length": (rank if has_stacks else plain) + rotated,
        "attention.value_length": rank if has_stacks else value_size,
        "rope.dimension_count": rotated,
    }
    if has_stacks:
        settings |= {
            "attention.key_length_mla": plain + rotated,
            "attention.value_length_mla": value_size,
            "expert_feed_forward_length": feed_forward,
            "expert_shared_count": 1,
        }
    sizes |= {"width": width, "heads": heads, "feed_forward": feed_forward}
    model = tiny_llama(
        architecture=architecture,
        kv_heads=1 if has_stacks else heads,
        experts=4 if has_stacks else 0,
        settings=settings,
        **sizes,
    )
    tensors = RandomTensors(1)
    for block in (f"blk.{layer}" for layer in range(model.config.integer("block_count"))):
        tensors.linear(f"{block}.attn_q_a", 32, width)
        tensors.norm(f"{block}.attn_q_a_norm", 32)
        tensors.linear(f"{block}.attn_q_b", heads * (plain + rotated), 32)
        tensors.linear(f"{block}.attn_kv_a_mqa", rank + rotated, width)
        tensors.norm(f"{block}.attn_kv_a_norm", rank)
        tensors.linear(f"{block}.attn_output", width, heads * value_size)
        if has_stacks:
            tensors.add(f"{block}.attn_k_b.weight", (heads, rank, plain), spread=rank**-0.5)
            tensors.add(f"{block}.attn_v_b.weight", (heads, value_size, rank), spread=rank**-0.5)
            _add_dense_block(tensors, block, "_shexp", width, feed_forward)
        else:
            tensors.linear(f"{block}.attn_kv_b", heads * (plain + value_size), rank)
    return _replacing(model, _PROJECTIONS, tensors)


def tiny_qwen35(architecture="qwen35", *, width=64, heads=2, head_size=32, **sizes):
    """A gated delta net with three value heads to a key head, and then gated attention."""
    settings = {"full_attention_interval": 2, "rope.dimension_count": 8, **_SCAN_SETTINGS}
    sizes |= {"width": width, "heads": heads, "kv_heads": 1, "head_size": head_size}
    model = tiny_llama(architecture=architecture, settings=settings, **sizes)
    tensors = _scan_tensors(width, _SCAN_HEADS)
    tensors.linear("blk.0.attn_qkv", _SCAN_INPUTS, width)
    tensors.linear("blk.0.attn_gate", _SCAN_VALUES, width)
    tensors.linear("blk.0.ssm_alpha", _SCAN_HEADS, width)
    tensors.linear("blk.0.ssm_beta", _SCAN_HEADS, width)
    tensors.norm("blk.0.ssm_norm", _SCAN_SIZE)
    tensors.linear("blk.1.attn_q", 2 * heads * head_size, width)
    for layer in range(2):
        tensors.norm(f"blk.{layer}.post_attention_norm", width)
    unused = dict.fromkeys(f"blk.{layer}.ffn_norm.weight" for layer in range(2))
    return _replacing(model, _FIRST_ATTENTION, tensors).with_tensors(unused)


def tiny_granite_hybrid(*, width=64, **sizes):
    """Mamba-2 with two groups, and then attention."""
    settings = {"attention.head_count_kv": [0, 2], "logit_scale": 2.0, **_SCAN_SETTINGS}
    model = tiny_llama(architecture="granitehybrid", width=width, settings=settings, **sizes)
    tensors = _scan_tensors(width, (_SCAN_HEADS, 1))
    tensors.linear("blk.0.ssm_in", _SCAN_VALUES + _SCAN_INPUTS + _SCAN_HEADS, width)
    tensors.add("blk.0.ssm_conv1d.bias", _SCAN_INPUTS, spread=0.3)
    tensors.add("blk.0.ssm_d", (_SCAN_HEADS, 1))
    tensors.norm("blk.0.ssm_norm", (_SCAN_GROUPS, _SCAN_VALUES // _SCAN_GROUPS))
    return _replacing(model, _FIRST_ATTENTION, tensors)


def tiny_lfm2(architecture="lfm2", *, width=64, **sizes):
    """A short convolution, and then attention."""
    settings = {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3}
    sizes |= {"width": width, "head_size": 16}
    model = tiny_llama(architecture=architecture, settings=settings, **sizes)
    tensors = RandomTensors(1)
    tensors.linear("blk.0.shortconv.in_proj", 3 * width, width)
    tensors.linear("blk.0.shortconv.conv", width, 3)
    tensors.linear("blk.0.shortconv.out_proj", width, width)
    tensors.norm("blk.1.attn_q_norm", 16)
    tensors.norm("blk.1.attn_k_norm", 16)
    tensors.norm("token_embd_norm", width)
    return _replacing(model, _FIRST_ATTENTION, tensors).with_tensors({"output_norm.weight": None})


def _scan_tensors(width, rates_shape):
    tensors = RandomTensors(1)
    tensors.linear("blk.0.ssm_conv1d", _SCAN_INPUTS, 4)
    tensors.add("blk.0.ssm_dt.bias", _SCAN_HEADS)
    tensors.add("blk.0.ssm_a", rates_shape, mean=-0.3, spread=0.05)
    tensors.linear("blk.0.ssm_out", width, _SCAN_VALUES)
    return tensors


def _add_dense_block(tensors, block, suffix, width, size):
    for name, shape in {"gate": (size, width), "up": (size, width), "down": (width, size)}.items():
        tensors.linear(f"{block}.ffn_{name}{suffix}", *shape)


def _replacing(model, pattern, tensors):
    """The tensors whose names match give way to the new ones."""
    kept = {name: t for name, t in model.tensors.items() if not re.search(pattern, name)}
    return attrs.evolve(model, tensors=kept).with_tensors(tensors.checkpoint("", {}).tensors)
