"""Tiny random models with latent attention that transformers makes."""

import functools

import numpy as np

from support import references
from support.gguf_files import tokenizer_file
from support.references import BYTE_IDS, edit_json, edit_weights
from support.tiny_models import BYTE_VOCABULARY_SIZE

GLM_TOKENS = ["[gMASK]", "<|user|>", "<|endoftext|>", "<|observation|>"]  # its converter asks
GEOMETRY = {
    "vocab_size": BYTE_VOCABULARY_SIZE + len(GLM_TOKENS),
    "hidden_size": 70,
    "intermediate_size": 38,
    "num_hidden_layers": 2,
    "num_attention_heads": 5,
    "num_key_value_heads": 5,
    "q_lora_rank": 22,
    "kv_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 14,
    "max_position_embeddings": 512,
    "bos_token_id": None,
    "eos_token_id": None,
}
MIXTURE = GEOMETRY | {
    "v_head_dim": 10,
    "moe_intermediate_size": 26,
    "n_routed_experts": 12,
    "n_shared_experts": 2,
    "num_experts_per_tok": 3,
    "routed_scaling_factor": 1.7,
}
GROUPS = {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 500.0,
    "factor": 8.0,
    "original_max_position_embeddings": 64,
}
LONG_ROPE = {
    "rope_type": "longrope",
    "original_max_position_embeddings": 512,
    "short_factor": [1.1, 1.7, 2.9, 7.0],
    "long_factor": [1.5, 3.0, 9.0, 20.0],
}


def yarn(mscale, mscale_all_dim):
    return {"rope_parameters": YARN | {"mscale": mscale, "mscale_all_dim": mscale_all_dim}}


IN_LLAMA_CPP = {
    "v2 lite": ("DeepseekV2ForCausalLM", MIXTURE | yarn(0.707, 0.707) | {"q_lora_rank": None}),
    "v3": (
        "DeepseekV3ForCausalLM",
        MIXTURE | GROUPS | yarn(1.0, 1.0) | {"scoring_func": "sigmoid"},
    ),
    "glm": (
        "Glm4MoeLiteForCausalLM",
        MIXTURE | {"num_nextn_predict_layers": 1, "first_k_dense_replace": 1},
    ),
    "minicpm3": ("MiniCPM3ForCausalLM", GEOMETRY | {"rope_parameters": LONG_ROPE}),
}
BEYOND_LLAMA_CPP = {
    "v2 with groups and two magnitudes": (
        "DeepseekV2ForCausalLM",
        MIXTURE | GROUPS | yarn(1.3, 0.6) | {"topk_method": "group_limited_greedy"},
    ),
    "minicpm3 with other scales": (
        "MiniCPM3ForCausalLM",
        GEOMETRY
        | {"scale_emb": 2, "scale_depth": None, "dim_model_base": 50}
        | {"v_head_dim": 6, "attention_bias": True, "rms_norm_eps": 0.01},
    ),
}
VARIANTS = IN_LLAMA_CPP | BEYOND_LLAMA_CPP


def save(variant, folder):
    """Save a variant with a tokenizer, and return transformers' logits for `BYTE_IDS`."""
    from tokenizers import Tokenizer

    class_name, settings = VARIANTS[variant]
    model = references.random_model(class_name, folder, **settings)
    rng = np.random.default_rng(0)
    for name, values in model.state_dict().items():
        if name.endswith("e_score_correction_bias"):  # a buffer, which starts as zeros
            values.numpy()[:] = rng.normal(0, 0.3, values.shape)
    model.save_pretrained(folder)
    if variant in ("v3", "glm"):
        edit_weights(folder, _add_draft_block)
    tokenizer = Tokenizer.from_buffer(tokenizer_file())
    tokenizer.add_special_tokens(GLM_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    edit_json(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    if variant == "minicpm3":
        (folder / "tokenizer.model").write_bytes(_sentencepiece_model())
    return references.forward(model, BYTE_IDS)


def _add_draft_block(arrays):
    last = {name: array for name, array in arrays.items() if ".layers.1." in name}
    arrays |= {name.replace(".layers.1.", ".layers.2."): array for name, array in last.items()}
    width, rng = GEOMETRY["hidden_size"], np.random.default_rng(1)
    normal = functools.partial(rng.standard_normal, dtype=np.float32)
    arrays["model.layers.2.eh_proj.weight"] = 0.1 * normal((width, 2 * width))
    for name in ("enorm", "hnorm", "shared_head.norm"):
        arrays[f"model.layers.2.{name}.weight"] = 1 + 0.3 * normal(width)


def _sentencepiece_model():
    """llama.cpp converts no MiniCPM3 without one."""
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto()
    for piece, kind in (("<unk>", 2), ("<s>", 3), ("</s>", 3), ("a", 1)):
        model.pieces.add(piece=piece, type=kind)
    return model.SerializeToString()
