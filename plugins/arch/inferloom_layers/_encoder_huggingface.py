"""A transformers folder laid out like BERT's, under GGUF's keys and names."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from inferloom import Checkpoint
from inferloom_layers._embedding import translate_embedding_settings
from inferloom_layers._huggingface import folder_config, ignore_rules, name_rules, translate_sizes

_LAYER = r"encoder\.layer\.(\d+)\."
_NAMES = {
    r"embeddings\.word_embeddings": "token_embd",
    r"embeddings\.token_type_embeddings": "token_types",
    r"embeddings\.position_embeddings": "position_embd",
    r"embeddings\.LayerNorm": "token_embd_norm",
}
_LAYER_NAMES = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
_RERANKER_NAMES = {
    r"pooler\.dense|classifier\.dense": "cls",
    r"classifier(?:\.out_proj)?": "cls.output",
}
_PRETRAINING_HEADS = r"(?:cls\.predictions|cls\.seq_relationship|lm_head)\..*"
_INDEX_BUFFERS = r"embeddings\.(?:position|token_type)_ids"
_SCORE_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": "identity",
    "torch.nn.modules.activation.Sigmoid": "sigmoid",
}
_RANK_POOLING = 4


def translate_encoder(
    checkpoint: Checkpoint,
    architecture: str,
    *,
    settings: Mapping[str, Any] = {},
    names: Mapping[str, str] = {},
    layer_names: Mapping[str, str] = {},
    ignore: Iterable[str] = (),
) -> Checkpoint:
    """Translate what BERT's descendants share. The family's own settings and names win.

    A sentence-transformers folder has the last word on pooling.
    """
    c = checkpoint.config
    c.choice("add_cross_attention", [False], False)
    keys = {
        **translate_sizes(c),
        "attention.layer_norm_epsilon": c.number("layer_norm_eps", 1e-12),
        "attention.causal": c.flag("is_decoder", False),
        "tokenizer.ggml.token_type_count": c.integer("type_vocab_size", 2),
        **settings,
        **translate_embedding_settings(checkpoint),
    }
    usual_names = dict(_NAMES)
    unused = [_PRETRAINING_HEADS, _INDEX_BUFFERS]
    if "ForSequenceClassification" in str(c.get("architectures")):
        usual_names |= _RERANKER_NAMES
        keys["pooling_type"] = _RANK_POOLING
        keys["inferloom.score_activation"] = _score_activation(checkpoint)
    if "classifier.weight" not in checkpoint.tensors:
        unused.append(r"pooler\.dense")
    tensors = {_plain_name(name): tensor for name, tensor in checkpoint.tensors.items()}
    return attrs.evolve(checkpoint, tensors=tensors).translate(
        architecture,
        settings=keys,
        names=name_rules(names, usual_names, _LAYER, {**_LAYER_NAMES, **layer_names}),
        ignore=ignore_rules(ignore, unused),
    )


def _plain_name(name: str) -> str:
    """Drop the prefix that a model with a head has, and TensorFlow's names for a norm's parts."""
    name = re.sub(r"^(?:bert|roberta)\.", "", name)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))


def _score_activation(checkpoint: Checkpoint) -> str:
    """Look in the three places where versions of sentence-transformers have kept it."""
    c = checkpoint.config
    places = [
        (folder_config(checkpoint, "config_sentence_transformers.json"), "activation_fn"),
        (c.section("sentence_transformers"), "activation_fn"),
        (c, "sbert_ce_default_activation_function"),
    ]
    for place, key in places:
        if key in place:
            return place.choice(key, _SCORE_ACTIVATIONS, "")
    return "identity"
