"""Cuts an architecture's graph into the routines that the engine runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs

from inferloom import ops
from inferloom._graph.architecture import Classifier, Outputs
from inferloom._graph.builder import Graph, Node, Value
from inferloom._graph.cache_layout import CacheLayout
from inferloom._graph.features import restrict_to
from inferloom._graph.prediction_head import PredictionHead
from inferloom.backend import Backend, Plan, Routine
from inferloom.errors import PluginError

DECODER = "decoder"
PREFILL = "prefill"
"""The decoder up to its last write to the cache, where the layers after that are worth skipping."""
PREDICTION = "prediction"
"""A prediction head alone. The decoder only fills its cache."""
ENCODER = "encoder"
STATES = "states"
BIDIRECTIONAL_STATES = "bidirectional_states"
RELEVANCE = "relevance"
CLASSES = "classes"
"""A classifier that is no decoder. One that is runs as `DECODER`."""


def make_plan(
    graph: Graph,
    outputs: Outputs,
    backend: Backend | None = None,
    kernels: Iterable[ops.Kernel] = (),
    prediction: PredictionHead | None = None,
) -> Plan:
    """Plan a routine for each output, in ops that `backend` has and with its own `kernels`."""
    nodes = graph.nodes
    if backend is not None:
        own = {kernel.op: kernel.compute for kernel in kernels if kernel.backend == backend.name}
        nodes = [_with_kernel(node, own) for node in nodes]
        nodes = restrict_to(backend.features, nodes, backend.name)
    routines: dict[str, Routine] = {}
    cache = CacheLayout(None if backend is None else backend.features)
    classifier, logits = outputs.classifier, outputs.logits
    if logits is None and classifier is not None and _is_decoder(nodes, classifier):
        logits, classifier = classifier.logits, None  # it runs as the decoder, with a KV cache
    if logits is not None:
        routines |= _cached_routines(nodes, logits, cache, prediction)
    if outputs.states is not None:
        states = _uncached(_needed(nodes, [outputs.states]))
        routines[STATES] = _routine(states, outputs.states)
        is_recurrent = any(isinstance(node.op, ops.Convolution | ops.Scan) for node in states)
        if not is_recurrent and any(_is_attention(node, "causal") for node in states):
            unmasked = [_bidirectional(node) for node in states]
            routines[BIDIRECTIONAL_STATES] = _routine(unmasked, outputs.states)
    if outputs.relevance is not None:
        relevance = _uncached(_needed(nodes, [outputs.relevance]))
        routines[RELEVANCE] = _routine(relevance, outputs.relevance)
    if classifier is not None:
        classes = _uncached(_needed(nodes, [classifier.logits]))
        routines[CLASSES] = _routine(classes, classifier.logits)
    return Plan(routines=routines, slots=tuple(cache.slots), states=tuple(cache.states))


def _cached_routines(
    nodes: Sequence[Node], logits: Value, cache: CacheLayout, prediction: PredictionHead | None
) -> dict[str, Routine]:
    """The decoder, and the other routines that read or write its cache."""
    routines: dict[str, Routine] = {}
    predicted = [prediction.logits, prediction.kept_states] if prediction else []
    decoder, encoder_stores = cache.place(_needed(nodes, [logits, *predicted]))
    if prediction:
        routines[PREDICTION] = _routine(_head_alone(decoder, prediction), prediction.logits)
        # The stores come first, so that logits are computed only for the rows that want them.
        decoder = list(dict.fromkeys(_needed(decoder, []) + _needed(decoder, [logits])))
    routines[DECODER] = _routine(decoder, logits)
    if cache.has_shared_slots:
        routines[PREFILL] = Routine(nodes=tuple(_needed(decoder, [])), output=None)
    if encoder_stores:
        stored = [value for store in encoder_stores for value in store.inputs]
        encoder = _uncached(_needed(nodes, stored)) + encoder_stores
        routines[ENCODER] = Routine(nodes=tuple(encoder), output=None)
    return routines


def _head_alone(decoder: Sequence[Node], head: PredictionHead) -> list[Node]:
    last = next(i for i, node in enumerate(decoder) if head.earlier_states in node.outputs)
    inputs = [node for node in decoder if isinstance(node.op, ops.Input)]
    return [*inputs, *head.opening(), *decoder[last + 1 :]]


def _is_decoder(nodes: Sequence[Node], head: Classifier) -> bool:
    own = _needed(nodes, [head.logits])
    return head.reads == "last" and not any(_is_attention(node, "bidirectional") for node in own)


def _is_attention(node: Node, kind: str) -> bool:
    return isinstance(node.op, ops.Attention) and node.op.kind == kind


def _with_kernel(node: Node, kernels: Mapping[str, Callable[..., Any]]) -> Node:
    if isinstance(node.op, ops.Custom) and node.op.op.name in kernels:
        return attrs.evolve(node, op=attrs.evolve(node.op, kernel=kernels[node.op.op.name]))
    return node


def _bidirectional(node: Node) -> Node:
    if isinstance(node.op, ops.Attention):
        return attrs.evolve(node, op=attrs.evolve(node.op, kind="bidirectional"))
    return node


def _needed(nodes: Sequence[Node], results: Iterable[Value]) -> list[Node]:
    """Keep the nodes that `results` or the cache depend on, without crossing to an encoder."""
    wanted = set(results)
    kept = []
    for node in reversed(nodes):
        if wanted.intersection(node.outputs) or isinstance(node.op, ops.Store | ops.Stateful):
            kept.append(node)
            wanted.update(node.inputs[:1] if _is_attention(node, "cross") else node.inputs)
    return kept[::-1]


def _uncached(nodes: list[Node]) -> list[Node]:
    if any(_is_attention(node, "cross") for node in nodes):
        raise PluginError("Only logits may depend on cross attention.")
    return nodes


def _needs_all_rows(op: ops.AnyOp) -> bool:
    """Lookups and rope mix no rows, but read the batch's ids or positions, one for each row."""
    return op.mixes_rows or isinstance(op, ops.Lookup | ops.Rope)


def _routine(nodes: Sequence[Node], output: Value) -> Routine:
    """Drop the unwanted rows as early as possible: after the last op that needs them all."""
    cut = 1 + max(index for index, node in enumerate(nodes) if _needs_all_rows(node.op))
    planned = list(nodes[:cut])
    narrowed: dict[Value, Value] = {}

    def narrow(value: Value) -> Value:
        if value not in narrowed:
            narrowed[value] = attrs.evolve(value)
            planned.append(Node(op=ops.SelectRows(), inputs=(value,), outputs=(narrowed[value],)))
        return narrowed[value]

    for node in nodes[cut:]:
        inputs = tuple(narrow(value) for value in node.inputs)
        narrowed.update((value, attrs.evolve(value)) for value in node.outputs)
        outputs = tuple(narrowed[value] for value in node.outputs)
        planned.append(Node(op=node.op, inputs=inputs, outputs=outputs))
    selected = narrow(output)
    return Routine(nodes=tuple(planned), output=selected)
