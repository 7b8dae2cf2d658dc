"""T5Gemma (Zhang et al., 2025): two stacks of Gemma 2, the first unmasked.

The decoder has a decoder's usual keys and names. The encoder's are under `encoder.` and `enc.`.
"""

import attrs

from inferloom import Checkpoint, Config, Graph, Outputs, Weights
from inferloom_gemma._huggingface import translate_stack
from inferloom_gemma._model import encoder_stack, stack

NAME = "t5gemma"

_LAYER_NAMES = {
    "pre_self_attn_layernorm": "attn_norm",
    "post_self_attn_layernorm": "post_attention_norm",
    "pre_cross_attn_layernorm": "cross_attn_norm",
    "post_cross_attn_layernorm": "post_cross_attn_norm",
    **{f"cross_attn.{letter}_proj": f"cross_attn_{letter}" for letter in "qkvo"},
}
_ENCODER = "model.encoder."


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    encoder = encoder_stack(g, w["enc"], attrs.evolve(c, prefix=f"{c.prefix}encoder."), "gemma2")
    decoder = stack(g, w, c, "gemma2", encoded=encoder.states)
    return attrs.evolve(
        encoder,
        logits=decoder.logits,
        decoder_start_token=c.integer("decoder_start_token_id", minimum=0),
        decoder_context_length=decoder.context_length,
        encodes_chats=True,
        defaults={"temperature": 0.0},
    )


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    c.choice("is_encoder_decoder", [True], True)
    start = c.section("decoder").integer("bos_token_id", 2, minimum=0)
    encoder, decoder = (_translate(checkpoint, part) for part in ("encoder", "decoder"))
    own = {key.removeprefix(f"{NAME}."): v for key, v in encoder.metadata.items() if NAME in key}
    own["attention.sliding_window"] *= 2  # transformers' size is that of one side
    metadata = {
        **decoder.metadata,
        **{f"{NAME}.encoder.{key}": value for key, value in own.items()},
        f"{NAME}.decoder_start_token_id": start,
    }
    tensors = {f"enc.{name}": tensor for name, tensor in encoder.tensors.items()}
    return attrs.evolve(decoder, metadata=metadata).with_tensors(tensors)


def _translate(checkpoint: Checkpoint, part: str) -> Checkpoint:
    checkpoint.config.section(part)  # which checks that it is an object
    tensors = {
        name.removeprefix(f"model.{part}.").replace("lm_head.out_proj", "lm_head"): tensor
        for name, tensor in checkpoint.tensors.items()
        if name.startswith(_ENCODER) == (part == "encoder")
    }
    alone = attrs.evolve(checkpoint, metadata=checkpoint.config.get(part, {}), tensors=tensors)
    return translate_stack(alone, "gemma2", NAME, _LAYER_NAMES)
