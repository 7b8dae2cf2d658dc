"""EuroBERT (Boizard et al., 2025), which Jina v5's nano model is: LLaMA without its mask."""

from functools import partial
from typing import Any

from inferloom import Checkpoint, Config, Graph, Outputs, Weights
from inferloom_layers import decoder, self_attention, translate_decoder

_MEAN, _FIRST = 1, 2
_DEFAULTS = {"attention.causal": False, "pooling_type": _MEAN, "classifier.activation": "gelu"}
_CLASSIFIER_POOLING: dict[str, dict[str, Any]] = {
    "bos": {"classifier.pooling_type": _FIRST},
    "mean": {"classifier.pooling_type": _MEAN},
    "late": {"classifier.pooling_type": _MEAN, "inferloom.pools_late": True},
}


def build(g: Graph, w: Weights, c: Config) -> Outputs:
    return decoder(g, w, c.with_defaults(_DEFAULTS), mixer=partial(self_attention, rope="halves"))


def from_huggingface(checkpoint: Checkpoint) -> Checkpoint:
    c = checkpoint.config
    settings: dict[str, Any] = {"attention.causal": False}
    if "ForSequenceClassification" in str(c.get("architectures")):
        settings |= c.choice("classifier_pooling", _CLASSIFIER_POOLING, "late")
    return translate_decoder(
        checkpoint,
        "eurobert",
        defaults={"rms_norm_eps": 1e-5},
        settings=settings,
        names={"dense": "cls", "classifier": "cls.output"},
        ignore=["lm_head"],
        interleave=False,
    )
