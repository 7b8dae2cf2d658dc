"""Tiny random models of Gemma 4's variants that transformers makes."""

import json

import numpy as np

from support import references
from support.references import BYTE_IDS, edit_json

SPECIAL_TOKENS = ("<pad>", "<eos>", "<bos>", "<unk>", "<mask>", "<|turn>", "<turn|>", '<|"|>')
# A character's id is its code, as in the byte vocabulary.
PIECES = [
    *("▁" if code == 32 else chr(code) if code else "ÿ" for code in range(128)),
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *SPECIAL_TOKENS,
    "ÿÿ",
]
IDS = [PIECES.index("<bos>"), *BYTE_IDS[1:]]

WINDOWED, FULL = "sliding_attention", "full_attention"
TEXT = {
    "vocab_size": len(PIECES),
    "hidden_size": 40,
    "intermediate_size": 38,
    "num_hidden_layers": 3,
    "layer_types": [WINDOWED, WINDOWED, FULL],
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 9,
    "max_position_embeddings": 512,
    "final_logit_softcapping": 3.0,
    "pad_token_id": PIECES.index("<pad>"),
    "bos_token_id": IDS[0],
    "eos_token_id": None,
}
E2B = TEXT | {
    "num_hidden_layers": 6,
    "layer_types": [WINDOWED, WINDOWED, FULL] * 2,
    "num_kv_shared_layers": 3,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": len(PIECES),
    "rms_norm_eps": 0.01,  # so that each norm's epsilon matters
}
DENSE = TEXT | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
MIXTURE = DENSE | {
    "hidden_size_per_layer_input": 0,
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 26,
}
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWERS = {
    "vision_config": TOWER
    | {"intermediate_size": 8, "num_key_value_heads": 2, "position_embedding_size": 8},
    "audio_config": TOWER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 8},
}
UNIFIED_TOWERS = {
    "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8},
    "audio_config": {"audio_embed_dim": 8},
}
VARIANTS = {
    "e2b": ("Gemma4ForConditionalGeneration", {"text_config": E2B, **TOWERS}),
    "mixture": ("Gemma4ForCausalLM", MIXTURE),
    "unified": ("Gemma4UnifiedForConditionalGeneration", {"text_config": DENSE, **UNIFIED_TOWERS}),
}


def save(variant, folder):
    """Save a variant with a tokenizer, and return transformers' logits for `IDS`."""
    from transformers import GemmaTokenizer

    class_name, settings = VARIANTS[variant]
    model = references.random_model(class_name, folder, **settings)
    rng = np.random.default_rng(0)
    for name, values in model.state_dict().items():
        if name.endswith(("layer_scalar", "per_expert_scale", "router.scale")):
            values.numpy()[:] = rng.uniform(0.4, 1.6, values.shape) * (6 if "r.sc" in name else 1)
        elif name.endswith("q_norm.weight"):
            values *= 0.4  # the scores have no scale of their own
    model.save_pretrained(folder)
    vocabulary = {piece: token for token, piece in enumerate(PIECES)}
    GemmaTokenizer(
        vocab=vocabulary, merges=[("ÿ", "ÿ")], extra_special_tokens=list(SPECIAL_TOKENS[5:])
    ).save_pretrained(folder)
    return references.forward(model, IDS)


def edit_text_config(folder, remove=(), **changes):
    text_config = json.loads((folder / "config.json").read_text()).get("text_config")
    if text_config is None:
        edit_json(folder / "config.json", remove, **changes)
    else:
        kept = {key: value for key, value in text_config.items() if key not in remove}
        edit_json(folder / "config.json", text_config=kept | changes)
