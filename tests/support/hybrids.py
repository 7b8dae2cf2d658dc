"""Tiny random models with recurrent layers, which transformers makes."""

import numpy as np

from support import references
from support.gguf_files import tokenizer_file
from support.mixtures import VL_TOWER
from support.references import BYTE_IDS, edit_json, edit_weights

# Longer than the 64 tokens that transformers scans at a time, and no multiple of them.
LONG_IDS = [*BYTE_IDS, *np.random.default_rng(0).integers(256, size=75).tolist()]

GEOMETRY = {
    "vocab_size": 264,  # llama.cpp's converter rounds Granite's up to a multiple of 8
    "hidden_size": 72,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
DENSE = {"intermediate_size": 38}
EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 26}

QWEN_ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
# With three value heads to each of two key heads, tiling them is not its own inverse.
QWEN = GEOMETRY | {
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": QWEN_ROPE,
}
QWEN35 = QWEN | {"rope_parameters": QWEN_ROPE | {"mrope_section": [2, 1, 1]}}
QWEN_EXPERTS = EXPERTS | {"shared_expert_intermediate_size": 22}
TOWER = {"vision_config": VL_TOWER | {"out_hidden_size": 72}}

LFM2 = GEOMETRY | {
    "layer_types": ["conv", "full_attention", "conv"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "norm_eps": 0.01,
}
LFM2_DENSE = LFM2 | {"intermediate_size": 50, "block_multiple_of": 12}
LFM2_MOE = LFM2 | DENSE | EXPERTS | {"num_dense_layers": 1}

GRANITE = GEOMETRY | DENSE
GRANITE |= {
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "mamba_n_heads": 6,
    "mamba_d_state": 16,
    "mamba_chunk_size": 64,
    "shared_intermediate_size": 38,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.7,
}
GRANITE_EXPERTS = {"num_local_experts": 7, "num_experts_per_tok": 3, "shared_intermediate_size": 22}

# llama.cpp has these as they are in transformers.
IN_LLAMA_CPP = {
    "qwen3.5": (
        "Qwen3_5ForConditionalGeneration",
        TOWER | {"text_config": QWEN35 | DENSE, "tie_word_embeddings": True},
    ),
    "qwen3.5 moe": (
        "Qwen3_5MoeForConditionalGeneration",
        TOWER | {"text_config": QWEN35 | QWEN_EXPERTS},
    ),
    "qwen3-next": ("Qwen3NextForCausalLM", QWEN | DENSE | QWEN_EXPERTS),
    "lfm2": ("Lfm2ForCausalLM", LFM2_DENSE),
    "lfm2 moe": ("Lfm2MoeForCausalLM", LFM2_MOE),
    "granite": ("GraniteMoeHybridForCausalLM", GRANITE | {"tie_word_embeddings": True}),
    "granite moe": (
        "GraniteMoeHybridForCausalLM",
        GRANITE | GRANITE_EXPERTS | {"mamba_n_groups": 2},
    ),
}
BEYOND_LLAMA_CPP = {
    "qwen3.5 odd": (
        "Qwen3_5ForCausalLM",
        QWEN35
        | DENSE
        | {"linear_value_head_dim": 10, "linear_conv_kernel_dim": 3}
        | {"attention_bias": True, "rms_norm_eps": 0.01},
    ),
    "qwen3-next odd": (
        "Qwen3NextForCausalLM",
        QWEN
        | DENSE
        | QWEN_EXPERTS
        | {"linear_value_head_dim": 10, "mlp_only_layers": [1], "norm_topk_prob": False},
    ),
    "lfm2 moe odd": (
        "Lfm2MoeForCausalLM",
        LFM2_MOE
        | {"conv_bias": True, "conv_L_cache": 5, "tie_word_embeddings": False}
        | {"use_expert_bias": False, "norm_topk_prob": False, "routed_scaling_factor": 1.7},
    ),
    "granite odd": (
        "GraniteMoeHybridForCausalLM",
        GRANITE
        | {"position_embedding_type": "rope", "mamba_proj_bias": True, "mamba_conv_bias": False}
        | {"mamba_expand": 1, "mamba_d_conv": 2},
    ),
}
VARIANTS = IN_LLAMA_CPP | BEYOND_LLAMA_CPP
# Rows of 256 values suit the K-quants.
WIDTH = {"hidden_size": 256, "num_attention_heads": 8}
WIDE = {
    "wide qwen3.5": ("Qwen3_5MoeForCausalLM", QWEN35 | QWEN_EXPERTS | WIDTH),
    "wide qwen3-next": ("Qwen3NextForCausalLM", QWEN | DENSE | QWEN_EXPERTS | WIDTH),
    "wide lfm2": ("Lfm2ForCausalLM", LFM2_DENSE | WIDTH | {"tie_word_embeddings": False}),
    "wide granite": ("GraniteMoeHybridForCausalLM", GRANITE | WIDTH | {"mamba_n_heads": 8}),
}


def save(variant, folder):
    """Save a variant with a tokenizer, and return transformers' logits for `LONG_IDS`."""
    class_name, settings = (VARIANTS | WIDE)[variant]
    model = references.random_model(class_name, folder, **settings)
    rng = np.random.default_rng(0)
    for name, values in model.state_dict().items():
        if name.endswith("expert_bias"):  # a buffer, which starts as zeros
            values.numpy()[:] = rng.normal(0, 0.3, values.shape)
        elif name.endswith("A_log"):  # so that some heads remember the whole prompt
            values.numpy()[:] = rng.permutation(np.linspace(-6, 0, len(values)))
        elif name.endswith(("conv1d.weight", "conv.conv.weight")):
            values *= 0.4
    model.save_pretrained(folder)
    if "qwen" in variant:
        edit_weights(folder, _add_draft_block)
    (folder / "tokenizer.json").write_bytes(tokenizer_file())
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    if "layer_types" in settings:  # as the published folders spell them
        edit_json(folder / "config.json", layer_types=settings["layer_types"])
    return references.forward(model, LONG_IDS)


def _add_draft_block(arrays):
    """The published folders have one, which transformers does not make."""
    for name, array in list(arrays.items()):
        if ".layers.1." in name:
            arrays["mtp.layers.0." + name.partition(".layers.1.")[2]] = array
    width, rng = len(arrays["mtp.layers.0.input_layernorm.weight"]), np.random.default_rng(1)
    for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
        arrays[f"mtp.{name}.weight"] = 0.3 * rng.standard_normal(width, np.float32)
    arrays["mtp.fc.weight"] = 0.1 * rng.standard_normal((width, 2 * width), np.float32)
