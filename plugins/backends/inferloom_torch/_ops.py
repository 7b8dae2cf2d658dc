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
from inferloom.backend import Node
from inferloom_backend_kit import run_custom, run_on_host
from inferloom_torch._attention import Attender
from inferloom_torch._cache import Rows
from inferloom_torch._matrices import Matrix
from inferloom_torch._step import Step

Bound: TypeAlias = Callable[..., Tensor | Sequence[Tensor]]
"""Takes the step and a node's inputs; gives its only output, or else a sequence of them."""

_ACTIVATIONS: dict[ops.ActivationKind, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "gelu_erf": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


@attrs.frozen(kw_only=True)
class Binder:
    device: torch.device
    matrices: Mapping[inferloom.Tensor, Matrix]
    slots: Sequence[tuple[Rows, Rows]]

    def bind(self, node: Node) -> Bound:
        match op := node.op:
            case ops.Input(name=name):
                return lambda step: step.column(name)
            case ops.Lookup():
                table = self.matrices[op.table]
                return lambda step, ids: table.lookup(ids)
            case ops.Linear():
                return partial(_linear, self.matrices[op.weight], self._constant(op.bias))
            case ops.Norm():
                return partial(_norm, op, self._constant(op.weight), self._constant(op.bias))
            case ops.Activation():
                activate = _ACTIVATIONS[op.kind]
                return lambda step, x: activate(x)
            case ops.Add():
                return lambda step, x, y: x + y
            case ops.Multiply():
                return lambda step, x, y: x * y
            case ops.Affine():
                scale, shift = self._constant(op.scale), self._constant(op.shift)
                return lambda step, x: torch.addcmul(shift, x, scale)
            case ops.Slice(start=start, stop=stop):
                return lambda step, x: x[:, start:stop]
            case ops.Concatenate():
                return lambda step, *parts: torch.cat(parts, dim=1)
            case ops.SelectRows():
                return lambda step, x: x.index_select(0, step.column("output_rows"))
            case ops.Rope():
                return partial(_rope, op)
            case ops.Attention():
                return partial(_attend, op, Attender(op, self.device), None)
            case ops.Store():
                return partial(_store, self.slots[op.slot])
            case ops.CachedAttention():
                attender = Attender(op.attention, self.device)
                return partial(_attend, op.attention, attender, self.slots[op.slot])
            case ops.Custom():
                return partial(_custom, op, node.outputs)
            case _:
                assert_never(op)

    def _constant(self, values: Floats | None) -> Any:
        return None if values is None else torch.tensor(values, device=self.device)


def _linear(weight: Matrix, bias: Tensor | None, step: Step, x: Tensor) -> Tensor:
    product = weight.multiply(x)
    return product if bias is None else product.add_(bias)


def _norm(op: ops.Norm, weight: Tensor, bias: Tensor | None, step: Step, x: Tensor) -> Tensor:
    runs = x.reshape(-1, len(weight))
    if op.kind == "layer":
        return functional.layer_norm(runs, weight.shape, weight, bias, op.eps).view(x.shape)
    normed = functional.rms_norm(runs, [len(weight)], weight, op.eps)
    return (normed if bias is None else normed.add_(bias)).view(x.shape)


def _rope(op: ops.Rope, step: Step, x: Tensor) -> Tensor:
    cos, sin = step.rotation(op)
    pairs = len(op.frequencies)
    heads = torch.unflatten(x, 1, (-1, op.head_size))
    turning = heads[..., : 2 * pairs]
    # Either way the two members of a pair lie along one axis of length 2.
    shape, axis = ((pairs, 2), -1) if op.pairing == "adjacent" else ((2, pairs), -2)
    first, second = torch.unflatten(turning, 2, shape).unbind(axis)
    members = ((first * cos).addcmul_(second, sin, value=-1), (first * sin).addcmul_(second, cos))
    turned = torch.stack(members, dim=axis).flatten(2)
    if 2 * pairs < op.head_size:
        turned = torch.cat([turned, heads[..., 2 * pairs :]], dim=2)
    return turned.flatten(1)


def _store(slot: tuple[Rows, Rows], step: Step, *keys_and_values: Tensor) -> tuple[()]:
    for rows, x in zip(slot, keys_and_values, strict=True):
        rows.write(step.cache_rows, x)
    return ()


def _attend(
    op: ops.Attention,
    attender: Attender,
    slot: tuple[Rows, Rows] | None,
    step: Step,
    q: Tensor,
    *keys_and_values: Tensor,
) -> Tensor:
    tiles = step.tiles(op, cached=slot is not None)
    mixed = q.new_empty(q.shape)
    for tile in tiles:
        step.check_abort()
        if slot is None:
            k, v = (x.index_select(0, tile.key_rows) for x in keys_and_values)
        else:
            k, v = (rows.read(tile.key_rows) for rows in slot)
        if len(tiles) == 1:
            return attender.attend(tile, q, k, v)
        mixed[tile.query_rows] = attender.attend(tile, q.index_select(0, tile.query_rows), k, v)
    return mixed


def _custom(
    op: ops.Custom, outputs: Sequence[inferloom.Value], step: Step, *inputs: Tensor
) -> list[Tensor]:
    if op.kernel:
        return [result.float() for result in run_custom(op, inputs, outputs)]
    results = run_on_host(op, [x.cpu().numpy() for x in inputs], outputs)
    return [torch.tensor(result, device=inputs[0].device) for result in results]
