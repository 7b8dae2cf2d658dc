"""One layer of a stack, as its mixer and its feed-forward see it."""

from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias

import attrs

from inferloom import Config, Graph, Value, Weights
from inferloom.errors import PluginError

RECURRENT_FLAGS_KEY = "attention.recurrent_layers"

NormKind: TypeAlias = Literal["rms", "layer"]


@attrs.frozen(kw_only=True)
class Layer:
    index: int

    weights: Weights
    """The layer's own tensors, under `blk.<index>`."""

    stack_weights: Weights
    """The tensors above the layers, such as rope's divisors."""

    config: Config
    _norm_kind: NormKind

    def norm(self, x: Value, name: str, *, head_size: int | None = None) -> Value:
        """Apply one of the layer's norms, with the stack's kind and epsilon."""
        return apply_norm(self._norm_kind, x, self.weights[name], self.config, head_size)


Block: TypeAlias = Callable[[Graph, Value, Layer], Value]
"""A mixer or a feed-forward."""


def read_layers(
    w: Weights, c: Config, *, norm: NormKind = "rms", count: int | None = None
) -> Iterator[Layer]:
    """The layers under `w`: `count` of them, or else `block_count` less the draft blocks."""
    for index in range(read_draft_blocks(c).start if count is None else count):
        yield Layer(
            index=index, weights=w[f"blk.{index}"], stack_weights=w, config=c, norm_kind=norm
        )


def read_draft_blocks(c: Config) -> range:
    """The last blocks may only guess at later tokens, which no answer depends on."""
    blocks, drafts = c.integer("block_count"), c.integer("nextn_predict_layers", 0, minimum=0)
    if drafts >= blocks:
        raise c.wrong("nextn_predict_layers", f"below the {blocks} blocks, which include them")
    return range(blocks - drafts, blocks)


def apply_norm(
    kind: NormKind, x: Value, w: Weights, c: Config, head_size: int | None = None
) -> Value:
    if kind == "rms":
        eps = c.number("attention.layer_norm_rms_epsilon")
        return x.graph.rms_norm(x, w, eps, head_size=head_size)
    if kind == "layer":
        eps = c.number("attention.layer_norm_epsilon")
        return x.graph.layer_norm(x, w, eps, head_size=head_size)
    raise PluginError(f"norm= must be 'rms' or 'layer', not {kind!r:.80}.")
