"""The optional features of backends, and the rewrites that stand in where a backend lacks one.

A backend sees an optional op or field only if it declares that feature, so it never ignores one.
"""

from collections.abc import Callable, Collection, Iterable

import attrs
import numpy as np

from inferloom import ops
from inferloom._graph.builder import Node
from inferloom.arrays import Floats
from inferloom.errors import BackendError

# Features of the cache, the weights and the readout. Those of single ops are in `FEATURES`.
MAPPED = "mapped"
"""The backend obeys `Settings.mapped`."""
Q4_0_CACHE = "q4_0_cache"
"""It takes the cache type `q4_0`."""
SAVED_PAGES = "saved_pages"
"""Its pages can be read and written."""
SHARED_SLOTS = "shared_slots"
"""Layers that read the same keys and values share one copy of them."""
STAGES = "stages"
"""Copying hidden states to the host is cheap, so a routine can be cut into stages."""
TOP_K = "top_k"
"""It obeys `Batch.top_k`."""
WHOLE_ROWS = "whole_rows"
"""It obeys `Batch.whole_rows`."""
WINDOW_PAGES = "window_pages"
"""Sliding-window layers have pages of their own, which are freed behind the window."""


@attrs.frozen(kw_only=True)
class Feature:
    name: str
    is_used_by: Callable[[ops.AnyOp], bool]

    rewrite: Callable[[Node], list[Node]] | None = None
    """Computes the same outputs without this feature, where that is possible."""


class MissingFeature(BackendError):
    """A model needs a feature that the backend lacks, and that has no rewrite."""


def _sigmoid_by_tanh(node: Node) -> list[Node]:
    """sigmoid(x) = tanh(x / 2) / 2 + 1 / 2"""
    (result,) = node.outputs
    halved, tanh = attrs.evolve(result), attrs.evolve(result)
    half = np.full(result.width, 0.5, np.float32)
    return [
        Node(op=ops.Affine(scale=half, shift=0 * half), inputs=node.inputs, outputs=(halved,)),
        Node(op=ops.Activation(kind="tanh"), inputs=(halved,), outputs=(tanh,)),
        Node(op=ops.Affine(scale=half, shift=half), inputs=(tanh,), outputs=(result,)),
    ]


def _join_slices_of_heads(node: Node) -> list[Node]:
    assert isinstance(node.op, ops.Concatenate)
    slices = []
    for head in range(node.op.heads):
        for x in node.inputs:
            size = x.width // node.op.heads
            op = ops.Slice(start=head * size, stop=(head + 1) * size)
            slices.append(Node(op=op, inputs=(x,), outputs=(attrs.evolve(x, width=size),)))
    parts = tuple(each.outputs[0] for each in slices)
    return [*slices, Node(op=ops.Concatenate(), inputs=parts, outputs=node.outputs)]


def _on_host(node: Node, name: str, compute: Callable[[Floats], Floats]) -> list[Node]:
    op = ops.Custom(op=ops.Op(name=name, compute=compute), settings={})
    return [attrs.evolve(node, op=op)]


def _clamp_on_host(node: Node) -> list[Node]:
    op = node.op
    assert isinstance(op, ops.Clamp)
    return _on_host(node, "clamp", lambda x: np.clip(x, op.low, op.high))


def _repeat_on_host(node: Node) -> list[Node]:
    op = node.op
    assert isinstance(op, ops.Repeat)
    return _on_host(node, "repeat", lambda x: np.repeat(x, op.times, axis=1))


def _activation_on_host(kind: str, compute: Callable[[Floats], Floats]) -> Feature:
    return Feature(
        name=kind,
        is_used_by=lambda op: isinstance(op, ops.Activation) and op.kind == kind,
        rewrite=lambda node: _on_host(node, kind, compute),
    )


FEATURES = (
    Feature(
        name="sigmoid",
        is_used_by=lambda op: isinstance(op, ops.Activation) and op.kind == "sigmoid",
        rewrite=_sigmoid_by_tanh,
    ),
    Feature(
        name="attention_sinks",
        is_used_by=lambda op: isinstance(op, ops.Attention) and op.sinks is not None,
    ),
    Feature(name="clamp", is_used_by=lambda op: isinstance(op, ops.Clamp), rewrite=_clamp_on_host),
    Feature(
        name="repeat", is_used_by=lambda op: isinstance(op, ops.Repeat), rewrite=_repeat_on_host
    ),
    Feature(name="experts", is_used_by=lambda op: isinstance(op, ops.Route | ops.ExpertLinear)),
    _activation_on_host("softplus", lambda x: np.logaddexp(x, 0)),
    _activation_on_host("exp", np.exp),
    Feature(
        name="joined_heads",
        is_used_by=lambda op: isinstance(op, ops.Concatenate) and op.heads > 1,
        rewrite=_join_slices_of_heads,
    ),
    Feature(name="state", is_used_by=lambda op: isinstance(op, ops.Convolution | ops.Scan)),
    Feature(
        name="latent_attention",
        is_used_by=lambda op: isinstance(op, ops.Attention) and op.is_latent,
    ),
    Feature(
        name="value_size",
        is_used_by=lambda op: (
            isinstance(op, ops.Attention) and bool(op.value_size) and not op.is_latent
        ),
    ),
)


def restrict_to(declared: Collection[str], nodes: Iterable[Node], backend: str) -> list[Node]:
    """Rewrite each node that needs more than the `declared` features, or refuse by name."""
    missing = [feature for feature in FEATURES if feature.name not in declared]
    restricted: list[Node] = []
    for node in nodes:
        feature = next((feature for feature in missing if feature.is_used_by(node.op)), None)
        if feature is None:
            restricted.append(node)
        elif feature.rewrite is not None:
            restricted += restrict_to(declared, feature.rewrite(node), backend)
        else:
            raise MissingFeature(
                f"This model needs the feature {feature.name!r}, which the backend {backend!r} "
                "lacks. Choose another backend."
            )
    return restricted
