"""MPNet (Song et al., 2020): RoBERTa with T5's relative bias, which all layers share."""

from functools import partial

from inferloom import Checkpoint, Config, Graph, Outputs, Weights
from inferloom_bert._bert import translate_from_position
from inferloom_layers import encoder, relative_bias, self_attention

_NAMES = {r"encoder\.relative_attention_bias": "attn_rel_b"}
_LAYER_NAMES = {
    **{f"attention.attn.{letter}": f"attn_{letter}" for letter in "qkv"},
    "attention.attn.o": "attn_output",
    "attention.LayerNorm": "attn_output_norm",
}
_FIRST_POSITION = 2
_BUCKETS = 32  # transformers uses so many, whatever the table holds


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    bias = relative_bias(w["attn_rel_b"].weight, c, two_sided=True)
    return encoder(g, w, c, mixer=partial(self_attention, rope=None, relative_bias=bias))


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    checkpoint.config.choice("relative_attention_num_buckets", [_BUCKETS], _BUCKETS)
    return translate_from_position(checkpoint, "mpnet", _FIRST_POSITION, _NAMES, _LAYER_NAMES)
