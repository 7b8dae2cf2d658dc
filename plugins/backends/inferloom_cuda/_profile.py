"""Times launches on the device."""

import functools
from collections.abc import Iterable

from inferloom.backend import OpTime
from inferloom_cuda._device import Device
from inferloom_cuda._forward import Launch

_COPY_BYTES = 1 << 30  # far more than any cache
_COPIES = 4


def run_timed(device: Device, launches: Iterable[Launch], totals: dict[str, OpTime]) -> None:
    timers = [(work, device.timed(run)) for run, work in launches]
    device.synchronize()
    for work, seconds in timers:
        total = totals.setdefault(work.name, OpTime(name=work.name))
        total.seconds += seconds()
        total.calls += 1
        total.weight_bytes += work.weight_bytes
        total.operations += work.operations


def measure_bandwidth(device: Device) -> float:
    """Of a copy within the device, counting what it reads and what it writes."""
    size = min(_COPY_BYTES, device.free_bytes() // 4)
    first = device.allocate(2 * size, "measuring the bandwidth")
    try:
        copy = functools.partial(device.copy, first + size, first, size)
        timers = [device.timed(copy) for _ in range(_COPIES)]
        device.synchronize()
        return 2 * size / min(seconds() for seconds in timers)
    finally:
        device.free(first)
