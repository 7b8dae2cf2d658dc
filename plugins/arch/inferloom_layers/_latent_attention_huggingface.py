"""A transformers folder with latent attention, under GGUF's keys and names."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from inferloom import Checkpoint, Config
from inferloom_layers._decoder_huggingface import translate_decoder
from inferloom_layers._latent_attention import YARN_WEIGHT_KEY, split_keys_and_values
from inferloom_layers._rope import yarn_magnitude

_LAYER_NAMES = {
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
}


def translate_latent_decoder(
    checkpoint: Checkpoint,
    architecture: str,
    *,
    translate: Callable[..., Checkpoint] = translate_decoder,
    stacks: bool = True,
    defaults: Mapping[str, Any] = {},
    settings: Mapping[str, Any] = {},
    layer_names: Mapping[str, str] = {},
    **options: Any,
) -> Checkpoint:
    """`translate`, and the sizes and tensors of latent attention. No rows are reordered.

    With `stacks`, `kv_b_proj` becomes `attn_k_b` and `attn_v_b`; without, it stays whole.
    """
    c = checkpoint.config.with_defaults(defaults)
    heads, rank = c.integer("num_attention_heads"), c.integer("kv_lora_rank")
    plain, rotated = c.integer("qk_nope_head_dim"), c.integer("qk_rope_head_dim")
    value_size = c.integer("v_head_dim", c.integer("hidden_size") // heads)
    # A null says that the queries have no latent, so it does not give way to the default.
    has_q_latent = c.values.get("q_lora_rank", c.get("q_lora_rank")) is not None
    keys = {
        "attention.q_lora_rank": c.integer("q_lora_rank") if has_q_latent else 0,
        "attention.kv_lora_rank": rank,
        "attention.head_count_kv": 1 if stacks else heads,
        "attention.key_length": (rank if stacks else plain) + rotated,
        "attention.value_length": rank if stacks else value_size,
        "attention.key_length_mla": plain + rotated if stacks else None,
        "attention.value_length_mla": value_size if stacks else None,
    }
    view = translate(
        attrs.evolve(checkpoint, metadata={**checkpoint.metadata, "head_dim": rotated}),
        architecture,
        defaults=defaults,
        settings={**keys, **settings},
        layer_names={**_LAYER_NAMES, **layer_names},
        interleave=False,
        **options,
    )
    view = _with_yarn_weight(view, c)
    for name, whole in view.tensors.items():
        if not name.endswith(".attn_kv_b.weight"):
            continue
        if whole.row_count != heads * (plain + value_size):
            raise c.wrong("v_head_dim", f"what 'qk_nope_head_dim' leaves of a head of {name}")
        if stacks:
            view = view.with_tensors({name: None, **split_keys_and_values(whole, heads, plain)})
    return view


def _with_yarn_weight(view: Checkpoint, c: Config) -> Checkpoint:
    rope = c.section("rope_scaling" if c.get("rope_scaling") else "rope_parameters")
    if not (weight := rope.number("mscale_all_dim", 0.0)):
        return view
    keys = view.config
    if keys.get("rope.scaling.type") != "yarn":
        raise rope.unsupported("mscale_all_dim", "it goes only with YaRN")
    # Beside this weight, readers of GGUF no longer multiply by YaRN's usual magnitude.
    usual = yarn_magnitude(keys.number("rope.scaling.factor"))
    changes = {
        YARN_WEIGHT_KEY: weight / 10,
        "rope.scaling.attn_factor": keys.number("rope.scaling.attn_factor") * usual,
    }
    prefixed = {keys.prefix + key: value for key, value in changes.items()}
    return attrs.evolve(view, metadata={**view.metadata, **prefixed})
