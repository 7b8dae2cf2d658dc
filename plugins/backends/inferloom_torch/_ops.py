"""Binds each op to its weights and constants on the device."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias, assert_never

import attrs
import torch
from torch import Tensor
from torch.nn import functional

import inferloom
from inferloom import ops
from inferloom.arrays import Floats
from inferloom.backend import Node, PageKind
from inferloom_backend_kit import run_custom, run_on_host
from inferloom_torch import _experts, _recurrence
from inferloom_torch._attention import DeviceAttention
from inferloom_torch._cache import Cache, CacheRows, Plane
from inferloom_torch._forward import ForwardPass
from inferloom_torch._matrices import Matrix

Bound: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
"""Takes the forward pass and a node's inputs; gives its only output, or else a sequence of them."""

_ACTIVATIONS: dict[ops.ActivationKind, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "softplus": functional.softplus,
    "exp": torch.exp,
    "gelu_erf": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


@attrs.frozen(kw_only=True)
class Binder:
    device: torch.device
    matrices: Mapping[inferloom.Tensor, Matrix]
    cache: Cache
    attends_in_halves: bool

    def bind(self, node: Node) -> Bound:
        match op := node.op:
            case ops.Input(name=name):
                return lambda forward: forward.column(name)
            case ops.Lookup():
                table = self.matrices[op.table]
                return lambda forward, ids: table.lookup(ids)
            case ops.Linear():
                return partial(_linear, self.matrices[op.weight], self._constant(op.bias))
            case ops.Route():
                return partial(_experts.route, op, self._constant(op.bias))
            case ops.ExpertLinear():
                scale, bias = self._constant(op.scale), self._constant(op.bias)
                return partial(_experts.multiply, op, self.matrices[op.weight], scale, bias)
            case ops.Norm():
                return partial(_norm, op, self._constant(op.weight), self._constant(op.bias))
            case ops.Activation():
                activate = _ACTIVATIONS[op.kind]
                return lambda forward, x: activate(x)
            case ops.Add():
                return lambda forward, x, y: x + y
            case ops.Multiply():
                return lambda forward, x, y: x * y
            case ops.Affine():
                scale, shift = self._constant(op.scale), self._constant(op.shift)
                return lambda forward, x: torch.addcmul(shift, x, scale)
            case ops.Clamp(low=low, high=high):
                return lambda forward, x: x.clamp(low, high)
            case ops.Repeat(times=times):
                return lambda forward, x: x.repeat_interleave(times, dim=1)
            case ops.Slice(start=start, stop=stop):
                return lambda forward, x: x[:, start:stop]
            case ops.Concatenate(heads=heads):
                return lambda forward, *parts: torch.cat(
                    [torch.unflatten(x, 1, (heads, x.shape[1] // heads)) for x in parts], dim=2
                ).flatten(1)
            case ops.SelectRows():
                return lambda forward, x: x.index_select(0, forward.column("output_rows"))
            case ops.Rope():
                return partial(_rope, op)
            case ops.Attention():
                return partial(_attend, op, self._attention(op), (), None)
            case ops.Store():
                return partial(_store, self.cache.slots[op.slot], self.cache.kinds[op.slot])
            case ops.CachedAttention():
                attention = self._attention(op.attention)
                slot, kind = self.cache.slots[op.slot], self.cache.kinds[op.slot]
                return partial(_attend, op.attention, attention, slot, kind)
            case ops.Convolution() | ops.Scan():
                return self._recurrent(op, None)
            case ops.Stateful():
                return self._recurrent(op.op, self.cache.states[op.state])
            case ops.Custom():
                return partial(_custom, op, node.outputs)
            case _:
                assert_never(op)

    def _attention(self, op: ops.Attention) -> DeviceAttention:
        return DeviceAttention(op, self.device, in_halves=self.attends_in_halves)

    def _recurrent(self, op: ops.Convolution | ops.Scan, pages: Plane | None) -> Bound:
        if isinstance(op, ops.Scan):
            advance = partial(_recurrence.scan, op)
        else:
            taps = self._constant(op.weight.T.copy())
            advance = partial(_recurrence.convolve, taps, self._constant(op.bias))
        return partial(_recurrence.run, advance, op.state_size, pages)

    def _constant(self, values: Floats | None) -> Any:
        return None if values is None else torch.tensor(values, device=self.device)


def _linear(weight: Matrix, bias: Tensor | None, forward: ForwardPass, x: Tensor) -> Tensor:
    product = weight.multiply(x)
    return product if bias is None else product.add_(bias)


def _norm(
    op: ops.Norm, weight: Tensor, bias: Tensor | None, forward: ForwardPass, x: Tensor
) -> Tensor:
    runs = x.reshape(-1, len(weight))
    if op.kind == "layer":
        return functional.layer_norm(runs, weight.shape, weight, bias, op.eps).view(x.shape)
    normed = functional.rms_norm(runs, [len(weight)], weight, op.eps)
    return (normed if bias is None else normed.add_(bias)).view(x.shape)


def _rope(op: ops.Rope, forward: ForwardPass, x: Tensor) -> Tensor:
    cos, sin = forward.cos_sin(op)
    pairs = len(op.frequencies)
    heads = torch.unflatten(x, 1, (-1, op.head_size))
    rotary = heads[..., : 2 * pairs]
    # Either way the two members of a pair lie along one axis of length 2.
    shape, axis = ((pairs, 2), -1) if op.pairing == "adjacent" else ((2, pairs), -2)
    first, second = torch.unflatten(rotary, 2, shape).unbind(axis)
    members = ((first * cos).addcmul_(second, sin, value=-1), (first * sin).addcmul_(second, cos))
    rotated = torch.stack(members, dim=axis).flatten(2)
    if 2 * pairs < op.head_size:
        rotated = torch.cat([rotated, heads[..., 2 * pairs :]], dim=2)
    return rotated.flatten(1)


def _store(
    slot: Sequence[CacheRows], kind: PageKind, forward: ForwardPass, *keys_and_values: Tensor
) -> tuple[()]:
    for cache, x in zip(slot, keys_and_values, strict=True):
        cache.write(forward.cache_rows(kind), x)
    return ()


def _attend(
    op: ops.Attention,
    attention: DeviceAttention,
    slot: Sequence[CacheRows],
    kind: PageKind | None,
    forward: ForwardPass,
    q: Tensor,
    *keys_and_values: Tensor,
) -> Tensor:
    """Keys and values come from the `slot` of this `kind`, or without one from the inputs."""
    tiles = forward.tiles(op, kind)
    output = q.new_empty(len(q), op.heads * op.value_head_size)
    for tile in tiles:
        forward.check_abort()
        if kind is None:
            seen = [x.index_select(0, tile.key_rows).to(attention.dtype) for x in keys_and_values]
        else:
            seen = [cache.read(tile.key_rows, attention.dtype) for cache in slot]
        if len(tiles) == 1:
            return attention.attend(tile, q, *seen)
        output[tile.query_rows] = attention.attend(tile, q.index_select(0, tile.query_rows), *seen)
    return output


def _custom(
    op: ops.Custom, outputs: Sequence[inferloom.Value], forward: ForwardPass, *inputs: Tensor
) -> list[Tensor]:
    if op.kernel:
        return [result.float() for result in run_custom(op, inputs, outputs)]
    results = run_on_host(op, [x.cpu().numpy() for x in inputs], outputs)
    return [torch.tensor(result, device=inputs[0].device) for result in results]
