"""A transformers folder laid out like BERT's, under GGUF's keys and names."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from inferloom import Checkpoint
from inferloom_layers._embedding_huggingface import translate_embedding_settings
from inferloom_layers._head_huggingface import translate_head, translate_score_activation
from inferloom_layers._huggingface import ignore_rules, name_rules, translate_sizes

_LAYER = r"(?:encoder\.|transformer\.)?layers?\.(\d+)\."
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
_HEAD_NAMES = {
    r"pooler\.dense|classifier\.dense|pre_classifier": "cls",
    r"classifier(?:\.out_proj)?": "cls.output",
}
_PRETRAINING_HEADS = r"(?:cls\.predictions|cls\.seq_relationship|lm_head)\..*"
_INDEX_BUFFERS = r"embeddings\.(?:position|token_type)_ids"
_WRAPPER = re.compile(r"^(?:\w*berta?|mpnet|model)\.")


def translate_encoder(
    checkpoint: Checkpoint,
    architecture: str,
    *,
    defaults: Mapping[str, Any] = {},
    settings: Mapping[str, Any] = {},
    names: Mapping[str, str] = {},
    layer_names: Mapping[str, str] = {},
    ignore: Iterable[str] = (),
    own_modules: tuple[str, ...] = (),
) -> Checkpoint:
    """Translate what BERT's descendants share. The family's own settings and names win.

    `defaults` stand in for keys that `config.json` lacks. A sentence-transformers folder has the
    last word on pooling, and may list the classes in `own_modules`.
    """
    c = checkpoint.config.with_defaults(defaults)
    c.choice("add_cross_attention", [False], False)
    sentence_settings, sentence_tensors = translate_embedding_settings(
        checkpoint, own_modules=own_modules
    )
    head = translate_head(checkpoint)
    keys = {
        **translate_sizes(c),
        "attention.layer_norm_epsilon": c.number("layer_norm_eps", 1e-12),
        "attention.causal": c.flag("is_decoder", False),
        "tokenizer.ggml.token_type_count": c.integer("type_vocab_size", 2),
        **settings,
        **sentence_settings,
        **head,
    }
    if keys.get("inferloom.pooled_scores"):
        keys |= translate_score_activation(checkpoint)
    usual_names = _NAMES | _HEAD_NAMES if head else _NAMES
    unused = [_PRETRAINING_HEADS, _INDEX_BUFFERS]
    if "classifier.weight" not in checkpoint.tensors or "inferloom.tags_tokens" in head:
        unused.append(r"pooler\.dense")
    tensors = {_plain_name(name): tensor for name, tensor in checkpoint.tensors.items()}
    view = attrs.evolve(checkpoint, tensors=tensors).translate(
        architecture,
        settings=keys,
        names=name_rules(names, usual_names, _LAYER, {**_LAYER_NAMES, **layer_names}),
        ignore=ignore_rules(ignore, unused),
    )
    return view.with_tensors(sentence_tensors)


def _plain_name(name: str) -> str:
    """Drop the prefix that a model with a head has, and TensorFlow's names for a norm's parts."""
    name = _WRAPPER.sub("", name)
    return re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
