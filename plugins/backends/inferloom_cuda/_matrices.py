"""Weights on the device, and the lookups that read them."""

from collections.abc import Sequence

import attrs

from inferloom.tensor import Tensor, WeightType
from inferloom_cuda._buffers import View
from inferloom_cuda._device import NULL, Address, Device, divide_up, round_up
from inferloom_cuda._formats import is_block_type, plain_kernels, rearranged
from inferloom_cuda._forward import ForwardPass, Struct
from inferloom_cuda._inputs import BatchArray

_IDS = ("tokens", "positions", "segments")


@attrs.frozen(kw_only=True)
class Matrix:
    """The rows of one or more tensors of one type and width, as large as they are in the file."""

    type: WeightType
    rows: int
    columns: int
    codebook: Address
    address: Address = NULL

    @classmethod
    def upload(cls, device: Device, tensors: Sequence[Tensor], codebook: Address) -> "Matrix":
        first, row_count = tensors[0], sum(tensor.row_count for tensor in tensors)
        matrix = cls(type=first.type, rows=row_count, columns=first.columns, codebook=codebook)
        address = destination = device.allocate(row_count * matrix.row_bytes, first.name)
        for tensor in tensors:
            for start, stop in tensor.row_ranges():
                rows = rearranged(tensor.read(start, stop), matrix.type, matrix.row_bytes)
                device.upload(destination, rows)
                device.synchronize()  # frees the copy on the host
                destination += rows.nbytes
        return attrs.evolve(matrix, address=address)

    @property
    def chunks(self) -> int:
        return divide_up(self.columns, self._chunk_size)

    @property
    def padded_columns(self) -> int:
        return self.chunks * self._chunk_size

    @property
    def row_bytes(self) -> int:
        return round_up(self.type.row_bytes(self.padded_columns), 16)

    @property
    def _chunk_size(self) -> int:
        """`CHUNK` in the kernels."""
        return 32 if is_block_type(self.type.name) else 8

    def part(self, first: int, count: int) -> "Matrix":
        return attrs.evolve(self, address=self.address + first * self.row_bytes, rows=count)

    def as_struct(self) -> Struct:
        """As `Matrix` in matrix.cu."""
        return Struct((self.address, self.codebook, self.row_bytes, self.columns))

    def look_up(self, forward: ForwardPass, out: View, ids: str) -> None:
        arguments = (self.as_struct(), BatchArray.ROWS, _IDS.index(ids), out)
        forward.launch_elementwise(
            plain_kernels(self.type.name), "look_up", forward.rows(out), self.chunks, *arguments
        )
