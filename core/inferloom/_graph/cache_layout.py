"""Assigns cache slots to a decoder's attention, and states to its recurrent ops."""

from collections.abc import Collection, Iterable

import attrs

from inferloom import ops
from inferloom._graph.builder import Node, Value
from inferloom._graph.features import SHARED_SLOTS, WINDOW_PAGES
from inferloom.backend import Slot
from inferloom.errors import PluginError


class CacheLayout:
    """`features` are the backend's; None stands for them all."""

    def __init__(self, features: Collection[str] | None):
        self.slots: list[Slot] = []
        self.states: list[int] = []
        self.has_shared_slots = False
        self._has_window_pages = features is None or WINDOW_PAGES in features
        self._may_share = features is None or SHARED_SLOTS in features
        # A page holds either a sequence's own keys or its encoder's, so the two kinds share slots.
        self._taken: dict[str, set[int]] = {"causal": set(), "cross": set()}
        self._stored: dict[tuple[tuple[Value, ...], Slot], int] = {}

    def place(self, nodes: Iterable[Node]) -> tuple[list[Node], list[Node]]:
        """Return the decoder over the cache, and the stores that its encoder has to do."""
        decoder: list[Node] = []
        encoder_stores: list[Node] = []
        for node in nodes:
            match op := node.op:
                case ops.Convolution() | ops.Scan():
                    stateful = ops.Stateful(op=op, state=len(self.states))
                    decoder.append(attrs.evolve(node, op=stateful))
                    self.states.append(op.state_size)
                case ops.Attention(kind="bidirectional"):
                    raise PluginError(
                        "Logits may depend on bidirectional attention only through cross."
                    )
                case ops.Attention():
                    stores = encoder_stores if op.kind == "cross" else decoder
                    slot = self._store(op, node.inputs[1:], stores)
                    cached = ops.CachedAttention(attention=op, slot=slot)
                    decoder.append(Node(op=cached, inputs=node.inputs[:1], outputs=node.outputs))
                case _:
                    decoder.append(node)
        return decoder, encoder_stores

    def _store(self, op: ops.Attention, inputs: tuple[Value, ...], stores: list[Node]) -> int:
        """Return the slot of these keys and values, adding a store unless there is one."""
        has_window = op.window and op.kind == "causal" and self._has_window_pages
        wanted = Slot(
            kv_heads=op.kv_heads,
            head_size=op.head_size,
            value_size=0 if op.is_latent else op.value_head_size,
            kind="window" if has_window else "full",
        )
        is_shareable = self._may_share and op.kind == "causal"
        if is_shareable and (inputs, wanted) in self._stored:
            self.has_shared_slots = True
            return self._stored[inputs, wanted]
        slot = self._claim(wanted, self._taken[op.kind])
        stores.append(Node(op=ops.Store(slot=slot), inputs=inputs, outputs=()))
        if is_shareable:
            self._stored[inputs, wanted] = slot
        return slot

    def _claim(self, wanted: Slot, taken: set[int]) -> int:
        free = (i for i, slot in enumerate(self.slots) if slot == wanted and i not in taken)
        index = next(free, len(self.slots))
        if index == len(self.slots):
            self.slots.append(wanted)
        taken.add(index)
        return index
