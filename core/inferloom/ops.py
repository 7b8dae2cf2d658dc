"""The ops that a backend implements. Values are `[rows, width]`, one row per token.

Whatever is added here needs a feature in `_graph/features.py`, or an older backend would ignore it.
"""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, TypeAlias

import attrs

from inferloom._fields import is_listed, whole
from inferloom.arrays import Floats
from inferloom.tensor import Tensor

__all__ = [
    "Activation",
    "ActivationKind",
    "Add",
    "Affine",
    "AnyOp",
    "Attention",
    "CachedAttention",
    "Clamp",
    "Concatenate",
    "Convolution",
    "Custom",
    "ExpertLinear",
    "Input",
    "Kernel",
    "Linear",
    "Lookup",
    "Multiply",
    "Norm",
    "Op",
    "Repeat",
    "Rope",
    "Route",
    "Scan",
    "SelectRows",
    "Slice",
    "Stateful",
    "Store",
]

ActivationKind: TypeAlias = Literal[
    "silu", "relu", "tanh", "gelu_erf", "gelu_tanh", "sigmoid", "softplus", "exp"
]


class _RowWise:
    mixes_rows: ClassVar[bool] = False
    """Whether a row of the result depends on other rows, in this step or through the cache."""


class _RowMixing:
    mixes_rows: ClassVar[bool] = True


@attrs.frozen(kw_only=True, eq=False)
class Input(_RowWise):
    """One of the batch's int32 columns."""

    name: Literal["tokens", "positions", "segments"]


@attrs.frozen(kw_only=True, eq=False)
class Lookup(_RowWise):
    """`table[ids]`, where `ids` is an `Input`."""

    table: Tensor


@attrs.frozen(kw_only=True, eq=False)
class Linear(_RowWise):
    """`x @ weight.T + bias`. `x` may lie outside float16's range."""

    weight: Tensor
    bias: Floats | None = None


@attrs.frozen(kw_only=True, eq=False)
class Route(_RowWise):
    """Chooses `used` experts for each row of logits, and gives their ids and their weights.

    1. The scores are the logits' softmax or sigmoid. Experts are ranked by score plus `bias`; a NaN
       comes first, and of equals the lower id.
    2. The experts form `groups` runs of one size, ranked likewise by the sum of their best
       `group_top`. Only the best `groups_used` runs are chosen from.
    3. The weights are the chosen scores, without the bias. They are divided by their sum plus
       1e-20 if `normalize`, and then multiplied by `scale`.

    The ids ascend, and are held as float32 like any other value.
    """

    used: int = attrs.field(converter=whole)
    scores: Literal["softmax", "sigmoid"] = attrs.field(default="softmax", validator=is_listed)
    bias: Floats | None = None
    groups: int = attrs.field(default=1, converter=whole)
    groups_used: int = attrs.field(default=1, converter=whole)
    group_top: int = attrs.field(default=2, converter=whole)
    normalize: bool = True
    scale: float = 1.0


@attrs.frozen(kw_only=True, eq=False)
class ExpertLinear(_RowWise):
    """For each of a row's ids `e`, `x @ weight[e].T * scale[e] + bias[e]`, side by side.

    `weight` is `[experts, out, in]`. The inputs are `x` and the ids of a `Route`. `x` has `in`
    values that all of the row's experts read, or `in` for each. With the route's weights as a
    third input, the result is the weighted sum of the products instead, taken in the ids' order.
    """

    weight: Tensor
    scale: Floats | None = None
    bias: Floats | None = None


@attrs.frozen(kw_only=True, eq=False)
class Norm(_RowWise):
    """RMS or layer norm over each run of `len(weight)` values: the whole row, or one head."""

    kind: Literal["rms", "layer"]
    weight: Floats
    bias: Floats | None = None
    eps: float


@attrs.frozen(kw_only=True, eq=False)
class Activation(_RowWise):
    kind: ActivationKind


@attrs.frozen(kw_only=True, eq=False)
class Add(_RowWise):
    """The sum of two values of one width."""


@attrs.frozen(kw_only=True, eq=False)
class Multiply(_RowWise):
    """The element-wise product of two values of one width."""


@attrs.frozen(kw_only=True, eq=False)
class Affine(_RowWise):
    """`x * scale + shift`, with constant rows as wide as `x`."""

    scale: Floats
    shift: Floats


@attrs.frozen(kw_only=True, eq=False)
class Clamp(_RowWise):
    """Limits each value to the range from `low` to `high`, which may be infinite. A NaN stays."""

    low: float
    high: float


@attrs.frozen(kw_only=True, eq=False)
class Repeat(_RowWise):
    """Each value `times` times in a row, which spreads it over a head or a whole row."""

    times: int = attrs.field(converter=whole)


@attrs.frozen(kw_only=True, eq=False)
class Slice(_RowWise):
    """`x[:, start:stop]`."""

    start: int = attrs.field(converter=whole)
    stop: int = attrs.field(converter=whole)


@attrs.frozen(kw_only=True, eq=False)
class Concatenate(_RowWise):
    """The inputs side by side: each one's first head, then each one's second, and so on."""

    heads: int = attrs.field(default=1, converter=whole)


@attrs.frozen(kw_only=True, eq=False)
class SelectRows(_RowWise):
    """`x[batch.output_rows]`. The planner puts it in, after the last op that mixes rows."""


@attrs.frozen(kw_only=True, eq=False)
class Rope(_RowWise):
    """Rotary position embedding of the first `2 * len(frequencies)` values of each head.

    Pair `i` is rotated by the float32 product `position * frequencies[i]`, and cosine and sine are
    multiplied by `magnitude`. It is values `2i` and `2i + 1` when `adjacent`, and `i` and
    `i + len(frequencies)` when `halves`.
    """

    head_size: int = attrs.field(converter=whole)
    frequencies: Floats
    pairing: Literal["adjacent", "halves"] = attrs.field(validator=is_listed)
    magnitude: float = 1.0


@attrs.frozen(kw_only=True, eq=False)
class Attention(_RowMixing):
    """Softmax attention within each sequence; inputs are queries, keys and values.

    Query head `h` reads key/value head `h // (heads // kv_heads)`. With `d` the key's position
    less the query's, a score is made in this order:

    1. `q . k * scale`, where None stands for `head_size ** -0.5`;
    2. `soft_cap * tanh(score / soft_cap)`;
    3. less `alibi_slopes[h] * |d|`;
    4. plus `relative_bias[h, clip(d, -r, r) + r]`, from a table `[heads, 2r + 1]`;
    5. hidden if `d > 0` and `causal`, or if `|d| >= window`.

    `sinks[h]` joins the softmax as one more score, which has no value.
    In `cross` attention, keys and values come from the encoder and steps 3 to 5 do not apply.

    A head of the values and of the result has `value_size` values, where None stands for
    `head_size`. If `is_latent`, there is no third input: a value is the start of its key.
    """

    heads: int = attrs.field(converter=whole)
    kv_heads: int = attrs.field(converter=whole)
    head_size: int = attrs.field(converter=whole)
    kind: Literal["causal", "bidirectional", "cross"] = attrs.field(
        default="causal", validator=is_listed
    )
    scale: float | None = None
    soft_cap: float | None = None
    window: int | None = None
    alibi_slopes: Floats | None = None
    relative_bias: Floats | None = None
    sinks: Floats | None = None
    value_size: int | None = None
    is_latent: bool = False

    @property
    def value_head_size(self) -> int:
        return self.value_size or self.head_size

    @property
    def score_scale(self) -> float:
        return self.head_size**-0.5 if self.scale is None else self.scale


@attrs.frozen(kw_only=True, eq=False)
class Store(_RowMixing):
    """Write keys and values to a cache slot, at each row's position in its sequence's pages.

    A slot without values takes keys alone.
    """

    slot: int


@attrs.frozen(kw_only=True, eq=False)
class CachedAttention(_RowMixing):
    """Attention of its one input, the queries, over what earlier `Store` ops put in a slot.

    Causal attention reads through `batch.page_tables`, or `batch.window_tables` if that is the
    slot's kind; cross attention reads the first `batch.source_lengths` positions through
    `batch.source_tables`. The planner puts it in.
    """

    attention: Attention
    slot: int


@attrs.frozen(kw_only=True, eq=False)
class Convolution(_RowMixing):
    """A causal convolution of each column along its sequence, with zeros before the start.

    `weight` is `[width, taps]`, and its last tap takes the row itself.
    """

    weight: Floats
    bias: Floats | None = None

    @property
    def state_size(self) -> int:
        """The rows before this one that the taps reach."""
        return self.weight.size - len(self.weight)


@attrs.frozen(kw_only=True, eq=False)
class Scan(_RowMixing):
    """Linear attention, token by token: the gated delta rule, or else Mamba-2.

    Its inputs are queries and keys (`key_heads` of `key_size`), values (`heads` of `value_size`),
    and a log decay and a rate for each head. A head's state `S` is `[key_size, value_size]`, in
    float32, and starts as zeros. For each token:

    1. `S = S * exp(log_decay)`;
    2. `S = S + outer(k, rate * (v - k @ S))` if `is_delta`, and else `S + outer(k, rate * v)`;
    3. the result is `q @ S`.

    Head `h` takes the queries and keys of head `h // (heads // key_heads)`, or if `is_tiled` of
    head `h % key_heads`.
    """

    heads: int = attrs.field(converter=whole)
    key_heads: int = attrs.field(converter=whole)
    key_size: int = attrs.field(converter=whole)
    value_size: int = attrs.field(converter=whole)
    is_delta: bool
    is_tiled: bool = False

    @property
    def state_size(self) -> int:
        return self.heads * self.key_size * self.value_size


@attrs.frozen(kw_only=True, eq=False)
class Stateful(_RowMixing):
    """An op that goes on from where its last step ended. The planner puts it in.

    Its state is number `state` of each state page. A sequence reads one page and writes one, as
    `batch.state_pages` says; at position 0 it starts from zeros, whatever the page holds.
    """

    op: Convolution | Scan
    state: int


@attrs.frozen(kw_only=True)
class Op:
    """An op that a plugin brings. It must treat each row on its own.

    `compute(*arrays, **settings)` takes and returns float32 NumPy arrays, and
    `width(*widths, **settings)` gives the width of the result. Both return tuples for an op with
    several outputs.
    """

    name: str
    compute: Callable[..., Any]
    width: Callable[..., int | tuple[int, ...]] = lambda first, *others, **settings: first


@attrs.frozen(kw_only=True)
class Kernel:
    """A faster `compute` for a plugin's op on one backend, over that backend's own arrays."""

    op: str
    backend: str
    compute: Callable[..., Any]

    @property
    def name(self) -> str:
        return f"{self.op} on {self.backend}"


@attrs.frozen(kw_only=True, eq=False)
class Custom(_RowWise):
    """A use of a plugin's op. Without a `kernel`, the backend runs `op.compute` on the host."""

    op: Op
    settings: Mapping[str, Any]
    kernel: Callable[..., Any] | None = None


AnyOp: TypeAlias = (
    Input
    | Lookup
    | Linear
    | Route
    | ExpertLinear
    | Norm
    | Activation
    | Add
    | Multiply
    | Affine
    | Clamp
    | Repeat
    | Slice
    | Concatenate
    | SelectRows
    | Rope
    | Attention
    | Store
    | CachedAttention
    | Convolution
    | Scan
    | Stateful
    | Custom
)
