"""Tiny random mixtures of experts that transformers makes."""

import numpy as np

from support import assets, references
from support.gguf_files import tokenizer_file
from support.references import BYTE_IDS, edit_json, edit_weights
from support.tiny_models import BYTE_VOCABULARY_SIZE

PLUGIN = assets.ROOT / "tests" / "support" / "more_mixtures.py"

GEOMETRY = {
    "vocab_size": BYTE_VOCABULARY_SIZE,
    "hidden_size": 72,
    "intermediate_size": 38,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "max_position_embeddings": 512,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
GRANITE = GEOMETRY | {
    "num_local_experts": 7,
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.4,
    "logits_scaling": 0.7,
}
GRANITE_4 = GRANITE | {
    "shared_intermediate_size": 22,
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "mamba_n_heads": 6,
}
MIXTRAL = GEOMETRY | {"num_local_experts": 5}
QWEN = GEOMETRY | {"num_experts": 11, "moe_intermediate_size": 26, "head_dim": 20}
VL_ROPE = {"rope_type": "default", "rope_theta": 500.0, "mrope_interleaved": True}
VL_TOWER = {"hidden_size": 16, "intermediate_size": 8, "depth": 1, "num_heads": 2, "patch_size": 2}
QWEN_VL = {
    "text_config": QWEN | {"rope_parameters": VL_ROPE | {"mrope_section": [4, 3, 3]}},
    "vision_config": VL_TOWER | {"deepstack_visual_indexes": [0], "out_hidden_size": 72},
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
# As in the real models, the experts' down matrices are square.
GPT_OSS = GEOMETRY | {
    "hidden_size": 96,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_local_experts": 5,
    "head_dim": 20,
    "sliding_window": 9,
    "rope_parameters": YARN | {"truncate": False},
}
GLM = GEOMETRY | {
    "num_hidden_layers": 3,
    "head_dim": 20,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 26,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.7,
    "num_nextn_predict_layers": 0,
}
QWEN_2 = GEOMETRY | {
    "num_experts": 6,
    "moe_intermediate_size": 26,
    "shared_expert_intermediate_size": 22,
}

# llama.cpp has these as they are in transformers.
IN_LLAMA_CPP = {
    "granite": ("GraniteMoeForCausalLM", GRANITE | {"tie_word_embeddings": True}),
    "granite shared": ("GraniteMoeSharedForCausalLM", GRANITE | {"shared_intermediate_size": 22}),
    "granite 4": ("GraniteMoeHybridForCausalLM", GRANITE_4),
    "mixtral": ("MixtralForCausalLM", MIXTRAL),
    "qwen3": ("Qwen3MoeForCausalLM", QWEN | {"norm_topk_prob": True}),
    "qwen3vl": ("Qwen3VLMoeForConditionalGeneration", QWEN_VL),
    "gpt-oss rounded": (
        "GptOssForCausalLM",
        GPT_OSS | {"rope_parameters": YARN | {"truncate": True}},
    ),
    "glm": ("Glm4MoeForCausalLM", GLM),
    "qwen2": ("Qwen2MoeForCausalLM", QWEN_2),
}
# Its converter keeps all that matters of these, but it would run them otherwise.
CONVERTED_BY_LLAMA_CPP = {
    "gpt-oss": ("GptOssForCausalLM", GPT_OSS),
    "gpt-oss mxfp4": ("GptOssForCausalLM", GPT_OSS),
}
BEYOND_LLAMA_CPP = {
    "granite 4 without rope": (
        "GraniteMoeHybridForCausalLM",
        GRANITE_4 | {"position_embedding_type": "nope"},
    ),
    "mixtral window": ("MixtralForCausalLM", MIXTRAL | {"sliding_window": 9}),
    "qwen3 uneven": (
        "Qwen3MoeForCausalLM",
        QWEN
        | {"num_hidden_layers": 3, "mlp_only_layers": [1]}
        | {"use_sliding_window": True, "sliding_window": 9},
    ),
}
VARIANTS = IN_LLAMA_CPP | CONVERTED_BY_LLAMA_CPP | BEYOND_LLAMA_CPP


def save(variant, folder):
    """Save a variant with a tokenizer, and return transformers' logits for `BYTE_IDS`."""
    class_name, settings = VARIANTS[variant]
    model = references.random_model(class_name, folder, **settings)
    rng = np.random.default_rng(0)
    for name, values in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):  # a buffer, which starts as zeros
            values.numpy()[:] = rng.normal(0, 0.3, values.shape)
        elif variant.startswith("gpt-oss") and name.endswith("gate_up_proj"):
            values *= 4  # so that the clamps matter
        elif variant.startswith("gpt-oss") and name.endswith("down_proj"):
            values *= 0.05
    model.save_pretrained(folder)
    if variant == "qwen3vl":  # as published
        edit_weights(folder, transpose_stacks)
    if variant == "gpt-oss mxfp4":
        _store_experts_as_mxfp4(folder, rng)
        model = _dequantized(folder)
    (folder / "tokenizer.json").write_bytes(tokenizer_file())
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    if "layer_types" in settings:  # as the published folders spell them
        edit_json(folder / "config.json", layer_types=settings["layer_types"])
    return references.forward(model, BYTE_IDS)


def transpose_stacks(arrays):
    stacks = {name: array for name, array in arrays.items() if array.ndim == 3}
    assert stacks
    arrays.update({name: stack.swapaxes(1, 2) for name, stack in stacks.items()})


def _store_experts_as_mxfp4(folder, rng):
    def edit(arrays):
        for name in [name for name in arrays if name.endswith("_proj")]:
            experts, columns, rows = arrays.pop(name).shape
            shape, lowest = (experts, rows, columns // 32), 123 if "gate_up" in name else 117
            arrays[f"{name}_blocks"] = rng.integers(256, size=(*shape, 16), dtype=np.uint8)
            arrays[f"{name}_scales"] = rng.integers(lowest, lowest + 3, shape, np.uint8)

    edit_weights(folder, edit)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})


def _dequantized(folder):
    import torch
    import transformers

    unpack = transformers.Mxfp4Config(dequantize=True)
    model = transformers.GptOssForCausalLM.from_pretrained(
        folder, dtype=torch.float32, quantization_config=unpack
    )
    return model.float().eval()  # it unpacks to BF16, which holds these values exactly
