"""The head of a classifier or a reranker: `cls`, an activation, `cls.norm` and `cls.output`."""

from collections.abc import Callable
from typing import Literal

import attrs

from inferloom import Attention, Classifier, Config, Graph, Op, Outputs, Value, Weights
from inferloom_layers._embedding import POOLING_TYPES, read_projection
from inferloom_layers._layer import apply_norm

LABELS_KEY = "classifier.output_labels"

_ACTIVATIONS = {"gelu": "gelu_erf", **{name: name for name in ("tanh", "relu", "silu")}}
_SCORES: tuple[Literal["softmax", "sigmoid", "identity"], ...] = ("softmax", "sigmoid", "identity")
_READS: dict[str, Literal["first", "last"]] = {"cls": "first", "mean": "first", "last": "last"}


def has_head(w: Weights, c: Config) -> bool:
    return "cls" in w or "cls.output" in w or c.flag("inferloom.pooled_scores", False)


def with_head(
    outputs: Outputs,
    w: Weights,
    c: Config,
    *,
    pooling: Literal["cls", "mean", "last"] = "cls",
    activation: str = "tanh",
) -> Outputs:
    """Put the file's head, if it has one, in the place of `states`. Its own settings win."""
    x = outputs.states
    if x is None or not has_head(w, c):
        return outputs
    if "inferloom.default_prompt" in c:
        raise c.unsupported("inferloom.default_prompt", "put it before each query yourself")
    g, tags = x.graph, c.flag("inferloom.tags_tokens", False)
    gives_scores = c.flag("inferloom.pooled_scores", False)
    usual = next(number for number, name in POOLING_TYPES.items() if name == pooling)
    mode = c.choice(
        "pooling_type" if gives_scores else "classifier.pooling_type", POOLING_TYPES, usual
    )
    pools_late = c.flag("inferloom.pools_late", False)
    if mode == "mean" and not (tags or pools_late):
        x = _mean(g, x, c)
    if "cls" in w:
        name = c.choice("classifier.activation", _ACTIVATIONS, activation)
        activate: Callable[[Value], Value] = getattr(g, name)
        x = activate(g.linear(x, w["cls"]))
    if "cls.norm" in w:
        x = apply_norm("layer", x, w["cls.norm"], c)
    if pools_late and not tags:
        x = _mean(g, x, c)
    if "cls.output" in w:
        x = g.linear(x, w["cls.output"])
    if gives_scores:
        x = _pooled_steps(g, x, w, c)
    relevance, classifier = _relevance_and_classifier(g, x, c, "each" if tags else _READS[mode])
    return attrs.evolve(
        outputs, states=None, logits=None, relevance=relevance, classifier=classifier
    )


def _relevance_and_classifier(
    g: Graph, logits: Value, c: Config, reads: Literal["first", "last", "each"]
) -> tuple[Value | None, Classifier | None]:
    """One label is a relevance. It is a class as well only if the file gives it a meaning."""
    score_activation = c.choice("inferloom.score_activation", ("identity", "sigmoid"), "identity")
    scores = "softmax" if logits.width > 1 else "sigmoid"
    is_named = LABELS_KEY in c and c.texts(LABELS_KEY) != ["LABEL_0"]
    relevance = None
    if logits.width == 1 and reads != "each":
        if reads == "first":
            relevance = g.sigmoid(logits) if score_activation == "sigmoid" else logits
        if not is_named and "inferloom.label_scores" not in c:
            if relevance is not None:
                return relevance, None
            scores = score_activation
    padding = c.integer("inferloom.padding_token", -1, minimum=-1)
    return relevance, Classifier(
        logits=logits,
        labels=c.texts(LABELS_KEY) or [f"LABEL_{index}" for index in range(logits.width)],
        reads=reads,
        scores=c.choice("inferloom.label_scores", _SCORES, scores),
        padding_token=None if padding < 0 else padding,
    )


def _mean(g: Graph, x: Value, c: Config) -> Value:
    """Attention whose scores are all equal gives every token the mean of them all."""
    heads = c.integer("attention.head_count")
    heads = 1 if x.width % heads else heads
    shape = Attention(heads=heads, kv_heads=heads, head_size=x.width // heads, kind="bidirectional")
    zeros = x * 0.0
    return g.attention(zeros, zeros, x, shape)


def _pooled_steps(g: Graph, x: Value, w: Weights, c: Config) -> Value:
    if "inferloom.more_pooling" in c or "inferloom.pooling" in c:
        raise c.unsupported("inferloom.pooled_scores", "it needs one pooling: cls, mean or last")
    project, width = read_projection(w, c, x.width)
    if project is None:
        raise c.wrong("inferloom.pooled_scores", "false, since no step follows the pooling")
    scores: Value = g.apply(Op(name="pooled steps", compute=project, width=lambda _: width), x)
    return scores
