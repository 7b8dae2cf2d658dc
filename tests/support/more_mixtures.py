"""A plugin for two mixtures that use what no built-in family does.

GLM-4.5 has sigmoid scores, a bias for choosing, groups and a dense first layer. Qwen2-MoE has a
gate on its shared expert.
"""

from functools import partial

import inferloom
from inferloom_layers import decoder, expert_feed_forward, self_attention, translate_expert_decoder


def _translate_glm(checkpoint):
    c = checkpoint.config
    settings = {
        "expert_gating_func": 2,
        "expert_group_count": c.integer("n_group"),
        "expert_group_used_count": c.integer("topk_group"),
        "expert_shared_count": c.integer("n_shared_experts"),
        "expert_weights_norm": c.flag("norm_topk_prob", True),
        "expert_weights_scale": c.number("routed_scaling_factor"),
    }
    return translate_expert_decoder(
        checkpoint,
        "glm4moe",
        settings=settings,
        layer_names={"post_attention_layernorm": "post_attention_norm"},
        interleave=False,
        partial_rotary=True,
    )


@inferloom.hookimpl
def inferloom_architectures():
    build = partial(
        decoder,
        mixer=partial(self_attention, rope="halves"),
        feed_forward=partial(expert_feed_forward, normalize=False),
    )
    return [
        inferloom.Architecture(
            name="glm4moe",
            model_types="glm4_moe",
            build=partial(build, norm_names=("attn_norm", "post_attention_norm")),
            from_huggingface=_translate_glm,
        ),
        inferloom.Architecture(
            name="qwen2moe",
            model_types="qwen2_moe",
            build=build,
            from_huggingface=partial(
                translate_expert_decoder, architecture="qwen2moe", interleave=False
            ),
        ),
    ]
