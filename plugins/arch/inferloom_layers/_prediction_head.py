"""Multi-token prediction, as in the "DeepSeek-V3 Technical Report" (2024)."""

from collections.abc import Callable

import attrs

from inferloom import Checkpoint, Config, Value, Weights
from inferloom_layers._layer import (
    RECURRENT_FLAGS_KEY,
    Layer,
    NormKind,
    apply_norm,
    read_draft_blocks,
    read_layers,
)

PREDICTION_HEAD_NAMES = {
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "embed_tokens": "nextn.embed_tokens",
    "shared_head.norm": "nextn.shared_head_norm",
    "shared_head.head": "nextn.shared_head_head",
}
"""The `layer_names` of a draft block's own tensors."""


def read_prediction_head(
    w: Weights, c: Config, block: Callable[[Value, Layer], Value], norm: NormKind, final_norm: str
) -> Callable[[Value], tuple[Value, Value]] | None:
    """The first draft block, if the file has it. As in llama.cpp, it makes every guess."""
    drafts = read_draft_blocks(c)
    own = w[f"blk.{drafts.start}.nextn"]
    if not drafts or "eh_proj" not in own:
        return None

    def own_or(name: str, shared: str) -> Weights:
        return own[name] if name in own else w[shared]

    def build(earlier_states: Value) -> tuple[Value, Value]:
        g = earlier_states.graph
        *_, layer = read_layers(w, c, norm=norm, count=drafts.start + 1)
        embedded = g.lookup(g.tokens, own_or("embed_tokens", "token_embd"))
        parts = layer.norm(embedded, "nextn.enorm"), layer.norm(earlier_states, "nextn.hnorm")
        x = block(g.linear(g.concatenate(*parts), own["eh_proj"]), layer)
        states = apply_norm(norm, x, own_or("shared_head_norm", final_norm), c)
        head = own_or("shared_head_head", "output" if "output" in w else "token_embd")
        return states, g.linear(states, head)

    return build


def declare_draft_blocks(view: Checkpoint, most: int) -> Checkpoint:
    """Count in a translated folder's blocks after its last layer, of which it may have `most`."""
    c = view.config
    layers, drafts = c.integer("block_count"), 0
    if f"blk.{layers}.nextn.eh_proj.weight" not in view.tensors:
        return view
    while drafts < most and f"blk.{layers + drafts}.attn_norm.weight" in view.tensors:
        drafts += 1
    if not drafts:
        return view
    keys: dict[str, object] = {"block_count": layers + drafts, "nextn_predict_layers": drafts}
    if RECURRENT_FLAGS_KEY in c:  # llama.cpp wants one for every block
        keys[RECURRENT_FLAGS_KEY] = [*map(bool, c.numbers(RECURRENT_FLAGS_KEY)), *[False] * drafts]
    prefixed = {c.prefix + key: value for key, value in keys.items()}
    return attrs.evolve(view, metadata={**view.metadata, **prefixed})
