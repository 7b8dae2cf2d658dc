"""Weights on the device, and the lookups that read them."""

from collections.abc import Sequence

from inferloom.tensor import Tensor
from inferloom_cuda._buffers import View
from inferloom_cuda._device import Address, Device, divide_up, round_up
from inferloom_cuda._formats import is_block_type, plain_kernels, rearranged
from inferloom_cuda._forward import ForwardPass, Struct
from inferloom_cuda._inputs import BatchArray

_IDS = ("tokens", "positions", "segments")


class Matrix:
    """The rows of one or more tensors of one type and width, as large as they are in the file."""

    def __init__(self, device: Device, tensors: Sequence[Tensor], codebook: Address):
        self.type = tensors[0].type
        self.rows = sum(tensor.row_count for tensor in tensors)
        self.columns = tensors[0].columns
        self.codebook = codebook
        chunk = 32 if is_block_type(self.type.name) else 8
        self.chunks = divide_up(self.columns, chunk)
        self.padded_columns = self.chunks * chunk
        self.row_bytes = round_up(self.type.row_bytes(self.padded_columns), 16)
        self.address = device.allocate(self.rows * self.row_bytes, tensors[0].name)

        destination = self.address
        for tensor in tensors:
            for start, stop in tensor.row_ranges():
                rows = rearranged(tensor.read(start, stop), self.type, self.row_bytes)
                device.upload(destination, rows)
                device.synchronize()  # frees the copy on the host
                destination += rows.nbytes

    def from_row(self, first: int) -> Struct:
        """As `Matrix` in matrix.cu."""
        address = self.address + first * self.row_bytes
        return Struct((address, self.codebook, self.row_bytes, self.columns))

    def look_up(self, forward: ForwardPass, out: View, ids: str) -> None:
        arguments = (self.from_row(0), BatchArray.ROWS, _IDS.index(ids), out)
        forward.launch_elementwise(
            plain_kernels(self.type.name), "look_up", forward.rows(out), self.chunks, *arguments
        )
