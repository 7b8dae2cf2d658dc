"""The parts that transformer families share. This is a library, not a plugin.

The `translate_` functions serve `from_huggingface`, and the rest serve `build`. A setting that
GGUF has no key for goes under `<architecture>.inferloom.`, so that a converted file gives the same
answers as its folder.
"""

from inferloom_layers._attention import cross_attention, project_qkv, read_attention, self_attention
from inferloom_layers._decoder import decoder, decoder_outputs
from inferloom_layers._decoder_huggingface import translate_decoder
from inferloom_layers._embedding import with_embedding_settings
from inferloom_layers._embedding_huggingface import translate_embedding_settings
from inferloom_layers._encoder import encoder
from inferloom_layers._encoder_huggingface import translate_encoder
from inferloom_layers._experts import expert_feed_forward
from inferloom_layers._experts_huggingface import translate_expert_decoder
from inferloom_layers._feed_forward import (
    gated_feed_forward,
    plain_feed_forward,
    translate_activation,
)
from inferloom_layers._gated_attention import gated_attention
from inferloom_layers._gated_delta import gated_delta
from inferloom_layers._gated_delta_huggingface import translate_gated_delta
from inferloom_layers._head import with_head
from inferloom_layers._head_huggingface import translate_head
from inferloom_layers._hybrid import hybrid_mixer, translate_layer_types
from inferloom_layers._latent_attention import latent_attention
from inferloom_layers._latent_attention_huggingface import translate_latent_decoder
from inferloom_layers._layer import Layer, read_layers
from inferloom_layers._mamba2 import mamba2, translate_mamba2
from inferloom_layers._multimodal import select_text_model
from inferloom_layers._prediction_head import PREDICTION_HEAD_NAMES, declare_draft_blocks
from inferloom_layers._relative_bias import relative_bias
from inferloom_layers._rope import read_rope
from inferloom_layers._rope_huggingface import translate_rope
from inferloom_layers._short_convolution import short_convolution, translate_short_convolution
from inferloom_layers._window import translate_window

__all__ = [
    "PREDICTION_HEAD_NAMES",
    "Layer",
    "cross_attention",
    "declare_draft_blocks",
    "decoder",
    "decoder_outputs",
    "encoder",
    "expert_feed_forward",
    "gated_attention",
    "gated_delta",
    "gated_feed_forward",
    "hybrid_mixer",
    "latent_attention",
    "mamba2",
    "plain_feed_forward",
    "project_qkv",
    "read_attention",
    "read_layers",
    "read_rope",
    "relative_bias",
    "select_text_model",
    "self_attention",
    "short_convolution",
    "translate_activation",
    "translate_decoder",
    "translate_embedding_settings",
    "translate_encoder",
    "translate_expert_decoder",
    "translate_gated_delta",
    "translate_head",
    "translate_latent_decoder",
    "translate_layer_types",
    "translate_mamba2",
    "translate_rope",
    "translate_short_convolution",
    "translate_window",
    "with_embedding_settings",
    "with_head",
]
