"""A matrix product with all that is fused into it, as product.cuh describes."""

from typing import NamedTuple, get_args

from inferloom import ops
from inferloom_cuda._buffers import Buffer, View
from inferloom_cuda._device import NULL, Address
from inferloom_cuda._forward import NO_VIEW, ForwardPass, Struct, Work
from inferloom_cuda._matrices import Matrix

NO_NORM = (NULL, 0.0)

_NO_ACTIVATION = -1


class Projection(NamedTuple):
    matrix: Matrix
    biases: Address
    scales: Address


class Choice(NamedTuple):
    """Each row's experts, and room to sort them."""

    ids: View
    experts: int
    sorted_pairs: Buffer


class Product(NamedTuple):
    """`out = activation(first(x)) * up(x) + residual`, after an RMS norm of `x`.

    With a `choice`, the products with each row's experts stand side by side.
    """

    first: Projection
    up: Projection | None
    x: View
    norm: tuple[Address, float]
    """Its weights and its epsilon."""
    choice: Choice | None
    activation: int | None
    residual: View | None
    out: View

    @property
    def matrix(self) -> Matrix:
        return self.first.matrix

    @property
    def experts(self) -> int:
        return self.choice.experts if self.choice else 1

    @property
    def used(self) -> int:
        return self.choice.ids.width if self.choice else 1

    @property
    def rows(self) -> int:
        """Of one expert."""
        return self.matrix.rows // self.experts

    @property
    def twins(self) -> int:
        return self.rows if self.up else (self.rows + 1) // 2

    def pair_count(self, forward: ForwardPass) -> int:
        return forward.rows(self.x) * self.used

    def as_struct(self, forward: ForwardPass, sorted_pairs: Buffer | Address = NULL) -> Struct:
        matrix = self.matrix
        first, up = (
            (each.matrix.address, each.biases, each.scales) if each else (NULL, NULL, NULL)
            for each in (self.first, self.up)
        )
        slot_stride = 0 if self.x.width == matrix.columns else matrix.columns
        ids = self.choice.ids if self.choice else NO_VIEW
        activation = _NO_ACTIVATION if self.activation is None else self.activation
        weights = (first, up, matrix.codebook, matrix.row_bytes, self.rows, matrix.columns)
        inputs = (self.x, slot_stride, *self.norm)
        pairs = (ids, self.used, self.pair_count(forward), sorted_pairs)
        return Struct((*weights, *inputs, *pairs, activation, self.residual or NO_VIEW, self.out))

    def work(self, forward: ForwardPass, kernel: str) -> Work:
        """The host never sees which experts are read, so this counts as many as there may be."""
        matrix, pairs = self.matrix, self.pair_count(forward)
        rows = 2 * self.rows if self.up else self.rows
        return Work(
            name=f"{kernel} {matrix.type.name} {rows}x{matrix.columns}",
            weight_bytes=min(pairs, self.experts) * rows * matrix.row_bytes,
            operations=2 * pairs * rows * matrix.columns,
        )


def activation_number(op: object) -> int:
    """As in activation.cuh."""
    assert isinstance(op, ops.Activation)
    return get_args(ops.ActivationKind).index(op.kind)
