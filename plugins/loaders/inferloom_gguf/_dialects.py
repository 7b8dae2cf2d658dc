"""GGUFs from makers other than llama.cpp, brought to its keys."""

import base64
import contextlib
import re
from typing import Any

import attrs
import numpy as np

from inferloom import Checkpoint, Tensor
from inferloom.errors import UnsupportedModel

_CHARACTER_MAP = "tokenizer.ggml.precompiled_charsmap"
_HADAMARD_KEY = "prism.hadamard.version"
_OLLAMA_GEMMA3_MARKS = (
    "rope.local.freq_base",
    "rope.global.freq_base",
    "mm.tokens_per_image",
    "vision.block_count",
)
_LAYERS_OF_1B, _LAYERS_OF_LARGER = 26, (34, 48, 62)
_OLLAMA_MISTRAL3_KEYS = {
    "rope.scaling.yarn_beta_fast": "rope.scaling.beta_fast",
    "rope.scaling.yarn_beta_slow": "rope.scaling.beta_slow",
    "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
    "attention.temperature_scale": "rope.scaling_beta",
}
_OLLAMA_GPT_OSS_NAMES = {
    r"\.attn_out\.": ".attn_output.",
    r"\.attn_sinks$": ".attn_sinks.weight",
    r"\.ffn_norm\.": ".post_attention_norm.",
}


def standardized(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    if checkpoint.architecture == "gemma3" and any(key in c for key in _OLLAMA_GEMMA3_MARKS):
        checkpoint = _from_ollamas_gemma3(checkpoint)
    elif checkpoint.architecture == "gemma4":
        checkpoint = _from_ollamas_gemma4(checkpoint)
    elif checkpoint.architecture == "glm4moelite":
        checkpoint = _from_ollamas_glm(checkpoint)
    elif checkpoint.architecture == "mistral3":
        checkpoint = _from_ollamas_mistral3(checkpoint)
    elif checkpoint.architecture == "gptoss":
        checkpoint = _from_ollamas_gpt_oss(checkpoint)
    elif checkpoint.architecture in ("qwen3vl", "qwen3vlmoe"):
        sections = {c.prefix + "rope.dimension_sections": np.array([24, 20, 20, 0], np.int32)}
        checkpoint = _without_vision_tower(checkpoint, sections | dict(checkpoint.metadata))
    elif checkpoint.architecture in ("qwen35", "qwen35moe", "qwen3next"):
        checkpoint = _from_ollamas_qwen35(checkpoint)
    if _HADAMARD_KEY in checkpoint.metadata:
        reason = f"{_HADAMARD_KEY!r} asks for a Hadamard transform, which is not implemented"
        checkpoint = attrs.evolve(checkpoint, unsupported=reason)
    return _without_input_scales(_with_binary_character_map(checkpoint))


def _from_ollamas_gemma3(checkpoint: Checkpoint) -> Checkpoint:
    """These hold the vision tower too, and leave out what Ollama's engine has built in."""
    c = checkpoint.config
    layers = c.integer("block_count")
    implied: dict[str, Any] = {
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": c.get("rope.global.freq_base", 1e6),
        "rope.freq_base_swa": c.get("rope.local.freq_base"),
        "rope.scaling.yarn_beta_fast": c.get("rope.scaling.beta_fast"),
        "rope.scaling.yarn_beta_slow": c.get("rope.scaling.beta_slow"),
    }
    if layers in _LAYERS_OF_LARGER:
        implied |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    metadata = {
        **{c.prefix + key: value for key, value in implied.items() if value is not None},
        "tokenizer.ggml.add_space_prefix": False,
        **checkpoint.metadata,
    }
    if layers == _LAYERS_OF_1B:  # its converter wrote a cap that the model does not have
        metadata.pop(c.prefix + "final_logit_softcapping", None)
    return _without_vision_tower(checkpoint, metadata)


def _from_ollamas_gemma4(checkpoint: Checkpoint) -> Checkpoint:
    """These hold both towers too, name the wrong tokenizer and put a scale under the router."""
    metadata = dict(checkpoint.metadata)
    if metadata.get("tokenizer.ggml.pre") == "gemma4" and "tokenizer.ggml.merges" in metadata:
        metadata["tokenizer.ggml.model"] = "gemma4"
    tensors = {
        name.replace(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale"): tensor
        for name, tensor in checkpoint.tensors.items()
        if not name.startswith(("a.", "v.", "mm.", "model.vision_tower."))
    }
    return attrs.evolve(checkpoint, metadata=metadata, tensors={}).with_tensors(tensors)


def _from_ollamas_glm(checkpoint: Checkpoint) -> Checkpoint:
    """GLM-4.7-Flash under a name of its own, with a head's sizes where the latent's belong."""
    c = checkpoint.config
    rank, rotated = c.integer("attention.kv_lora_rank"), c.integer("rope.dimension_count")
    size = c.integer("attention.key_length")
    metadata = {
        **{re.sub(r"^glm4moelite\.", "deepseek2.", k): v for k, v in checkpoint.metadata.items()},
        "general.architecture": "deepseek2",
        "deepseek2.attention.head_count_kv": 1,
        "deepseek2.attention.key_length": rank + rotated,
        "deepseek2.attention.value_length": rank,
        "deepseek2.attention.key_length_mla": size,
        "deepseek2.attention.value_length_mla": c.integer("attention.value_length", size),
        "tokenizer.ggml.pre": "glm4",
    }
    tokens = metadata.get("tokenizer.ggml.tokens")
    for role, piece in (("eot", "<|user|>"), ("eom", "<|observation|>")):
        if isinstance(tokens, list) and piece in tokens:
            metadata.setdefault(f"tokenizer.ggml.{role}_token_id", tokens.index(piece))
    return attrs.evolve(checkpoint, metadata=metadata)


def _from_ollamas_mistral3(checkpoint: Checkpoint) -> Checkpoint:
    """These hold the vision tower too, spell some keys their own way and name no pre-tokenizer."""
    c = checkpoint.config
    renamed = {c.prefix + key: c.get(own) for key, own in _OLLAMA_MISTRAL3_KEYS.items() if own in c}
    if not (renamed or _vision_tower(checkpoint)):
        return checkpoint
    metadata = {**renamed, **checkpoint.metadata}
    if metadata.get("tokenizer.ggml.pre", "default") == "default":
        metadata["tokenizer.ggml.pre"] = "tekken"
    return _without_vision_tower(checkpoint, metadata)


def _from_ollamas_gpt_oss(checkpoint: Checkpoint) -> Checkpoint:
    """These have names of their own, take YaRN for granted and name the wrong pre-tokenizer."""
    tensors = {}
    for name, tensor in checkpoint.tensors.items():
        if "ffn_gate_up_exps" in name:
            raise UnsupportedModel(
                f"{checkpoint.source} is in an early layout of Ollama's, where {name!r:.80} is not "
                "in llama.cpp's order. Pull the model again."
            )
        for old, new in _OLLAMA_GPT_OSS_NAMES.items():
            name = re.sub(old, new, name)
        tensors[name] = tensor
    metadata = {
        "gpt-oss.rope.scaling.type": "yarn",
        **{re.sub(r"^gptoss\.", "gpt-oss.", key): v for key, v in checkpoint.metadata.items()},
        "general.architecture": "gpt-oss",
        "tokenizer.ggml.pre": "gpt-4o",
    }
    if down := tensors.get("blk.0.ffn_down_exps.weight"):  # only llama.cpp needs the key
        metadata.setdefault("gpt-oss.expert_feed_forward_length", down.columns)
    return attrs.evolve(checkpoint, metadata=metadata, tensors={}).with_tensors(tensors)


def _from_ollamas_qwen35(checkpoint: Checkpoint) -> Checkpoint:
    """These hold the vision tower and the draft block too, and count heads layer by layer."""
    c = checkpoint.config
    keys: dict[str, Any] = {}
    if isinstance(counts := c.get("attention.head_count_kv"), np.ndarray) and 0 in counts:
        keys |= {"attention.head_count_kv": counts.max(), "attention.recurrent_layers": counts == 0}
    if isinstance(sections := c.get("rope.dimension_sections"), np.ndarray) and len(sections) == 3:
        keys["rope.dimension_sections"] = np.pad(sections, (0, 1))
    changes: dict[str, Tensor | None] = {}
    for name, tensor in checkpoint.tensors.items():
        if name.startswith("mtp."):
            changes[name] = None
        elif name.endswith(".ssm_dt"):
            changes |= {name: None, f"{name}.bias": tensor}
    metadata = {**checkpoint.metadata, **{c.prefix + key: value for key, value in keys.items()}}
    return _without_vision_tower(checkpoint.with_tensors(changes), metadata)


def _without_input_scales(checkpoint: Checkpoint) -> Checkpoint:
    """These say how NVFP4's makers round activations. llama.cpp loads but never applies them."""
    scales = [name for name in checkpoint.tensors if name.endswith(".input_scale")]
    return checkpoint.with_tensors(dict.fromkeys(scales))


def _vision_tower(checkpoint: Checkpoint) -> list[str]:
    return [name for name in checkpoint.tensors if name.startswith(("v.", "mm."))]


def _without_vision_tower(checkpoint: Checkpoint, metadata: dict[str, Any]) -> Checkpoint:
    tower = dict.fromkeys(_vision_tower(checkpoint))
    return attrs.evolve(checkpoint, metadata=metadata).with_tensors(tower)


def _with_binary_character_map(checkpoint: Checkpoint) -> Checkpoint:
    """Ollama has stored it in Base64, a letter to a string."""
    if isinstance(letters := checkpoint.metadata.get(_CHARACTER_MAP), list):
        with contextlib.suppress(ValueError):  # the tokenizer names a damaged one
            data = np.frombuffer(base64.b64decode("".join(letters), validate=True), np.uint8)
            return attrs.evolve(checkpoint, metadata={**checkpoint.metadata, _CHARACTER_MAP: data})
    return checkpoint
