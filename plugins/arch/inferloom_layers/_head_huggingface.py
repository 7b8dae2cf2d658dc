"""A classifier's labels and scores, from its folder to GGUF's keys."""

from typing import Any

from inferloom import Checkpoint, Config
from inferloom_layers._embedding import RANK_POOLING
from inferloom_layers._embedding_huggingface import MODEL_SETTINGS
from inferloom_layers._head import LABELS_KEY
from inferloom_layers._huggingface import folder_config

HEAD_SETTINGS = ("architectures", "id2label", "problem_type")

_SCORE_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": "identity",
    "torch.nn.modules.activation.Sigmoid": "sigmoid",
}
_PROBLEMS = {
    None: None,
    "single_label_classification": None,
    "multi_label_classification": "sigmoid",
    "regression": "identity",
}


def translate_head(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings of a sequence or token classifier. Any other model has none."""
    c = checkpoint.config
    classes = str(c.get("architectures"))
    if "ForTokenClassification" in classes:
        return {LABELS_KEY: _labels(c), "inferloom.tags_tokens": True}
    if "ForSequenceClassification" in classes:
        return {
            "pooling_type": RANK_POOLING,
            LABELS_KEY: _labels(c),
            "inferloom.label_scores": c.choice("problem_type", _PROBLEMS),
            **translate_score_activation(checkpoint),
        }
    return {}


def translate_score_activation(checkpoint: Checkpoint) -> dict[str, str]:
    """Look in the three places where versions of sentence-transformers have kept it."""
    c = checkpoint.config
    places = [
        (folder_config(checkpoint, MODEL_SETTINGS), "activation_fn"),
        (c.section("sentence_transformers"), "activation_fn"),
        (c, "sbert_ce_default_activation_function"),
    ]
    found = (place.choice(key, _SCORE_ACTIVATIONS, "") for place, key in places if key in place)
    return {"inferloom.score_activation": next(found, "identity")}


def _labels(c: Config) -> list[str] | None:
    named = c.section("id2label")
    return [str(named.get(str(i)) or named.text(str(i))) for i in range(len(named.values))] or None
