"""A transformers folder of the BERT family under GGUF's keys and names."""

import re
from collections.abc import Mapping
from typing import Any

import attrs

from inferloom import Checkpoint
from inferloom_settings import (
    ACTIVATION_KEY,
    activation_name,
    embedding_settings,
    folder_config,
    geometry,
)

LAYER = r"encoder\.layer\.(\d+)\."
_NAMES = {
    r"embeddings\.word_embeddings": "token_embd",
    r"embeddings\.token_type_embeddings": "token_types",
    r"embeddings\.position_embeddings": "position_embd",
    r"embeddings\.LayerNorm": "token_embd_norm",
    LAYER + r"attention\.self\.query": r"blk.\1.attn_q",
    LAYER + r"attention\.self\.key": r"blk.\1.attn_k",
    LAYER + r"attention\.self\.value": r"blk.\1.attn_v",
    LAYER + r"attention\.output\.dense": r"blk.\1.attn_output",
    LAYER + r"attention\.output\.LayerNorm": r"blk.\1.attn_output_norm",
    LAYER + r"intermediate\.dense": r"blk.\1.ffn_up",
    LAYER + r"output\.dense": r"blk.\1.ffn_down",
    LAYER + r"output\.LayerNorm": r"blk.\1.layer_output_norm",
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


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    c.choice("position_embedding_type", ["absolute"], "absolute")
    # RoBERTa counts positions from just after its padding token's id.
    first = 0 if c.get("model_type") == "bert" else c.integer("pad_token_id", 1, minimum=0) + 1
    settings = {
        "context_length": c.integer("max_position_embeddings", minimum=first + 1) - first,
        ACTIVATION_KEY: activation_name(c, "hidden_act", "gelu"),
    }
    view = translate(checkpoint, "bert", settings=settings)
    table = view.tensors.get("position_embd.weight")
    if table is None or not first:
        return view
    return view.with_tensors({table.name: table.slice_rows(first, table.row_count)})


def translate(
    checkpoint: Checkpoint,
    architecture: str,
    *,
    settings: Mapping[str, Any],
    names: Mapping[str, str] = {},
) -> Checkpoint:
    """Translate what all descendants of BERT share, along with their own settings and names."""
    c = checkpoint.config
    c.choice("add_cross_attention", [False], False)
    keys = {
        **geometry(c),
        "attention.layer_norm_epsilon": c.number("layer_norm_eps", 1e-12),
        "attention.causal": c.flag("is_decoder", False),
        "tokenizer.ggml.token_type_count": c.integer("type_vocab_size", 2),
        **settings,
        **embedding_settings(checkpoint),
    }
    names = {**_NAMES, **names}
    ignore = [_PRETRAINING_HEADS, _INDEX_BUFFERS]
    if "ForSequenceClassification" in str(c.get("architectures")):
        names |= _RERANKER_NAMES
        keys["pooling_type"] = _RANK_POOLING
        keys["inferloom.score_activation"] = _score_activation(checkpoint)
    if "classifier.weight" not in checkpoint.tensors:
        ignore.append(r"pooler\.dense")
    tensors = {_modern(name): tensor for name, tensor in checkpoint.tensors.items()}
    return attrs.evolve(checkpoint, tensors=tensors).translate(
        architecture, settings=keys, names=names, ignore=ignore
    )


def _modern(name: str) -> str:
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
