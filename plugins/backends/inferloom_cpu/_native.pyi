"""The C extension. csrc/machine.h explains its terms. Bad arguments raise `ValueError`."""

import mmap
from collections.abc import Mapping
from typing import Any, NewType

from numpy.typing import NDArray

Machine = NewType("Machine", object)

TYPES: Mapping[str, int]
PADDING: int
PAGE_TOKENS: int
RUN: int
RUN_BYTES: int

# Cache types
CACHE_F32: int
CACHE_F16: int
CACHE_I16: int
CACHE_Q8_0: int
CACHE_Q4_0: int

# Opcodes
LINEAR: int
ATTEND: int
LOOKUP: int
NORM: int
ACTIVATE: int
ADD: int
MULTIPLY: int
AFFINE: int
COPY: int
SELECT: int
COS_SIN: int
ROTATE: int
QUANTIZE: int
STORE: int
READ_OUT: int
CLAMP: int
REPEAT: int
ROUTE: int
EXPERTS: int
MIX: int
CONVOLVE: int
SCAN: int

# Spaces. Id columns, readouts, kinds of page and activations are looked up by the core's names.
BATCH: int
BLOCK: int
THREAD: int

def instruction_sets() -> list[str]:
    """What this processor can run, best first."""

def create(
    instruction_set: str,
    threads: int,
    matrices: list[tuple[int, int, int]],
    slots: list[tuple[int, int, int, bool]],
    states: list[int],
    key_type: int,
    value_type: int,
    weights: mmap.mmap | None = None,
    has_cold_experts: bool = False,
    /,
) -> Machine:
    """Matrices are (type, rows, columns), slots (heads, head size, value size, whether windowed),
    and states counts of floats. Dropping the machine frees it.

    It keeps `weights`, which are packed already. Without them it has memory for `fill`. With
    `has_cold_experts` it asks the disk for each expert that a router chooses.
    """

def offsets(instruction_set: str, matrices: list[tuple[int, int, int]], /) -> list[int]:
    """The byte at which each matrix starts among a machine's weights, and then their size."""

def pack(instruction_set: str, matrix: tuple[int, int, int], rows: NDArray[Any], /) -> bytes:
    """Pack all the stored rows of a matrix, and zeros up to a multiple of `PADDING` rows."""

def fill(machine: Machine, matrix: int, first: int, count: int, rows: NDArray[Any], /) -> None:
    """Pack stored rows, from a multiple of `PADDING`. Several threads may do so at once."""

def add_section(
    machine: Machine, on_outputs: bool, block_rows: int, phases: list[list[dict[str, Any]]], /
) -> int: ...
def run(
    machine: Machine,
    first: int,
    end: int,
    readout: int,
    arrays: tuple[NDArray[Any], ...],
    top_k: int = 0,
    /,
) -> bool:
    """Run a range of sections without the GIL, and return False if that was aborted.

    `arrays` are the batch's twelve, then memory for the argmax, the float results and BATCH values.
    """

def page_bytes(machine: Machine, kind: int, /) -> int: ...
def reserve_pages(machine: Machine, kind: int, count: int, /) -> None: ...
def copy_page(machine: Machine, kind: int, source: int, destination: int, /) -> None: ...
def read_page(machine: Machine, kind: int, page: int, content: NDArray[Any], /) -> None: ...
def write_page(machine: Machine, kind: int, page: int, content: NDArray[Any], /) -> None: ...
def read_bandwidth(machine: Machine, /) -> float: ...
def arithmetic_rate(machine: Machine, is_int8: bool, /) -> float: ...
def take_times(machine: Machine, keep_timing: bool, /) -> list[tuple[float, float, int, int, int]]:
    """Return and clear each phase's seconds, shared seconds, blocks, rows and experts read."""

def pause_threads(machine: Machine, /) -> None:
    """Send the workers to sleep until the next run."""
